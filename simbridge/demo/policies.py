"""The policies that the demo ranks. None is trained: each has a fault of a set size, or none."""

from typing import NamedTuple

from simbridge.policies import ScriptedExpert
from simbridge.policies.names import PolicyLike


class DemoPolicy(NamedTuple):
    policy: PolicyLike
    description: str


def _make_noisy_expert(aim_error: float) -> DemoPolicy:
    return DemoPolicy(
        ScriptedExpert(aim_error=aim_error),
        f"The expert, misjudging where the object is by {1000 * aim_error:g} mm (standard deviation).",
    )


DEMO_POLICIES = {
    "expert": DemoPolicy("expert", "The task's scripted policy, which is told where the object is."),
    "slightly-off": _make_noisy_expert(0.01),
    "far-off": _make_noisy_expert(0.04),
    "random": DemoPolicy("random", "Draws every action at random."),
}
