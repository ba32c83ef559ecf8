"""Assign splats to the objects and the background, and inpaint what moving an object will reveal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.scene.splat_operations import find_nearest_colors, get_splat_colors, select_splats
from reconstruct.splats.inpainting import SupportInpainting
from reconstruct.splats.lighting import StaticShadows
from reconstruct.splats.lining import make_lining

SPLAT_REACH_VOXELS = 4.0  # Training moves splats up to this far from the fused surface.
COLUMN_REACH_VOXELS = 12.0  # Splats move this far along the line of sight if all photos are from above.
FOOT_HEIGHT_VOXELS = 1.5  # A lower splat may belong to the support, however near the object it is.
RIM_WIDTH_VOXELS = 2.0  # The support's splats this close to an object are replaced by inpainted ones.

MIN_RESIDUAL_SHADE = 0.6  # After shadow removal, the support may still be darkened by this factor.
DROPPED = -1

# A speck differs from the nearby support by this sum over RGB, and by more than the support's own texture.
MIN_SPECK_CONTRAST, SPECK_QUANTILE, SPECK_NEIGHBORS = 0.3, 0.95, 40


@dataclass(frozen=True)
class SeparatedSplats:
    splats: Gaussians
    owners: np.ndarray  # (N,): 0 for the background, and i + 1 for object i.
    frozen: np.ndarray  # (N,) bool: support splats by the objects, which training would discolor.
    inpainted: np.ndarray  # (N,) bool: the inpainted splats, which are also frozen.

    def extend_background(self, splats: Gaussians) -> "SeparatedSplats":
        """Return a copy that holds `splats`: the current splats, followed by new ones for the background."""
        added = (0, len(splats) - len(self.owners))
        padded = (np.pad(values, added) for values in (self.owners, self.frozen, self.inpainted))
        return SeparatedSplats(splats, *padded)


def separate_splats(
    splats: Gaussians, bodies: Sequence[SurfacePoints], voxel: float, shadows: StaticShadows
) -> SeparatedSplats:
    """Assign each splat to a body, remove shadows, and inpaint objects' unseen sides and the support."""
    device, means = splats.device, splats.means.cpu().numpy()
    owners, feet = _assign_by_position(means, bodies, voxel)
    splats = shadows.remove_from(splats, owners).to("cpu")
    frozen = np.zeros(len(owners), bool)
    added = []
    for owner, body in enumerate(bodies, start=1):
        level = np.abs(means[:, 2] - body.base_height) < SPLAT_REACH_VOXELS * voxel
        body_splats = select_splats(splats, owners == owner)
        ground = select_splats(splats, (owners == body.supporting_body) & level & (feet != owner))
        patch = SupportInpainting(body, ground, voxel, SPLAT_REACH_VOXELS * voxel)

        # Geometry cannot tell where the object ends and the support begins, so color decides.
        ambiguous = np.flatnonzero((feet == owner) & (owners == body.supporting_body))
        colors = get_splat_colors(splats)[ambiguous]
        support_colors = patch.colors[KDTree(patch.places).query(means[ambiguous, :2])[1]]
        unlike_support = _measure_shaded_difference(colors, support_colors)
        object_colors = find_nearest_colors(body_splats, means[ambiguous])[0]
        unlike_object = np.abs(colors[:, None] - object_colors).sum(axis=2)
        gaps = body.footprint_distances(means[ambiguous, :2], SPLAT_REACH_VOXELS * voxel)
        replaced = gaps < RIM_WIDTH_VOXELS * voxel
        owners[ambiguous[replaced & (level[ambiguous] | (body.supporting_body == 0))]] = DROPPED
        owners[ambiguous[(np.median(unlike_object, axis=1) < unlike_support) & level[ambiguous]]] = owner
        frozen[ambiguous] = owners[ambiguous] == body.supporting_body
        added.append((make_lining(body, body_splats, voxel), owner, False))
        if not body.supporting_body:  # Another object has a lining there, and a patch could overhang it.
            added.append((patch.splats(RIM_WIDTH_VOXELS * voxel), 0, True))
    kept = owners != DROPPED
    counts = [kept.sum(), *(len(part) for part, *_ in added)]
    inpainted = np.repeat([False, *(is_patch for *_, is_patch in added)], counts)
    return SeparatedSplats(
        concatenate([select_splats(splats, kept), *(part for part, _, _ in added)]).to(device),
        np.concatenate([owners[kept], *(np.full(len(part), owner) for part, owner, _ in added)]),
        np.pad(frozen[kept], (0, len(inpainted) - kept.sum())) | inpainted,
        inpainted,
    )


