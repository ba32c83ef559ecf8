"""Complete one object's shape from its observed surface, its silhouettes, primitives and symmetry.

If a box fits the whole surface, the shape is that box. Otherwise fitted primitives and symmetries give a
convex envelope, and the shape is that envelope minus the space that was observed to be empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.cavities import hollow_container
from reconstruct.bodies.evidence import Evidence
from reconstruct.bodies.primitive_fitting import Box, fit_box, fit_primitive, grow_under_loads
from reconstruct.bodies.symmetry import Revolution, fit_revolution, mirror_points
from reconstruct.bodies.voxel_grid import VOXELS_ALONG, VoxelGrid
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.fusion.tsdf import Resolution
from reconstruct.segmentation.instances import Instance
from reconstruct.segmentation.parts import MIN_CONTAINER_SHARE, find_inward_points
from reconstruct.segmentation.silhouettes import distance_outside_visual_hull

MAX_POINTS = 4000
MAX_EXACT_BOX_MISFIT = 0.2  # Misfit is twice the outlier share, plus the box's share in free space.
MIN_ROUGH_BOX_INLIERS, MAX_ROUGH_BOX_RULED_OUT = 0.7, 0.35  # An open carton is a rough box.
MIN_CUP_SHARE = 0.04  # A round object with this share of its surface facing inward may be a cup.
MIN_WALL_M = 0.003
MAX_WALL_GAP_TOLERANCES = 8.0  # A wall that ends this near to the base is extended down to it.
SILHOUETTE_SLACK_PIXELS = 0.75
LOWEST_BAND = 0.25  # The share of the observed height that is continued down to the base.
UNOBSERVED_DEPTH_M = 0.01
PORE_RADIUS_M = 0.005
SKIRT_TOLERANCES = 2.5  # Up to this height, depth blurs an object outward into the support.
MIN_HANDLE_SHARE = 0.025
MIN_PROTRUSION = 0.7  # A handle stands out from the body by at least this share of the truncation distance.


@dataclass(frozen=True)
class Shape:
    grid: VoxelGrid
    field: np.ndarray  # The signed distance in meters, negative inside.
    is_container: bool = False
    has_assumed_floor: bool = False  # Whether the floor is a guess, so the object may be an open ring.


@dataclass(frozen=True)
class ShapeContext:
    views: Sequence[DepthView]
    surface: SceneSurface
    device: torch.device
    floor: float  # The shape may not reach below this height.
    ceiling: float | None = None  # The underside of another object that hides this one's top.
    loads: Sequence[np.ndarray] = ()  # The (N, 3) surface points of each object that is stacked on it.


def complete_shape(instance: Instance, evidence: Evidence, context: ShapeContext) -> Shape:
    """Return the signed distance field of a whole object, including the sides that no camera saw."""
    if instance.normals is None:
        return _shape_from_silhouettes(instance, context)
    step = len(instance.points) // MAX_POINTS + 1
    points, normals = instance.points[::step], instance.normals[::step]
    if context.ceiling is not None:
        top = points[:, 2] > np.quantile(points[:, 2], 0.8)
        points = np.vstack([points, points[top] * (1, 1, 0) + (0, 0, context.ceiling)])
        normals = np.vstack([normals, normals[top]])
    inward = find_inward_points(points, normals)
    is_open = inward.mean() > MIN_CONTAINER_SHARE

    box = fit_box(points, normals, evidence)
    box_points = box.sample_surface()
    ruled_out = evidence.rules_out(box_points)
    misfit = 2 * (1 - box.inlier_share(points, evidence.tolerance)) + ruled_out.mean()
    if misfit < MAX_EXACT_BOX_MISFIT and not is_open:
        return _shape_from_box(grow_under_loads(box, context.loads, evidence), context)

    # A wall that was seen from one side only gets a thickness.
    longest_side = np.ptp(box.bounds, axis=0).max()
    min_wall = max(MIN_WALL_M, 1.5 * context.surface.voxel, 1.2 * longest_side / VOXELS_ALONG)
    backs = points - min_wall * normals
    feet = _find_wall_feet(points, normals, evidence)
    revolution = fit_revolution(points, normals, box, evidence)
    if revolution is not None:
        is_open = inward.mean() > MIN_CUP_SHARE
        profile = np.vstack([group[revolution.symmetric] for group in (points, backs, feet)])
        inferred = revolution.axis.sweep(profile[:: len(profile) // 600 + 1]).reshape(-1, 3)
    elif _is_roughly_a_box(box, points, ruled_out, evidence):
        inferred = box_points[~ruled_out]
    else:
        inferred = np.zeros((0, 3))
    known = np.vstack([points, backs, feet, inferred])
    mirrored = mirror_points(known[:: len(known) // MAX_POINTS + 1], evidence, may_flip=not is_open)
    known = _extend_down(np.vstack([known, mirrored]), evidence)

    grid = VoxelGrid(known, context.floor, context.surface.resolution, context.device)
    envelope = grid.hull_distances(known)
    distances, weights = grid.fuse(context.views)
    if revolution is not None:
        distances, weights = _average_about_axis(distances, weights, grid, revolution, points)
    field = np.maximum(envelope, np.where(weights > 0, distances, -UNOBSERVED_DEPTH_M))
    field = _carve_silhouettes(field, grid, instance, context.surface.resolution)
    field = _trim_skirt(field, grid, evidence)
    if is_open:
        observed = instance.points if revolution is None else _sweep_densely(revolution, points, grid)
        empty = np.ones(field.shape, bool)
        empty.flat[grid.sample(np.arange(field.size).reshape(field.shape), observed)] = False
        surface_distances = ndimage.distance_transform_edt(empty, grid.voxel)
        hollowed = hollow_container(
            field, envelope, surface_distances, points[inward], grid, min_wall, evidence.base, context.surface
        )
        if hollowed is not None:
            field, has_assumed_floor = hollowed
            return Shape(grid, _close_pores(field, grid), True, has_assumed_floor)
    return Shape(grid, _close_pores(field, grid))


def _trim_skirt(field: np.ndarray, grid: VoxelGrid, evidence: Evidence) -> np.ndarray:
    """Clip the lowest voxel layers to the outline above them, since depth blurs them into the support."""
    heights, skirt = grid.positions[0, 0, :, 2] - evidence.base, SKIRT_TOLERANCES * evidence.tolerance
    layer = int(np.searchsorted(heights, skirt))
    if not (field[:, :, heights > 3 * skirt] < 0).any() or not (field[:, :, layer] < 0).any():
        return field
    section = field[:, :, layer].copy()
    section[ndimage.binary_erosion(ndimage.binary_fill_holes(section < 0))] = -UNOBSERVED_DEPTH_M
    field = field.copy()
    field[:, :, :layer] = np.maximum(field[:, :, :layer], section[..., None])
    return field


def _close_pores(field: np.ndarray, grid: VoxelGrid) -> np.ndarray:
    """Fill the narrow holes and cracks that noisy depth leaves, by a morphological closing."""
    padding = int(PORE_RADIUS_M / grid.voxel) + 2
    dilated = ndimage.distance_transform_edt(np.pad(field >= 0, padding, constant_values=True), grid.voxel)
    depths = ndimage.distance_transform_edt(dilated <= PORE_RADIUS_M, grid.voxel)
    closed = PORE_RADIUS_M + grid.voxel - depths[(slice(padding, -padding),) * 3]
    return np.where(closed < 0, np.minimum(field, closed), field).astype(np.float32)


def _shape_from_box(box: Box, context: ShapeContext) -> Shape:
    grid = VoxelGrid(box.sample_surface(), context.floor, context.surface.resolution, context.device)
    return Shape(grid, box.signed_distances(grid.positions))


def _shape_from_silhouettes(instance: Instance, context: ShapeContext) -> Shape:
    primitive = fit_primitive(instance.silhouettes, instance.points)
    points = instance.points if primitive is None else primitive
    points = np.vstack([points, points[points[:, 2] < points[:, 2].min() + 1e-4] * (1, 1, 0) - (0, 0, 0.002)])
    grid = VoxelGrid(points, context.floor, context.surface.resolution, context.device)
    field = grid.hull_distances(points)
    if primitive is None:
        field = _carve_silhouettes(field, grid, instance, context.surface.resolution)
    return Shape(grid, field)


def _is_roughly_a_box(box: Box, points: np.ndarray, ruled_out: np.ndarray, evidence: Evidence) -> bool:
    tolerance = max(2 * evidence.tolerance, 0.05 * np.ptp(box.bounds, axis=0).min())
    has_enough_inliers = box.inlier_share(points, tolerance) > MIN_ROUGH_BOX_INLIERS
    return has_enough_inliers and ruled_out.mean() < MAX_ROUGH_BOX_RULED_OUT


def _find_wall_feet(points: np.ndarray, normals: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Return `points`, with the lowest points of upright walls moved down to the supporting surface."""
    heights = points[:, 2] - evidence.base
    reach = min(MAX_WALL_GAP_TOLERANCES * evidence.tolerance, LOWEST_BAND * heights.max())
    is_foot = (heights < reach) & (np.abs(normals[:, 2]) < 0.25)
    return points - np.outer(is_foot * (heights + evidence.tolerance / 2), (0, 0, 1))


