"""A whole build: the reconstruction, then what needs the simulator."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from reconstruct.pipeline import build_scene
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.writer import write_manifest
from reconstruct.settings import BuildSettings
from simbridge import placement
from simbridge.reports.scene_report import write_scene_report
from simbridge.scene import load_scene


def build_furnished(scan: Scan, folder: Path, settings: BuildSettings) -> Manifest:
    """Fill an empty folder with the scene of `scan`, with its robot, its cameras and its report.

    Warnings are not printed. They are in the manifest.
    """
    build_scene(scan, folder, settings)
    scene = load_scene(folder, settings.device.type)
    with _held_warnings(logging.getLogger(placement.__name__)) as doubts:
        manifest = placement.furnish(folder, scene.manifest)
    figures = manifest.quality.model_copy(update={"warnings": manifest.quality.warnings + doubts})
    manifest = manifest.model_copy(update={"quality": figures})
    write_manifest(folder, manifest)
    write_scene_report(replace(scene, manifest=manifest))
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
