"""Initialize splats as discs that tile the fused surface, and cover pixels that have color but no depth.

Such pixels show the room beyond the sensor's range, or dark and shiny things. Plane-sweep stereo estimates
their depth.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.spatial import KDTree
from torch.nn.functional import grid_sample

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points
from reconstruct.runtime.progress import track
from reconstruct.scans.views import get_view_color
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.splats.photos import Photo, make_photos

SIGMA_PER_SPACING = 0.65
LEVELS_PER_OCTAVE = 2
SEED_OPACITY = 0.9

SWEEP_CELLS_ACROSS = 80  # One disc covers one cell of an image.
SWEEP_DEPTHS = 1 / np.linspace(1 / 0.6, 1 / 12, 40, dtype=np.float32)  # In typical depths.
SWEEP_NEIGHBORS = 10
COST_WINDOW_CELLS = 7  # Matching costs are averaged over a window this wide.

# Matching costs are on the scale of a color difference from 0 to 1.
MAX_COLOR_COST = 0.2
UNSEEN_COST = 0.08  # The point is hidden or out of view in the other photo.
FLOATING_COST = 0.4  # The other photo saw a surface behind the point.
DEPTH_PRIOR_COST = 0.02  # The cost for each factor of e away from the nearest known depth.


def seed_surface(
    points: np.ndarray,
    normals: np.ndarray,
    colors: np.ndarray,
    cameras: np.ndarray,
    voxel: float,
    max_count: int,
) -> Gaussians:
    """Return at most `max_count` disc splats on a surface, each about equally large in its nearest image.

    `cameras` has the (V, 3) camera positions, and `voxel` is the distance between the closest vertices.
    """
    ranges = KDTree(cameras).query(points)[0]
    gaps = KDTree(points).query(points, k=[5])[0][:, 0]  # Far from the cameras the vertices are sparse.
    min_spacing = np.where(gaps > 2 * voxel, np.minimum(gaps, 4 * voxel), voxel)
    angle = voxel / np.median(ranges)
    while True:
        octaves = np.log2(np.maximum(angle * ranges, min_spacing) / voxel)
        spacing = voxel * 2 ** (np.ceil(LEVELS_PER_OCTAVE * octaves - 0.25) / LEVELS_PER_OCTAVE)
        centers, directions, spacings, tints = average_by_cell(points, normals, spacing, colors)
        if len(centers) <= max_count:
            return make_disc_splats(centers, directions, tints, SIGMA_PER_SPACING * spacings, SEED_OPACITY)
        angle *= max(np.sqrt(len(centers) / max_count), 1.05)


def average_by_cell(
    points: np.ndarray, normals: np.ndarray, spacing: np.ndarray, *others: np.ndarray
) -> list[np.ndarray]:
    """Average the points, normals, spacings and `others` over the cells of a voxel grid.

    `spacing` is each point's cell size, and has few distinct values. Points that face opposite ways fall in
    different cells, which keeps both sides of a thin wall.
    """
    indices = np.floor(points / spacing[:, None] + 0.5).astype(np.int64)
    facing = normals @ (0.36, 0.48, 0.8) > 0
    keys = indices @ (1 << 8, 1 << 26, 1 << 44) + 2 * np.unique(spacing, return_inverse=True)[1] + facing
    cells = np.unique(keys, return_inverse=True)[1]
    members = coo_array((1 / np.bincount(cells)[cells], (cells, np.arange(len(cells))))).tocsr()
    means = [members @ values for values in (points, normals, spacing, *others)]
    means[1] /= np.maximum(np.linalg.norm(means[1], axis=1, keepdims=True), 1e-9)
    return means


def cover_depth_gaps(splats: Gaussians, views: Sequence[DepthView], typical_depth: float) -> Gaussians:
    """Return `splats` plus disc splats, placed by plane-sweep stereo, for the pixels they leave uncovered."""
    colored = [view for view in views if view.color is not None]
    scale = SWEEP_CELLS_ACROSS / max(get_view_color(colored[0])[0].shape)
    photos = [
        replace(photo, depth=render(splats, photo.camera).depth.cpu())
        for photo in make_photos(colored, torch.device("cpu"), scale)
    ]
    for index in track(np.random.default_rng(0).permutation(len(photos)), "Covering gaps in depth"):
        photo = photos[index]
        bare = render(splats, photo.camera).opacity[0].cpu().numpy() < 0.7
        if photo.moving is not None:
            bare &= ~photo.moving
        if bare.any():
            depth = _sweep_planes(photo, _choose_neighbors(photo, photos, typical_depth), typical_depth)
            splats = concatenate([splats, _make_gap_discs(photo, depth, bare).to(splats.device)])
    return splats


def _choose_neighbors(photo: Photo, photos: Sequence[Photo], typical_depth: float) -> list[Photo]:
    """Choose the photos to stereo-match with `photo`: the nearest, and some with a wider baseline."""
    poses = np.stack([other.world_from_camera for other in photos]) - photo.world_from_camera
    apart = np.linalg.norm(poses[:, :3, 3], axis=1) / typical_depth + np.linalg.norm(poses[:, :3, 2], axis=1)
    order = np.argsort(apart)[1:]
    spread = np.geomspace(1, max(len(order) / 2, SWEEP_NEIGHBORS), SWEEP_NEIGHBORS)
    ranks = np.unique(spread.round().astype(int) - 1)
    return [photos[index] for index in order[ranks[ranks < len(order)]].tolist()]


def _sweep_planes(photo: Photo, others: Sequence[Photo], typical_depth: float) -> np.ndarray:
    """Estimate a photo's (H, W) depth by plane-sweep stereo against the `others`."""
    known = photo.depth[0].numpy()
    depths = (SWEEP_DEPTHS * np.float32(typical_depth))[:, None, None]
    nearest = np.full(known.shape, typical_depth)
    if known.any():
        nearest = known[tuple(ndimage.distance_transform_edt(known == 0, return_indices=True)[1])]
    points = make_pixel_rays(photo.intrinsics, known.shape) * depths[..., None]
    zeros = np.zeros(points.shape[:3], np.float32)
    costs = sum((_compute_matching_cost(photo, points, other) for other in others), zeros)
    costs = ndimage.uniform_filter(costs / max(len(others), 1), (1, COST_WINDOW_CELLS, COST_WINDOW_CELLS))
    costs += DEPTH_PRIOR_COST * np.abs(np.log(depths / nearest))
    return ndimage.median_filter(depths[costs.argmin(axis=0), 0, 0], 5)


