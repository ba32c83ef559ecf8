"""Give each object its splats, and add what moving it will show: its unseen sides, and the support beneath."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from cuda_kernels.gaussians import SH_DC, Gaussians, concatenate
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.skin import Skin
from reconstruct.splats.discs import discs
from reconstruct.splats.seeds import merged_cells
from reconstruct.transforms import look_at

# In fusion's voxels.
REACH = 4.0  # Training draws splats this far out of the fused surface.
RIM = 2.0  # The support this close to an object has taken on its colour.
RING = 8.0  # The width of the band of support whose colour fills the gap.
SPACING = 1.5  # Of the added discs.
LINING_DEPTH = 0.75  # Under the object's surface.
PATCH_DEPTH = 0.25  # Under the support's.

MOST_ADDED = 6000  # Discs in an object's lining, and in its patch.
NEIGHBOURS = 8


@dataclass(frozen=True)
class Separated:
    splats: Gaussians
    owners: np.ndarray  # (N,): 0 for the background, and i + 1 for object i.


def separate(splats: Gaussians, skins: Sequence[Skin], voxel: float) -> Separated:
    device, splats = splats.device, splats.to("cpu")
    means = splats.means.numpy()
    distances = np.stack(
        [np.full(len(means), np.inf), *(skin.distances(means, REACH * voxel) for skin in skins)]
    )
    nearest, distance = distances.argmin(axis=0), distances.min(axis=0)
    # A splat at an object's foot belongs to whichever is nearer, the object or the support.
    owners = nearest * ((distance < REACH * voxel) & (means[:, 2] > np.maximum(distance, 0.5 * voxel)))
    kept = np.ones(len(means), bool)
    for skin in skins:
        beneath = _gaps_to_footprint(skin, means[:, :2], voxel, RIM * voxel) < RIM * voxel
        kept &= ~(beneath & (owners == 0) & (np.abs(means[:, 2]) < REACH * voxel))
    splats, owners = splats[torch.from_numpy(kept)], owners[kept]
    ground = splats[torch.from_numpy((owners == 0) & (np.abs(means[kept, 2]) < REACH * voxel))]
    parts, part_owners = [splats], [owners]
    for owner, skin in enumerate(skins, start=1):
        lining = _lining(skin, splats[torch.from_numpy(owners == owner)], voxel)
        patch = _patch(skin, ground, voxel)
        parts += [lining, patch]
        part_owners += [np.full(len(lining), owner), np.zeros(len(patch), int)]
    return Separated(concatenate(parts).to(device), np.concatenate(part_owners))


def _gaps_to_footprint(skin: Skin, places: np.ndarray, voxel: float, reach: float) -> np.ndarray:
    """How far (N, 2) places are from where the object meets the support, or infinity beyond `reach`."""
    foot = skin.points[skin.points[:, 2] < max(REACH * voxel, skin.spacing), :2]
    return KDTree(foot).query(places, distance_upper_bound=reach + skin.spacing)[0] - skin.spacing / 2


def _lining(skin: Skin, own: Gaussians, voxel: float) -> Gaussians:
    """An opaque layer just inside the object, in the colours of its nearest splats."""
    spacing = max(SPACING * voxel, skin.spacing * max(np.sqrt(len(skin.points) / MOST_ADDED), 1))
    points, normals = merged_cells(skin.points, skin.normals, np.full(len(skin.points), spacing))[:2]
    colors = np.full(points.shape, 0.5)
    if len(own):
        nearest = KDTree(own.means.numpy()).query(points, k=range(1, min(NEIGHBOURS, len(own)) + 1))[1]
        weights = own.opacity_logits.sigmoid().numpy()[nearest, None] + 1e-6
        colors = (weights * (0.5 + SH_DC * own.sh_dc.numpy()[nearest])).sum(axis=1) / weights.sum(axis=1)
    return discs(points - LINING_DEPTH * voxel * normals, normals, colors.clip(0, 1), 0.55 * spacing)


def _patch(skin: Skin, ground: Gaussians, voxel: float) -> Gaussians:
    """Support for under the object, coloured from the ring around it as seen from above."""
    low, high = skin.points[:, :2].min(axis=0), skin.points[:, :2].max(axis=0)
    spacing = max(SPACING * voxel, skin.spacing, float(np.sqrt(np.prod(high - low) / MOST_ADDED)))
    width, height = np.ceil((high - low + 2 * (RIM + RING) * voxel) / spacing).astype(int) + 2
    altitude = 20 * spacing * max(width, height)  # So far up that the view is nearly parallel.
    focal, centre = altitude / spacing, np.array([width - 1, height - 1]) / 2
    intrinsics = np.array([[focal, 0, centre[0]], [0, focal, centre[1]], [0, 0, 1]])
    middle = (low + high) / 2
    camera = look_at((*middle, altitude), (*middle, 0), up=(0, 1, 0))
    above = render(ground.with_degree(0), Views.of(intrinsics, camera, width, height))
    opacity, color = above.opacity[0].numpy(), above.color[0].permute(1, 2, 0).numpy()

    pixels = np.dstack(np.meshgrid(np.arange(width), np.arange(height)))
    places = middle + (pixels - centre) * (spacing, -spacing)
    gaps = _gaps_to_footprint(skin, places, voxel, (RIM + RING) * voxel)
    known = opacity * (gaps > (RIM + RING / 4) * voxel) * (opacity > 0.5)
    filled = _spread_inward(color / np.maximum(opacity, 1e-3)[..., None], known)
    under = gaps < RIM * voxel + 1.5 * spacing
    points = np.column_stack([places[under], np.full(under.sum(), -PATCH_DEPTH * voxel)])
    return discs(points, np.tile((0.0, 0.0, 1.0), (len(points), 1)), filled[under].clip(0, 1), 0.75 * spacing)


def _spread_inward(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each pixel becomes a mean of the `known` ones, the nearer counting for far more."""
    layers = np.dstack([image * known[..., None], known]).astype(float)
    total = 1e-12 * np.array([0.5, 0.5, 0.5, 1.0])
    for sigma in 2.0 ** np.arange(1, np.log2(max(known.shape))):
        total = total + ndimage.gaussian_filter(layers, (sigma, sigma, 0), mode="constant") / sigma**2
    return np.broadcast_to(total[..., :3] / total[..., 3:], image.shape)
