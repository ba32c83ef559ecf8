"""Automatic domain randomisation: each end of each range moves outwards while the policy copes at it.

An episode puts several settings at an end at once, and counts for each of them. Testing one at a time would
take thousands of episodes for a single widening of all.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.randomization.parameters import find_visibilities, parse_parameter_key
from simbridge.randomization.ranges import Ranges

SIDES = ("low", "high")
Boundary = str  # Such as "friction.low", which stands for that end in every object.

BOUNDARY_PROBABILITY = 0.25  # The chance, for each setting in each episode.
TRIALS_PER_UPDATE = 8  # At an edge, before it is judged.
MIN_SUCCESS_RATE_TO_WIDEN, MAX_SUCCESS_RATE_TO_NARROW = 0.75, 0.4
STEP_FRACTION = 0.125  # A share of the way to the limit.


class ADR:
    """Starts from the scene's values, and stays within `limits`. What the policy cannot see is left alone."""

    def __init__(
        self, limits: Ranges, observations: Collection[str], state: dict[str, Any] | None = None
    ) -> None:
        shown = find_visibilities(observations)
        self._limits = limits.by_key
        self.keys: dict[str, list[str]] = {}  # By the name of their setting.
        for key, (low, high) in limits.get_varied().items():
            if low < high and (setting := parse_parameter_key(key)[0]).visibility in shown:
                self.keys.setdefault(setting.name, []).append(key)
        if not self.keys:
            raise InputError("There is no range that this policy could notice, so none to widen. Give some.")
        edges = [
            f"{name}.{side}"
            for name, keys in self.keys.items()
            for side in SIDES
            if any(self.compute_bound(key, side, 0) != self.compute_bound(key, side, 1) for key in keys)
        ]
        self._shares: dict[Boundary, float] = state["shares"] if state else dict.fromkeys(edges, 0.0)
        self._outcomes: dict[Boundary, list[bool]] = (
            state["outcomes"] if state else {edge: [] for edge in edges}
        )

    def compute_bound(self, key: str, side: str, share: float) -> float:
        nominal, low, high = self._limits[key]
        middle = min(max(nominal, low), high)
        value = min(max(middle + share * ((low if side == "low" else high) - middle), low), high)
        return float(round(value)) if parse_parameter_key(key)[0].is_integer else value

    def sample_ranges(self, seed: int) -> tuple[dict[str, tuple[float, float]], list[Boundary]]:
        """The ranges for one episode, and the edges that it tries."""
        rng, ranges, edges = np.random.default_rng([seed, 4]), {}, list[Boundary]()
        for name, keys in self.keys.items():
            sides = SIDES
            if rng.random() < BOUNDARY_PROBABILITY:
                side = str(rng.choice([side for side in SIDES if f"{name}.{side}" in self._shares]))
                sides, edges = (side, side), [*edges, f"{name}.{side}"]
            for key in keys:
                low, high = (
                    self.compute_bound(key, side, self._shares.get(f"{name}.{side}", 0.0)) for side in sides
                )
                ranges[key] = (low, high)
        return ranges, edges

    def record_outcome(self, edges: Iterable[Boundary], success: bool) -> None:
        for edge in edges:
            outcomes = self._outcomes[edge]
            outcomes.append(success)
            if len(outcomes) == TRIALS_PER_UPDATE:
                rate = sum(outcomes) / TRIALS_PER_UPDATE
                change = STEP_FRACTION * (
                    (rate >= MIN_SUCCESS_RATE_TO_WIDEN) - (rate <= MAX_SUCCESS_RATE_TO_NARROW)
                )
                self._shares[edge], self._outcomes[edge] = min(max(self._shares[edge] + change, 0.0), 1.0), []

    def get_fractions(self) -> dict[Boundary, float]:
        """How far each edge is on the way to its limit."""
        return dict(self._shares)

    def get_state(self) -> dict[str, Any]:
        return {"shares": self._shares, "outcomes": self._outcomes}
