"""Demonstrations in memory, as the network takes and predicts them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import pose_to_xyzw
from reconstruct.runtime.progress import track
from simbridge.datasets.columns import (
    ACTION_COLUMN,
    REWARD_COLUMN,
    SUCCESS_COLUMN,
    columns_to_observations,
    get_dataset_column,
)
from simbridge.policies.learned.inputs import Arrays, encode_observations
from simbridge.policies.learned.outputs import encode_actions
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.robots.kinematics import Kinematics
from simbridge.training.mismatches import DataSource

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
