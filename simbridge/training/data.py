"""Demonstrations in memory, as the network takes and predicts them."""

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

MAX_OVERSHOOT_SHARE = 0.05  # The share of a range by which real values may pass its ends.


@dataclass(frozen=True)
class DataSource:
    dataset: Dataset
    is_real: bool
    renames: Mapping[str, str]  # From its keys to ours.
    stated_action_space: str | None = None

    def find_key(self, column: str) -> str:
        return next((own for own, ours in self.renames.items() if ours == column), column)

    def find_feature(self, column: str) -> Feature | None:
        renamed_away = (
            self.find_key(column) == column and column in self.renames and self.renames[column] != column
        )
        return None if renamed_away else self.dataset.features.get(self.find_key(column))

    @property
    def action_space(self) -> str | None:
        return (self.dataset.about or {}).get("action_space") or self.stated_action_space


def check_compatible(sources: Sequence[DataSource], env: Simulation, needs_rewards: bool) -> None:
    """With the observations, the action space and the rate of `env`."""
    found = [
        f"{each.dataset.folder}: {line}"
        for each in sources
        for line in _list_mismatches(each, env, needs_rewards)
    ]
    own_keys = {key for source in sources if source.is_real for key in source.dataset.features}
    renamed = {key for source in sources for key in source.renames}
    found += [f"--rename names {key}, which no real data set has." for key in sorted(renamed - own_keys)]
    if found:
        raise InputError("\n  ".join(["The data does not fit the policy that is to be trained.", *found]))


def _list_mismatches(source: DataSource, env: Simulation, needs_rewards: bool) -> Iterator[str]:
    dataset, rate, space = source.dataset, env.interface.control.rate, env.interface.control.space
    ours, sound = make_features(env, env.observations, lossless=False), set()
    if not any(dataset.lengths):
        yield "it has no frames."
    if abs(dataset.fps / rate - 1) > 0.01:
        yield f"its rate is {dataset.fps:g} Hz, and the policy's is {rate:g}. Use one --control-rate for all."
    needed = [
        *(get_dataset_column(name) for name in env.observations),
        ACTION_COLUMN,
        *[REWARD_COLUMN] * needs_rewards,
    ]
    used = {source.find_key(column) for column in needed}
    spare = ", ".join(key for key in dataset.features if key not in used and key.startswith("observation"))
    for column in dict.fromkeys(needed):
        feature, wanted = source.find_feature(column), ours[column]
        if feature is None and column != TOOL_POSE_COLUMN:  # That follows from the joints.
            yield f"it has no {column} (unused: {spare or 'nothing'}). {_advise_on_missing(source, column)}"
        elif feature is not None and not _is_compatible(column, feature, wanted):
            yield f"{source.find_key(column)} is {_describe_feature(feature)}, and the policy's is {_describe_feature(wanted)}."
        else:
            sound.add(column)
    if source.action_space not in (None, space):
        yield f"its actions are {source.action_space}, and the policy's are {space}. Use one --action-space."
        sound.discard(ACTION_COLUMN)
    action = source.find_feature(ACTION_COLUMN)
    if source.action_space is None and action is not None and action.names != env.actions.names:
        yield f"it does not say what its actions are. If they are {space}, give --real-action-space {space}."
    if dataset.about is None and any(dataset.lengths):
        yield from _list_value_mismatches(source, env, ours, sound)


def _advise_on_missing(source: DataSource, column: str) -> str:
    if source.is_real:
        return f"Give --rename ITS_KEY={column}, or change --observation."
    if column == get_dataset_column("state"):
        return "That is privileged, so collect it again with --observation state."
    return "Collect it again with that, or change --observation."


def _is_compatible(column: str, feature: Feature, wanted: Feature) -> bool:
    """Pictures and clouds may be of any size."""
    free = 2 if ".images." in column or ".depth." in column else 1 if column.endswith(".points") else 0
    same_shape = len(feature.shape) == len(wanted.shape) and feature.shape[free:] == wanted.shape[free:]
    return same_shape and feature.is_image == wanted.is_image


def _describe_feature(feature: Feature) -> str:
    names = f" ({', '.join(feature.names)})" if feature.names and len(feature.shape) == 1 else ""
    return f"{' x '.join(map(str, feature.shape))} {feature.dtype}{names}"