def reassign_stray_splats(
    separated: SeparatedSplats, bodies: Sequence[SurfacePoints], voxel: float
) -> SeparatedSplats:
    """Reassign to each object the background splats that lie on it, and off-color splats at its base."""
    splats = separated.splats.to("cpu")
    means, colors = splats.means.numpy(), get_splat_colors(splats)
    by_place, feet = _assign_by_position(means, bodies, voxel)
    owners = np.where((separated.owners == 0) & ~separated.frozen, by_place, separated.owners)
    for owner, body in enumerate(bodies, start=1):
        level = np.abs(means[:, 2] - body.base_height) < SPLAT_REACH_VOXELS * voxel
        level &= owners == body.supporting_body
        near = np.flatnonzero(level & (feet == owner) & ~separated.inpainted)
        gaps = body.footprint_distances(means[:, :2], 4 * SPLAT_REACH_VOXELS * voxel)
        ring = np.flatnonzero(level & (feet == 0) & np.isfinite(gaps))
        if len(ring) > SPECK_NEIGHBORS and len(near):
            rows = np.concatenate([near, ring])
            neighbors = ring[KDTree(means[ring]).query(means[rows], SPECK_NEIGHBORS)[1]]
            local_colors = np.median(colors[neighbors], axis=1)
            contrasts, texture = np.split(np.abs(colors[rows] - local_colors).sum(axis=1), [len(near)])
            owners[near[contrasts > max(MIN_SPECK_CONTRAST, np.quantile(texture, SPECK_QUANTILE))]] = owner
    return replace(separated, owners=owners)


def _assign_by_position(
    means: np.ndarray, bodies: Sequence[SurfacePoints], voxel: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return, per splat, the object that it lies on and the object whose base it is near, or 0 for none."""
    owners, feet = np.zeros((2, len(means)), int)
    best, best_gaps = np.full((2, len(means)), np.inf)
    for owner, body in enumerate(bodies, start=1):
        heights = means[:, 2] - body.base_height
        distances = body.signed_distances(means, COLUMN_REACH_VOXELS * voxel)
        gaps = body.footprint_distances(means[:, :2], SPLAT_REACH_VOXELS * voxel)
        near = distances < np.where(gaps < voxel, COLUMN_REACH_VOXELS, SPLAT_REACH_VOXELS) * voxel
        is_owned = near & (distances < best) & (heights > np.maximum(distances, FOOT_HEIGHT_VOXELS * voxel))
        owners[is_owned], best[is_owned] = owner, distances[is_owned]
        lowest = -(SPLAT_REACH_VOXELS if body.base_height else COLUMN_REACH_VOXELS) * voxel
        at_foot = (gaps < best_gaps) & (heights > lowest) & (heights < SPLAT_REACH_VOXELS * voxel)
        feet[at_foot], best_gaps[at_foot] = owner, gaps[at_foot]
    return owners, feet


def _measure_shaded_difference(colors: np.ndarray, lit: np.ndarray) -> np.ndarray:
    """Return the L1 distance from each RGB color to its counterpart in `lit`, after fitting brightness."""
    shade = np.einsum("ij,ij->i", colors, lit) / (np.einsum("ij,ij->i", lit, lit) + 1e-6)
    return np.abs(colors - shade.clip(MIN_RESIDUAL_SHADE, 1.2)[:, None] * lit).sum(axis=1)
