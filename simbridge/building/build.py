"""A whole build: the reconstruction, the corrections of an earlier scene, and what needs the simulator."""

import logging
import shutil

import numpy as np

from reconstruct.config import BuildSettings
from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.pipeline import build_scene
from reconstruct.runtime.atomic_output import claimed
from reconstruct.runtime.devices import describe
from reconstruct.runtime.stage_cache import Stages
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest, Robot
from reconstruct.scene.previous import REVISED, earlier_scene
from simbridge.building.carryover.carry_over import carried
from simbridge.building.config import Order
from simbridge.editing.finalize import finish
from simbridge.robots.description import describe_robot
from simbridge.robots.importing import install
from simbridge.robots.model import DEFAULT_ROBOT

logger = logging.getLogger(__name__)


def carry_out(order: Order, scan: Scan) -> Manifest:
    """Build the scene of `scan`, with its robot, its cameras and its report."""
    settings = BuildSettings.checked(
        order.quality,
        order.device,
        order.hold_out,
        order.rasterizer,
        order.splats,
        order.segmenter,
        order.masks,
        order.sam_weights,
    )
    with claimed(order.out, "scene") as claim:
        inputs, folder, earlier = order.inputs(), claim.draft, earlier_scene(claim)
        record, copy = inputs.record(), None
        robot: Robot | None
        robot, warnings = install(describe_robot(order.robot), folder, np.eye(4))  # It may be refused.
        logger.info("Device: %s", describe(settings.device))
        logger.info("Building %s: %d frames, %s quality", order.scan, len(scan), order.quality)
        try:
            manifest = build_scene(scan, folder, settings, Stages(claim.kept, inputs.key())).warned(*warnings)
        except InputError:
            shutil.rmtree(claim.kept, ignore_errors=True)
            raise
        if earlier is not None:
            asked_before = earlier.made_from.get("settings", {}).get("robot")
            keeps_robot = asked_before == inputs.settings["robot"] or (
                not asked_before and order.robot == DEFAULT_ROBOT
            )
            manifest, robot, lost = carried(folder, manifest, robot, earlier, keeps_robot)
            record[REVISED] = earlier.is_revised
            if lost:
                copy = earlier.place_for_copy()
                manifest = manifest.warned(
                    BuildWarning(
                        "corrections_lost",
                        f"The rebuild could not keep {'; '.join(lost)}. "
                        f"The earlier scene is whole in {copy}/.",
                    )
                )
            elif earlier.is_revised:
                logger.info("The earlier scene's corrections and calibrations are kept.")
        manifest = finish(folder, manifest, settings.device.type, robot)
        claim.commit(record, copy)
    return manifest
