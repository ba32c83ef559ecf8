"""`simbridge eval`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from simbridge.cli import task_options as options
from simbridge.cli.reuse_option import AssumeUnchanged

logger = logging.getLogger(__name__)


def evaluate(
    scenes: Annotated[
        list[Path], typer.Argument(metavar="SCENE...", help="Scene folders, or a folder of them.")
    ],
    task: options.Tasks,
    policy: Annotated[
        list[str], typer.Option(metavar="P", help=f"{options.POLICY_HELP} NAME=P names it. May be repeated.")
    ],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="A folder for tables and videos.")],
    target: options.Target = None,
    destination: options.Destination = None,
    randomize: options.Randomize = False,
    ranges: options.RangesFile = None,
    episodes: Annotated[int, typer.Option(metavar="N", help="For each policy, scene and task.")] = 50,
    seed: Annotated[int, typer.Option(metavar="S", help="Decides the episodes' starts.")] = 0,
    workers: options.EvalWorkers = None,
    ray: options.Ray = False,
    timeout: options.Timeout = 60.0,
    videos: Annotated[int, typer.Option(metavar="N", help="For each policy, scene and task.")] = 1,
    real_starts: Annotated[
        int, typer.Option(metavar="N", help="Starts of each scene and task on the sheet for real trials.")
    ] = 10,
    horizon: options.Horizon = None,
    assume_unchanged: AssumeUnchanged = False,
) -> None:
    """Rank policies on the same seeded episodes. Run it again to resume."""
    from simbridge.batches.discovery import discover_scenes
    from simbridge.evaluation.config import EvaluationConfig
    from simbridge.evaluation.folder import evaluate_into
    from simbridge.evaluation.journal import get_journal_path
    from simbridge.policies.names import parse_policy_arguments

    out, varied = out.expanduser().resolve(), ranges or randomize
    plan = EvaluationConfig(
        discover_scenes(scenes),
        task,
        parse_policy_arguments(policy),
        episodes,
        target=target,
        destination=destination,
        randomize=varied,
        seed=seed,
        workers=1 if workers is None and not ray else workers,
        ray=ray,
        timeout=timeout,
        horizon=horizon,
        assume_unchanged=assume_unchanged,
    )
    results, is_shown = evaluate_into(out, plan, videos, real_starts)
    if is_shown:
        logger.info("Wrote the tables and report.html to %s", out)
    print(results)
    if not any(episode.is_complete for episode in results.episodes):
        kept = "" if is_shown else f" The earlier results in {out} are unchanged."
        logger.warning("No episode was played to its end.%s", kept)
        raise typer.Exit(1)
    if results.faults():
        logger.warning("The results are incomplete. The same command plays the episodes that were left out.")
        raise typer.Exit(1)
    get_journal_path(out).unlink(missing_ok=True)
