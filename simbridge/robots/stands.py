"""The stand under a robot that was placed beside the scanned table."""

import numpy as np

from reconstruct.core.transforms import rigid
from reconstruct.scene.manifest import Physical, Robot, Support
from simbridge.robots.model import RobotModel

NAME = "robot_stand"
CORNERS = 12
FRICTION, RESTITUTION = 0.8, 0.1


def make_stand(robot: Robot, model: RobotModel) -> Support | None:
    """Return a column as wide as the robot's foot, or None if the robot needs none."""
    if robot.stand_height_m is None:
        return None
    angles = np.linspace(0, 2 * np.pi, CORNERS, endpoint=False)
    top = np.array(robot.scene_from_base) @ rigid(translation=(0, 0, model.foot_height))
    return Support(
        name=NAME,
        scene_from_support=top.tolist(),
        size=[2 * model.base_radius, 2 * model.base_radius, robot.stand_height_m],
        outline=(model.base_radius * np.column_stack([np.cos(angles), np.sin(angles)])).tolist(),
        friction=Physical[float](value=FRICTION),
        restitution=Physical[float](value=RESTITUTION),
    )
