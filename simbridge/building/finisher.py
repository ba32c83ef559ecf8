"""The steps of a build that need the simulator: robot, earlier corrections, cameras and report."""

import logging
from pathlib import Path

import numpy as np

from reconstruct.building.build import FinishedScene, Finisher
from reconstruct.config import BuildConfig
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.hashing import hash_value
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.previous import PreviousScene
from simbridge.building.carry_over import carry_over_edits
from simbridge.editing.draft import finalize_scene
from simbridge.robots.description import read_robot_description
from simbridge.robots.importing import install_robot
from simbridge.robots.model import DEFAULT_ROBOT

logger = logging.getLogger(__name__)


class RobotFinisher(Finisher):
    """Completes a reconstructed scene with the requested robot and the earlier scene's corrections."""

    def __init__(self, robot_identity: object) -> None:
        self.robot_identity = robot_identity

    def prepare(self, folder: Path, config: BuildConfig) -> None:
        self._robot, self._warnings = install_robot(read_robot_description(config.robot), folder, np.eye(4))

    def finish(
        self, folder: Path, manifest: Manifest, previous: PreviousScene | None, device: str
    ) -> FinishedScene:
        manifest = manifest.with_warnings(*self._warnings)
        if previous is None:
            return FinishedScene(finalize_scene(folder, manifest, device, self._robot))
        keeps_robot = self._keeps_robot(previous)
        manifest, unplaced, lost = carry_over_edits(folder, manifest, self._robot, previous, keeps_robot)
        copy = None
        if lost:
            copy = previous.choose_backup_name()
            text = f"The rebuild could not keep {'; '.join(lost)}. The earlier scene is whole in {copy}/."
            manifest = manifest.with_warnings(BuildWarning("corrections_lost", text))
        elif previous.is_revised:
            logger.info("The earlier scene's corrections and calibrations are kept.")
        return FinishedScene(finalize_scene(folder, manifest, device, unplaced), copy, previous.is_revised)

    def _keeps_robot(self, previous: PreviousScene) -> bool:
        """Return whether the previous build requested the same robot, so that its edited robot is kept."""
        if requested_before := previous.made_from.get("settings", {}).get("robot"):
            return bool(requested_before == hash_value(self.robot_identity))
        return self.robot_identity == DEFAULT_ROBOT
