"""The training loop, with its evaluations, learning curves and checkpoints."""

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

CURVE_POINTS = 60  # Training is divided into this many parts, and each adds a row to the curves.
CHECKPOINT_INTERVAL_S = 60.0


@dataclass(frozen=True)
class TrainingResult:
    step: int  # The step at which the stored policy was saved.
    success: float | None
    episodes: int
    horizon: float
    seconds: float

    def __str__(self) -> str:
        summary = f"Trained for {self.seconds:.0f} s. The stored policy is from step {self.step:,}."
        if self.success is None:
            return summary
        episodes = f"{self.episodes} episodes of up to {self.horizon:g} s"
        return f"{summary} It succeeded in {self.success:.0%} of {episodes}."


def train(
    env: SceneEnv,
    folder: Path,
    config: TrainingConfig,
    workers: int,
    device: torch.device,
    assume_unchanged: bool = False,
) -> TrainingResult:
    """Train a policy on the task of `env` into `folder`, or resume from its checkpoint. `env` is closed.

    Raises:
        InputError: The folder holds a run with other options, or another version of the data, the scene, the
            task or the teacher. Unless `assume_unchanged`, that includes a version that cannot be checked.
    """
    start_time = time.perf_counter()
    workers = check_integer("workers", workers, at_least=1, at_most=MAX_WORKERS)
    with ExitStack() as stack:
        setup = prepare_training(config, stack.enter_context(closing(env)))
        env_spec = EnvSpec.from_env(env)
        about = env_spec.describe() | config.describe() | describe_versions(env_spec, setup.fingerprints)
        about["data_digest"] = hash_value([source.dataset.compute_digest() for source in setup.sources])
        has_earlier_work = stack.enter_context(lock_run_folder(folder, about))
        if has_earlier_work and not assume_unchanged:
            check_verifiable(folder, env_spec, setup.fingerprints)
        saved = read_checkpoint(folder / CHECKPOINT_FILE) if (folder / CHECKPOINT_FILE).exists() else {}
        rows: list[CurveRow] = saved.get("rows", [])
        start_time -= rows[-1]["seconds"] if rows else 0.0
        adr = ADR(env.ranges, env.observations, saved.get("widening")) if config.adr else None
        learner = make_learner(setup, folder, workers, device, adr, not saved, stack)
        if saved:
            learner.restore(saved["learner"])
            logger.info("Resuming from step %d of %d.", learner.step, config.step_count)
        stored_row: CurveRow | None = saved.get("kept")
        ends = _divide_steps(config.step_count, CURVE_POINTS)
        if saved:
            ends = [end for end in ends if end > learner.step]
        evaluation_steps = _divide_steps(config.step_count, config.evaluations)
        last_saved = time.perf_counter()
        for end in track(ends, f"Training by {config.method}"):
            before = learner.step
            row = learner.advance(end) | (adr.get_fractions() if adr else {}) | {"step": learner.step}
            if rows and learner.step == before:
                continue
            is_last = learner.step >= config.step_count
            is_due = is_last or any(before < step <= learner.step for step in evaluation_steps)
            if config.evaluations and is_due:
                row |= _evaluate_learner(setup, learner, is_last)
            rows.append(row | {"seconds": round(time.perf_counter() - start_time, 1)})
            if is_last or "success" in row or time.perf_counter() - last_saved > CHECKPOINT_INTERVAL_S:
                can_keep = learner.keeps_best and stored_row
                if not (can_keep and _has_regressed(row, rows, config.evaluation_episodes)):
                    stored_row = row
                    metadata = about | {"step": learner.step, "success": row.get("success")}
                    spec = setup.spec.model_copy(update={"training": metadata})
                    write_policy(folder, spec, learner.network())
                write_curves(folder, rows, adr)
                state: dict[str, Any] = {"learner": learner.state(), "rows": rows, "kept": stored_row}
                write_checkpoint(folder / CHECKPOINT_FILE, state | {"widening": adr and adr.get_state()})
                last_saved = time.perf_counter()
    assert stored_row is not None
    step, success = int(stored_row["step"]), stored_row.get("success")
    return TrainingResult(step, success, config.evaluation_episodes, env.horizon, rows[-1]["seconds"])


def _divide_steps(steps: int, count: int) -> list[int]:
    """Return the last step of each of `count` equal parts of `steps`."""
    return sorted({-(-steps * part // count) for part in range(1, count + 1)})


def _has_regressed(row: CurveRow, rows: Sequence[CurveRow], episodes: int) -> bool:
    """Return whether the success rate is over two standard errors below the best one so far.

    The best of a few short evaluations is mostly luck, so the latest policy is kept unless clearly worse.
    """
    best = max(entry.get("success", -1.0) for entry in rows)
    if "success" not in row:
        return best >= 0
    mean = (best + row["success"]) / 2
    return bool(best - row["success"] > 2 * np.sqrt(2 * mean * (1 - mean) / episodes))


def _evaluate_learner(setup: TrainingSetup, learner: Learner, is_last: bool) -> CurveRow:
    """Evaluate with full domain randomization, on fixed seeds that neither training nor `eval` uses."""
    runner = PolicyRunner("learner", TrainedPolicy(setup.spec, learner.network()))
    numbers = range(setup.config.evaluation_episodes)
    seeds = [derive_episode_seed(setup.config.seed, n, SeedPurpose.VALIDATION) for n in numbers]
    trials = [Trial("", setup.env.task.name, "The policy", n, seed) for n, seed in enumerate(seeds)]
    with report_if_slow(f"Evaluating step {learner.step}") as activity:
        episodes = [run_rollout(trial, runner, setup.env) for trial in activity.count(trials, len(trials))]
    successes = sum(episode.success for episode in episodes)
    logger.info("Step %d: %d of %d episodes succeed.", learner.step, successes, len(episodes))
    for notice in explain_scores(episodes) if is_last else ():
        logger.warning("%s", notice)
    progress = float(np.mean([episode.progress for episode in episodes]))
    return {"success": successes / len(episodes), "progress": progress}
