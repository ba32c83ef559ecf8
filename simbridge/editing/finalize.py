"""What follows every build and every edit, and needs the simulator: robot, cameras, grade and report."""

from pathlib import Path

from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest, Robot
from reconstruct.scene.writer import write_manifest
from simbridge.placement import plan_placement
from simbridge.reports.scene_report import write_scene_report
from simbridge.scene import load_scene


def finalize_scene(
    folder: Path, manifest: Manifest, device: str = "auto", newcomer: Robot | None = None
) -> Manifest:
    """Place the robot and cameras, and write the manifest and report. Warnings are stored, not logged."""
    with report_if_slow("Placing the robot"):
        manifest, warnings = plan_placement(folder, manifest, newcomer)
    manifest = manifest.with_warnings(*warnings)
    write_manifest(folder, manifest)
    with report_if_slow("Writing the report"):
        write_scene_report(load_scene(folder, device))
    return manifest
