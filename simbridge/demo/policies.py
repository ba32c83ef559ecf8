"""The policies that the demo ranks. None is trained: each has a fault of a set size, or none."""

from typing import NamedTuple

from simbridge.policies import ScriptedExpert
from simbridge.policies.names import PolicyLike


class Contestant(NamedTuple):
    policy: PolicyLike
    description: str


def _misjudging(aim_error: float) -> Contestant:
    return Contestant(
        ScriptedExpert(aim_error=aim_error),
        f"The expert, misjudging where the object is by {1000 * aim_error:g} mm (standard deviation).",
    )


CONTESTANTS = {
    "expert": Contestant("expert", "The task's scripted policy, which is told where the object is."),
    "slightly-off": _misjudging(0.01),
    "far-off": _misjudging(0.04),
    "random": Contestant("random", "Draws every action at random."),
}
