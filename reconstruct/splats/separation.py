"""Give each object its splats, and add what moving it will show: its unseen sides and the support beneath."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree

from cuda_kernels.gaussians import SH_DC, Gaussians, concatenate
from reconstruct.skin import Skin
from reconstruct.splats.discs import discs
from reconstruct.splats.patches import support_colors
from reconstruct.splats.seeds import merged_cells

# In fusion's voxels.
REACH = 4.0  # Training draws splats this far out of the fused surface,
COLUMN = 12.0  # and this far along the line of sight, where all photos are from above.
FOOT = 1.5  # Below this height a splat may be the support's, however near the object it is.
RIM = 2.0  # The support this close to an object is replaced.
SPACING = 1.5  # Of the added discs.
LINING_DEPTH = 0.75  # Under the object's surface.
PATCH_DEPTH = 0.25  # Under the support's.

MOST_ADDED = 6000  # Discs in an object's lining, and in its patch.
DEEPEST_SHADE = 0.3
NEIGHBOURS = 12
DROPPED = -1


@dataclass(frozen=True)
class Separated:
    splats: Gaussians
    owners: np.ndarray  # (N,): 0 for the background, and i + 1 for object i.
    frozen: np.ndarray  # (N,): the support at the objects' feet, which training would paint in their colours.

    def grown_to(self, splats: Gaussians) -> "Separated":
        """`splats` begin with the present rows. The rest join the background."""
        added = (0, len(splats) - len(self.owners))
        return Separated(splats, np.pad(self.owners, added), np.pad(self.frozen, added))


def separate(splats: Gaussians, skins: Sequence[Skin], voxel: float) -> Separated:
    device, splats = splats.device, splats.to("cpu")
    means = splats.means.numpy()
    owners, feet = _owners_by_place(means, skins, voxel)
    level = np.abs(means[:, 2]) < REACH * voxel
    ground = _rows(splats, (owners == 0) & level & (feet == 0))
    added, added_owners = [], []
    for owner, skin in enumerate(skins, start=1):
        own = _rows(splats, owners == owner)
        spacing = max(SPACING * voxel, skin.spacing * max(np.sqrt(len(skin.points) / MOST_ADDED), 1))
        places, colors = support_colors(skin, ground, spacing, REACH * voxel)

        # Shape cannot say where the object ends and the support begins, so colour does.
        doubtful = np.flatnonzero((feet == owner) & (owners == 0))
        tints = _colors(splats)[doubtful]
        unlike_support = _unlike_in_any_shade(tints, colors[KDTree(places).query(means[doubtful, :2])[1]])
        unlike_object = np.abs(tints[:, None] - _nearest_colors(own, means[doubtful])[0]).sum(axis=2)
        replaced = skin.gaps_to_foot(means[doubtful, :2], REACH * voxel) < RIM * voxel
        owners[doubtful[replaced]] = DROPPED
        owners[doubtful[(np.median(unlike_object, axis=1) < unlike_support) & level[doubtful]]] = owner

        under = skin.gaps_to_foot(places, REACH * voxel) < RIM * voxel + spacing
        points = np.column_stack([places[under], np.full(under.sum(), -PATCH_DEPTH * voxel)])
        patch = discs(points, np.tile((0.0, 0.0, 1.0), (len(points), 1)), colors[under], 0.75 * spacing)
        lining = _lining(skin, own, spacing, LINING_DEPTH * voxel)
        added += [lining, patch]
        added_owners += [np.full(len(lining), owner), np.zeros(len(patch), int)]
    kept = owners != DROPPED
    frozen = np.concatenate([((feet > 0) & (owners == 0))[kept], *(part == 0 for part in added_owners)])
    whole = concatenate([_rows(splats, kept), *added]).to(device)
    return Separated(whole, np.concatenate([owners[kept], *added_owners]), frozen)


def _owners_by_place(means: np.ndarray, skins: Sequence[Skin], voxel: float) -> tuple[np.ndarray, np.ndarray]:
    """For each splat, the object that it is clearly on, and the object at whose foot it lies. 0 is none."""
    owners, feet = np.zeros((2, len(means)), int)
    least, least_gaps = np.full((2, len(means)), np.inf)
    heights = means[:, 2]
    for owner, skin in enumerate(skins, start=1):
        distances = skin.distances(means, COLUMN * voxel)
        gaps = skin.gaps_to_foot(means[:, :2], REACH * voxel)
        near = distances < np.where(gaps < voxel, COLUMN, REACH) * voxel
        own = near & (distances < least) & (heights > np.maximum(distances, FOOT * voxel))
        owners[own], least[own] = owner, distances[own]
        at_foot = (gaps < least_gaps) & (heights > -COLUMN * voxel) & (heights < REACH * voxel)
        feet[at_foot], least_gaps[at_foot] = owner, gaps[at_foot]
    return owners, feet


def _unlike_in_any_shade(colors: np.ndarray, lit: np.ndarray) -> np.ndarray:
    shade = np.einsum("ij,ij->i", colors, lit) / (np.einsum("ij,ij->i", lit, lit) + 1e-6)
    return np.abs(colors - shade.clip(DEEPEST_SHADE, 1)[:, None] * lit).sum(axis=1)


def _lining(skin: Skin, own: Gaussians, spacing: float, depth: float) -> Gaussians:
    """An opaque layer just inside the object, in the colours of its nearest splats."""
    points, normals = merged_cells(skin.points, skin.normals, np.full(len(skin.points), spacing))[:2]
    colors, weights = _nearest_colors(own, points)
    mean = np.einsum("ijk,ij->ik", colors, weights / weights.sum(axis=1, keepdims=True))
    return discs(points - depth * normals, normals, mean, 0.55 * spacing)


def _nearest_colors(splats: Gaussians, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (N, K, 3) colours and (N, K) opacities of the splats nearest to each point. Grey without any."""
    if not len(splats):
        return np.full((len(points), 1, 3), 0.5), np.ones((len(points), 1))
    nearest = KDTree(splats.means.numpy()).query(points, k=range(1, min(NEIGHBOURS, len(splats)) + 1))[1]
    return _colors(splats)[nearest], splats.opacity_logits.sigmoid().numpy()[nearest] + 1e-6


def _colors(splats: Gaussians) -> np.ndarray:
    return (0.5 + SH_DC * splats.sh_dc.numpy()).clip(0, 1)


def _rows(splats: Gaussians, mask: np.ndarray) -> Gaussians:
    return splats[torch.from_numpy(mask)]
