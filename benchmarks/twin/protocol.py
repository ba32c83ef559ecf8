"""The design of the blind twin test, which was fixed before its workspace was first scanned.

The task is `lift`. Four scripted policies and four camera policies run from the same initial states in
simbridge and in the stand-in. The three aims are judged on the measured values, and not on their intervals:

1. Pearson's r over the eight policies' success rates is at least `MIN_PEARSON`.
2. MMRV over the same rates is at most `MAX_MMRV`.
3. The two success rates of the policy `fixed` differ by at most `MAX_GAP_POINTS`. If both rates are below
   `MIN_INFORMATIVE_RATE`, the policy has failed on both sides, and the aim counts as not shown.

No policy or episode is excluded, and nothing is run again. If simbridge refuses a step that a user could do
without, the test goes on and reports the refusal. Develop against `REHEARSAL`. After any change that was made
because of `BLIND`'s results, only a new seed is blind.
"""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.twin import controllers

MIN_PEARSON, MAX_MMRV, MAX_GAP_POINTS, MIN_INFORMATIVE_RATE = 0.95, 0.03, 10.0, 0.2

HORIZON_S = 12  # Demonstrations at a human pace take about half as long.
RENDER_SIZE_PX = 96
# A camera policy executes a quarter of its action chunk, so it looks every 0.3 s.
CONTROL_RATE_HZ, ACTION_CHUNK = 10, 12


class Training(NamedTuple):
    cameras: tuple[str, ...]
    image_size: int
    steps: int


FIXED_CAMERA_POLICY = "fixed"
CAMERA_POLICIES = {
    FIXED_CAMERA_POLICY: Training(("fixed",), 96, 2500),
    "wrist": Training(("wrist",), 64, 1200),
    "both": Training(("fixed", "wrist"), 64, 1600),
    "brief": Training(("fixed", "wrist"), 64, 400),
}
SCRIPTED_POLICIES = {
    name: f"{controllers.__name__}:{name}" for name in ("precise", "loose", "rough", "erratic")
}


@dataclass(frozen=True)
class Protocol:
    """The seed and the sizes of a run.

    Attributes:
        seed: Determines the workspace, the demonstrations, the policies' weights and the initial states.
        training_share: The fraction of each policy's training steps that is run.
        episodes: The episodes of each policy on each side, except for the policy `fixed`.
        fixed_camera_episodes: The episodes of the policy `fixed`, whose two rates are an aim of their own.
    """

    seed: int
    quality: str
    demonstrations: int
    training_share: float
    episodes: int
    fixed_camera_episodes: int

    def count_episodes(self, policy: str) -> int:
        return self.fixed_camera_episodes if policy == FIXED_CAMERA_POLICY else self.episodes


BLIND = Protocol(
    seed=731_905,
    quality="standard",
    demonstrations=120,
    training_share=1,
    episodes=100,
    fixed_camera_episodes=200,
)
REHEARSAL = Protocol(
    seed=1, quality="draft", demonstrations=2, training_share=0.005, episodes=1, fixed_camera_episodes=2
)
