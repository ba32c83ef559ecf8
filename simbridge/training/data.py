"""Check that data sets match the policy to be trained, and load them into memory as training examples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import pose_to_xyzw
from reconstruct.runtime.progress import track
from simbridge.datasets.columns import (
    ACTION_COLUMN,
    REWARD_COLUMN,
    STATE_COLUMN,
    SUCCESS_COLUMN,
    TOOL_POSE_COLUMN,
    columns_to_observations,
    get_dataset_column,
    make_features,
)
from simbridge.datasets.layout import Feature
from simbridge.datasets.reader import Dataset
from simbridge.envs.simulation import Simulation
from simbridge.policies.learned.features import Arrays, encode_actions, encode_observations
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.robots.control_modes import ARM, GRIPPER, join_groups
from simbridge.robots.kinematics import Kinematics

MAX_OVERSHOOT_SHARE = 0.05  # Real values may exceed their limits by this share of the range.

# Examples hold the network's inputs, the action chunk to predict, and a mask of its steps inside the episode.
MOVES_KEY, VALID_KEY = "moves", "valid"

Examples = dict[str, np.ndarray]


@dataclass(frozen=True)
class DataSource:
    """A data set to train on, with the user's column renames and action space for real-robot data."""

    dataset: Dataset
    is_real: bool
    renames: Mapping[str, str]  # Maps the data set's keys to simbridge's column names.
    stated_action_space: str | None = None

    def find_key(self, column: str) -> str:
        return next((key for key, renamed in self.renames.items() if renamed == column), column)

    def find_feature(self, column: str) -> Feature | None:
        key = self.find_key(column)
        renamed_away = key == column and self.renames.get(column, column) != column
        return None if renamed_away else self.dataset.features.get(key)

    @property
    def action_space(self) -> str | None:
        return (self.dataset.about or {}).get("action_space") or self.stated_action_space


def check_compatible(sources: Sequence[DataSource], env: Simulation, needs_rewards: bool) -> None:
    """Raise one `InputError` that lists every way in which the data differs from the interface of `env`."""
    problems = []
    for source in sources:
        problems += [f"{source.dataset.folder}: {m}" for m in _list_mismatches(source, env, needs_rewards)]
    real_keys = {key for source in sources if source.is_real for key in source.dataset.features}
    renamed = {key for source in sources for key in source.renames}
    problems += [f"--rename names {key}, which no real data set has." for key in sorted(renamed - real_keys)]
    if problems:
        raise InputError("\n  ".join(["The data does not fit the policy that is to be trained.", *problems]))


def _list_mismatches(source: DataSource, env: Simulation, needs_rewards: bool) -> Iterator[str]:
    dataset = source.dataset
    rate, space = env.interface.control.rate, env.interface.control.space
    expected_features = make_features(env, env.observations, lossless=False)
    valid_columns = set()
    if not any(dataset.lengths):
        yield "it has no frames."
    if abs(dataset.fps / rate - 1) > 0.01:
        yield f"its rate is {dataset.fps:g} Hz, and the policy's is {rate:g}. Use one --control-rate for all."
    needed = [*map(get_dataset_column, env.observations), ACTION_COLUMN]
    if needs_rewards:
        needed.append(REWARD_COLUMN)
    used = {source.find_key(column) for column in needed}
    unused = ", ".join(key for key in dataset.features if key not in used and key.startswith("observation"))
    for column in dict.fromkeys(needed):
        feature, expected = source.find_feature(column), expected_features[column]
        if feature is None and column != TOOL_POSE_COLUMN:  # Forward kinematics gives tool poses.
            yield f"it has no {column} (unused: {unused or 'nothing'}). {_advise_on_missing(source, column)}"
        elif feature is not None and not _is_compatible(column, feature, expected):
            actual = _describe_feature(feature)
            yield f"{source.find_key(column)} is {actual}, and the policy's is {_describe_feature(expected)}."
        else:
            valid_columns.add(column)
    if source.action_space not in (None, space):
        yield f"its actions are {source.action_space}, and the policy's are {space}. Use one --action-space."
        valid_columns.discard(ACTION_COLUMN)
    action = source.find_feature(ACTION_COLUMN)
    if source.action_space is None and action is not None and action.names != env.actions.names:
        yield f"it does not say what its actions are. If they are {space}, give --real-action-space {space}."
    if dataset.about is None and any(dataset.lengths):
        yield from _list_value_mismatches(source, env, expected_features, valid_columns)


def _advise_on_missing(source: DataSource, column: str) -> str:
    if source.is_real:
        return f"Give --rename ITS_KEY={column}, or change --observation."
    if column == get_dataset_column("state"):
        return "That is privileged, so collect it again with --observation state."
    return "Collect it again with that, or change --observation."


def _is_compatible(column: str, feature: Feature, expected: Feature) -> bool:
    """Return whether a feature has the expected type. Images and point clouds may have any size."""
    free = 2 if ".images." in column or ".depth." in column else 1 if column.endswith(".points") else 0
    same_shape = len(feature.shape) == len(expected.shape) and feature.shape[free:] == expected.shape[free:]
    return same_shape and feature.is_image == expected.is_image


def _describe_feature(feature: Feature) -> str:
    names = f" ({', '.join(feature.names)})" if feature.names and len(feature.shape) == 1 else ""
    return f"{' x '.join(map(str, feature.shape))} {feature.dtype}{names}"


