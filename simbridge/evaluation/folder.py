"""An evaluation that goes into a folder, and on from where an earlier run into it was stopped."""

import logging
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import AtomicOutput, open_atomic_output
from reconstruct.runtime.progress import report_if_slow
from simbridge.core.arguments import check_integer
from simbridge.evaluation.config import EvaluationConfig
from simbridge.evaluation.evaluator import Evaluator
from simbridge.evaluation.grades import grade_scenes
from simbridge.evaluation.journal import get_journal_path
from simbridge.evaluation.outputs import write_outputs
from simbridge.evaluation.real_trials import keep_filled_sheets
from simbridge.evaluation.results import Results
from simbridge.policies.loaders import needs_isolation
from simbridge.rollout.pool import RefusalHandler, raise_refusal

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
