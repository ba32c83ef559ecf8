"""Find occluding contours in a depth image, and oriented edges in a photo."""

from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.scans.pyramid import BLACK_LEVEL

MIN_DEPTH_STEP = 0.02  # The smallest step that makes an edge, as a share of depth.
MIN_STEP_SLOPE = 8.0  # In pixel widths. A smaller step may be a surface that is seen at a grazing angle.
MAX_HOLE_WIDTH = 0.07  # The widest hole in an edge, as a share of the image's longest side.
MAX_CONTOUR_POINTS = 1200
MIN_CONTOUR_LENGTH = 0.025  # Contours shorter than this share of the image's longest side are speckle.
MIN_CONTRAST = 0.012  # The gradient of log brightness, per pixel, at which a lone edge counts half.
CONTRAST_WINDOW_PX = 21


class Contours(NamedTuple):
    """Points on the near side of depth discontinuities."""

    pixels: np.ndarray  # (N, 2), in the depth image
    depths: np.ndarray  # (N,)
    normals: np.ndarray  # (N, 2) unit vectors in the image, from the near side to the far side

    def points(self, intrinsics: np.ndarray) -> np.ndarray:
        """Back-project the contour pixels, and return them as (N, 3) points in the depth camera's frame."""
        rays = (self.pixels - intrinsics[:2, 2]) / intrinsics.diagonal()[:2]
        return np.column_stack([rays * self.depths[:, None], self.depths])

    def select(self, rows: np.ndarray) -> "Contours":
        return Contours(self.pixels[rows], self.depths[rows], self.normals[rows])


def find_contours(depth: np.ndarray, intrinsics: np.ndarray) -> Contours:
    """Find a depth image's occluding contours, including those with a hole between the two surfaces.

    A wide hole is taken to be the shadow that the near surface casts on the far one.
    """
    known = depth > 0
    if not known.any():
        return Contours(np.zeros((0, 2)), np.zeros(0), np.zeros((0, 2)))
    gaps, labels = cv2.distanceTransformWithLabels(
        (~known).astype(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    filled = cv2.medianBlur(np.log(depth[known])[labels - 1], 3)
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    rise, fall = cv2.dilate(filled, cross) - filled, filled - cv2.erode(filled, cross)
    # Across a hole, a slanted surface makes a step in proportion to the hole's width.
    min_step = np.maximum(MIN_DEPTH_STEP, (MIN_STEP_SLOPE + 4 * gaps) / intrinsics[0, 0])
    on_step = (rise > min_step) & (rise > 2 * fall) & (gaps < MAX_HOLE_WIDTH / 2 * max(depth.shape))
    _, pieces, stats, _ = cv2.connectedComponentsWithStats(cv2.dilate(on_step.astype(np.uint8), cross))
    extents = stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)
    y, x = np.nonzero(on_step & (extents > MIN_CONTOUR_LENGTH * max(depth.shape))[pieces])
    stride = len(y) // MAX_CONTOUR_POINTS + 1
    y, x = y[::stride], x[::stride]

    smooth = cv2.GaussianBlur(filled, (0, 0), max(max(depth.shape) / 250, 1.2))
    normals = np.column_stack([cv2.Sobel(smooth, -1, *order)[y, x] for order in ((1, 0), (0, 1))])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    # The step lies half a pixel beyond the near side's last pixel, and the first pixel of a hole is shared.
    outward = 0.5 * np.abs(normals).max(axis=1) - np.maximum(gaps[y, x] - 1, 0)
    pixels = np.column_stack([x, y]) + outward[:, None] * normals
    return Contours(pixels, np.exp(filled[y, x]).astype(float), normals.astype(float))


def compute_edge_field(color: np.ndarray) -> np.ndarray:
    """Return an (H, W, 2) field of edges, as the cosine and sine of twice the gradient's angle.

    Each vector's length is the edge's local relative contrast, from 0 to 1. The doubled angle ignores
    which side is brighter, and texture of random orientation averages to zero.
    """
    logs = np.log(cv2.GaussianBlur(color.astype(np.float32), (0, 0), 0.8) + np.float32(2 * BLACK_LEVEL))
    across, down = (cv2.Sobel(logs, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    mean = np.full((1, 3), 1 / 3, np.float32)
    xx, yy, xy = (cv2.transform(product, mean) for product in (across * across, down * down, across * down))
    magnitude = np.sqrt(xx + yy)
    surroundings = cv2.blur(magnitude, (CONTRAST_WINDOW_PX, CONTRAST_WINDOW_PX))
    scale = 1 / ((magnitude + 2 * surroundings + MIN_CONTRAST) * (magnitude + np.float32(1e-6)))
    return cv2.merge([(xx - yy) * scale, 2 * xy * scale])


def encode_double_angles(normals: np.ndarray) -> np.ndarray:
    """Encode (N, 2) unit normals as the cosine and sine of twice their angle, as in an edge field."""
    x, y = normals.T
    return np.column_stack([x * x - y * y, 2 * x * y])


def sample_image(image: np.ndarray, pixels: np.ndarray, outside: float = 0.0) -> np.ndarray:
    """Interpolate an (H, W, C) image at (N, 2) or (N, M, 2) pixels."""
    if not len(pixels):
        return np.zeros((*pixels.shape[:-1], image.shape[2]), np.float32)
    grid = pixels.reshape(len(pixels), -1, 2).astype(np.float32)
    values = cv2.remap(image, grid[..., 0], grid[..., 1], cv2.INTER_LINEAR, borderValue=(outside,) * 4)
    return values.reshape(*pixels.shape[:-1], image.shape[2])
