"""Replace the guessed sides of an object with what a second scan of it saw."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cuda_kernels.gaussians import SH_DC, Gaussians, concatenate
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.config_files import resolve_config_path
from reconstruct.runtime.hashing import hash_file_stats, hash_value, walk_files
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import SceneObject, UnseenSurface
from reconstruct.scene.splat_operations import get_splat_colors, select_splats, transform_splats
from reconstruct.scene.splat_ply import write_ply
from reconstruct.splats.object_registration import Match, list_start_poses, register_object, transfer_colors
from reconstruct.splats.object_surface import ObjectSurface, normalize_rows
from reconstruct.splats.observation import Observation, measure_coverage
from reconstruct.splats.resurfacing import observe_stored_splats, resurface_object
from simbridge.editing.draft import Draft
from simbridge.editing.object_shapes import blend_shapes, replace_shape
from simbridge.editing.object_surfaces import ScannedObject, read_scanned_object, sample_surface
from simbridge.editing.schema import ObjectChange
from simbridge.editing.second_scan import open_second_scan

logger = logging.getLogger(__name__)

MAX_SIZE_RATIO = 1.5
MAX_MISFIT, MIN_OVERLAP, MAX_MISMATCH = 0.2, 0.1, 0.35
MIN_UP_COSINE = np.cos(np.radians(40))
RIVAL_SCORE_GAP = 0.08
# Two fits contradict each other if they give this share of the surface colors that differ this much.
MAX_DISPUTED_SHARE, DISPUTED_COLOR_DIFFERENCE = 0.04, 0.25
MIN_SAME_SIDES_IOU = 0.6
MIN_NEW_SHARE = 0.01


class _Fit(NamedTuple):
    name: str
    second: ScannedObject
    match: Match


def apply_object_scan(draft: Draft, name: str, change: ObjectChange, file: Path) -> None:
    """Apply the `scan` of an `[objects.NAME]` table, unless the object has had it already.

    Raises:
        InputError: The scan does not show this object, or fits it in several ways that look different.
    """
    entry, path = draft.require_entry(name), resolve_config_path(file, str(change.scan))
    digest = hash_value([hash_file_stats(walk_files(path)), change.scan_object, change.scan_up])
    if digest in entry.second_scans:
        return
    try:
        if entry.kind != "rigid":
            raise InputError("it has joints. Change its URDF instead.")
        first = read_scanned_object(draft, entry)
        with open_second_scan(draft, path) as other, report_if_slow(f"Finding {name} in {path.name}"):
            candidates = _read_candidates(other, entry, change.scan_object)
            fit = _choose_fit(first, candidates, change.scan_up)
    except InputError as error:
        raise InputError(f"Cannot use {path} as a second scan of {name}: {error}") from error
    with report_if_slow(f"Adding the second scan of {name}"):
        if _merge_scans(draft, entry, first, fit, [digest]) < MIN_NEW_SHARE:
            logger.warning(
                "%s shows almost no new side of %s. Turn the object over, and scan it again.", path, name
            )


def repeat_object_scans(draft: Draft, name: str, earlier: Draft, old: SceneObject, start: np.ndarray) -> bool:
    """Give a rebuilt object the sides that second scans gave `old`. Return whether the two still match.

    `start` is roughly the pose of `old` in the rebuilt object's frame.
    """
    entry = draft.entries[name]
    try:
        first, second = read_scanned_object(draft, entry), read_scanned_object(earlier, old)
    except InputError:
        return False
    (match,) = register_object(first.scan, second.scan, [start])
    if _find_fault(match):
        return False
    _merge_scans(draft, entry, first, _Fit(old.name, second, match), old.second_scans)
    return True


def _read_candidates(other: Draft, entry: SceneObject, name: str | None) -> dict[str, ScannedObject]:
    """Return the second scan's object `name`, or else all of its scanned objects of about the right size."""
    entries = {key: found for key, found in other.entries.items() if found.kind == "rigid"}
    if name is not None:
        if name not in entries:
            raise unknown_name_error("object", name, entries)
        return {name: read_scanned_object(other, entries[name])}
    candidates = {}
    for key, found in entries.items():
        ratio = np.linalg.norm(found.size) / np.linalg.norm(entry.size)
        if 1 / MAX_SIZE_RATIO < ratio < MAX_SIZE_RATIO and key not in other.manifest.edits.added:
            candidates[key] = read_scanned_object(other, found)
    if not candidates:
        raise InputError("it shows no object of that size. Scan the object alone on a table, wholly in view.")
    return candidates


