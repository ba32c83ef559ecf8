"""The robots that are known by name: where their models come from, and their real setups.

The Panda is PyBullet's, and is defined in `model.py`. Every other one is imported into a scene like a user's
robot, so a stored scene does not depend on the packages that provide the models.
"""

from collections.abc import Callable
from math import pi
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reconstruct.physics.bundled_models import XARM_WITH_GRIPPER_URDF
from reconstruct.scene.urdf import Urdf, add_inertial, parse_urdf
from simbridge.robots.assembly import (
    add_shape,
    attach_part,
    locate_package_file,
    paint_shape,
    read_part,
    remove_children,
)
from simbridge.robots.model import DEFAULT_ROBOT

EXAMPLE_ROBOTS, AIRO_MODELS = "example-robot-data", "airo-models"
MODEL_PACKAGES = (EXAMPLE_ROBOTS, AIRO_MODELS, "pybullet")

BLACK, ALUMINUM, RUBBER = (0.14, 0.14, 0.15), (0.72, 0.73, 0.75), (0.24, 0.24, 0.25)

# The Robotiq 2F-85 sits on a coupling, and its closed fingertips are 174 mm from the arm's flange.
COUPLING_HEIGHT_M, COUPLING_RADIUS_M = 0.011, 0.0375
# Its URDF has under half of the real mass, which is 0.925 kg with the coupling. The housing gets the rest.
ROBOTIQ_HOUSING_KG = 0.75
ROBOTIQ_HOUSING_INERTIA_KG_M2 = (7.5e-4, 6.7e-4, 5.1e-4)
ROBOTIQ_PAD_KG = 0.0035
ROBOTIQ_JOINT_LIMIT_RAD = 0.82
# The pads are 85 mm apart at `open`, and touch at `closed`.
ROBOTIQ_GRIPPER = {"joint": "robotiq_finger_joint", "open": 0.0117, "closed": 0.8134, "speed": 0.075}

# The box around DROID's ZED Mini, in the frame of the Robotiq's housing.
ZED_CENTER_M, ZED_SIZE_M = (-0.08, 0.0, -0.009), (0.031, 0.125, 0.027)


class BuiltInRobot(NamedTuple):
    assemble: Callable[[], Urdf]
    config: dict[str, Any]  # The keys of a TOML description, except `urdf`.


def _locate_example_robot(name: str) -> Path:
    return locate_package_file(EXAMPLE_ROBOTS, f"cmeel.prefix/share/example-robot-data/robots/{name}")


def locate_panda_description() -> Path:
    return _locate_example_robot("panda_description/urdf/panda.urdf")


def _locate_airo_model(name: str) -> Path:
    return locate_package_file(AIRO_MODELS, f"airo_models/{name}")


def _assemble_robotiq() -> Urdf:
    """Return the 2F-85 on its coupling. Its fingers travel along the x axis of its base."""
    tree = read_part(_locate_airo_model("grippers/robotiq_2f_85/urdf/robotiq_2f_85.urdf"), "robotiq_")
    for name, link in tree.links.items():
        for visual in link.findall("visual"):
            paint_shape(visual, RUBBER if "pad" in name else ALUMINUM if "outer_knuckle" in name else BLACK)
        if "pad" in name:
            add_inertial(link, ROBOTIQ_PAD_KG, [0.0] * 3, np.diag([4e-7, 5e-7, 2e-7]).tolist())
    housing = tree.links["robotiq_base_link_inertia"]
    remove_children(housing, "inertial")
    add_inertial(housing, ROBOTIQ_HOUSING_KG, [0, 0, 0.03], np.diag(ROBOTIQ_HOUSING_INERTIA_KG_M2).tolist())
    coupling = {"radius": [COUPLING_RADIUS_M], "length": [COUPLING_HEIGHT_M]}
    paint_shape(add_shape(housing, "visual", "cylinder", (0, 0, -COUPLING_HEIGHT_M / 2), **coupling), BLACK)
    for origin in tree.document.iterfind("joint[@name='robotiq_base_link_to_base_link_inertia']/origin"):
        origin.set("rpy", f"0 0 {-pi / 2}")  # The file rounds this to 1.57.
    for limit in tree.document.iterfind(f"joint[@name='{ROBOTIQ_GRIPPER['joint']}']/limit"):
        limit.set("upper", str(ROBOTIQ_JOINT_LIMIT_RAD))  # At the file's limit, the pads are 1.5 mm apart.
    return parse_urdf(tree.document, tree.path)


def _assemble_droid() -> Urdf:
    arm = read_part(locate_panda_description(), without="panda_hand")
    hand = _assemble_robotiq()
    # The wrist camera collides but is not drawn, since it would cover a camera that is calibrated behind it.
    add_shape(hand.links["robotiq_base_link_inertia"], "collision", "box", ZED_CENTER_M, size=ZED_SIZE_M)
    return attach_part(arm, "panda_link8", hand, (0, 0, COUPLING_HEIGHT_M), (0, 0, pi / 2))


def _assemble_so101() -> Urdf:
    return read_part(_locate_example_robot("so_arm_description/urdf/so101.urdf"))


