"""The frames from which a registration is estimated, and how well their contours meet their photos' edges."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.scans.depth import clean_depth, resample_nearest
from reconstruct.scans.edges import (
    Contours,
    compute_edge_field,
    encode_double_angles,
    find_contours,
    sample_image,
)
from reconstruct.scans.pyramid import compute_shading
from reconstruct.scans.scan import Frame
from reconstruct.tracking.registration.model import CameraMotion, ColorCamera, Projection

PYRAMID_SIDES_PX = (128, 320, 640)  # The longest side of each level. Photos are never enlarged.
# A depth sensor's contours are ragged, so an edge within this many pixels of one counts for it.
CONTOUR_TOLERANCE_PX = np.array([-1.0, 0.0, 1.0])
DISPLACEMENT_GRID = 32


@dataclass(frozen=True, eq=False)
class PhotoLevel:
    intrinsics: np.ndarray  # As stated.
    edges: np.ndarray  # (H, W, 2), from `compute_edge_field`
    shading: np.ndarray  # (H, W, 3): log brightness and its gradient


@dataclass(frozen=True, eq=False)
class FrameSample:
    index: int  # In the scan.
    depth: np.ndarray
    depth_intrinsics: np.ndarray
    contours: Contours
    levels: list[PhotoLevel]  # From the smallest.
    motion: CameraMotion

    def project_contours(self, camera: ColorCamera, level: int) -> Projection:
        points = self.contours.points(self.depth_intrinsics)
        return camera.project(points, self.levels[level].intrinsics, self.motion)

    def edge_responses(self, pixels: np.ndarray, level: int, offsets: np.ndarray) -> np.ndarray:
        """Return (N, M) strengths of edges parallel to each contour point, at offsets along its normal."""
        normals = self.contours.normals
        field = sample_image(self.levels[level].edges, pixels[:, None] + offsets[:, None] * normals[:, None])
        return np.einsum("nmc,nc->nm", field, encode_double_angles(normals))

    def score_contours(self, camera: ColorCamera) -> np.ndarray:
        """Return, for each contour point, the strength of the photo's edge under it. Chance gives about 0."""
        pixels = self.project_contours(camera, 1).pixels
        return self.edge_responses(pixels, 1, CONTOUR_TOLERANCE_PX).mean(axis=1)

    def measure_displacement(self, camera: ColorCamera, other: ColorCamera) -> float:
        """Return the median distance between a point's pixels under two cameras, as a share of the photo."""
        step = max(max(self.depth.shape) // DISPLACEMENT_GRID, 1)
        points = (make_pixel_rays(self.depth_intrinsics, self.depth.shape) * self.depth[..., None])[
            ::step, ::step
        ]
        points = points[points[..., 2] > 0]
        if not len(points):
            return 0.0
        photo = self.levels[0]
        ours, theirs = (
            each.project(points, photo.intrinsics, self.motion).pixels for each in (camera, other)
        )
        return float(np.median(np.linalg.norm(ours - theirs, axis=1))) / max(photo.edges.shape)

    def with_depth_zoom(self, zoom: np.ndarray) -> "FrameSample":
        return replace(self, depth_intrinsics=self.depth_intrinsics @ zoom)

    def with_contours(self, rows: np.ndarray) -> "FrameSample":
        return replace(self, contours=self.contours.select(rows))


def make_sample(index: int, frame: Frame, motion: CameraMotion) -> FrameSample:
    """Reduce a frame that has color to what registration needs."""
    assert frame.color is not None
    scale = min(PYRAMID_SIDES_PX[-1] / max(frame.depth.shape), 1.0)
    shape, intrinsics = scale_camera(frame.depth.shape, frame.depth_intrinsics, scale)
    depth = clean_depth(resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, shape), intrinsics)
    sides = [min(side, max(frame.color.shape)) for side in PYRAMID_SIDES_PX]
    levels = {side: _make_level(frame.color, frame.color_intrinsics, side) for side in set(sides)}
    contours = find_contours(depth, intrinsics)
    return FrameSample(index, depth, intrinsics, contours, [levels[side] for side in sides], motion)


def _make_level(color: np.ndarray, intrinsics: np.ndarray, side: int) -> PhotoLevel:
    shape, intrinsics = scale_camera(color.shape, intrinsics, side / max(color.shape))
    color = cv2.resize(color, shape[::-1], interpolation=cv2.INTER_AREA)
    shading = compute_shading(cv2.cvtColor(color, cv2.COLOR_RGB2RGBA))
    return PhotoLevel(intrinsics, compute_edge_field(color), shading)
