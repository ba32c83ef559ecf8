"""The options that say which episodes to run, which several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Scene = Annotated[Path, typer.Argument(metavar="SCENE", help="A scene folder.")]
TASK_HELP = "reach, push, lift, pick_place, stack, or your own file.py."
POLICY_HELP = "expert, random, a trained folder, module:function, a checkpoint, or ws://host:port."

Task = Annotated[str, typer.Option("--task", metavar="TASK", help=TASK_HELP)]
Tasks = Annotated[list[str], typer.Option("--task", metavar="TASK", help=f"{TASK_HELP} May be repeated.")]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="After which a silent policy counts as hung.")
]
Target = Annotated[
    str | None, typer.Option(metavar="OBJECT", help="The object to work on. By default a suitable one.")
]
Destination = Annotated[
    str | None,
    typer.Option(metavar="OBJECT", help="Where the target is to go. pick_place also takes a region, as X,Y."),
]
Horizon = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", help="An episode's time limit, in simulated time. By default the task's own."
    ),
]
Randomize = Annotated[
    bool, typer.Option("--randomize", help="Vary the episodes within the scene's own ranges.")
]
RangesFile = Annotated[
    Path | None,
    typer.Option("--ranges", metavar="FILE", help="Randomise, with a TOML file of your own ranges."),
]
Observations = Annotated[
    list[str] | None,
    typer.Option(
        "--observation",
        metavar="KEY",
        help="rgb_<camera>, depth_<camera>, points or state (privileged). Repeatable. By default all rgb.",
    ),
]
ActionSpace = Annotated[
    str | None, typer.Option(metavar="SPACE", help="tool_delta, tool_pose, joint_position or joint_velocity.")
]
ControlRate = Annotated[float | None, typer.Option(metavar="HZ", help="Actions a second.")]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="Processes that run episodes. By default one for each core.")
]
EvalWorkers = Annotated[
    int | None,
    typer.Option(
        "--workers",
        metavar="N",
        help="Processes that run episodes. By default one, or with --ray all that fit.",
    ),
]
Ray = Annotated[
    bool, typer.Option("--ray", help="Work on the Ray cluster at RAY_ADDRESS, or on this machine's.")
]