def _assemble_ur5e() -> Urdf:
    arm = read_part(_locate_airo_model("arms/ur5e/ur5e.urdf"))
    # The file's base collides as spheres that reach below the table.
    base = arm.links["base_link_inertia"]
    remove_children(base, "collision")
    add_shape(base, "collision", "cylinder", (0, 0, 0.0495), radius=[0.0755], length=[0.099])
    return attach_part(arm, "tool0", _assemble_robotiq(), (0, 0, COUPLING_HEIGHT_M))


def _assemble_xarm7() -> Urdf:
    arm = read_part(_locate_example_robot("xarm_description/urdf/xarm7.urdf"), base="link_base")
    hand = read_part(XARM_WITH_GRIPPER_URDF, base="xarm_gripper_base_link")
    for name in list(hand.links)[1:]:
        for visual in hand.links[name].findall("visual"):
            paint_shape(visual, BLACK)
    return attach_part(arm, "link_eef", hand)


DROID_HOME_RAD = [0.0, -pi / 5, 0.0, -4 * pi / 5, 0.0, 3 * pi / 5, 0.0]
DROID = {
    "tool_link": "panda_link8",
    "rest": [0.0, -0.3, 0.0, -2.3, 0.0, 2.0, 0.0],
    "home": DROID_HOME_RAD,
    "payload": 2.0,
    "gripper": {**ROBOTIQ_GRIPPER, "force": 40.0},  # DROID commands the lowest force setting.
    "native": {
        "robot_types": ["Franka", "droid", "franka", "panda"],
        "joint_names": [f"joint_{index}" for index in range(7)],
        "gripper": {"open": 0.0, "closed": 1.0},
        "action_space": "joint_position",
        "control_rate": 15.0,
        "cameras": {
            "fixed": ["exterior_1_left", "exterior_image_1_left"],
            "wrist": ["wrist_left", "wrist_image_left"],
        },
    },
    # The left eyes of a ZED 2 and a ZED Mini. The pose is typical of the data set's hand-eye calibrations.
    "fixed_camera": {"size": [320, 180], "fov_degrees": 101.0},
    "wrist_camera": {
        "size": [320, 180],
        "fov_degrees": 82.5,
        "position": [-0.076, 0.031, 0.014],
        "rpy": [-0.335, 0.0, -pi / 2],
    },
}

SO101_JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll")
SO101 = {
    "tool_link": "gripper_frame_link",
    "home": np.radians([0.0, -99.0, 90.0, 62.0, -90.0]).tolist(),  # Folded, as teleoperated episodes start.
    # The force is that of half the servo's stall torque, which is LeRobot's limit for the gripper.
    "gripper": {
        "joint": "gripper",
        "closed": -0.174533,
        "open": 1.74533,
        "max_grasp": 0.8,
        "home": -0.14,
        "force": 12.0,
    },
    "native": {
        "robot_types": ["so_follower", "so101_follower", "so100_follower", "so101", "so100"],
        "joint_names": [f"{name}.pos" for name in SO101_JOINTS],
        "unit": "degrees",
        "ranges": {"wrist_roll": [-pi, pi]},  # LeRobot calibrates this joint as a whole turn.
        "gripper": {"name": "gripper.pos", "open": 100.0, "closed": 0.0, "linear_in": "joint"},
        "action_space": "joint_position",
        "control_rate": 30.0,
        "cameras": {"fixed": ["front", "top", "side", "up", "overhead"], "wrist": ["wrist", "handeye"]},
    },
    # A webcam, and the camera module on the maker's wrist mount.
    "fixed_camera": {"size": [640, 480], "fov_degrees": 65.0},
    "wrist_camera": {
        "size": [640, 480],
        "fov_degrees": 77.0,
        "position": [-0.0079, 0.0552, -0.0531],
        "rpy": [-0.57, 0.0, pi],
    },
}

REALSENSE_D435 = {"size": [640, 480], "fov_degrees": 55.5}  # Its color camera.

UR5E = {
    "tool_link": "tool0",
    "home": [0.0, -pi / 2, pi / 2, -pi / 2, -pi / 2, 0.0],
    "payload": 4.0,
    "gripper": {**ROBOTIQ_GRIPPER, "force": 40.0},
    "fixed_camera": REALSENSE_D435,
}

XARM7 = {
    "tool_link": "link_eef",
    "home": [0.0, -0.4, 0.0, 0.9, 0.0, 1.3, 0.0],
    "payload": 2.7,
    "gripper": {"joint": "drive_joint", "open": 0.0, "closed": 0.85, "force": 30.0},
    "fixed_camera": REALSENSE_D435,
    # On UFACTORY's camera stand.
    "wrist_camera": {**REALSENSE_D435, "position": [0.0675, -0.0325, 0.0237], "rpy": [0.0, 0.0, pi / 2]},
}

PACKAGED_ROBOTS = {
    "droid": BuiltInRobot(_assemble_droid, DROID),
    "so101": BuiltInRobot(_assemble_so101, SO101),
    "ur5e": BuiltInRobot(_assemble_ur5e, UR5E),
    "xarm7": BuiltInRobot(_assemble_xarm7, XARM7),
}
BUILT_IN_ROBOTS = (DEFAULT_ROBOT, *PACKAGED_ROBOTS)
