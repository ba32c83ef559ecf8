"""The robots that can stand in a scene.

A tool frame lies between the fingertips. Its z axis points out of the hand, and the fingers close along y.
"""

from dataclasses import dataclass
from pathlib import Path

import pybullet_data

from reconstruct.errors import unknown_name


@dataclass(frozen=True)
class Gripper:
    """A parallel gripper whose two fingers slide."""

    joints: tuple[str, str]
    max_opening: float
    speed: float  # Of each finger.
    force: float  # Of each finger.
    finger_width: float  # Along x.
    finger_thickness: float  # Along y, where it is thickest.
    finger_length: float  # From the tip to the palm.
    tip: float  # How far the fingertips reach beyond the tool frame.
    palm_size: tuple[float, float]  # Along x and y.


@dataclass(frozen=True)
class RobotModel:
    urdf: Path
    tool_link: str
    gripper: Gripper
    rest_joints: tuple[float, ...]  # Elbow up and the tool pointing down, clear of the joint limits.
    base_radius: float
    reach: tuple[float, float]  # The distances from the base's axis at which the tool works pointing down.
    payload: float
    wrist_camera_position: tuple[float, float, float]  # In the tool frame.


PANDA = RobotModel(
    urdf=Path(pybullet_data.getDataPath()) / "franka_panda" / "panda.urdf",
    tool_link="panda_grasptarget",
    gripper=Gripper(
        joints=("panda_finger_joint1", "panda_finger_joint2"),
        max_opening=0.08,
        speed=0.1,
        force=35.0,
        finger_width=0.021,
        finger_thickness=0.026,
        finger_length=0.046,
        tip=0.0072,
        palm_size=(0.064, 0.208),
    ),
    rest_joints=(0.0, -0.3, 0.0, -2.3, 0.0, 2.0, 0.785),
    base_radius=0.16,
    reach=(0.3, 0.75),
    payload=3.0,
    wrist_camera_position=(0.072, 0.0, -0.064),
)

ROBOTS = {"panda": PANDA}
DEFAULT_ROBOT = "panda"


def robot_model(name: str) -> RobotModel:
    if name not in ROBOTS:
        raise unknown_name("robot", name, ROBOTS)
    return ROBOTS[name]
