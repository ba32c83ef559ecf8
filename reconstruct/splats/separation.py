"""Give each object its splats, and add what moving it will show: its unseen sides and the support beneath."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.scene.splat_operations import find_nearest_colors, get_splat_colors, select_splats
from reconstruct.splats.inpainting import SupportInpainting, make_lining
from reconstruct.splats.lighting import StaticShadows

# In fusion's voxels.
SPLAT_REACH_VOXELS = 4.0  # Training draws splats this far out of the fused surface,
COLUMN_REACH_VOXELS = 12.0  # and this far along the line of sight, where all photos are from above.
FOOT_HEIGHT_VOXELS = 1.5  # Below this height a splat may be the support's, however near the object it is.
RIM_WIDTH_VOXELS = 2.0  # The support this close to an object is replaced.

MIN_RESIDUAL_SHADE = 0.6  # What is left of a shadow once the light's has been taken out.
DROPPED = -1

# A speck differs from the support around it by this (summed over colours), and by more than its pattern.
MIN_SPECK_CONTRAST, SPECK_QUANTILE, SPECK_NEIGHBORS = 0.3, 0.95, 40


@dataclass(frozen=True)
class SeparatedSplats:
    splats: Gaussians
    owners: np.ndarray  # (N,): 0 for the background, and i + 1 for object i.
    frozen: np.ndarray  # (N,): the support at the objects' feet, which training would paint in their colours.
    inpainted: np.ndarray  # (N,): the patches, which are among those.

    def extend_background(self, splats: Gaussians) -> "SeparatedSplats":
        """`splats` begin with the present rows. The rest join the background."""
        added = (0, len(splats) - len(self.owners))
        return SeparatedSplats(
            splats, *(np.pad(each, added) for each in (self.owners, self.frozen, self.inpainted))
        )


def separate_splats(
    splats: Gaussians, skins: Sequence[SurfacePoints], voxel: float, shading: StaticShadows
) -> SeparatedSplats:
    device, means = splats.device, splats.means.cpu().numpy()
    owners, feet = _assign_by_position(means, skins, voxel)
    splats = shading.remove_from(splats, owners).to("cpu")
    frozen, added = np.zeros(len(owners), bool), []
    for owner, skin in enumerate(skins, start=1):
        level = np.abs(means[:, 2] - skin.base_height) < SPLAT_REACH_VOXELS * voxel
        own = select_splats(splats, owners == owner)
        ground = select_splats(splats, (owners == skin.supporting_body) & level & (feet != owner))
        patch = SupportInpainting(skin, ground, voxel, SPLAT_REACH_VOXELS * voxel)

        # Shape cannot say where the object ends and the support begins, so colour does.
        doubtful = np.flatnonzero((feet == owner) & (owners == skin.supporting_body))
        tints = get_splat_colors(splats)[doubtful]
        unlike_support = _measure_shaded_difference(
            tints, patch.colors[KDTree(patch.places).query(means[doubtful, :2])[1]]
        )
        unlike_object = np.abs(tints[:, None] - find_nearest_colors(own, means[doubtful])[0]).sum(axis=2)
        replaced = (
            skin.footprint_distances(means[doubtful, :2], SPLAT_REACH_VOXELS * voxel)
            < RIM_WIDTH_VOXELS * voxel
        )
        owners[doubtful[replaced & (level[doubtful] | (skin.supporting_body == 0))]] = DROPPED
        owners[doubtful[(np.median(unlike_object, axis=1) < unlike_support) & level[doubtful]]] = owner
        frozen[doubtful] = owners[doubtful] == skin.supporting_body
        added.append((make_lining(skin, own, voxel), owner, False))
        if not skin.supporting_body:  # Another object has a lining there, and a patch could overhang it.
            added.append((patch.splats(RIM_WIDTH_VOXELS * voxel), 0, True))
    kept = owners != DROPPED
    guessed = np.repeat(
        [False, *(is_patch for *_, is_patch in added)], [kept.sum(), *(len(part) for part, *_ in added)]
    )
    return SeparatedSplats(
        concatenate([select_splats(splats, kept), *(part for part, _, _ in added)]).to(device),
        np.concatenate([owners[kept], *(np.full(len(part), owner) for part, owner, _ in added)]),
        np.pad(frozen[kept], (0, len(guessed) - kept.sum())) | guessed,
        guessed,
    )


def reassign_stray_splats(
    separated: SeparatedSplats, skins: Sequence[SurfacePoints], voxel: float
) -> SeparatedSplats:
    """Give the objects the splats that training drew onto them, and the specks at their feet."""
    splats = separated.splats.to("cpu")
    means, colors = splats.means.numpy(), get_splat_colors(splats)
    by_place, feet = _assign_by_position(means, skins, voxel)
    owners = np.where((separated.owners == 0) & ~separated.frozen, by_place, separated.owners)
    for owner, skin in enumerate(skins, start=1):
        level = (owners == skin.supporting_body) & (
            np.abs(means[:, 2] - skin.base_height) < SPLAT_REACH_VOXELS * voxel
        )
        near = np.flatnonzero(level & (feet == owner) & ~separated.inpainted)
        ring = np.flatnonzero(
            level
            & (feet == 0)
            & np.isfinite(skin.footprint_distances(means[:, :2], 4 * SPLAT_REACH_VOXELS * voxel))
        )
        if len(ring) > SPECK_NEIGHBORS and len(near):
            rows = np.concatenate([near, ring])
            usual = np.median(
                colors[ring[KDTree(means[ring]).query(means[rows], SPECK_NEIGHBORS)[1]]], axis=1
            )
            odd, natural = np.split(np.abs(colors[rows] - usual).sum(axis=1), [len(near)])
            owners[near[odd > max(MIN_SPECK_CONTRAST, np.quantile(natural, SPECK_QUANTILE))]] = owner
    return replace(separated, owners=owners)


def _assign_by_position(
    means: np.ndarray, skins: Sequence[SurfacePoints], voxel: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each splat, the object that it is clearly on, and the object at whose foot it lies. 0 is none."""
    owners, feet = np.zeros((2, len(means)), int)
    least, least_gaps = np.full((2, len(means)), np.inf)
    for owner, skin in enumerate(skins, start=1):
        heights, distances = (
            means[:, 2] - skin.base_height,
            skin.signed_distances(means, COLUMN_REACH_VOXELS * voxel),
        )
        gaps = skin.footprint_distances(means[:, :2], SPLAT_REACH_VOXELS * voxel)
        near = distances < np.where(gaps < voxel, COLUMN_REACH_VOXELS, SPLAT_REACH_VOXELS) * voxel
        own = near & (distances < least) & (heights > np.maximum(distances, FOOT_HEIGHT_VOXELS * voxel))
        owners[own], least[own] = owner, distances[own]
        lowest = -(SPLAT_REACH_VOXELS if skin.base_height else COLUMN_REACH_VOXELS) * voxel
        at_foot = (gaps < least_gaps) & (heights > lowest) & (heights < SPLAT_REACH_VOXELS * voxel)
        feet[at_foot], least_gaps[at_foot] = owner, gaps[at_foot]
    return owners, feet


def _measure_shaded_difference(colors: np.ndarray, lit: np.ndarray) -> np.ndarray:
    shade = np.einsum("ij,ij->i", colors, lit) / (np.einsum("ij,ij->i", lit, lit) + 1e-6)
    return np.abs(colors - shade.clip(MIN_RESIDUAL_SHADE, 1.2)[:, None] * lit).sum(axis=1)
