"""A whole build: the reconstruction, then what needs the simulator."""

from pathlib import Path

import numpy as np

from reconstruct.pipeline import build_scene
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest
from reconstruct.settings import BuildSettings
from simbridge.finishing import finish
from simbridge.robots.description import describe_robot
from simbridge.robots.importing import install
from simbridge.robots.model import DEFAULT_ROBOT


def build_furnished(
    scan: Scan, folder: Path, settings: BuildSettings, robot: str = DEFAULT_ROBOT
) -> Manifest:
    """Fill an empty folder with the scene of `scan`, with its robot, its cameras and its report."""
    newcomer, warnings = install(describe_robot(robot), folder, np.eye(4))  # First, as it may be refused.
    return finish(
        folder, build_scene(scan, folder, settings).warned(*warnings), settings.device.type, newcomer
    )
