"""A whole study: build, evaluate and correlate. What cannot be done is noted, and the rest goes on."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reconstruct.config import BuildConfig
from reconstruct.core.errors import InputError
from reconstruct.runtime.config_files import read_toml_table, resolve_config_path
from reconstruct.scans.options import ScanKeywords
from simbridge.batches.builds import build_batch, check_batch_config, lock_batch_folder, make_build_configs
from simbridge.batches.discovery import discover_scans, discover_scenes
from simbridge.batches.outcomes import StepOutcome
from simbridge.batches.study_file import Study, expand_paths, resolve_if_path
from simbridge.batches.summaries import write_summaries
from simbridge.core.arguments import check_episode_count
from simbridge.correlation.correlate import Correlation
from simbridge.correlation.report import correlate_into, withdraw_report
from simbridge.evaluation.evaluate import evaluate_into
from simbridge.evaluation.evaluator import EvaluationConfig
from simbridge.evaluation.journal import get_journal_path
from simbridge.evaluation.results import Results, format_rank_range, summarize_errors
from simbridge.robots.model import BUILT_IN_ROBOTS
from simbridge.tasks.catalog import TASKS, resolve_task
from simbridge.tasks.task import check_horizon

logger = logging.getLogger(__name__)

SCENES_FOLDER, EVALUATION_FOLDER, CORRELATION_FOLDER = "scenes", "evaluation", "correlation"


@dataclass
class StudyResult:
    scenes: list[StepOutcome] = field(default_factory=list)
    # The evaluation, the correlation, and what they left out.
    steps: list[StepOutcome] = field(default_factory=list)
    results: Results | None = None
    correlation: Correlation | None = None
    page: Path = Path()

    def record_failure(self, what: str, error: Exception) -> None:
        self.steps.append(outcome := StepOutcome.from_error(what, error))
        logger.warning("Going on without %s. %s", what, outcome.reason)

    @contextmanager
    def run_step(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.record_failure(name, error)
        else:
            self.steps.append(StepOutcome(name, "done", folder=name))


def run_study(
    file: Path, study: Study, policies: dict[str, str], force: bool = False, assume_unchanged: bool = False
) -> StudyResult:
    """Paths are relative to `file`. A mistake in the study itself is refused before any work."""
    out = resolve_config_path(file, study.out or file.stem)
    sys.path.insert(0, str(file.parent.absolute()))  # For policies and tasks that are given as module:name.
    tasks, like = (
        [task if task in TASKS else resolve_if_path(file, task) for task in study.tasks],
        _make_build_config(file, study, out / SCENES_FOLDER, force),
    )
    _check_study(file, study, tasks, policies)
    found = discover_scans(expand_paths(file, study.scans), out, one_is_a_batch=True)
    configs, account = make_build_configs(found, like), StudyResult()
    if configs:
        check_batch_config(like, study.build.workers, study.ray)
    with lock_batch_folder(out) as token:
        account.scenes = build_batch(
            configs, found.skipped, study.build.workers, study.ray, token, f"{SCENES_FOLDER}/"
        )
        scenes = [out / each.folder for each in account.scenes if each.folder]
        scenes += discover_scenes(expand_paths(file, study.scenes))
        if force:
            get_journal_path(out / EVALUATION_FOLDER).unlink(missing_ok=True)
        if policies:
            with account.run_step(EVALUATION_FOLDER):
                plan = _make_evaluation_config(file, study, scenes, tasks, policies, assume_unchanged)
                account.results = _run_evaluation(plan, study, out / EVALUATION_FOLDER, account)
        if study.real and account.results is not None:
            with account.run_step(CORRELATION_FOLDER):
                tables = [(path, "real") for path in expand_paths(file, study.real)]
                simulated = out / EVALUATION_FOLDER / "episodes.csv", "sim"
                account.correlation = correlate_into([simulated, *tables], out / CORRELATION_FOLDER)
        else:
            reason = "The evaluation was not done." if study.real else "The study lists no real results."
            withdraw_report(out / CORRELATION_FOLDER, reason)
        parts = {"scenes": account.scenes, "steps": account.steps}
        grades = {} if account.results is None else account.results.grades
        facts = {"scene_grades": {name: grade.level for name, grade in grades.items()}}
        account.page, _ = write_summaries(
            out, "run", parts, facts, results=account.results, rank_range=format_rank_range
        )
    return account


def _check_study(file: Path, study: Study, tasks: list[str], policies: dict[str, str]) -> None:
    if not study.scans and not study.scenes:
        raise InputError(f"{file} has neither `scans` nor `scenes`. List one or the other.")
    if bool(tasks) != bool(policies) or ((study.real or not study.scans) and not policies):
        lacking = "`tasks`" if policies else "`policies`"
        raise InputError(f"{file} has no {lacking}, so nothing can be evaluated. List at least one.")
    for task in tasks:
        resolve_task(task)
    check_episode_count("episodes", study.eval.episodes)
    if study.eval.horizon is not None:
        check_horizon("horizon", study.eval.horizon)
    if study.eval.ranges is not None:
        read_toml_table(resolve_config_path(file, study.eval.ranges))
    for path in (path for path in expand_paths(file, study.real) if not path.is_file()):
        logger.warning("%s is not there. Without it by the end, there will be no correlation.", path)


def _make_build_config(file: Path, study: Study, out: Path, force: bool) -> BuildConfig:
    given = study.build
    reading: Any = {name: getattr(given, name) for name in ScanKeywords.__annotations__}
    for name in ("intrinsics", "depth_intrinsics", "tool_poses", "hand_eye"):
        if isinstance(reading.get(name), str):
            reading[name] = resolve_if_path(file, reading[name])
    robot = given.robot if given.robot in BUILT_IN_ROBOTS else str(resolve_config_path(file, given.robot))
    weights = None if given.sam_weights is None else resolve_config_path(file, given.sam_weights)
    return BuildConfig(
        Path(),
        out,
        quality=given.quality,
        device=given.device,
        hold_out=given.hold_out,
        rasterizer=given.rasterizer,
        segmenter=given.segmenter,
        sam_weights=weights,
        robot=robot,
        scan_options=reading,
        force=force,
    )


def _make_evaluation_config(
    file: Path,
    study: Study,
    scenes: list[Path],
    tasks: list[str],
    policies: dict[str, str],
    assume_unchanged: bool,
) -> EvaluationConfig:
    given = study.eval
    varied = given.randomize if given.ranges is None else resolve_config_path(file, given.ranges)
    return EvaluationConfig(
        scenes,
        tasks,
        policies,
        given.episodes,
        target=given.target,
        destination=given.destination,
        randomize=varied,
        seed=given.seed,
        workers=given.workers,
        ray=study.ray,
        timeout=given.timeout,
        horizon=given.horizon,
        assume_unchanged=assume_unchanged,
    )


def _run_evaluation(plan: EvaluationConfig, study: Study, out: Path, account: StudyResult) -> Results:
    """A policy's occasional errors are part of its score, so they leave nothing undone."""
    results, is_shown = evaluate_into(
        out, plan, study.eval.videos, study.eval.real_starts, account.record_failure
    )
    broken = results.list_broken_policies()
    errors = ((e.trial.policy, e.error) for e in results.episodes if e.error and e.trial.policy in broken)
    for reason in [*summarize_errors(errors), *results.faults()]:
        account.steps.append(StepOutcome("episodes", "failed", reason))
    if not is_shown:
        raise InputError(f"No episode was played to its end. The earlier results in {out} are unchanged.")
    return results
