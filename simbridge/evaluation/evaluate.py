"""Run every policy on the same seeded episodes."""

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from itertools import count
from os import PathLike
from os.path import lexists
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import AtomicOutput, open_atomic_output
from reconstruct.runtime.progress import report_if_slow
from simbridge.core.arguments import check_integer
from simbridge.evaluation.evaluator import EvaluationConfig, Evaluator
from simbridge.evaluation.grading import grade_scenes
from simbridge.evaluation.journal import get_journal_path
from simbridge.evaluation.outputs import write_outputs
from simbridge.evaluation.real_trials import keep_filled_sheets
from simbridge.evaluation.results import Results
from simbridge.policies.loaders import needs_isolation
from simbridge.policies.names import Policies, name_policies
from simbridge.randomization.ranges import Randomize
from simbridge.rollout.pool import RefusalHandler, raise_refusal
from simbridge.scene import SceneLike
from simbridge.tasks.catalog import TaskLike


def evaluate(
    scene: SceneLike | Iterable[SceneLike],
    task: TaskLike | Iterable[TaskLike],
    policies: Policies,
    episodes: int = 50,
    *,
    target: str | None = None,
    destination: str | None = None,
    randomize: Randomize = False,
    seed: int = 0,
    workers: int | None = None,
    ray: bool = False,
    timeout: float = 60.0,
    isolate: bool = False,
    journal: str | PathLike[str] | None = None,
    horizon: float | None = None,
    assume_unchanged: bool = False,
) -> Results:
    """Rank `policies` on `episodes` episodes of each task in each scene.

    `policies` is a list, or a dict by name, of callables or of what docs/policies.md lists. The episodes
    depend on `seed` alone, whatever the policies and the number of `workers`. They last up to `horizon`
    simulated seconds, by default the task's own limit.

    A policy that raises, gives a bad action or none within `timeout` seconds fails that episode. With several
    workers, or to `isolate` it in one, so does one that crashes. There is one worker by default, and on a
    `ray` cluster as many as it has room for.

    A `journal` file keeps the episodes, and a later call reuses those that are known to be unchanged. With
    `assume_unchanged` it also reuses those of servers, and of Python code that may load weights.
    """
    config = EvaluationConfig(
        [scene] if isinstance(scene, str) or not isinstance(scene, Iterable) else list(scene),
        [task] if isinstance(task, str) or not isinstance(task, Iterable) else list(task),
        name_policies(policies),
        episodes,
        target=target,
        destination=destination,
        randomize=randomize,
        seed=seed,
        workers=1 if workers is None and not ray else workers,
        ray=ray,
        timeout=timeout,
        horizon=horizon,
        assume_unchanged=assume_unchanged,
    )
    with closing(Evaluator(config, isolate=isolate, journal=journal)) as evaluator:
        grades = grade_scenes(evaluator.settings)  # First, so that a poor scene is known before a long run.
        finished = evaluator.run(evaluator.list_trials())
        return Results(evaluator.unpin_settings(), finished, grades)


logger = logging.getLogger(__name__)


def evaluate_into(
    out: Path,
    config: EvaluationConfig,
    videos: int,
    real_starts: int,
    on_refusal: RefusalHandler = raise_refusal,
) -> tuple[Results, bool]:
    """Run an evaluation and write its folder. The journal beside `out` stays.

    A folder that already shows these episodes is left alone. So is an earlier evaluation, if no episode of
    this one completes.

    Returns:
        The results, and whether `out` shows them.
    """
    check_integer("videos", videos, at_least=0)
    check_integer("real-starts", real_starts, at_least=0)
    isolate = any(map(needs_isolation, config.policies.values()))
    with (
        open_atomic_output(out, "evaluation") as claim,
        closing(
            Evaluator(config, isolate=isolate, journal=get_journal_path(claim.out), on_refusal=on_refusal)
        ) as evaluator,
    ):
        if not (trials := evaluator.list_trials()):
            raise InputError(f"No {'scene and task' if evaluator.runners else 'policy'} is left to evaluate.")
        grades = grade_scenes(evaluator.settings)
        results = Results(evaluator.settings, evaluator.run(trials), grades)
        evaluator.stop_workers()
        with report_if_slow("Comparing with the earlier results"):
            made_from: dict[str, Any] = {
                "trials": evaluator.digest(trials),
                "files": [videos, real_starts, version("simbridge")],
            }
        faulty = [episode.trial.policy for episode in results.episodes if episode.fault]
        made_from["gaps"] = sorted({*faulty, *results.list_broken_policies(), *evaluator.list_refused()})
        earlier = claim.read_previous_receipt()
        is_shown = earlier is None or any(episode.is_complete for episode in results.episodes)
        is_current = earlier and earlier.made_from == made_from and earlier.is_complete_in(claim.out)
        if is_shown and (evaluator.new_episode_count or not is_current):
            write_outputs(results, claim.draft, videos, real_starts)
            keep_filled_sheets(claim)
            _commit(claim, made_from)
        return replace(results, settings=evaluator.unpin_settings()), is_shown


def _commit(claim: AtomicOutput, made_from: dict[str, Any]) -> None:
    """Keep the earlier results if these have a new gap, such as a server that was down."""
    earlier, copy = claim.read_previous_receipt(), None
    if earlier is not None and set(made_from["gaps"]) - set(earlier.made_from.get("gaps", ())):
        names = (f"earlier-{number}" for number in count(1))
        copy = next(name for name in names if not lexists(claim.out / name))
    claim.commit(made_from, copy)
    if copy is not None:
        logger.warning("These results have gaps, so the earlier ones are kept in %s.", claim.out / copy)
