"""`simbridge eval`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from simbridge.cli import task_options as options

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
    workers: options.Players = None,
    ray: options.Ray = False,
    timeout: options.Timeout = 60.0,
    videos: Annotated[int, typer.Option(metavar="N", help="For each policy, scene and task.")] = 1,
    real_starts: Annotated[
        int, typer.Option(metavar="N", help="Starts of each scene and task on the sheet for real trials.")
    ] = 10,
) -> None:
    """Rank policies on the same seeded episodes. Run it again to resume."""
    from simbridge.batches.finding import scenes_among
    from simbridge.evaluation.folder import evaluate_into
    from simbridge.evaluation.journal import journal_beside
    from simbridge.evaluation.runner import Evaluation
    from simbridge.policies.loading import named

    out, varied = out.expanduser().resolve(), ranges or randomize
    plan = Evaluation(
        scenes_among(scenes),
        task,
        named(policy),
        episodes,
        target,
        destination,
        varied,
        seed,
        workers,
        ray,
        timeout,
    )
    results = evaluate_into(out, plan, videos, real_starts)
    logger.info("Wrote the tables and report.html to %s", out)
    print(results)
    if not results.errors():
        journal_beside(out).unlink(missing_ok=True)
    elif all(episode.error for episode in results.episodes):
        logger.warning("No episode was played to its end.")
        raise typer.Exit(1)
    else:
        logger.info("The same command tries the episodes with errors again, and keeps the others.")
