"""The columns that identify an episode's start, in `episodes.csv` and in the sheet of real trials."""

from typing import Any

import numpy as np

from reconstruct.core.transforms import transform_points
from simbridge.core.poses import compute_heading
from simbridge.envs.simulation import Simulation

INITIAL_STATE_COLUMNS = (
    "instruction",
    "seconds",
    "target_xyz_m",
    "target_yaw_rad",
    "goal_xyz_m",
    "joints_rad",
)


def describe_initial_state(env: Simulation) -> dict[str, Any]:
    """Return the `INITIAL_STATE_COLUMNS` of an environment just reset. Positions are in the robot's base frame."""
    base_from_scene, start = env.world.robot.base_from_scene, env.start
    facts: dict[str, Any] = {"instruction": env.instruction, "seconds": env.horizon}
    if env.context.target is not None:
        pose = base_from_scene @ env.context.target.pose()
        facts["target_xyz_m"] = _format_vector(pose[:3, 3])
        facts["target_yaw_rad"] = round(float(compute_heading(pose[:3, 0])), 3)
    facts["goal_xyz_m"] = _format_vector(transform_points(base_from_scene, start.goal))
    return facts | {"joints_rad": _format_vector(start.joints)}


def _format_vector(values: np.ndarray) -> str:
    return "[" + ", ".join(f"{value:.3f}" for value in values) + "]"
