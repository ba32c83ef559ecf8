"""`simbridge calibrate`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from reconstruct.core.errors import InputError
from simbridge.cli.options import with_scan_options

calibrate = typer.Typer(
    no_args_is_help=True, help="Match a scene to the real robot, its cameras and its objects."
)

Scene = Annotated[Path, typer.Argument(metavar="SCENE", help="The scene folder, which is changed.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Degrees = Annotated[bool, typer.Option("--degrees", help="The joint angles are in degrees.")]
CameraName = Annotated[str, typer.Option("--camera", metavar="NAME", help="As in the observation rgb_NAME.")]
HoldOut = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="LOG", help="Kept for the check alone. By default the last fifth is. May be repeated."
    ),
]
INTRINSICS, JOINTS = "FILE|FX,FY,CX,CY", "FILE.csv|Q1,Q2,..."


@calibrate.command()
@with_scan_options
def robot(
    depth: Annotated[
        Path,
        typer.Argument(
            metavar="DEPTH", help="A scene or a scan with the robot in it, or a fixed camera's views."
        ),
    ],
    model: Annotated[
        str, typer.Option("--robot", metavar="ROBOT", help="panda, a URDF, or a TOML description.")
    ],
    joints: Annotated[
        str, typer.Option(metavar=JOINTS, help="The joint angles: one row, or one for each frame.")
    ],
    scene: Annotated[
        Path | None, typer.Option("--scene", metavar="SCENE", help="Stand the robot in this scene.")
    ] = None,
    degrees: Degrees = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Find the robot's base, with no marker, mask or first guess."""
    from simbridge.calibration.commands import calibrate_robot

    figures = calibrate_robot(depth.expanduser(), model, joints, scene, degrees, **options)
    finding = (
        f"The residual is {1000 * figures['residual_m']:.1f} mm. The depth shows {figures['shown']:.0%} of "
        f"the robot's front, and contradicts {figures['contradicted']:.0%}."
    )
    if "taken_out_of_scene" in figures:
        finding += " It now stands there in the scene"
        finding += ", and its scanned splats follow its links." if figures["taken_out_of_scene"] else "."
    if figures.get("lamp_distance_m"):
        finding += f" Its shadow puts the lamp {figures['lamp_distance_m']:.1f} m away."
    elif figures.get("lamp_refitted"):
        finding += " Its shadow corrects the lamp's direction and width."
    _print_calibration(figures, finding, as_json)


@calibrate.command()
def camera(
    scene: Scene,
    frame: Annotated[Path, typer.Argument(metavar="IMAGE", help="One colour frame from the camera.")],
    intrinsics: Annotated[str, typer.Option(metavar=INTRINSICS, help="The camera, in that frame's pixels.")],
    name: Annotated[
        str | None, typer.Option("--camera", metavar="NAME", help="By default fixed, or with --joints wrist.")
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=8, max=8192, help="The longer side of its observations, if not the frame's."
        ),
    ] = None,
    joints: Annotated[
        str | None,
        typer.Option(metavar=JOINTS, help="For a camera on the hand: the joint angles at that frame."),
    ] = None,
    degrees: Degrees = False,
    as_json: AsJson = False,
) -> None:
    """Place a policy's real camera in the scene."""
    from simbridge.calibration.commands import calibrate_camera

    name = name or ("fixed" if joints is None else "wrist")
    if not re.fullmatch(r"\w+", name):
        raise InputError(f"--camera is {name!r}. Give a name of letters, digits and underscores.")
    figures = calibrate_camera(scene, frame.expanduser(), intrinsics, name, size, joints, degrees)
    _print_calibration(
        figures,
        f"The frame and the render from there have a likeness of {figures['likeness']:.2f}, of 1.",
        as_json,
    )


@calibrate.command()
def color(
    scene: Scene,
    frames: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Frames from the camera.")],
    name: CameraName = "fixed",
    intrinsics: Annotated[
        str | None,
        typer.Option(metavar=INTRINSICS, help="For frames from other places than the camera's own."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give a camera's observations the real camera's colours."""
    from simbridge.calibration.commands import calibrate_color

    figures = calibrate_color(scene, [frame.expanduser() for frame in frames], name, intrinsics)
    change = f"from {figures['error_before']:.1f} to {figures['error_after']:.1f} levels of 255"
    _print_calibration(figures, f"On pixels that the fit did not use, the mean error goes {change}.", as_json)


@calibrate.command()
def actuators(
    scene: Scene,
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="Tables of t, cmd_<joint> and q_<joint>.")
    ],
    hold_out: HoldOut = None,
    degrees: Degrees = False,
    as_json: AsJson = False,
) -> None:
    """Fit the motor model to logged commands and joint angles."""
    from simbridge.sysid.actuator_commands import calibrate_actuators, format_actuator_fit

    figures = calibrate_actuators(scene, logs, hold_out or [], degrees)
    _print_calibration(figures, format_actuator_fit(figures), as_json)


@calibrate.command()
def contact(
    scene: Scene,
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="Tables of run, t, and the object's pose.")
    ],
    name: Annotated[str | None, typer.Option("--object", metavar="NAME", help="The one that moved.")] = None,
    origin: Annotated[
        str, typer.Option(metavar="POINT", help="What was tracked: its center of mass, or its base.")
    ] = "center",
    hold_out: HoldOut = None,
    as_json: AsJson = False,
) -> None:
    """Fit friction and restitution to logs of an object that slides, drops or tumbles."""
    from simbridge.sysid.contact_commands import calibrate_contact, format_contact_fit

    figures = calibrate_contact(scene, logs, hold_out or [], name, origin)
    _print_calibration(figures, format_contact_fit(figures), as_json)


@calibrate.command()
def explore(
    scene: Annotated[Path, typer.Argument(metavar="SCENE", help="A scene folder.")],
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="FILE.csv", help="For the joint commands, or the object's runs."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--object", metavar="NAME", help="Propose slides and drops of this, for its contact."),
    ] = None,
    runs: Annotated[
        int | None, typer.Option(metavar="N", min=4, max=150, help="With --object: how many. By default 10.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(metavar="S", min=6, max=120, help="How long it lasts. By default 20.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="HZ", min=5, max=1000, help="Commands a second. By default 50.")
    ] = None,
    speed: Annotated[
        float, typer.Option(metavar="SHARE", min=0.02, max=1, help="Of the joints' rated speeds.")
    ] = 0.4,
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="Another gives another motion.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Propose the motion whose log would tell the most about the motors, or about an object's contact."""
    if name is not None:
        from simbridge.sysid.contact_commands import explore_contact, format_contact_exploration

        if seconds or rate:
            raise InputError("--seconds and --rate are for the motors. With --object, give --runs.")
        figures = explore_contact(scene, out and out.expanduser(), name, runs or 10, speed, seed)
        _print_calibration(figures, format_contact_exploration(figures), as_json)
        return
    from simbridge.sysid import actuator_commands as motor_commands

    if runs or out is None:
        raise InputError("Give -o FILE.csv for a motion of the joints, or --object NAME for its --runs.")
    figures = motor_commands.explore_actuators(
        scene, out.expanduser(), seconds or 20.0, rate or 50.0, speed, seed
    )
    _print_calibration(figures, motor_commands.format_actuator_exploration(figures, out), as_json)


def _print_calibration(figures: dict[str, Any], finding: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    for name in (name for name in figures if "_from_" in name):
        print(name, *("".join(f"{number:z10.5f}" for number in row) for row in figures[name]), sep="\n")
    print(finding)
