"""`simbridge eval`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from reconstruct.staging import disown, staged_folder
from simbridge.cli import task_options as options

logger = logging.getLogger(__name__)


def evaluate(
    scenes: Annotated[list[Path], typer.Argument(metavar="SCENE...", help="Scene folders.")],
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
    workers: Annotated[int, typer.Option(metavar="N", help="Processes that run episodes.")] = 1,
    timeout: options.Timeout = 60.0,
    videos: Annotated[int, typer.Option(metavar="N", help="For each policy, scene and task.")] = 1,
    real_starts: Annotated[
        int, typer.Option(metavar="N", help="Starts of each scene and task on the sheet for real trials.")
    ] = 10,
) -> None:
    """Rank policies on the same seeded episodes. Run it again to resume."""
    from simbridge.arguments import whole_number
    from simbridge.evaluation import runner
    from simbridge.evaluation.journal import journal_beside
    from simbridge.evaluation.outputs import write_outputs
    from simbridge.evaluation.sheet import filled_in
    from simbridge.policies.loading import is_ours, named

    whole_number("videos", videos, at_least=0)
    whole_number("real-starts", real_starts, at_least=0)
    policies, out = named(policy), out.expanduser().resolve()
    journal = journal_beside(out)
    with staged_folder(out, "evaluation") as folder:
        results = runner.evaluate(
            scenes,
            task,
            policies,
            episodes,
            target=target,
            destination=destination,
            randomize=ranges or randomize,
            seed=seed,
            workers=workers,
            timeout=timeout,
            isolate=not all(map(is_ours, policies.values())),
            journal=journal,
        )
        write_outputs(results, folder, videos, real_starts)
        disown(out, "evaluation", filled_in(out))
    logger.info("Wrote the tables and report.html to %s", out)
    print(results)
    if not results.errors():
        journal.unlink(missing_ok=True)
    elif all(episode.error for episode in results.episodes):
        logger.warning("No episode was played to its end.")
        raise typer.Exit(1)
    else:
        logger.info("The same command tries the episodes with errors again, and keeps the others.")
