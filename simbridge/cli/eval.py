"""`simbridge eval`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from reconstruct.staging import staged_folder
from simbridge.cli import task_options as options

logger = logging.getLogger(__name__)


def evaluate(
    scenes: Annotated[list[Path], typer.Argument(metavar="SCENE...", help="Scene folders.")],
    task: options.Task,
    policy: Annotated[
        list[str],
        typer.Option(
            metavar="P", help="expert, random, a trained folder or module:function. May be repeated."
        ),
    ],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="A folder for tables and videos.")],
    target: options.Target = None,
    destination: options.Destination = None,
    randomize: options.Randomize = False,
    ranges: options.RangesFile = None,
    episodes: Annotated[int, typer.Option(metavar="N", help="Episodes for each policy and scene.")] = 50,
    seed: Annotated[int, typer.Option(metavar="S", help="Decides the episodes' starts.")] = 0,
    workers: Annotated[int, typer.Option(metavar="N", help="Processes that run episodes.")] = 1,
    videos: Annotated[int, typer.Option(metavar="N", help="Videos for each policy and scene.")] = 1,
) -> None:
    """Rank policies on the same seeded episodes."""
    from simbridge.arguments import whole_number
    from simbridge.evaluation import runner
    from simbridge.evaluation.outputs import write_outputs

    whole_number("videos", videos, at_least=0)
    with staged_folder(out, "evaluation") as folder:
        results = runner.evaluate(
            scenes,
            task,
            policy,
            episodes,
            target=target,
            destination=destination,
            randomize=ranges or randomize,
            seed=seed,
            workers=workers,
        )
        filmed = write_outputs(results, folder, videos)
    logger.info("Wrote episodes.csv, results.csv, replays/%s to %s", " and videos/" if filmed else "", out)
    print(results)
