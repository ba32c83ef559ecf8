"""TSDF fusion of depth frames, with fine voxels near the cameras and coarse voxels farther away."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from scipy.spatial import KDTree

from cuda_kernels.tsdf import BLOCK_SIDE, KEY_STEPS, DepthView, Surface, TsdfVolume
from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.fusion.meshes import (
    compute_normals_and_areas,
    concatenate_surfaces,
    extract_submesh,
    label_components,
)
from reconstruct.fusion.region_of_interest import RegionOfInterest, sample_region_of_interest
from reconstruct.runtime.progress import track
from reconstruct.scans.depth import measure_depth_gaps

# These lengths are multiples of the scan's typical depth.
VOXEL_DEPTH_SHARE = 1 / 200
FINE_RANGE_DEPTHS = 2.0
COARSE_RANGE_DEPTHS = 8.0

COARSE_VOXEL_RATIO = 4
MIN_TRUNCATION_VOXELS = 3.0
MAX_TRUNCATION_VOXELS = 6.0
MAX_FINE_BLOCKS = 40_000  # 490 MB. A scan that covers more ground gets larger voxels.
MIN_FINE_CONFIDENCE = 0.15  # One head-on frame gives 1 at the typical depth, and 0.25 at twice that.
CONFIDENCE_PER_VIEW = 0.04  # With few frames, the minimum confidence is this much per frame instead.
MIN_DEPTH_TOLERANCE = 0.005
MIN_COMPONENT_VERTICES = 30  # Smaller connected components are noise.


@dataclass(frozen=True)
class Resolution:
    """The level of detail of a fused surface, in meters."""

    voxel: float
    pixel: float  # The width of a depth pixel at the typical depth.
    scatter: float  # How far the frames' depths disagree at the typical depth.

    def truncation(self, voxel: float) -> float:
        return float(np.clip(self.scatter, MIN_TRUNCATION_VOXELS * voxel, MAX_TRUNCATION_VOXELS * voxel))


@dataclass(frozen=True)
class FusedSurface:
    fine: Surface
    coarse: Surface  # The coarse surface exists only where there is no fine one.
    resolution: Resolution

    def transform(self, new_from_old: np.ndarray) -> "FusedSurface":
        fine, coarse = (
            replace(surface, vertices=transform_points(new_from_old, surface.vertices))
            for surface in (self.fine, self.coarse)
        )
        return FusedSurface(fine, coarse, self.resolution)

    @cached_property
    def whole(self) -> Surface:
        return concatenate_surfaces([self.fine, self.coarse])

    def sample_region(self, views: Sequence[DepthView]) -> RegionOfInterest:
        surface = self.whole
        normals, areas = compute_normals_and_areas(surface)
        return sample_region_of_interest(surface.vertices, normals, areas * surface.confidence, views)


def fuse_tsdf(
    views: Sequence[DepthView],
    typical_depth: float,
    mismatch: float,
    device: torch.device,
    streamed: Iterable[DepthView] = (),
) -> FusedSurface:
    """Fuse posed depth frames into a fine and a coarse TSDF, and extract their meshes.

    `mismatch` is the disagreement between frames as a share of depth, which the truncation distance must
    span. The `streamed` frames only refine the surfaces that `views` saw, and are not held in memory.
    """
    pixel = typical_depth / float(np.median([view.intrinsics[0, 0] for view in views]))
    voxel = max(VOXEL_DEPTH_SHARE * typical_depth, pixel)
    block_count = _estimate_block_count(views, FINE_RANGE_DEPTHS * typical_depth, voxel)
    voxel *= max(np.sqrt(block_count / MAX_FINE_BLOCKS), 1.0)
    resolution = Resolution(float(voxel), pixel, mismatch * typical_depth)
    near = TsdfVolume(voxel, resolution.truncation(voxel), device)
    far = TsdfVolume(COARSE_VOXEL_RATIO * voxel, COARSE_VOXEL_RATIO * near.truncation, device)
    # All blocks are allocated first, so that each frame can carve away the outliers of the others.
    near.reserve(*views, reach=FINE_RANGE_DEPTHS * typical_depth)
    far.reserve(*views, reach=COARSE_RANGE_DEPTHS * typical_depth)
    for view in chain(track(views, "Fusing depth"), streamed):
        on_device = view.to(device)
        near.carve(on_device)
        far.carve(on_device)
    fine = _drop_small_components(near.extract(min(MIN_FINE_CONFIDENCE, CONFIDENCE_PER_VIEW * len(views))))
    coarse = far.extract()
    if not len(fine.faces):
        raise InputError(
            "The frames' depth agrees on no surface. Check the depth unit, the intrinsics, and the axes and "
            "direction of the poses."
        )
    gaps = KDTree(fine.vertices).query(coarse.vertices, distance_upper_bound=far.voxel_size)[0]
    coarse = extract_submesh(coarse, np.isinf(gaps))
    # Coarse voxels overshoot an edge by a fringe, where no frame measured anything.
    coarse = extract_submesh(coarse, _is_measured(coarse.vertices, views, MIN_DEPTH_TOLERANCE + mismatch))
    return FusedSurface(fine, _drop_small_components(coarse), resolution)


def _is_measured(points: np.ndarray, views: Sequence[DepthView], tolerance: float) -> np.ndarray:
    """Return a mask of the points that some view's depth matches, within the relative `tolerance`."""
    measured = np.zeros(len(points), bool)
    for view in views:
        rows = np.flatnonzero(~measured)
        gaps, depths = measure_depth_gaps(points[rows], view)
        measured[rows] = np.abs(gaps) < tolerance * depths
    return measured


def _estimate_block_count(views: Sequence[DepthView], reach: float, voxel: float) -> int:
    """Estimate the number of TSDF blocks needed, as twice the number that the surface crosses."""
    cells = []
    for view in views:
        step = max(int(4 * voxel * view.intrinsics[0, 0] / reach), 1)
        depth = view.depth[::step, ::step]
        points = make_pixel_rays(view.intrinsics, view.depth.shape)[::step, ::step] * depth[..., None]
        world = transform_points(view.world_from_camera, points[(depth > 0) & (depth < reach)])
        cells.append(np.unique(np.floor(world / (BLOCK_SIDE * voxel)).astype(np.int64) @ KEY_STEPS))
    return 2 * len(np.unique(np.concatenate(cells)))


def _drop_small_components(surface: Surface) -> Surface:
    labels = label_components(surface.faces, np.ones(len(surface.vertices), bool))
    return extract_submesh(surface, np.bincount(labels)[labels] >= MIN_COMPONENT_VERTICES)