def _list_value_mismatches(
    source: DataSource, env: Simulation, ours: Mapping[str, Feature], sound: set[str]
) -> Iterator[str]:
    """Other units and another order show here."""
    kinematics = env.world.robot.kinematics
    gripper = env.actions.slices[GRIPPER]
    state_low = join_groups({ARM: kinematics.low, GRIPPER: [0.0]})
    state_high = join_groups({ARM: kinematics.high, GRIPPER: [1.0]})
    bounds = {STATE_COLUMN: (state_low, state_high), ACTION_COLUMN: (env.actions.low, env.actions.high)}
    for column in (each for each in bounds if each in sound):
        key, names, (low, high) = source.find_key(column), ours[column].names or (), bounds[column]
        own_names = source.dataset.features[key].names or ()
        if own_names != names and sorted(own_names) == sorted(names):
            yield f"{key} is in the order {', '.join(own_names)}. The policy's is {', '.join(names)}."
        values = np.concatenate([episode[key] for episode in source.dataset.episodes([key])])
        least, most, slack = values.min(axis=0), values.max(axis=0), MAX_OVERSHOOT_SHARE * (high - low)
        if len(outside := np.flatnonzero(~((least >= low - slack) & (most <= high + slack)))):
            i = outside[0]
            yield (
                f"in {key}, {names[i]} runs from {least[i]:.3g} to {most[i]:.3g}, and must stay within "
                f"{low[i]:.3g} to {high[i]:.3g}. {len(outside)} of its values are out of range. "
                "Convert them to the units in docs/simulation.md."
            )
        elif column == ACTION_COLUMN and least[gripper].min() == 0 and (top := most[gripper].max()) > 0:
            yield f"in {key}, the gripper runs from 0 to {top:.3g}. Make it -1 for open, +1 for closed."


# Beside the inputs: the chunk to predict, and which of it is within the episode.
MOVES_KEY, VALID_KEY = "moves", "valid"

Examples = dict[str, np.ndarray]


@dataclass(frozen=True)
class Demonstration:
    observations: Arrays
    actions: np.ndarray
    rewards: np.ndarray | None = None
    success: bool = False


def make_examples(spec: TrainedPolicySpec, episode: Demonstration) -> Examples:
    ahead = np.arange(len(episode.actions))[:, None] + np.arange(spec.chunk)
    moves = encode_actions(spec, episode.observations, episode.actions[ahead.clip(max=len(ahead) - 1)])
    return encode_observations(spec, episode.observations) | {MOVES_KEY: moves, VALID_KEY: ahead < len(ahead)}


def concatenate_examples(parts: Sequence[Examples]) -> Examples:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def read_examples(spec: TrainedPolicySpec, sources: Sequence[DataSource], kinematics: Kinematics) -> Examples:
    total, filled = sum(sum(source.dataset.lengths) for source in sources), 0
    found: Examples = {}
    for episode in read_demonstrations(spec, sources, kinematics):
        part = make_examples(spec, episode)
        found = found or _allocate_examples(total, part)
        for name, rows in part.items():
            found[name][filled : filled + len(rows)] = rows
        filled += len(episode.actions)
    return found


def read_demonstrations(
    spec: TrainedPolicySpec, sources: Sequence[DataSource], kinematics: Kinematics
) -> Iterator[Demonstration]:
    for source in sources:
        wanted = dict.fromkeys(
            [
                *map(get_dataset_column, spec.inputs),
                ACTION_COLUMN,
                *[REWARD_COLUMN, SUCCESS_COLUMN] * (not source.is_real),
            ]
        )
        keys = {column: source.find_key(column) for column in wanted if source.find_feature(column)}
        folder, episodes = source.dataset.folder, source.dataset.episodes(list(keys.values()))
        for number, own in enumerate(track(episodes, f"Reading {folder.name}", len(source.dataset.lengths))):
            columns = {column: own[key] for column, key in keys.items()}
            if bad := [
                keys[c] for c, rows in columns.items() if ".depth." not in c and not np.isfinite(rows).all()
            ]:
                raise InputError(
                    f"{folder}: {bad[0]} holds NaN or infinity in episode {number}. Mend or drop it."
                )
            if not len(columns[ACTION_COLUMN]):
                continue
            seen = columns_to_observations(columns, list(spec.inputs))
            if "tool_pose" not in seen:
                poses = np.array([kinematics.forward(joints)[0] for joints in seen["joint_positions"]])
                seen["tool_pose"] = np.hstack(pose_to_xyzw(poses))
            rewards = columns[REWARD_COLUMN][:, 0] if REWARD_COLUMN in columns else None
            yield Demonstration(
                seen, columns[ACTION_COLUMN], rewards, bool(np.any(columns.get(SUCCESS_COLUMN, False)))
            )


def _allocate_examples(total: int, like: Examples) -> Examples:
    needed, free = total * sum(rows[0].nbytes for rows in like.values()), psutil.virtual_memory().available
    if needed > 0.8 * free:
        raise InputError(
            f"The {total:,} frames need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
            "Give a smaller --image-size, fewer observations or fewer episodes."
        )
    return {name: np.empty((total, *rows.shape[1:]), rows.dtype) for name, rows in like.items()}
