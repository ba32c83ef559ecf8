"""`simbridge diagnose`."""

import json
import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from reconstruct.runtime.atomic_output import open_draft_folder
from simbridge.cli import task_options as options
from simbridge.cli.reuse_option import AssumeUnchanged

logger = logging.getLogger(__name__)

MAX_VARIATION_EPISODES = 10_000  # There are up to about 60 variations.


def diagnose(
    scene: options.Scene,
    task: options.Task,
    policy: Annotated[str, typer.Option(metavar="P", help=f"{options.POLICY_HELP} NAME=P names it.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="A folder for the report.")],
    real: Annotated[
        Path | None,
        typer.Option(metavar="LOG", help="Real trials, a row each, to find the source of their failures."),
    ] = None,
    target: options.Target = None,
    destination: options.Destination = None,
    horizon: options.Horizon = None,
    episodes: Annotated[
        int, typer.Option(metavar="N", min=2, max=MAX_VARIATION_EPISODES, help="For each variation.")
    ] = 20,
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="Decides the episodes' starts.")] = 0,
    workers: options.EvalWorkers = None,
    ray: options.Ray = False,
    timeout: options.Timeout = 60.0,
    assume_unchanged: AssumeUnchanged = False,
) -> None:
    """Rank what a policy is sensitive to, and name the likely source of its real failures."""
    from simbridge.diagnosis import run
    from simbridge.diagnosis.logs import read_real_log
    from simbridge.diagnosis.report import write_report
    from simbridge.diagnosis.sensitivity import SensitivityAnalyzer
    from simbridge.evaluation.config import EvaluationConfig
    from simbridge.evaluation.evaluator import Evaluator
    from simbridge.evaluation.journal import get_journal_path
    from simbridge.policies.loaders import needs_isolation
    from simbridge.policies.names import parse_policy_arguments

    out = out.expanduser().resolve()
    ((name, source),) = parse_policy_arguments([policy]).items()
    config = EvaluationConfig(
        [scene],
        [task],
        {name: source},
        episodes,
        target=target,
        destination=destination,
        seed=seed,
        workers=1 if workers is None and not ray else workers,
        ray=ray,
        timeout=timeout,
        horizon=horizon,
        assume_unchanged=assume_unchanged,
    )
    journal = get_journal_path(out)
    with (
        open_draft_folder(out, "diagnosis") as folder,
        closing(
            Evaluator(config, isolate=needs_isolation(source), journal=journal, cap_workers=False)
        ) as evaluator,
    ):
        prober = SensitivityAnalyzer(evaluator, episodes, seed)
        place = prober.place
        log = (
            None
            if real is None
            else read_real_log(real, name, place.task, prober.ranges, place.scene, prober.setting)
        )
        diagnosis = run.diagnose(prober, f"{name} on {place.task} in {place.scene}", log)
        (folder / "diagnosis.json").write_text(json.dumps(diagnosis.to_dict(), indent=2) + "\n")
        write_report(diagnosis, folder)
    logger.info("Wrote report.html and diagnosis.json to %s", out)
    logger.info("Its episodes are kept in %s, for judging another log.", journal.name)
    print(diagnosis)
