"""`collect`: demonstrations into a LeRobot data set, the same whatever the workers and interruptions."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.runtime.hashing import hash_file, hash_value
from reconstruct.runtime.progress import track
from reconstruct.scene.reader import MANIFEST_NAME, list_scene_files
from simbridge.core.arguments import check_episode_count, check_integer, image_size_as_json
from simbridge.datasets.columns import (
    ACTION_COLUMN,
    REWARD_COLUMN,
    SUCCESS_COLUMN,
    make_features,
    observations_to_columns,
)
from simbridge.datasets.recording import RecordedEpisode, record_episode
from simbridge.datasets.writer import DatasetWriter
from simbridge.envs.env import SceneEnv
from simbridge.envs.observations import select_visual_names
from simbridge.evaluation.results import MIN_PROGRESSING_SHARE
from simbridge.policies.names import PolicyLike, get_policy_name
from simbridge.policies.protocol import Fingerprint
from simbridge.rollout.env_spec import EnvSpec
from simbridge.rollout.episode import SeedPurpose, derive_episode_seed
from simbridge.rollout.pool import RolloutPool


def describe_versions(setting: EnvSpec, policies: Mapping[str, Fingerprint]) -> dict[str, str]:
    """Return digests of the scene with all of its files, of the task, and of each policy.

    Args:
        setting: The scene and the task.
        policies: The stamp of each policy, by its role, such as "policy" or "teacher".
    """
    config = setting.config
    names = list_scene_files(config.folder, config.manifest)
    files = [hash_file(config.folder / name) for name in sorted(names) if name != MANIFEST_NAME]
    stamps = {"task": setting.task_fingerprint, **policies}
    digests = {f"{role}_digest": stamp.digest for role, stamp in stamps.items()}
    return {"scene_digest": hash_value([config.manifest_json, files]), **digests}


def check_verifiable(folder: Path, setting: EnvSpec, policies: Mapping[str, Fingerprint]) -> None:
    """Refuse to add to earlier work in `folder` if equal digests do not prove that nothing has changed.

    Raises:
        InputError: The task or a policy is a server, or Python code that may load other files.
    """
    stamps = {"task": setting.task_fingerprint, **policies}
    if unknown := [f"the {role}" for role, stamp in stamps.items() if not stamp.is_complete]:
        raise InputError(
            f"{folder} holds earlier work, and {' and '.join(unknown)} may have changed since: what a server "
            "or Python code loads cannot be checked. Give --assume-unchanged to go on, or a new folder."
        )


logger = logging.getLogger(__name__)

QUEUED_EPISODES_PER_WORKER = 8  # For each worker.
MAX_QUEUED_EPISODES = 64  # Their pictures may all have to wait in memory.
MAX_CONSECUTIVE_FAILURES = 50  # In a row.
FAILURES_PER_LOG_LINE = 10
MIN_SLOW_EPISODES = 3  # Fewer do not show that the horizon is too short.


@dataclass(frozen=True)
class CollectionConfig:
    policy: PolicyLike = "expert"
    seed: int = 0
    noise: float = 0.0
    keep_failures: bool = False
    lossless: bool = False

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, at_least=0)
        if not 0 <= self.noise <= 10:
            raise InputError(f"noise is {self.noise!r}. Give 0 to 10, where 1 is the tool's full speed.")


@dataclass(frozen=True)
class CollectionResult:
    episodes: int  # In the data set.
    added: int
    tried: int
    seconds: float

    def __str__(self) -> str:
        if not self.added:
            return f"It already has {self.episodes} episodes."
        return (
            f"It has {self.episodes} episodes. {self.added} were added, of {self.tried} played, in "
            f"{self.seconds:.0f} s: {3600 * self.added / self.seconds:,.0f} episodes an hour."
        )


def collect(
    env: SceneEnv,
    folder: Path,
    episodes: int,
    how: CollectionConfig,
    workers: int | None,
    ray: bool = False,
    assume_unchanged: bool = False,
) -> CollectionResult:
    """Bring the data set in `folder` up to `episodes`, with the observations of `env`, which is closed.

    Raises:
        InputError: The folder holds episodes of another version of the scene, the task or the policy. Unless
            `assume_unchanged`, that includes a task or a policy whose version cannot be checked.
    """
    episodes, began = check_episode_count("episodes", episodes), time.perf_counter()
    policies, renders = {get_policy_name(how.policy): how.policy}, bool(select_visual_names(env.observations))
    with (
        closing(env),
        closing(
            RolloutPool(
                policies, workers, env.interface.control, ray=ray, max_workers=episodes, renders=renders
            )
        ) as pool,
    ):
        (runner,) = pool.runners.values()
        runner.check_observations(env)
        env.set_interface(replace(env.interface, control=runner.interface.control))
        setting, stamps = EnvSpec.from_env(env), {"policy": runner.fingerprint}
        about = setting.describe() | describe_versions(setting, stamps) | vars(how) | {"policy": runner.name}
        about |= {
            "action_space": env.interface.control.space,
            "image_size": image_size_as_json(env.interface.image_size),
        }
        features = make_features(env, env.observations, how.lossless)
        with DatasetWriter(
            folder, env.interface.control.rate, features, env.world.robot.entry.model, about
        ) as writer:
            before, first = len(writer.records), writer.records[-1]["attempt"] + 1 if writer.records else 0
            if before and not assume_unchanged:
                check_verifiable(folder, setting, stamps)
            if before >= episodes:
                return CollectionResult(before, 0, 0, 0.0)
            takes = _warn_of_failure_causes(
                _record_episodes(env, pool, how, first, episodes - before), env.horizon
            )
            kept = islice(_filter_failures(takes, how), episodes - before)
            for attempt, take in track(kept, "Collecting episodes", episodes - before):
                facts = {"attempt": attempt, "seed": take.seed, "success": take.success}
                writer.add(
                    _make_frame_columns(take), env.instruction, facts | {"conditions": take.conditions}
                )
    return CollectionResult(episodes, episodes - before, attempt + 1 - first, time.perf_counter() - began)


def _record_episodes(
    env: SceneEnv, pool: RolloutPool, how: CollectionConfig, first: int, wanted: int
) -> Iterator[tuple[int, RecordedEpisode]]:
    """Without end, in the order of their attempts."""
    env_setup = pool.add_env(EnvSpec.from_env(env).config)
    at_once = min(
        wanted,
        max(2 * pool.worker_count, min(QUEUED_EPISODES_PER_WORKER * pool.worker_count, MAX_QUEUED_EPISODES)),
    )
    for start in count(first, at_once):
        seeds = (derive_episode_seed(how.seed, start + i, SeedPurpose.COLLECTING) for i in range(at_once))
        rollouts = (
            partial(record_episode, seed, how.noise, env.interface, how.keep_failures) for seed in seeds
        )
        yield from enumerate(pool.run_in_order(env_setup, rollouts), start)


def _warn_of_failure_causes(
    takes: Iterator[tuple[int, RecordedEpisode]], horizon: float
) -> Iterator[tuple[int, RecordedEpisode]]:
    """Pass `takes` on, and warn once each of clipped actions and of a horizon that is too short."""
    slow, has_warned_of_excess, has_warned_of_horizon = 0, False, False
    for played, (attempt, take) in enumerate(takes, start=1):
        if take.excess and not has_warned_of_excess:
            has_warned_of_excess = True
            logger.warning("The policy's actions are far outside their bounds: %s", take.excess)
        slow += take.still_progressing
        if slow >= max(MIN_SLOW_EPISODES, MIN_PROGRESSING_SHARE * played) and not has_warned_of_horizon:
            has_warned_of_horizon = True
            logger.warning(
                "%d of %d episodes timed out at %g s while still making progress. Raise --horizon.",
                slow,
                played,
                horizon,
            )
        yield attempt, take


def _filter_failures(
    takes: Iterator[tuple[int, RecordedEpisode]], how: CollectionConfig
) -> Iterator[tuple[int, RecordedEpisode]]:
    failures = 0
    for attempt, take in takes:
        if take.success or how.keep_failures:
            failures = 0
            yield attempt, take
        elif (failures := failures + 1) == MAX_CONSECUTIVE_FAILURES:
            raise InputError(
                f"The policy {get_policy_name(how.policy)} failed {failures} episodes in a row. "
                "Choose another policy or target, narrow the ranges, or give --keep-failures."
            )
        elif failures % FAILURES_PER_LOG_LINE == 0:
            logger.info("The last %d episodes have failed, and are not kept.", failures)


def _make_frame_columns(take: RecordedEpisode) -> dict[str, Any]:
    success = (np.arange(len(take.actions)) == len(take.actions) - 1) & take.success
    outcomes = {
        ACTION_COLUMN: take.actions,
        REWARD_COLUMN: take.rewards[:, None],
        SUCCESS_COLUMN: success[:, None],
    }
    return observations_to_columns(take.observations) | outcomes
