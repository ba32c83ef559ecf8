"""`collect`: demonstrations into a LeRobot data set, the same whatever the workers and interruptions."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import track
from simbridge.core.arguments import episode_count, image_size_as_json, whole_number
from simbridge.datasets.columns import ACTION, REWARD, SUCCESS, as_columns, features_of
from simbridge.datasets.provenance import check_verifiable, describe_versions
from simbridge.datasets.recording import Take, record
from simbridge.datasets.writer import DatasetWriter
from simbridge.envs.env import SceneEnv
from simbridge.envs.observations import visual
from simbridge.evaluation.notices import MIN_PROGRESSING_SHARE
from simbridge.policies.names import PolicyLike, name_of
from simbridge.rollout.episode import Purpose, episode_seed
from simbridge.rollout.pool import RolloutPool
from simbridge.rollout.settings import Setting

logger = logging.getLogger(__name__)

EPISODES_AT_ONCE = 8  # For each worker.
MOST_AT_ONCE = 64  # Their pictures may all have to wait in memory.
MOST_FAILURES = 50  # In a row.
FAILURES_BETWEEN_LINES = 10
MIN_SLOW_EPISODES = 3  # Fewer do not show that the horizon is too short.


@dataclass(frozen=True)
class Collection:
    policy: PolicyLike = "expert"
    seed: int = 0
    noise: float = 0.0
    keep_failures: bool = False
    lossless: bool = False

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, at_least=0)
        if not 0 <= self.noise <= 10:
            raise InputError(f"noise is {self.noise!r}. Give 0 to 10, where 1 is the tool's full speed.")


@dataclass(frozen=True)
class Harvest:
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
    how: Collection,
    workers: int | None,
    ray: bool = False,
    assume_unchanged: bool = False,
) -> Harvest:
    """Bring the data set in `folder` up to `episodes`, with the observations of `env`, which is closed.

    Raises:
        InputError: The folder holds episodes of another version of the scene, the task or the policy. Unless
            `assume_unchanged`, that includes a task or a policy whose version cannot be checked.
    """
    episodes, began = episode_count("episodes", episodes), time.perf_counter()
    policies, renders = {name_of(how.policy): how.policy}, bool(visual(env.observations))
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
        setting, stamps = Setting.from_env(env), {"policy": runner.fingerprint}
        about = setting.describe() | describe_versions(setting, stamps) | vars(how) | {"policy": runner.name}
        about |= {
            "action_space": env.interface.control.space,
            "image_size": image_size_as_json(env.interface.image_size),
        }
        features = features_of(env, env.observations, how.lossless)
        with DatasetWriter(
            folder, env.interface.control.rate, features, env.world.robot.entry.model, about
        ) as writer:
            before, first = len(writer.records), writer.records[-1]["attempt"] + 1 if writer.records else 0
            if before and not assume_unchanged:
                check_verifiable(folder, setting, stamps)
            if before >= episodes:
                return Harvest(before, 0, 0, 0.0)
            takes = _warn_of_causes(_takes(env, pool, how, first, episodes - before), env.horizon)
            kept = islice(_kept(takes, how), episodes - before)
            for attempt, take in track(kept, "Collecting episodes", episodes - before):
                facts = {"attempt": attempt, "seed": take.seed, "success": take.success}
                writer.add(_frames(take), env.instruction, facts | {"conditions": take.conditions})
    return Harvest(episodes, episodes - before, attempt + 1 - first, time.perf_counter() - began)


def _takes(
    env: SceneEnv, pool: RolloutPool, how: Collection, first: int, wanted: int
) -> Iterator[tuple[int, Take]]:
    """Without end, in the order of their attempts."""
    env_setup = pool.add_env(Setting.from_env(env).config)
    at_once = min(wanted, max(2 * pool.worker_count, min(EPISODES_AT_ONCE * pool.worker_count, MOST_AT_ONCE)))
    for start in count(first, at_once):
        seeds = (episode_seed(how.seed, start + i, Purpose.COLLECTING) for i in range(at_once))
        rollouts = (partial(record, seed, how.noise, env.interface, how.keep_failures) for seed in seeds)
        yield from enumerate(pool.run_in_order(env_setup, rollouts), start)


def _warn_of_causes(takes: Iterator[tuple[int, Take]], horizon: float) -> Iterator[tuple[int, Take]]:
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


def _kept(takes: Iterator[tuple[int, Take]], how: Collection) -> Iterator[tuple[int, Take]]:
    failures = 0
    for attempt, take in takes:
        if take.success or how.keep_failures:
            failures = 0
            yield attempt, take
        elif (failures := failures + 1) == MOST_FAILURES:
            raise InputError(
                f"The policy {name_of(how.policy)} failed {failures} episodes in a row. "
                "Choose another policy or target, narrow the ranges, or give --keep-failures."
            )
        elif failures % FAILURES_BETWEEN_LINES == 0:
            logger.info("The last %d episodes have failed, and are not kept.", failures)


def _frames(take: Take) -> dict[str, Any]:
    success = (np.arange(len(take.actions)) == len(take.actions) - 1) & take.success
    outcomes = {ACTION: take.actions, REWARD: take.rewards[:, None], SUCCESS: success[:, None]}
    return as_columns(take.observations) | outcomes
