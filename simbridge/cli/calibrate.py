"""The `simbridge calibrate` commands, for camera and robot calibration and system identification."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from reconstruct.core.errors import InputError
from simbridge.cli.options import AsJson, RealActionSpace, RealGripper, RealJointUnits, with_scan_options
from simbridge.cli.scene_commands import ROBOT_HELP

calibrate = typer.Typer(no_args_is_help=True, help="Match a scene to the real robot, cameras and objects.")

Scene = Annotated[Path, Argument(metavar="SCENE", help="The scene folder, which is changed.")]
Degrees = Annotated[bool, Option("--degrees", help="The joint angles are in degrees.")]
CameraName = Annotated[str, Option("--camera", metavar="NAME", help="The NAME in rgb_NAME.")]
HoldOut = Annotated[
    list[Path] | None,
    Option(metavar="LOG", help="A log for validation only. By default the last fifth. Repeatable."),
]
INTRINSICS_METAVAR, JOINTS_METAVAR = "FILE|FX,FY,CX,CY", "FILE.csv|Q1,Q2,..."


@calibrate.command()
@with_scan_options
def robot(
    depth: Annotated[
        Path,
        Argument(metavar="DEPTH", help="A scene or a scan with the robot in it, or a fixed camera's views."),
    ],
    model: Annotated[str, Option("--robot", metavar="ROBOT", help=ROBOT_HELP)],
    joints: Annotated[
        str, Option(metavar=JOINTS_METAVAR, help="The joint angles: one row, or one for each frame.")
    ],
    scene: Annotated[
        Path | None, Option("--scene", metavar="SCENE", help="Place the robot in this scene.")
    ] = None,
    degrees: Degrees = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Estimate the pose of the robot's base from depth, with no marker, mask or initial guess."""
    from simbridge.calibration.commands import calibrate_robot

    metrics = calibrate_robot(depth.expanduser(), model, joints, scene, degrees, **options)
    finding = (
        f"The residual is {1000 * metrics['residual_m']:.1f} mm. The depth shows {metrics['shown']:.0%} of "
        f"the robot's front, and contradicts {metrics['contradicted']:.0%}."
    )
    if "taken_out_of_scene" in metrics:
        finding += " The scene now has the robot at this pose"
        finding += ", and its scanned splats follow its links." if metrics["taken_out_of_scene"] else "."
    if metrics.get("lamp_distance_m"):
        finding += f" Its shadow shows that the lamp is {metrics['lamp_distance_m']:.1f} m away."
    elif metrics.get("lamp_refitted"):
        finding += " Its shadow corrects the lamp's direction and width."
    _print_calibration(metrics, finding, as_json)


