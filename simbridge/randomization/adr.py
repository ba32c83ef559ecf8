"""Automatic domain randomization (ADR): each end of a range widens while the policy succeeds at it.

An episode tests several boundaries at once, and counts for each of them. Testing one at a time would take
thousands of episodes to widen every range once.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.randomization.parameters import find_visibilities, parse_parameter_key
from simbridge.randomization.ranges import Ranges

SIDES = ("low", "high")
Boundary = str  # One end of a parameter's range in all its subjects, such as "friction.low".

BOUNDARY_PROBABILITY = 0.25  # Each parameter is set to a boundary in this fraction of episodes.
TRIALS_PER_UPDATE = 8  # A boundary moves after this many episodes at it.
MIN_SUCCESS_RATE_TO_WIDEN, MAX_SUCCESS_RATE_TO_NARROW = 0.75, 0.4
STEP_FRACTION = 0.125  # One update moves a boundary this fraction of the way from nominal to its limit.


class ADR:
    """Automatic domain randomization: widens the ranges that can affect the policy, up to `limits`."""

    def __init__(
        self, limits: Ranges, observations: Collection[str], state: dict[str, Any] | None = None
    ) -> None:
        visible = find_visibilities(observations)
        self._limits = limits.by_key
        self.keys: dict[str, list[str]] = {}  # The keys of each parameter, by its name.
        for key, (low, high) in limits.get_varied().items():
            if low < high and (parameter := parse_parameter_key(key)[0]).visibility in visible:
                self.keys.setdefault(parameter.name, []).append(key)
        if not self.keys:
            raise InputError("There is no range that this policy could notice, so none to widen. Give some.")
        boundaries = [
            f"{name}.{side}"
            for name, keys in self.keys.items()
            for side in SIDES
            if any(self.compute_bound(key, side, 0) != self.compute_bound(key, side, 1) for key in keys)
        ]
        state = state or {"shares": dict.fromkeys(boundaries, 0.0), "outcomes": {b: [] for b in boundaries}}
        self._fractions: dict[Boundary, float] = state["shares"]
        self._outcomes: dict[Boundary, list[bool]] = state["outcomes"]

    def compute_bound(self, key: str, side: str, fraction: float) -> float:
        """Return the value at `fraction` of the way from a parameter's nominal value to its `side` limit."""
        nominal, low, high = self._limits[key]
        middle = min(max(nominal, low), high)
        value = min(max(middle + fraction * ((low if side == "low" else high) - middle), low), high)
        return float(round(value)) if parse_parameter_key(key)[0].is_integer else value

    def sample_ranges(self, seed: int) -> tuple[dict[str, tuple[float, float]], list[Boundary]]:
        """Return one episode's ranges, and the ends of ranges (boundaries) that the episode tests."""
        rng = np.random.default_rng([seed, 4])
        ranges, boundaries = {}, []
        for name, keys in self.keys.items():
            sides = SIDES
            if rng.random() < BOUNDARY_PROBABILITY:
                side = str(rng.choice([side for side in SIDES if f"{name}.{side}" in self._fractions]))
                sides = (side, side)
                boundaries.append(f"{name}.{side}")
            low, high = ((side, self._fractions.get(f"{name}.{side}", 0.0)) for side in sides)
            for key in keys:
                ranges[key] = (self.compute_bound(key, *low), self.compute_bound(key, *high))
        return ranges, boundaries

    def record_outcome(self, boundaries: Iterable[Boundary], success: bool) -> None:
        for boundary in boundaries:
            outcomes = self._outcomes[boundary]
            outcomes.append(success)
            if len(outcomes) == TRIALS_PER_UPDATE:
                rate = sum(outcomes) / TRIALS_PER_UPDATE
                direction = (rate >= MIN_SUCCESS_RATE_TO_WIDEN) - (rate <= MAX_SUCCESS_RATE_TO_NARROW)
                fraction = self._fractions[boundary] + STEP_FRACTION * direction
                self._fractions[boundary] = min(max(fraction, 0.0), 1.0)
                self._outcomes[boundary] = []

    def get_fractions(self) -> dict[Boundary, float]:
        """Return each boundary's position, from 0 at the nominal value to 1 at its limit."""
        return dict(self._fractions)

    def get_state(self) -> dict[str, Any]:
        return {"shares": self._fractions, "outcomes": self._outcomes}