def _choose_fit(
    first: ScannedObject, candidates: dict[str, ScannedObject], up: Sequence[float] | None
) -> _Fit:
    def is_allowed(pose: np.ndarray) -> bool:
        return up is None or bool(pose[:3, 2] @ normalize_rows(np.array(up, float)) > MIN_UP_COSINE)

    fits = []
    for name, second in candidates.items():
        starts = list(filter(is_allowed, list_start_poses(first.scan.surface, second.scan.surface)))
        matches = register_object(first.scan, second.scan, starts)
        fits += [_Fit(name, second, match) for match in matches if is_allowed(match.first_from_second)]
    if not fits:
        raise InputError("no object in it fits with that side up. Check `scan_up`.")
    fits.sort(key=lambda fit: -fit.match.score)
    best = fits[0]
    if fault := _find_fault(best.match):
        raise InputError(f"no object in it matches. The most similar is {best.name}, but {fault}")
    rivals = [fit for fit in fits[1:] if fit.match.score > best.match.score - RIVAL_SCORE_GAP]
    guess = measure_coverage(first.splats, first.scan.surface).colors
    for rival in (rival for rival in rivals if _contradict(first, guess, best, rival)):
        if rival.name != best.name:
            raise InputError(f"both {best.name} and {rival.name} in it match. Name one with `scan_object`.")
        raise InputError(
            "the object fits in several poses, which would color it differently. Give `scan_up`, or scan it "
            "so that more of what the first scan saw is in view."
        )
    return best


def _find_fault(match: Match) -> str | None:
    """Return why a match cannot be trusted, or None if it can."""
    if match.misfit > MAX_MISFIT:
        return f"{match.misfit:.0%} of the surface has another shape."
    if match.overlap < MIN_OVERLAP:
        return "the two scans share too little of its surface. Include a side that the first scan saw."
    if match.mismatch > MAX_MISMATCH:
        return f"{match.mismatch:.0%} of what both scans saw has other colors."
    return None


def _contradict(first: ScannedObject, guess: np.ndarray, one: _Fit, other: _Fit) -> bool:
    """Tell whether two fits would put different colors on the object.

    Two poses of one object do not contradict each other if they fill the same sides. Such poses differ only
    by a symmetry of the surface that both scans saw, such as a rotation of a plain can about its axis.
    """
    results, masks = [], []
    for fit in (one, other):
        colors, seen = transfer_colors(first.scan.surface, fit.second.scan, fit.match)
        masks.append(seen & ~first.scan.seen)
        results.append(np.where(masks[-1][:, None], colors, guess))
    if one.name == other.name and np.sum(masks[0] & masks[1]) > MIN_SAME_SIDES_IOU * np.sum(
        masks[0] | masks[1]
    ):
        return False
    return bool(
        np.mean(np.abs(results[0] - results[1]).max(axis=1) > DISPUTED_COLOR_DIFFERENCE) > MAX_DISPUTED_SHARE
    )


def _merge_scans(
    draft: Draft, entry: SceneObject, first: ScannedObject, fit: _Fit, digests: list[str]
) -> float:
    """Store the object with what both scans saw, and return the share of its surface that is newly seen."""
    surface, pose = first.scan.surface, fit.match.first_from_second
    mesh = blend_shapes(first, fit.second, pose)
    if mesh is not None:
        surface = sample_surface(mesh, surface.voxel)
    colors, seen, insets, backdrops = observe_stored_splats(first.splats, surface)
    new_colors, is_new = transfer_colors(surface, fit.second.scan, fit.match)
    is_new &= ~seen
    theirs = fit.second.splats
    theirs = transform_splats(_match_exposure(theirs[~theirs.is_inferred()], fit.match.gains), pose)
    theirs = select_splats(theirs, is_new[surface.locate(theirs.means.numpy()).rows])
    ours = select_splats(first.splats, ~is_new[surface.locate(first.splats.means.numpy()).rows])
    observation = Observation(
        np.where(is_new[:, None], new_colors, colors), seen | is_new, insets * ~is_new, backdrops
    )
    splats = resurface_object(concatenate([ours, theirs]), surface, observation)
    unseen = entry.unseen and _reduce_unseen(entry.unseen, surface, seen, is_new)
    entry = entry.model_copy(update={"second_scans": [*entry.second_scans, *digests], "unseen": unseen})
    if mesh is None:
        write_ply(draft.folder / entry.splats, splats)
        draft.put(entry)
    else:
        replace_shape(draft, entry, mesh, splats)
    return float(is_new.mean())


def _match_exposure(splats: Gaussians, gains: np.ndarray) -> Gaussians:
    """Scale the splats' colors, and drop their view dependence, which is that of another light."""
    colors = (get_splat_colors(splats) * gains).clip(0, 1)
    return replace(splats.with_degree(0), sh_dc=splats.sh_dc.new_tensor((colors - 0.5) / SH_DC))


def _reduce_unseen(
    unseen: UnseenSurface, surface: ObjectSurface, seen: np.ndarray, is_new: np.ndarray
) -> UnseenSurface:
    """Scale the unseen share by the part of it that is still unseen. The underside does not count."""
    missing = ~seen & (surface.points[:, 2] > surface.voxel)
    share = unseen.share * float(np.sum(missing & ~is_new) / max(missing.sum(), 1))
    return UnseenSurface(share=share, side=unseen.side)
