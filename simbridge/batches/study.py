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
from reconstruct.runtime.config_files import beside, read_table
from reconstruct.scans.options import ScanKeywords
from simbridge.batches.batch import build_batch, holding, make_configs
from simbridge.batches.builds import check_settings
from simbridge.batches.discovery import scans_among, scenes_among
from simbridge.batches.outcomes import Outcome
from simbridge.batches.study_file import Study, if_beside, paths_of
from simbridge.batches.summaries import write_summaries
from simbridge.core.arguments import episode_count
from simbridge.correlation.findings import Correlation
from simbridge.correlation.output_folder import correlate_into, withdraw_report
from simbridge.evaluation.config import EvaluationConfig
from simbridge.evaluation.folder import evaluate_into
from simbridge.evaluation.journal import journal_beside
from simbridge.evaluation.notices import summarize_errors
from simbridge.evaluation.results import Results, rank_range
from simbridge.robots.model import ROBOTS
from simbridge.tasks.catalog import TASKS, task_class
from simbridge.tasks.task import check_horizon

logger = logging.getLogger(__name__)

SCENES, EVALUATION, CORRELATION = "scenes", "evaluation", "correlation"


@dataclass
class Account:
    scenes: list[Outcome] = field(default_factory=list)
    # The evaluation, the correlation, and what they left out.
    steps: list[Outcome] = field(default_factory=list)
    results: Results | None = None
    correlation: Correlation | None = None
    page: Path = Path()

    def record_failure(self, what: str, error: Exception) -> None:
        self.steps.append(outcome := Outcome.from_error(what, error))
        logger.warning("Going on without %s. %s", what, outcome.reason)

    @contextmanager
    def run_step(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.record_failure(name, error)
        else:
            self.steps.append(Outcome(name, "done", folder=name))


def run_study(
    file: Path, study: Study, policies: dict[str, str], force: bool = False, assume_unchanged: bool = False
) -> Account:
    """Paths are relative to `file`. A mistake in the study itself is refused before any work."""
    out = beside(file, study.out or file.stem)
    sys.path.insert(0, str(file.parent.absolute()))  # For policies and tasks that are given as module:name.
    tasks, like = (
        [task if task in TASKS else if_beside(file, task) for task in study.tasks],
        _make_build_config(file, study, out / SCENES, force),
    )
    _check(file, study, tasks, policies)
    found = scans_among(paths_of(file, study.scans), out, one_is_a_batch=True)
    configs, account = make_configs(found, like), Account()
    if configs:
        check_settings(like, study.build.workers, study.ray)
    with holding(out) as token:
        account.scenes = build_batch(
            configs, found.skipped, study.build.workers, study.ray, token, f"{SCENES}/"
        )
        scenes = [out / each.folder for each in account.scenes if each.folder]
        scenes += scenes_among(paths_of(file, study.scenes))
        if force:
            journal_beside(out / EVALUATION).unlink(missing_ok=True)
        if policies:
            with account.run_step(EVALUATION):
                plan = _plan(file, study, scenes, tasks, policies, assume_unchanged)
                account.results = _evaluate(plan, study, out / EVALUATION, account)
        if study.real and account.results is not None:
            with account.run_step(CORRELATION):
                tables = [(path, "real") for path in paths_of(file, study.real)]
                simulated = out / EVALUATION / "episodes.csv", "sim"
                account.correlation = correlate_into([simulated, *tables], out / CORRELATION)
        else:
            reason = "The evaluation was not done." if study.real else "The study lists no real results."
            withdraw_report(out / CORRELATION, reason)
        parts = {"scenes": account.scenes, "steps": account.steps}
        grades = {} if account.results is None else account.results.grades
        facts = {"scene_grades": {name: grade.level for name, grade in grades.items()}}
        account.page, _ = write_summaries(
            out, "run", parts, facts, results=account.results, rank_range=rank_range
        )
    return account


def _check(file: Path, study: Study, tasks: list[str], policies: dict[str, str]) -> None:
    if not study.scans and not study.scenes:
        raise InputError(f"{file} has neither `scans` nor `scenes`. List one or the other.")
    if bool(tasks) != bool(policies) or ((study.real or not study.scans) and not policies):
        lacking = "`tasks`" if policies else "`policies`"
        raise InputError(f"{file} has no {lacking}, so nothing can be evaluated. List at least one.")
    for task in tasks:
        task_class(task)
    episode_count("episodes", study.eval.episodes)
    if study.eval.horizon is not None:
        check_horizon("horizon", study.eval.horizon)
    if study.eval.ranges is not None:
        read_table(beside(file, study.eval.ranges))
    for path in (path for path in paths_of(file, study.real) if not path.is_file()):
        logger.warning("%s is not there. Without it by the end, there will be no correlation.", path)


def _make_build_config(file: Path, study: Study, out: Path, force: bool) -> BuildConfig:
    given = study.build
    reading: Any = {name: getattr(given, name) for name in ScanKeywords.__annotations__}
    for name in ("intrinsics", "depth_intrinsics", "tool_poses", "hand_eye"):
        if isinstance(reading.get(name), str):
            reading[name] = if_beside(file, reading[name])
    robot = given.robot if given.robot in ROBOTS else str(beside(file, given.robot))
    weights = None if given.sam_weights is None else beside(file, given.sam_weights)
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


def _plan(
    file: Path,
    study: Study,
    scenes: list[Path],
    tasks: list[str],
    policies: dict[str, str],
    assume_unchanged: bool,
) -> EvaluationConfig:
    given = study.eval
    varied = given.randomize if given.ranges is None else beside(file, given.ranges)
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


def _evaluate(plan: EvaluationConfig, study: Study, out: Path, account: Account) -> Results:
    """A policy's occasional errors are part of its score, so they leave nothing undone."""
    results, is_shown = evaluate_into(
        out, plan, study.eval.videos, study.eval.real_starts, account.record_failure
    )
    broken = results.list_broken_policies()
    errors = ((e.trial.policy, e.error) for e in results.episodes if e.error and e.trial.policy in broken)
    for reason in [*summarize_errors(errors), *results.faults()]:
        account.steps.append(Outcome("episodes", "failed", reason))
    if not is_shown:
        raise InputError(f"No episode was played to its end. The earlier results in {out} are unchanged.")
    return results
