"""The build function, which `reconstruct.build` and `simbridge.build` share."""

import logging
import shutil
from pathlib import Path
from typing import NamedTuple, Unpack

import torch

from reconstruct.config import BuildConfig
from reconstruct.core.errors import InputError
from reconstruct.pipeline import reconstruct_scene
from reconstruct.runtime.atomic_output import open_atomic_output
from reconstruct.runtime.devices import choose_device, describe_device
from reconstruct.runtime.progress import console
from reconstruct.runtime.stage_cache import StageCache
from reconstruct.scans.formats import read_scan
from reconstruct.scans.options import Location, ScanKeywords
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.previous import REVISED_KEY, PreviousScene, read_previous_scene
from reconstruct.scene.writer import write_manifest
from reconstruct.splats.importing import read_external_ply
from reconstruct.splats.perceptual import DINO_WEIGHTS, load_dino
from reconstruct.splats.presets import get_quality_preset
from reconstruct.splats.training import choose_rasterizer
from reconstruct.stages.segmentation import check_segmenter

logger = logging.getLogger(__name__)


class FinishedScene(NamedTuple):
    """A scene that is ready to replace the previous scene in its output folder."""

    manifest: Manifest
    backup_name: str | None = None  # The subfolder that backs up the previous scene, if it needs one.
    has_corrections: bool = False  # Whether the previous scene's corrections were carried over.


class Finisher:
    """Hooks that run before and after the pipeline. `simbridge` overrides them to add its robot."""

    robot_identity: object = None  # The robot's name or the digests of its files, hashed with the inputs.

    def prepare(self, folder: Path, config: BuildConfig) -> None:
        """Write the files that need no reconstruction, so that bad input is refused early."""

    def finish(
        self, folder: Path, manifest: Manifest, previous: PreviousScene | None, device: str
    ) -> FinishedScene:
        """Write the manifest and any remaining files. `previous` is the scene that is being replaced."""
        write_manifest(folder, manifest)
        if previous is None or not (previous.is_revised or previous.changed_by_hand):
            return FinishedScene(manifest)
        copy = previous.choose_backup_name()
        logger.warning(
            "Only `simbridge build` carries corrections over. The scene that had them is kept in %s.",
            previous.folder / copy,
        )
        return FinishedScene(manifest, copy)


def build_scene(scan: Scan, config: BuildConfig, finisher: Finisher) -> Manifest:
    """Build the scene of `scan` in a draft folder, which then replaces `config.out` atomically."""
    device = check_config(config)
    with open_atomic_output(config.out, "scene") as output:
        inputs = config.hash_inputs(finisher.robot_identity)
        made_from = inputs.to_record()
        previous = read_previous_scene(output)
        finisher.prepare(output.draft, config)
        console.print(f"Device: {describe_device(device)}")
        console.print(f"Building {config.scan}: {len(scan)} frames, {config.quality} quality")
        cache = StageCache(output.cache_folder, inputs.cache_key())
        try:
            manifest = reconstruct_scene(scan, output.draft, config, device, cache)
        except InputError:  # The same input would be refused again, so there is nothing to resume.
            shutil.rmtree(output.cache_folder, ignore_errors=True)
            raise
        finished = finisher.finish(output.draft, manifest, previous, device.type)
        output.commit(made_from | {REVISED_KEY: finished.has_corrections}, finished.backup_name)
    return finished.manifest


def check_config(config: BuildConfig) -> torch.device:
    """Validate a build's options, and return the device on which the build will run."""
    get_quality_preset(config.quality)
    check_segmenter(config)
    device = choose_device(config.device)
    if config.splats is not None:
        read_external_ply(Path(config.splats).expanduser())
    choose_rasterizer(config.rasterizer, device)
    if DINO_WEIGHTS.check_folder():  # Refuse damaged weights before training, not after it.
        load_dino()
    return device


def build(
    path: Location,
    out: Location,
    quality: str = "standard",
    *,
    device: str = "auto",
    hold_out: bool = False,
    rasterizer: str = "simbridge",
    splats: Location | None = None,
    segmenter: str = "sam2",
    masks: Location | None = None,
    sam_weights: Location | None = None,
    **options: Unpack[ScanKeywords],
) -> Path:
    """Build a scene without a robot, cameras or report. An interrupted build resumes from its last stage.

    Unlike `simbridge.build`, this function always builds, and carries no corrections over.

    Args:
        path: The scan, in any format that `read_scan` opens.
        out: The scene folder. The other arguments are the same as in `simbridge.build`.

    Returns:
        The scene folder `out`, which is written atomically.

    Raises:
        InputError: The scan or an option cannot be used, or `out` holds something other than a scene.
    """
    scan = read_scan(path, **options)
    settings = quality, device, hold_out, rasterizer, splats, segmenter, masks, sam_weights
    config = BuildConfig(Path(path), Path(out), *settings, options)
    for warning in build_scene(scan, config, Finisher()).quality.warnings:
        logger.warning(warning)
    return config.out
