"""Demonstrations in memory, as the network takes and predicts them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import psutil

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import to_xyzw
from reconstruct.runtime.progress import track
from simbridge.datasets.columns import ACTION, REWARD, SUCCESS, as_observations, column_of
from simbridge.policies.learned.inputs import Arrays, prepared
from simbridge.policies.learned.outputs import as_moves
from simbridge.policies.learned.spec import Spec
from simbridge.robots.kinematics import Kinematics
from simbridge.training.mismatches import Source

# Beside the inputs: the chunk to predict, and which of it is within the episode.
MOVES, VALID = "moves", "valid"

Examples = dict[str, np.ndarray]


@dataclass(frozen=True)
class Demonstration:
    observations: Arrays
    actions: np.ndarray
    rewards: np.ndarray | None = None
    success: bool = False


def examples_of(spec: Spec, episode: Demonstration) -> Examples:
    ahead = np.arange(len(episode.actions))[:, None] + np.arange(spec.chunk)
    moves = as_moves(spec, episode.observations, episode.actions[ahead.clip(max=len(ahead) - 1)])
    return prepared(spec, episode.observations) | {MOVES: moves, VALID: ahead < len(ahead)}


def joined(parts: Sequence[Examples]) -> Examples:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def read_examples(spec: Spec, sources: Sequence[Source], kinematics: Kinematics) -> Examples:
    total, filled = sum(sum(source.dataset.lengths) for source in sources), 0
    found: Examples = {}
    for episode in demonstrations(spec, sources, kinematics):
        part = examples_of(spec, episode)
        found = found or _room_for(total, part)
        for name, rows in part.items():
            found[name][filled : filled + len(rows)] = rows
        filled += len(episode.actions)
    return found


def demonstrations(spec: Spec, sources: Sequence[Source], kinematics: Kinematics) -> Iterator[Demonstration]:
    for source in sources:
        wanted = dict.fromkeys(
            [*map(column_of, spec.inputs), ACTION, *[REWARD, SUCCESS] * (not source.is_real)]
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
            if not len(columns[ACTION]):
                continue
            seen = as_observations(columns, list(spec.inputs))
            if "tool_pose" not in seen:
                poses = np.array([kinematics.forward(joints)[0] for joints in seen["joint_positions"]])
                seen["tool_pose"] = np.hstack(to_xyzw(poses))
            rewards = columns[REWARD][:, 0] if REWARD in columns else None
            yield Demonstration(seen, columns[ACTION], rewards, bool(np.any(columns.get(SUCCESS, False))))


def _room_for(total: int, like: Examples) -> Examples:
    needed, free = total * sum(rows[0].nbytes for rows in like.values()), psutil.virtual_memory().available
    if needed > 0.8 * free:
        raise InputError(
            f"The {total:,} frames need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
            "Give a smaller --image-size, fewer observations or fewer episodes."
        )
    return {name: np.empty((total, *rows.shape[1:]), rows.dtype) for name, rows in like.items()}
