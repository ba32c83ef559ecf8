"""A whole study: build, evaluate and correlate. What cannot be done is noted, and the rest goes on."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from reconstruct.errors import InputError
from reconstruct.records import beside, read_table
from reconstruct.scans.options import ScanKeywords
from simbridge.batches.batch import build_batch, holding, orders_for
from simbridge.batches.builds import check_settings
from simbridge.batches.finding import scans_among, scenes_among
from simbridge.batches.orders import Order
from simbridge.batches.outcomes import Outcome
from simbridge.batches.study_file import Study, if_beside, paths_of
from simbridge.batches.summaries import write_summaries
from simbridge.correlation.findings import Correlation
from simbridge.correlation.study import correlate_sides
from simbridge.evaluation.folder import evaluate_into
from simbridge.evaluation.journal import journal_beside
from simbridge.evaluation.results import Results, rank_range
from simbridge.evaluation.runner import Evaluation
from simbridge.reports.correlation_folder import write_folder
from simbridge.robots.model import ROBOTS
from simbridge.tasks.catalog import TASKS, task_class
from simbridge.workers.shares import PLAYING, shares_here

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

    def note(self, what: str, error: Exception) -> None:
        self.steps.append(outcome := Outcome.of_error(what, error))
        logger.warning("Going on without %s. %s", what, outcome.reason)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(name, error)
        else:
            self.steps.append(Outcome(name, "done", folder=name))


def run_study(file: Path, study: Study, policies: dict[str, str], force: bool = False) -> Account:
    """Paths are relative to `file`. A mistake in the study itself is refused before any work."""
    out = beside(file, study.out or file.stem)
    sys.path.insert(0, str(file.parent.absolute()))  # For policies and tasks that are given as module:name.
    tasks, like = (
        [task if task in TASKS else if_beside(file, task) for task in study.tasks],
        _order(file, study, out / SCENES, force),
    )
    _check(file, study, tasks, policies)
    found = scans_among(paths_of(file, study.scans), out, one_is_a_batch=True)
    orders, account = orders_for(found, like), Account()
    if orders:
        check_settings(like, study.build.workers, study.ray)
    with holding(out) as token:
        account.scenes = build_batch(
            orders, found.passed_over, study.build.workers, study.ray, token, f"{SCENES}/"
        )
        scenes = [out / each.folder for each in account.scenes if each.folder]
        scenes += scenes_among(paths_of(file, study.scenes))
        if force:
            journal_beside(out / EVALUATION).unlink(missing_ok=True)
        if policies:
            with account.step(EVALUATION):
                account.results = _evaluate(file, study, scenes, tasks, policies, out, account)
        if study.real and account.results is not None:
            with account.step(CORRELATION):
                tables = [(path, "real") for path in paths_of(file, study.real)]
                account.correlation = correlate_sides([(out / EVALUATION / "episodes.csv", "sim"), *tables])
                write_folder(account.correlation, out / CORRELATION)
        parts = {"scenes": account.scenes, "steps": account.steps}
        account.page, _ = write_summaries(out, "run", parts, results=account.results, rank_range=rank_range)
    return account


def _check(file: Path, study: Study, tasks: list[str], policies: dict[str, str]) -> None:
    if not study.scans and not study.scenes:
        raise InputError(f"{file} has neither `scans` nor `scenes`. List one or the other.")
    if bool(tasks) != bool(policies) or ((study.real or not study.scans) and not policies):
        lacking = "`tasks`" if policies else "`policies`"
        raise InputError(f"{file} has no {lacking}, so nothing can be evaluated. List at least one.")
    for task in tasks:
        task_class(task)
    if study.eval.ranges is not None:
        read_table(beside(file, study.eval.ranges))
    for path in (path for path in paths_of(file, study.real) if not path.is_file()):
        logger.warning("%s is not there. Without it by the end, there will be no correlation.", path)


def _order(file: Path, study: Study, out: Path, force: bool) -> Order:
    given = study.build
    reading = {name: getattr(given, name) for name in ScanKeywords.__annotations__}
    for name in ("intrinsics", "depth_intrinsics", "tool_poses", "hand_eye"):
        if isinstance(reading.get(name), str):
            reading[name] = if_beside(file, reading[name])
    robot = given.robot if given.robot in ROBOTS else str(beside(file, given.robot))
    settings = given.quality, given.device, given.hold_out, given.rasterizer
    weights = None if given.sam_weights is None else beside(file, given.sam_weights)
    return Order(
        Path(),
        out,
        *settings,
        segmenter=given.segmenter,
        sam_weights=weights,
        robot=robot,
        reading=reading,
        force=force,
    )


def _evaluate(
    file: Path,
    study: Study,
    scenes: list[Path],
    tasks: list[str],
    policies: dict[str, str],
    out: Path,
    account: Account,
) -> Results:
    given = study.eval
    varied = given.randomize if given.ranges is None else beside(file, given.ranges)
    workers = given.workers or (None if study.ray else len(shares_here(None, PLAYING)))
    plan = Evaluation(
        scenes,
        tasks,
        policies,
        given.episodes,
        given.target,
        given.destination,
        varied,
        given.seed,
        workers,
        study.ray,
        given.timeout,
    )
    results = evaluate_into(out / EVALUATION, plan, given.videos, given.real_starts, account.note)
    for error in results.errors():
        account.steps.append(Outcome("episodes", "failed", error))
    return results
