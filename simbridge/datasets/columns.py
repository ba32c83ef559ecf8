"""Our observations as the columns of a LeRobot data set."""

from collections.abc import Mapping, Sequence

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.datasets.features import Feature
from simbridge.envs.simulation import Simulation
from simbridge.robots.control_modes import ARM, GRIPPER, GRIPPER_NAMES, join_groups, split_groups
from simbridge.sim.actions import POSE_NAMES

STATE, ACTION, REWARD, SUCCESS = "observation.state", "action", "next.reward", "next.success"
TOOL_POSE = "observation.tool_pose"
JOINT_VELOCITIES = "observation.joint_velocities"

# The joints and the gripper share `STATE`, as they do on LeRobot's own robots.
_WHOLE = {
    "joint_positions": STATE,
    "gripper": STATE,
    "tool_pose": TOOL_POSE,
    "joint_velocities": JOINT_VELOCITIES,
    "state": "observation.environment_state",
    "points": "observation.points",
}
_BY_CAMERA = {"rgb": "observation.images", "depth": "observation.depth"}


def column_of(observation: str) -> str:
    """Return the column that stores an observation, or raise `InputError` if there is none."""
    kind, _, camera = observation.partition("_")
    if observation not in _WHOLE and kind not in _BY_CAMERA:
        raise InputError(
            f"A data set cannot store {observation}. Leave it out, or record it yourself from `make_env`."
        )
    return _WHOLE.get(observation) or f"{_BY_CAMERA[kind]}.{camera}"


def features_of(env: Simulation, observations: Sequence[str], lossless: bool) -> dict[str, Feature]:
    joints, actions = (*env.world.robot.kinematics.names, *GRIPPER_NAMES), env.actions.names
    features = {
        STATE: Feature("float32", (len(joints),), joints),
        TOOL_POSE: Feature("float32", (len(POSE_NAMES),), POSE_NAMES),
    }
    for name in observations:
        dtype = "float32" if not name.startswith("rgb_") else "image" if lossless else "video"
        names = tuple(env.world.robot.kinematics.names) if name == "joint_velocities" else None
        features.setdefault(column_of(name), Feature(dtype, env.observer.spaces[name].shape, names))
    return features | {
        ACTION: Feature("float32", (len(actions),), actions),
        REWARD: Feature("float32", (1,)),
        SUCCESS: Feature("bool", (1,)),
    }


def as_columns(seen: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    state = join_groups({ARM: seen["joint_positions"], GRIPPER: seen["gripper"]})
    return {column_of(name): rows for name, rows in seen.items()} | {STATE: state}


def as_observations(columns: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Those of `names` that `columns` has."""
    seen = {name: columns[column_of(name)] for name in names if column_of(name) in columns}
    state = split_groups(columns[STATE])
    return seen | {"joint_positions": state[ARM], "gripper": state[GRIPPER]}
