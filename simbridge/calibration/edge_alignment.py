"""Draw a robot's outline towards the edges in a photo, which are far sharper than any depth camera's."""

import cv2
import numpy as np

from reconstruct.core.transforms import invert, transform_points
from simbridge.calibration.point_clouds import PosedRobot

MAX_OUTLINE_POINTS = 500
STRONG_EDGE_LEVELS_PER_PX = 6.0  # Levels of 255 a pixel. Stronger ones count no more, or clutter would win.
IMAGE_MARGIN_PX = 3


class EdgeImage:
    def __init__(self, color: np.ndarray, intrinsics: np.ndarray, world_from_camera: np.ndarray) -> None:
        self.intrinsics, self.world_from_camera, self.shape = intrinsics, world_from_camera, color.shape[:2]
        self.color, self._slopes = color, _compute_gradients(color.astype(np.float32), 0.8)

    def sample_outline(
        self, figure: PosedRobot, world_from_base: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(N, 3) points on the outline, in the base's frame, and their (N, 2) normals in the image."""
        base_from_camera = invert(world_from_base) @ self.world_from_camera
        depth = figure.render_depth(base_from_camera, self.intrinsics, self.shape)
        inside = (depth > 0).astype(np.uint8)
        rim = inside > cv2.erode(inside, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
        y, x = np.nonzero(rim[IMAGE_MARGIN_PX:-IMAGE_MARGIN_PX, IMAGE_MARGIN_PX:-IMAGE_MARGIN_PX])
        y, x = (each[:: len(each) // MAX_OUTLINE_POINTS + 1] + IMAGE_MARGIN_PX for each in (y, x))
        normals = -np.column_stack(
            [slope[y, x] for slope in _compute_gradients(inside.astype(np.float32), 1.5)]
        )
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
        pixels = np.column_stack([np.column_stack([x, y]) + normals / 2, np.ones(len(x))])
        return transform_points(
            base_from_camera, pixels @ np.linalg.inv(self.intrinsics).T * depth[y, x, None]
        ), normals

    def linearize(
        self, points: np.ndarray, normals: np.ndarray, world_from_base: np.ndarray, spread: float
    ) -> np.ndarray:
        """Rows of the slopes for a twist in the base's frame, and the pixels to an edge near `spread`.

        A row is weighted by how clear its edge is.
        """
        camera_from_base = invert(self.world_from_camera) @ world_from_base
        local = transform_points(camera_from_base, points)
        pixels, steps = local / local[:, 2:] @ self.intrinsics[:2].T, np.linspace(-2.5, 2.5, 31) * spread
        if not len(pixels):
            return np.zeros((0, 7))
        places = (pixels[:, None] + steps[:, None] * normals[:, None]).astype(np.float32)
        across, down = (
            cv2.remap(slope, places[..., 0], places[..., 1], cv2.INTER_LINEAR) for slope in self._slopes
        )
        strengths = np.abs(across * normals[:, :1, None] + down * normals[:, 1:, None]).max(axis=2)
        peaks = (strengths >= np.roll(strengths, 1, axis=1)) & (strengths >= np.roll(strengths, -1, axis=1))
        votes = (
            peaks * np.tanh(strengths / STRONG_EDGE_LEVELS_PER_PX) ** 2 * np.exp(-0.5 * (steps / spread) ** 2)
        )
        misses = votes @ steps / (votes.sum(axis=1) + 1e-9)
        focal = normals * self.intrinsics.diagonal()[:2]
        pulls = (
            np.column_stack([focal, -np.einsum("ij,ij->i", focal, local[:, :2] / local[:, 2:])])
            / local[:, 2:]
        )
        pulls = pulls @ camera_from_base[:3, :3]
        return np.column_stack([pulls, np.cross(points, pulls), misses]) * np.sqrt(votes.max(axis=1))[:, None]


def _compute_gradients(image: np.ndarray, sigma: float) -> list[np.ndarray]:
    smooth = cv2.GaussianBlur(image, (0, 0), sigma)
    return [cv2.Sobel(smooth, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1))]
