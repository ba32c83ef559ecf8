"""What the run asks of every method."""

from typing import Any, Protocol

from simbridge.policies.learned.network import PolicyNetwork


class Learner(Protocol):
    step: int
    keeps_best: bool  # Whether the result is the best that was evaluated. Otherwise it is the last.

    def advance(self, until: int) -> dict[str, float]:
        """Train up to a step, or a little past it, and give figures for the curves."""

    def network(self) -> PolicyNetwork:
        """As it stands."""

    def state(self) -> dict[str, Any]:
        """Dicts and lists of tensors, arrays and plain values."""

    def restore(self, state: dict[str, Any]) -> None: ...
