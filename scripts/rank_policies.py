"""Rank a policy of your own beside the built-in ones: python scripts/rank_policies.py SCENE [EPISODES]"""

import sys
from collections.abc import Mapping

import numpy as np

import simbridge
from simbridge.policies import ScriptedExpert


class Bulldozer:
    """An open-loop policy that pushes the target to the goal with the gripper closed."""

    observations = ("state",)

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        tool, goal, target = observation["tool_pose"][:3], observation["state"][:3], observation["state"][3:6]
        forward = (goal - target) * (1, 1, 0)
        forward /= np.linalg.norm(forward)
        behind, end = target - 0.09 * forward, goal - 0.04 * forward
        behind[2] = end[2] = goal[2] + 0.015
        corners = np.array([tool, (*behind[:2], tool[2]), behind, end])
        # The action chunk takes 40 steps per path segment, and then holds still. An action of 1 moves 3 cm.
        moves = np.repeat(np.diff(corners, axis=0) / (40 * 0.03), 40, axis=0)
        chunk = np.tile([0.0, 0, 0, 0, 0, 0, 1], (150, 1))
        chunk[: len(moves), :3] = moves
        return chunk


def main(folder: str, episodes: str = "20") -> None:
    scene = simbridge.load_scene(folder)
    results = simbridge.evaluate(
        scene,
        task="push",
        policies={
            "expert": "expert",
            "poor aim": ScriptedExpert(aim_error=0.01),
            "bulldozer": Bulldozer(),
            "random": "random",
        },
        episodes=int(episodes),
        horizon=10,  # In seconds. These policies finish quickly, so a longer horizon only delays failures.
    )
    print(results)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