def _extend_down(points: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Return `points` plus a copy of the lowest ones, moved down to what the object stands on."""
    lowest = np.quantile(points[:, 2], 0.01)
    band = points[points[:, 2] < lowest + LOWEST_BAND * (points[:, 2].max() - lowest)]
    drop = lowest - evidence.base
    return np.vstack([points, band - (0, 0, drop + evidence.tolerance / 2)]) if drop > 0 else points


def _average_about_axis(
    distances: np.ndarray, weights: np.ndarray, grid: VoxelGrid, revolution: Revolution, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Average a TSDF around the axis of revolution, except near asymmetric parts such as a handle."""
    radii, along = revolution.axis.to_profile(grid.positions)
    coordinates = np.stack([radii, along - along.min()]) / grid.voxel
    cells = np.rint(coordinates).astype(int)
    shape = cells.reshape(2, -1).max(axis=1) + 1
    rings = np.ravel_multi_index(tuple(cells), shape).ravel()
    sums = (np.bincount(rings, values.ravel(), shape.prod()) for values in (distances * weights, weights))
    total, weight = (
        ndimage.map_coordinates(image.reshape(shape), coordinates, order=1, mode="nearest") for image in sums
    )
    averaged = total / np.maximum(weight, 1e-9)
    protrudes = grid.sample(averaged, points) > MIN_PROTRUSION * averaged.max()
    asymmetric = points[~revolution.symmetric & protrudes]
    if len(asymmetric) < MIN_HANDLE_SHARE * len(points):  # Fewer are noise, or belong to a neighbor.
        return averaged, weight
    in_handle = (weights > 0) & (distances < grid.voxel) & (averaged > grid.voxel)
    gaps = KDTree(asymmetric).query(grid.positions[in_handle], distance_upper_bound=UNOBSERVED_DEPTH_M)[0]
    in_handle[in_handle] = np.isfinite(gaps)
    return np.where(in_handle, distances, averaged), weight


def _sweep_densely(revolution: Revolution, points: np.ndarray, grid: VoxelGrid) -> np.ndarray:
    """Return the observed surface swept about the axis, with a point in about every voxel."""
    symmetric = points[revolution.symmetric]
    radii, along = revolution.axis.to_profile(symmetric)
    distinct = np.unique(np.column_stack([radii, along]) // grid.voxel, axis=0, return_index=True)[1]
    swept = revolution.axis.sweep(symmetric[distinct], int(2 * np.pi * radii.max() / grid.voxel) + 1)
    return np.vstack([points, swept.reshape(-1, 3)])


def _carve_silhouettes(
    field: np.ndarray, grid: VoxelGrid, instance: Instance, resolution: Resolution
) -> np.ndarray:
    near, field = field < 2 * grid.voxel, field.copy()
    outside = distance_outside_visual_hull(instance.silhouettes, grid.positions[near])
    field[near] = np.maximum(field[near], outside - SILHOUETTE_SLACK_PIXELS * resolution.pixel)
    return field