def _list_value_mismatches(
    source: DataSource, env: Simulation, expected_features: Mapping[str, Feature], valid_columns: set[str]
) -> Iterator[str]:
    """Check the order and range of the state and action values, which reveals other units or conventions."""
    kinematics = env.world.robot.kinematics
    gripper = env.actions.slices[GRIPPER]
    state_low = join_groups({ARM: kinematics.low, GRIPPER: [0.0]})
    state_high = join_groups({ARM: kinematics.high, GRIPPER: [1.0]})
    bounds = {STATE_COLUMN: (state_low, state_high), ACTION_COLUMN: (env.actions.low, env.actions.high)}
    for column in (name for name in bounds if name in valid_columns):
        key = source.find_key(column)
        names = expected_features[column].names or ()
        low, high = bounds[column]
        own_names = source.dataset.features[key].names or ()
        if own_names != names and sorted(own_names) == sorted(names):
            yield f"{key} is in the order {', '.join(own_names)}. The policy's is {', '.join(names)}."
        values = np.concatenate([episode[key] for episode in source.dataset.episodes([key])])
        minima, maxima, slack = values.min(axis=0), values.max(axis=0), MAX_OVERSHOOT_SHARE * (high - low)
        outside = np.flatnonzero(~((minima >= low - slack) & (maxima <= high + slack)))
        if len(outside):
            i = outside[0]
            yield (
                f"in {key}, {names[i]} runs from {minima[i]:.3g} to {maxima[i]:.3g}, and must stay within "
                f"{low[i]:.3g} to {high[i]:.3g}. {len(outside)} of its values are out of range. "
                "Convert them to the units in docs/simulation.md."
            )
        elif column == ACTION_COLUMN and minima[gripper].min() == 0 and (top := maxima[gripper].max()) > 0:
            yield f"in {key}, the gripper runs from 0 to {top:.3g}. Make it -1 for open, +1 for closed."


@dataclass(frozen=True)
class Demonstration:
    observations: Arrays
    actions: np.ndarray
    rewards: np.ndarray | None = None
    success: bool = False


def make_examples(spec: TrainedPolicySpec, episode: Demonstration) -> Examples:
    chunk_steps = np.arange(len(episode.actions))[:, None] + np.arange(spec.chunk)
    chunks = episode.actions[chunk_steps.clip(max=len(chunk_steps) - 1)]
    moves = encode_actions(spec, episode.observations, chunks)
    is_valid = chunk_steps < len(chunk_steps)
    return encode_observations(spec, episode.observations) | {MOVES_KEY: moves, VALID_KEY: is_valid}


def concatenate_examples(parts: Sequence[Examples]) -> Examples:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def read_examples(spec: TrainedPolicySpec, sources: Sequence[DataSource], kinematics: Kinematics) -> Examples:
    total = sum(sum(source.dataset.lengths) for source in sources)
    filled = 0
    examples: Examples = {}
    for episode in read_demonstrations(spec, sources, kinematics):
        part = make_examples(spec, episode)
        examples = examples or _allocate_examples(total, part)
        for name, rows in part.items():
            examples[name][filled : filled + len(rows)] = rows
        filled += len(episode.actions)
    return examples


def read_demonstrations(
    spec: TrainedPolicySpec, sources: Sequence[DataSource], kinematics: Kinematics
) -> Iterator[Demonstration]:
    for source in sources:
        reward_columns = [] if source.is_real else [REWARD_COLUMN, SUCCESS_COLUMN]
        expected = [*map(get_dataset_column, spec.inputs), ACTION_COLUMN, *reward_columns]
        keys = {column: source.find_key(column) for column in expected if source.find_feature(column)}
        folder, episodes = source.dataset.folder, source.dataset.episodes(list(keys.values()))
        progress = track(episodes, f"Reading {folder.name}", len(source.dataset.lengths))
        for number, stored in enumerate(progress):
            columns = {column: stored[key] for column, key in keys.items()}
            for column, rows in columns.items():
                if ".depth." not in column and not np.isfinite(rows).all():
                    problem = f"{keys[column]} holds NaN or infinity in episode {number}"
                    raise InputError(f"{folder}: {problem}. Repair or drop it.")
            if not len(columns[ACTION_COLUMN]):
                continue
            observations = columns_to_observations(columns, list(spec.inputs))
            if "tool_pose" not in observations:
                poses = np.array([kinematics.forward(q)[0] for q in observations["joint_positions"]])
                observations["tool_pose"] = np.hstack(pose_to_xyzw(poses))
            rewards = columns[REWARD_COLUMN][:, 0] if REWARD_COLUMN in columns else None
            success = bool(np.any(columns.get(SUCCESS_COLUMN, False)))
            yield Demonstration(observations, columns[ACTION_COLUMN], rewards, success)


def _allocate_examples(total: int, like: Examples) -> Examples:
    needed = total * sum(rows[0].nbytes for rows in like.values())
    free = psutil.virtual_memory().available
    if needed > 0.8 * free:
        raise InputError(
            f"The {total:,} frames need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
            "Give a smaller --image-size, fewer observations or fewer episodes."
        )
    return {name: np.empty((total, *rows.shape[1:]), rows.dtype) for name, rows in like.items()}
