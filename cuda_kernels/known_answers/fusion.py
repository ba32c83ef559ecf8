"""Check TSDF fusion and meshing on frames of a sloped, colored plane."""

import math

import numpy as np
import torch

from cuda_kernels.known_answers.workload import Workload, measure_error_without_outliers, measure_max_error
from cuda_kernels.tsdf import PLANES, DepthView, TsdfVolume

TRUNCATION_VOXELS = 4
PLANE_SLOPES = np.array([0.08, -0.05])
PLANE_HEIGHT_M = 1.2  # The cameras are near the origin, and look along z.
CAMERA_POSITIONS_M = ((0, 0, 0), (0.06, 0.02, 0.03), (-0.04, -0.05, -0.02))
CONFIDENCES = (1.0, 0.5, 2.0)
SHARED_HALF_SIZE_M = np.array([0.5, 0.35])  # Half the size of the rectangle that every frame sees.
# This box holds free space, the plane, the space behind it, and voxels that are outside the images.
CARVED_BOX_M = np.array([(-0.8, -0.3, 0.95), (0.3, 0.6, 1.3)])
MAX_COMPARED_VOXELS = 200_000


def check_fusion(device: torch.device, workload: Workload) -> float:
    """Integrate frames into a volume that has to grow, and compare its mesh with the plane."""
    truncation_m = TRUNCATION_VOXELS * workload.voxel_size_m
    volume = TsdfVolume(workload.voxel_size_m, truncation_m, device, capacity=16)
    frames = generate_frames(workload)
    volume.integrate(*frames)
    surface = volume.extract()
    is_shared = (np.abs(surface.vertices[:, :2]) < SHARED_HALF_SIZE_M).all(1)
    if not is_shared.any() or not np.isfinite(surface.vertices).all() or _has_holes(surface.faces, is_shared):
        return math.inf
    vertices = surface.vertices[is_shared]
    heights_m = vertices[:, 2] - PLANE_HEIGHT_M - vertices[:, :2] @ PLANE_SLOPES
    return max(
        measure_max_error(torch.tensor(heights_m / truncation_m), 0),
        measure_max_error(torch.tensor(surface.colors[is_shared]), torch.tensor(_paint(vertices))),
        measure_max_error(torch.tensor(surface.confidence[is_shared] / sum(CONFIDENCES)), 1),
        abs(_measure_coverage(surface.vertices[surface.faces]) - 1),
    )


def check_carving(device: torch.device, workload: Workload) -> float:
    """Fuse frames into all blocks of a box, and return the voxels' error against a NumPy reference."""
    truncation_m = TRUNCATION_VOXELS * workload.voxel_size_m
    volume = TsdfVolume(workload.voxel_size_m, truncation_m, device)
    frames = generate_frames(workload)
    volume.reserve(*frames)
    volume.cover(*CARVED_BOX_M)
    for frame in frames:
        volume.carve(frame)
    positions = volume.positions().reshape(-1, 3)
    stride = len(positions) // MAX_COMPARED_VOXELS | 1  # An odd stride meets every position within a block.
    actual = volume.voxels.transpose(1, 2).reshape(-1, PLANES)[::stride]
    expected = _fuse_voxels(positions[::stride], frames, truncation_m)
    return measure_error_without_outliers(actual, torch.from_numpy(expected))


def _paint(points: np.ndarray) -> np.ndarray:
    x, y = points[..., 0], points[..., 1]
    return 0.5 + 0.3 * np.stack([np.sin(2 * x), np.cos(2 * y), np.sin(x - y)], axis=-1)


def generate_frames(workload: Workload) -> list[DepthView]:
    rows, columns = np.indices((workload.height, workload.width))
    rays = np.stack([columns, rows, np.ones_like(rows)], axis=-1) @ np.linalg.inv(workload.intrinsics).T
    normal = np.array([*-PLANE_SLOPES, 1])
    frames = []
    for position, confidence in zip(CAMERA_POSITIONS_M, CONFIDENCES, strict=True):
        world_from_camera = np.eye(4)
        world_from_camera[:3, 3] = position
        depth = (PLANE_HEIGHT_M - normal @ position) / (rays @ normal)
        color = np.round(255 * _paint(rays * depth[..., None] + position)).astype(np.uint8)
        weights = np.full_like(depth, confidence)
        frames.append(DepthView(depth, workload.intrinsics, world_from_camera, weights, color))
    return frames


def _fuse_voxels(positions: np.ndarray, frames: list[DepthView], truncation_m: float) -> np.ndarray:
    """Fuse frames in NumPy. Return (N, PLANES) voxels: mean distance, weight, mean color, color weight."""
    distance_sums, color_sums = np.zeros((len(positions), 2)), np.zeros((len(positions), 4))
    for frame in frames:
        assert frame.color is not None
        points = positions - frame.world_from_camera[:3, 3]
        column, row, _ = np.floor(points @ frame.intrinsics.T / points[:, 2:] + 0.5).astype(int).T
        height, width = frame.depth.shape
        is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        pixel = row.clip(0, height - 1), column.clip(0, width - 1)
        distance = (frame.depth[pixel] - points[:, 2]) / truncation_m
        weight = np.where(is_inside, frame.confidence[pixel] * (2 + 2 * distance).clip(0, 1), 0)
        distance_sums += np.column_stack([weight * distance.clip(max=1), weight])
        color_weight = np.where(distance < 1, weight, 0)[:, None]
        color_sums += np.hstack([color_weight * frame.color[pixel] / 255, color_weight])
    for sums in (distance_sums, color_sums):
        sums[:, :-1] /= sums[:, -1:].clip(min=1e-30)
    return np.hstack([distance_sums, color_sums])


def _measure_coverage(triangles: np.ndarray) -> float:
    """Return the fraction of the rectangle seen by all frames that front-facing triangles cover.

    Areas are weighted by a Hann window, so that it does not matter how the triangles cross the border.
    """
    (x1, y1), (x2, y2) = ((triangles[:, corner, :2] - triangles[:, 0, :2]).T for corner in (1, 2))
    areas = (x2 * y1 - x1 * y2) / 2
    centers = (triangles[:, :, :2].mean(1) / SHARED_HALF_SIZE_M).clip(-1, 1)
    return float(areas @ (np.cos(np.pi / 2 * centers) ** 2).prod(1) / SHARED_HALF_SIZE_M.prod())


def _has_holes(faces: np.ndarray, is_inside: np.ndarray) -> bool:
    """Return whether the mesh has an edge with only one face, at a vertex in the mask `is_inside`."""
    starts = faces.ravel().astype(np.int64)
    ends = np.roll(faces, -1, axis=1).ravel().astype(np.int64)
    outgoing = (starts * len(is_inside) + ends)[is_inside[starts]]
    incoming = (ends * len(is_inside) + starts)[is_inside[ends]]
    return not np.array_equal(np.sort(outgoing), np.sort(incoming))
