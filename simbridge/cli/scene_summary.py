"""Format the summary of a scene that `build` and `edit` print."""

from pathlib import Path

import numpy as np

from reconstruct.core.warnings import NO_PERCEPTUAL_DISTANCE
from reconstruct.scene.manifest import Camera, Manifest, Robot
from reconstruct.scene.mass_properties import describe_mass
from simbridge.evaluation.grading import grade_scene
from simbridge.reports.scene_report import REPORT_NAME

MAX_LISTED_OBJECTS = 12
MAX_LISTED_FIXES = 3


def summarize_scene(folder: Path, manifest: Manifest) -> str:
    quality, objects = manifest.quality, manifest.objects
    listed = [
        f"{entry.name}: {' x '.join(f'{100 * side:.1f}' for side in entry.size)} cm, "
        f"{describe_mass(entry.mass)}"
        for entry in objects[:MAX_LISTED_OBJECTS]
    ]
    if len(objects) > MAX_LISTED_OBJECTS:
        listed.append(f"and {len(objects) - MAX_LISTED_OBJECTS} more")
    metrics = []
    if quality.psnr_db is not None:
        metrics.append(f"PSNR {quality.psnr_db:.1f} dB")
    if quality.aligned_psnr_db is not None:
        metrics.append(f"{quality.aligned_psnr_db:.1f} dB once aligned")
    if quality.perceptual_distance is not None:
        metrics.append(f"perceptual distance {quality.perceptual_distance:.3f}")
    elif manifest.find_warnings(NO_PERCEPTUAL_DISTANCE):
        metrics.append("perceptual distance not measured")
    if quality.median_depth_error_m is not None:
        metrics.append(f"median depth error {1000 * quality.median_depth_error_m:.1f} mm")
    usage = "never used" if manifest.built_from.hold_out else "used after measuring"
    if manifest.built_from.splats is not None:
        usage = "which the splats' own training may have used"
    frames = f"{quality.held_out_frames} frame{'' if quality.held_out_frames == 1 else 's'}"
    result = grade_scene(folder, manifest)
    fixes = [check.fix for check in result.list_worst_first() if check.fix and check.topic != "build"]
    sections = {
        "Scene": [str(folder)],
        "Objects": listed or ["none"],
        "Held out": [f"{', '.join(metrics)} ({frames}, {usage})" if metrics else "too few frames to measure"],
        "Fixed": [entry.name for entry in manifest.fixtures],
        "Robot": [] if manifest.robot is None else _describe_robot(manifest.robot),
        "Cameras": [_describe_camera(camera) for camera in manifest.cameras],
        "Grade": [f"{result.level}; `simbridge grade` lists every check", *fixes[:MAX_LISTED_FIXES]],
        "Report": [str(folder / REPORT_NAME)],
    }
    return "\n".join(
        f"{'' if index else label:<10}{line}"
        for label, lines in sections.items()
        for index, line in enumerate(lines)
    )


def _describe_robot(robot: Robot) -> list[str]:
    lines = [f"{robot.model} at {_format_position(robot.scene_from_base)} m ({robot.source})"]
    if robot.home is not None:
        lines.append(f"home posture {', '.join(f'{angle:z.3f}' for angle in robot.home.values())}")
    if robot.finger_friction is not None:
        lines.append(f"finger friction {robot.finger_friction:g}")
    return lines


def _describe_camera(camera: Camera) -> str:
    degrees = np.degrees(2 * np.arctan(camera.width / 2 / camera.intrinsics[0][0]))
    source = "calibrated" if camera.calibrated else "edited" if camera.edited else "assumed"
    return (
        f"{camera.name}: {camera.width}x{camera.height}, {degrees:.0f} degrees wide, at "
        f"{_format_position(camera.mount_from_camera)} m in the {camera.mount} frame ({source})"
    )


def _format_position(pose: list[list[float]]) -> str:
    return f"({', '.join(f'{row[3]:z.2f}' for row in pose[:3])})"