@calibrate.command()
def camera(
    scene: Scene,
    frame: Annotated[Path, Argument(metavar="IMAGE", help="One color frame from the camera.")],
    intrinsics: Annotated[str, Option(metavar=INTRINSICS_METAVAR, help="In the pixels of that image.")],
    name: Annotated[
        str | None,
        Option("--camera", metavar="NAME", help="The camera. By default fixed, or wrist with --joints."),
    ] = None,
    size: Annotated[
        int | None,
        Option(metavar="N", min=8, max=8192, help="The longer side of its observations, if not the frame's."),
    ] = None,
    joints: Annotated[
        str | None,
        Option(metavar=JOINTS_METAVAR, help="For a camera on the hand: the joint angles at that frame."),
    ] = None,
    degrees: Degrees = False,
    backdrop: Annotated[
        bool, Option("--backdrop", help="Copy the frame into the scene, as this fixed camera's background.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Estimate the pose of a policy's real camera in the scene, from one image."""
    from simbridge.calibration.commands import calibrate_camera

    name = name or ("fixed" if joints is None else "wrist")
    if not re.fullmatch(r"\w+", name):
        raise InputError(f"--camera is {name!r}. Give a name of letters, digits and underscores.")
    metrics = calibrate_camera(scene, frame.expanduser(), intrinsics, name, size, joints, degrees, backdrop)
    finding = f"The frame and the render have a likeness of {metrics['likeness']:.2f} out of 1."
    _print_calibration(metrics, finding, as_json)


@calibrate.command()
def color(
    scene: Scene,
    frames: Annotated[list[Path], Argument(metavar="IMAGE...", help="Frames from the camera.")],
    name: CameraName = "fixed",
    intrinsics: Annotated[
        str | None, Option(metavar=INTRINSICS_METAVAR, help="For frames taken from other poses.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a color correction that makes a camera's renders match the real camera's images."""
    from simbridge.calibration.commands import calibrate_color

    metrics = calibrate_color(scene, [frame.expanduser() for frame in frames], name, intrinsics)
    change = f"from {metrics['error_before']:.1f} to {metrics['error_after']:.1f} levels of 255"
    _print_calibration(metrics, f"On pixels that the fit did not use, the mean error goes {change}.", as_json)


@calibrate.command()
def appearance(
    scene: Scene,
    photo: Annotated[Path, Argument(metavar="IMAGE", help="One color frame that shows the robot.")],
    joints: Annotated[str, Option(metavar=JOINTS_METAVAR, help="The joint angles at that frame.")],
    name: CameraName = "fixed",
    intrinsics: Annotated[
        str | None, Option(metavar=INTRINSICS_METAVAR, help="For a frame taken from another pose.")
    ] = None,
    degrees: Degrees = False,
    as_json: AsJson = False,
) -> None:
    """Fit the robot's colors and gloss, and the light on it, to one photo."""
    from simbridge.calibration.appearance_command import calibrate_appearance

    metrics = calibrate_appearance(scene, photo.expanduser(), joints, name, intrinsics, degrees)
    colors = "".join(
        f"{old} is now {new}. " for old, new in (metrics["colors"] | metrics["link_colors"]).items()
    )
    change = f"from {metrics['error_before']:.1f} to {metrics['error_after']:.1f} levels of 255"
    _print_calibration(metrics, f"{colors}On the robot's pixels, the mean error goes {change}.", as_json)


@calibrate.command()
def actuators(
    scene: Scene,
    logs: Annotated[
        list[Path],
        Argument(metavar="LOG...", help="Tables of t, cmd_<joint> and q_<joint>, or LeRobot data sets."),
    ],
    hold_out: HoldOut = None,
    degrees: Degrees = False,
    real_action_space: RealActionSpace = None,
    real_joint_units: RealJointUnits = None,
    real_gripper: RealGripper = None,
    as_json: AsJson = False,
) -> None:
    """Fit the motor model to logged commands and joint angles."""
    from simbridge.datasets.real_options import parse_real_options
    from simbridge.sysid.actuator_commands import calibrate_actuators, format_actuator_fit

    options = parse_real_options(None, real_action_space, real_joint_units, real_gripper)
    metrics = calibrate_actuators(scene, logs, hold_out or [], degrees, options)
    _print_calibration(metrics, format_actuator_fit(metrics), as_json)


@calibrate.command()
def contact(
    scene: Scene,
    logs: Annotated[list[Path], Argument(metavar="LOG...", help="Tables of run, t, and the object's pose.")],
    name: Annotated[str | None, Option("--object", metavar="NAME", help="The moving object.")] = None,
    origin: Annotated[
        str, Option(metavar="POINT", help="What was tracked: its center of mass, or its base.")
    ] = "center",
    hold_out: HoldOut = None,
    as_json: AsJson = False,
) -> None:
    """Fit friction and restitution to logs of an object that slides, drops or tumbles."""
    from simbridge.sysid.contact_commands import calibrate_contact, format_contact_fit

    metrics = calibrate_contact(scene, logs, hold_out or [], name, origin)
    _print_calibration(metrics, format_contact_fit(metrics), as_json)


@calibrate.command()
def explore(
    scene: Annotated[Path, Argument(metavar="SCENE", help="A scene folder.")],
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="FILE.csv", help="Where to write the proposal.")
    ] = None,
    name: Annotated[
        str | None, Option("--object", metavar="NAME", help="Propose slides and drops of this object.")
    ] = None,
    runs: Annotated[
        int | None, Option(metavar="N", min=4, max=150, help="Runs for --object. By default 10.")
    ] = None,
    seconds: Annotated[
        float | None, Option(metavar="S", min=6, max=120, help="The duration. By default 20.")
    ] = None,
    rate: Annotated[
        float | None, Option(metavar="HZ", min=5, max=1000, help="Commands per second. By default 50.")
    ] = None,
    speed: Annotated[
        float, Option(metavar="SHARE", min=0.02, max=1, help="A fraction of the joints' rated speeds.")
    ] = 0.4,
    seed: Annotated[int, Option(metavar="S", min=0, help="The motion's random seed.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Propose the most informative motion for system identification of the motors or an object's contact."""
    if name is not None:
        from simbridge.sysid.contact_commands import explore_contact, format_contact_exploration

        if seconds or rate:
            raise InputError("--seconds and --rate are for the motors. With --object, give --runs.")
        metrics = explore_contact(scene, out and out.expanduser(), name, runs or 10, speed, seed)
        _print_calibration(metrics, format_contact_exploration(metrics), as_json)
        return
    from simbridge.sysid.actuator_commands import explore_actuators, format_actuator_exploration

    if runs or out is None:
        raise InputError("Give -o FILE.csv for a motion of the joints, or --object NAME for its --runs.")
    metrics = explore_actuators(scene, out.expanduser(), seconds or 20.0, rate or 50.0, speed, seed)
    _print_calibration(metrics, format_actuator_exploration(metrics, out), as_json)


def _print_calibration(metrics: dict[str, Any], finding: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(metrics, indent=2))
        return
    for name in (name for name in metrics if "_from_" in name):
        print(name, *("".join(f"{number:z10.5f}" for number in row) for row in metrics[name]), sep="\n")
    print(finding)