def _compute_matching_cost(photo: Photo, points: np.ndarray, other: Photo) -> np.ndarray:
    """Return the (D, H, W) stereo matching cost against `other` of (D, H, W, 3) points in `photo`'s frame."""
    other_from_photo = invert(other.world_from_camera) @ photo.world_from_camera
    local = transform_points(other_from_photo.astype(np.float32), points)
    depth = local[..., 2]
    pixels = (local / np.maximum(depth, 1e-6)[..., None]) @ other.intrinsics[:2].T.astype(np.float32)
    grid = (2 * pixels + 1) / np.array(other.depth.shape[:0:-1], np.float32) - 1
    places = torch.from_numpy(grid).flatten(0, 1)[None]
    colors = grid_sample(other.color, places, padding_mode="border", align_corners=False)
    sampled_depth = grid_sample(other.depth[None], places, "nearest", align_corners=False)
    surface = sampled_depth.numpy().reshape(depth.shape)
    difference = np.abs(colors.numpy().reshape(3, *depth.shape) - photo.color[0, :, None].numpy())
    outside = (np.abs(grid) > 1).any(axis=-1) | (depth <= 0)
    hidden = (surface > 0) & (depth > 1.1 * surface)
    floating = depth < 0.9 * surface
    color_cost = np.minimum(difference.mean(axis=0), MAX_COLOR_COST)
    return np.select([outside | hidden, floating], [UNSEEN_COST, FLOATING_COST], color_cost)


def _make_gap_discs(photo: Photo, depth: np.ndarray, bare: np.ndarray) -> Gaussians:
    directions = make_pixel_rays(photo.intrinsics, depth.shape)[bare]
    points = transform_points(photo.world_from_camera, directions * depth[bare, None])
    normals = np.broadcast_to(photo.world_from_camera[:3, 2], points.shape)
    sigmas = 0.8 * depth[bare] / photo.intrinsics[0, 0]
    return make_disc_splats(points, normals, photo.color[0].numpy()[:, bare].T, sigmas, 0.8)
