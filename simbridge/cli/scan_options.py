"""The flags of every command that reads a scan."""

import inspect
from collections.abc import Callable
from typing import Annotated

import typer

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
