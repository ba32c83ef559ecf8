"""Map the environment's observations to the columns of a LeRobot data set, and back."""

from collections.abc import Mapping, Sequence

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.datasets.layout import Feature
from simbridge.envs.simulation import Simulation
from simbridge.robots.control_modes import ARM, GRIPPER, GRIPPER_NAMES, join_groups, split_groups
from simbridge.sim.actions import POSE_NAMES

STATE_COLUMN = "observation.state"
ACTION_COLUMN = "action"
REWARD_COLUMN = "next.reward"
SUCCESS_COLUMN = "next.success"
TOOL_POSE_COLUMN = "observation.tool_pose"
JOINT_VELOCITIES_COLUMN = "observation.joint_velocities"

# The joints and the gripper share the state column, as they do on LeRobot's own robots.
_COLUMNS = {
    "joint_positions": STATE_COLUMN,
    "gripper": STATE_COLUMN,
    "tool_pose": TOOL_POSE_COLUMN,
    "joint_velocities": JOINT_VELOCITIES_COLUMN,
    "state": "observation.environment_state",
    "points": "observation.points",
}
_CAMERA_COLUMN_PREFIXES = {"rgb": "observation.images", "depth": "observation.depth"}


def get_dataset_column(observation: str) -> str:
    """Return the column that stores an observation, or raise `InputError` if there is none."""
    kind, _, camera = observation.partition("_")
    if observation not in _COLUMNS and kind not in _CAMERA_COLUMN_PREFIXES:
        raise InputError(
            f"A data set cannot store {observation}. Leave it out, or record it yourself from `make_env`."
        )
    return _COLUMNS.get(observation) or f"{_CAMERA_COLUMN_PREFIXES[kind]}.{camera}"


def make_features(env: Simulation, observations: Sequence[str], lossless: bool) -> dict[str, Feature]:
    """Return the LeRobot feature of each column in a data set of these observations."""
    joints, actions = (*env.world.robot.kinematics.names, *GRIPPER_NAMES), env.actions.names
    features = {
        STATE_COLUMN: Feature("float32", (len(joints),), joints),
        TOOL_POSE_COLUMN: Feature("float32", (len(POSE_NAMES),), POSE_NAMES),
    }
    for name in observations:
        dtype = "float32" if not name.startswith("rgb_") else "image" if lossless else "video"
        names = tuple(env.world.robot.kinematics.names) if name == "joint_velocities" else None
        features.setdefault(get_dataset_column(name), Feature(dtype, env.observer.spaces[name].shape, names))
    return features | {
        ACTION_COLUMN: Feature("float32", (len(actions),), actions),
        REWARD_COLUMN: Feature("float32", (1,)),
        SUCCESS_COLUMN: Feature("bool", (1,)),
    }


def observations_to_columns(observations: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    state = join_groups({ARM: observations["joint_positions"], GRIPPER: observations["gripper"]})
    return {get_dataset_column(name): rows for name, rows in observations.items()} | {STATE_COLUMN: state}


def columns_to_observations(columns: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the joint positions, the gripper state, and each observation in `names` that has a column."""
    keys = {name: get_dataset_column(name) for name in names}
    observations = {name: columns[key] for name, key in keys.items() if key in columns}
    state = split_groups(columns[STATE_COLUMN])
    return observations | {"joint_positions": state[ARM], "gripper": state[GRIPPER]}
