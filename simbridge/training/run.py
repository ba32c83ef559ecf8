"""`train`: the loop around a learner, with its evaluations, curves and checkpoints."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reconstruct.runtime.hashing import hash_value
from reconstruct.runtime.progress import report_if_slow, track
from simbridge.core.arguments import MAX_WORKERS, check_integer
from simbridge.datasets.collecting import check_verifiable, describe_versions
from simbridge.envs.env import SceneEnv
from simbridge.evaluation.results import explain_scores
from simbridge.policies.learned.policy import TrainedPolicy, write_policy
from simbridge.policies.runner import PolicyRunner
from simbridge.randomization.adr import ADR
from simbridge.rollout.env_spec import EnvSpec
from simbridge.rollout.episode import SeedPurpose, Trial, derive_episode_seed
from simbridge.rollout.rollout import run_rollout
from simbridge.training.checkpoints import CHECKPOINT_FILE, lock_run_folder, read_checkpoint, write_checkpoint
from simbridge.training.config import TrainingConfig
from simbridge.training.curves import CurveRow, write_curves
from simbridge.training.setup import Learner, TrainingSetup, make_learner, prepare_training

logger = logging.getLogger(__name__)

CURVE_POINTS = 60  # Each gives a row of the curves.
CHECKPOINT_INTERVAL_S = 60.0


@dataclass(frozen=True)
class TrainingResult:
    step: int  # At which the stored policy was taken.
    success: float | None
    episodes: int
    horizon: float
    seconds: float

    def __str__(self) -> str:
        summary = f"Trained for {self.seconds:.0f} s. The policy is that of step {self.step:,}."
        if self.success is None:
            return summary
        episodes = f"{self.episodes} episodes of up to {self.horizon:g} s"
        return f"{summary} It succeeded in {self.success:.0%} of {episodes}."


def train(
    env: SceneEnv,
    folder: Path,
    plan: TrainingConfig,
    workers: int,
    device: torch.device,
    assume_unchanged: bool = False,
) -> TrainingResult:
    """Train into `folder`, or go on from its checkpoint. `env` gives the task, and is closed.

    Raises:
        InputError: The folder holds a run with other options, or another version of the data, the scene, the
            task or the teacher. Unless `assume_unchanged`, that includes a version that cannot be checked.
    """
    began, workers = time.perf_counter(), check_integer("workers", workers, at_least=1, at_most=MAX_WORKERS)
    with ExitStack() as stack:
        job = prepare_training(plan, stack.enter_context(closing(env)))
        setting = EnvSpec.from_env(env)
        about = setting.describe() | plan.describe() | describe_versions(setting, job.stamps)
        about["data_digest"] = hash_value([source.dataset.compute_digest() for source in job.sources])
        has_earlier_work = stack.enter_context(lock_run_folder(folder, about))
        if has_earlier_work and not assume_unchanged:
            check_verifiable(folder, setting, job.stamps)
        saved = read_checkpoint(folder / CHECKPOINT_FILE) if (folder / CHECKPOINT_FILE).exists() else {}
        rows: list[CurveRow] = saved.get("rows", [])
        began -= rows[-1]["seconds"] if rows else 0.0
        widening = ADR(env.ranges, env.observations, saved.get("widening")) if plan.adr else None
        learner = make_learner(job, folder, workers, device, widening, not saved, stack)
        if saved:
            learner.restore(saved["learner"])
            logger.info("Going on from step %d of %d.", learner.step, plan.step_count)
        kept: CurveRow | None = saved.get("kept")
        ends = [
            end for end in _divide_steps(plan.step_count, CURVE_POINTS) if end > learner.step or not saved
        ]
        checks, last_saved = _divide_steps(plan.step_count, plan.evaluations), time.perf_counter()
        for end in track(ends, f"Training by {plan.method}"):
            before = learner.step
            row: CurveRow = (
                learner.advance(end) | (widening.get_fractions() if widening else {}) | {"step": learner.step}
            )
            if rows and learner.step == before:
                continue
            is_last = learner.step >= plan.step_count
            if plan.evaluations and (is_last or any(before < check <= learner.step for check in checks)):
                row |= _evaluate_learner(job, learner, is_last)
            rows.append(row | {"seconds": round(time.perf_counter() - began, 1)})
            if is_last or "success" in row or time.perf_counter() - last_saved > CHECKPOINT_INTERVAL_S:
                if not (learner.keeps_best and kept and _has_regressed(row, rows, plan.evaluation_episodes)):
                    kept = row
                    facts = about | {"step": learner.step, "success": row.get("success")}
                    write_policy(folder, job.spec.model_copy(update={"training": facts}), learner.network())
                write_curves(folder, rows, widening)
                state: dict[str, Any] = {"learner": learner.state(), "rows": rows, "kept": kept}
                write_checkpoint(
                    folder / CHECKPOINT_FILE, state | {"widening": widening and widening.get_state()}
                )
                last_saved = time.perf_counter()
    assert kept is not None
    return TrainingResult(
        int(kept["step"]), kept.get("success"), plan.evaluation_episodes, env.horizon, rows[-1]["seconds"]
    )


def _divide_steps(steps: int, count: int) -> list[int]:
    return sorted({-(-steps * part // count) for part in range(1, count + 1)})


def _has_regressed(row: CurveRow, rows: Sequence[CurveRow], episodes: int) -> bool:
    """Whether it does worse than an earlier one by more than chance, which is two deviations of a difference.

    The best of a few short evaluations is mostly the luckiest, and a later policy has learned for longer.
    """
    best = max(each.get("success", -1.0) for each in rows)
    if "success" not in row:
        return best >= 0
    mean = (best + row["success"]) / 2
    return bool(best - row["success"] > 2 * np.sqrt(2 * mean * (1 - mean) / episodes))


def _evaluate_learner(job: TrainingSetup, learner: Learner, is_last: bool) -> CurveRow:
    """Always on the same episodes, which neither training nor `eval` ever meets, under the full ranges."""
    runner = PolicyRunner("learner", TrainedPolicy(job.spec, learner.network()))
    seeds = [
        derive_episode_seed(job.config.seed, n, SeedPurpose.VALIDATION)
        for n in range(job.config.evaluation_episodes)
    ]
    trials = [Trial("", job.env.task.name, "The policy", n, seed) for n, seed in enumerate(seeds)]
    with report_if_slow(f"Evaluating step {learner.step}") as activity:
        episodes = [run_rollout(trial, runner, job.env) for trial in activity.count(trials, len(trials))]
    successes = sum(episode.success for episode in episodes)
    logger.info("Step %d: %d of %d episodes succeed.", learner.step, successes, len(episodes))
    for notice in explain_scores(episodes) if is_last else ():
        logger.warning("%s", notice)
    return {
        "success": successes / len(episodes),
        "progress": float(np.mean([each.progress for each in episodes])),
    }
