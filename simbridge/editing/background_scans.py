"""Replace the inpainted parts of the background with what a scan of the empty table saw."""

import logging
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert
from reconstruct.runtime.hashing import hash_file_stats, hash_value, walk_files
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.splats.background_merging import replace_inferred_splats
from reconstruct.splats.background_registration import ScannedBackground, register_backgrounds
from reconstruct.splats.occlusion import ScanCamera
from simbridge.editing.draft import Draft
from simbridge.editing.fill import remake_fill
from simbridge.editing.second_scan import open_second_scan

logger = logging.getLogger(__name__)

COMPARED_RADIUS_SHARE = 1.0  # The radius of table that registers, as a share of the cameras' distance.
MIN_REPLACED_SHARE = 0.05


def apply_background_scan(draft: Draft, path: Path) -> None:
    """Apply the `scan` of the `[background]` table, unless the scene has had it since its last reshaping.

    Raises:
        InputError: The scan cannot be built, or does not register with the scene.
    """
    digest = hash_value([hash_file_stats(walk_files(path)), draft.manifest.edits.reshaped])
    if digest == draft.manifest.edits.background_scan:
        return
    try:
        _require_marks(draft, "the scene")
        with open_second_scan(draft, path) as second, report_if_slow(f"Adding the background of {path.name}"):
            _require_marks(second, "it")
            share = merge_background(draft, second, _register(draft, second))
    except InputError as error:
        raise InputError(f"Cannot use {path} as a scan of the empty table: {error}") from error
    if share < MIN_REPLACED_SHARE:
        logger.warning("%s shows almost nothing that the scene lacks. Scan where the objects stood.", path)
    draft.record_edits(background_scan=digest)


def merge_background(draft: Draft, second: Draft, scene_from_second: np.ndarray) -> float:
    """Replace the draft's guesses with what `second` measured, and return the share of them replaced."""
    ours, theirs = _read_background(draft), _read_background(second)
    splats = transform_splats(theirs.splats, scene_from_second)
    cameras = [c._replace(world_from_camera=scene_from_second @ c.world_from_camera) for c in theirs.cameras]
    voxel = draft.manifest.built_from.voxel_size_m
    merged, share = replace_inferred_splats(ours.splats, ours.cameras, splats, cameras, voxel)
    write_ply(draft.folder / draft.manifest.background.splats, merged)
    if draft.manifest.background.fill is not None:
        draft.manifest = remake_fill(draft.folder, draft.manifest)
    return share


def _require_marks(scene: Draft, subject: str) -> None:
    if not (scene.manifest.built_from.marks_inferred and scene.manifest.scan_cameras):
        raise InputError(f"{subject} does not record which splats are guesses. Build it again.")


def _read_background(scene: Draft) -> ScannedBackground:
    manifest = scene.manifest
    splats = read_ply(scene.folder / manifest.background.splats)
    return ScannedBackground(
        splats, ScanCamera.from_stored(manifest.scan_cameras), manifest.workspace.center()
    )


def _register(draft: Draft, second: Draft) -> np.ndarray:
    ours, theirs = _read_background(draft), _read_background(second)
    distances = [np.linalg.norm(camera.world_from_camera[:3, 3] - ours.center) for camera in ours.cameras]
    stated = np.array(draft.manifest.scene_from_scan) @ invert(np.array(second.manifest.scene_from_scan))
    voxel = max(scene.manifest.built_from.voxel_size_m for scene in (draft, second))
    return register_backgrounds(
        ours, theirs, stated, COMPARED_RADIUS_SHARE * float(np.median(distances)), voxel
    )
