"""The `--device` option, which every command that computes has."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from reconstruct.runtime.devices import choose_device, resolve_device_name, use_device

DEVICE_PARAMETER = inspect.Parameter(
    "device",
    inspect.Parameter.KEYWORD_ONLY,
    default="auto",
    annotation=Annotated[
        str,
        typer.Option(
            metavar="auto|cpu|cuda", help="auto takes a GPU that passes the kernels' checks, or else the CPU."
        ),
    ],
)


def with_device_option(command: Callable[..., None]) -> Callable[..., None]:
    """Return a command with `--device`, which every "auto" within it and its workers then follows.

    A command that declares a `device` parameter keeps that declaration, and is given the value.
    """
    parameters = dict(inspect.signature(command).parameters)
    takes_device = "device" in parameters
    parameters.setdefault("device", DEVICE_PARAMETER)

    @wraps(command)
    def run_on_device(**arguments: Any) -> None:
        device = arguments["device"] if takes_device else arguments.pop("device")
        with use_device(device or "auto"):
            # Refuse before any work, unless Ray is on or is left to a study's file: its nodes have the GPUs.
            if resolve_device_name() == "cuda" and arguments.get("ray", False) is False:
                choose_device()
            command(**arguments)

    run_on_device.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run_on_device.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return run_on_device


def add_device_option(group: typer.Typer) -> typer.Typer:
    """Give `--device` to each command of a group, and return the group."""
    for command in group.registered_commands:
        assert command.callback is not None
        command.callback = with_device_option(command.callback)
    return group


AssumeUnchanged = Annotated[
    bool,
    typer.Option(
        "--assume-unchanged",
        help="Also reuse kept episodes of servers and Python code, whose weights cannot be checked.",
    ),
]


# For each keyword of `read_scan`: what its flag takes, and its help.
SCAN_FLAGS = {
    "intrinsics": ("FILE|FX,FY,CX,CY", "The camera, in pixels."),
    "depth_intrinsics": ("FILE|FX,FY,CX,CY", "The depth camera, if it has another view than the colour's."),
    "depth_unit": ("UNIT", "One step of depth: m, cm, mm, or metres such as 0.0002."),
    "pose_unit": ("UNIT", "The unit of the poses' positions."),
    "axes": ("opencv|opengl|ros", "The camera's axes in the poses."),
    "poses": ("KIND", "world-from-camera, camera-from-world, or track to ignore them."),
    "tool_poses": ("FILE", "For a wrist camera: the log of the tool's poses."),
    "hand_eye": ("FILE", "For a wrist camera: tool_from_camera, as a 4x4 matrix."),
    "color_topic": ("TOPIC", "In a ROS bag with several cameras."),
    "depth_topic": ("TOPIC", "In a ROS bag with several cameras."),
    "pose_topic": ("TOPIC", "In a ROS bag: the camera's poses, in place of TF."),
    "world_frame": ("FRAME", "In a ROS bag: the TF frame that stands still. By default the root."),
    "sensor": ("NAME", "In a BOP scene with several sensors."),
    "pairs": ("content|stated", "stated pairs photos, depth and poses by their names or times alone."),
}
SCAN_PANEL_TITLE = "Reading the scan (only where its files do not say)"


def with_scan_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a flag for each of a command's `**options`."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                str | None,
                typer.Option(
                    f"--{name.replace('_', '-')}", metavar=takes, help=text, rich_help_panel=SCAN_PANEL_TITLE
                ),
            ],
        )
        for name, (takes, text) in SCAN_FLAGS.items()
    ]
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
    return command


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
