"""What follows every build and every edit, and needs the simulator: robot, cameras, grade and report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest, Robot
from reconstruct.scene.writer import write_manifest
from simbridge import placement
from simbridge.reports.scene_report import write_scene_report
from simbridge.scene import load_scene


def finish(folder: Path, manifest: Manifest, device: str = "auto", newcomer: Robot | None = None) -> Manifest:
    """Write the manifest and the report. Warnings are not printed. They are in the manifest."""
    with _held_warnings(logging.getLogger(placement.__name__)) as doubts, report_if_slow("Placing the robot"):
        manifest = placement.furnish(folder, manifest, newcomer)
    manifest = manifest.warned(*doubts)
    write_manifest(folder, manifest)
    with report_if_slow("Writing the report"):
        write_scene_report(load_scene(folder, device))
    return manifest


@contextmanager
def _held_warnings(logger: logging.Logger) -> Iterator[list[str]]:
    """Collect a logger's warnings in place of showing them."""
    messages: list[str] = []

    def passes(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage())
        return record.levelno < logging.WARNING

    logger.addFilter(passes)
    try:
        yield messages
    finally:
        logger.removeFilter(passes)
