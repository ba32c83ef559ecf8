"""Crop the photos around the objects at full resolution, for the training steps that sharpen close-ups."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scans.views import PhotoView, get_view_color, resize_color
from reconstruct.tracking.exposure import remove_gain

CROP_MARGIN = 0.25  # A crop extends this share of its longer side beyond the objects.
MIN_CROP_SIDE_PX = 24
MAX_CLOSE_UP_PIXELS = 40_000_000  # This bounds the memory of all crops. The nearest photos are preferred.

WINDOW_SIDE_SHARE = 0.5  # A step's window has this share of a whole training photo's longer side.
# A window is enlarged at least this much, which keeps the splats smooth between the photo's pixels.
MIN_ZOOM = 1.5

# Densification scores are multiplied by this on the objects. The factor fades over some typical depths.
OBJECT_PRIORITY, PRIORITY_FALLOFF_DEPTHS = 4.0, 0.12
MAX_FOCUS_POINTS = 4000


class Focus:
    """The objects' surfaces, on and around which training spends extra splats and steps."""

    def __init__(self, surfaces: Sequence[np.ndarray], typical_depth: float) -> None:
        """Sample equally many points from each of the (N, 3) `surfaces`, so small objects count equally."""
        random, count = np.random.default_rng(0), max(MAX_FOCUS_POINTS // len(surfaces), 1)
        self._points = np.concatenate([random.choice(surface, count) for surface in surfaces])
        self._tree, self._falloff = KDTree(self._points), PRIORITY_FALLOFF_DEPTHS * typical_depth

    def compute_priorities(self, means: np.ndarray) -> np.ndarray:
        """Return the factor by which densification prefers each of the splats at (N, 3) `means`."""
        distances = self._tree.query(means, eps=0.5, distance_upper_bound=3 * self._falloff)[0]
        return np.asarray(1 + (OBJECT_PRIORITY - 1) * np.exp(-np.square(distances / self._falloff)))

    def crop_photos(self, views: Sequence[DepthView]) -> dict[int, DepthView]:
        """Return views whose photos are cropped around the objects, by their index in `views`."""
        positions = np.reshape([view.world_from_camera[:3, 3] for view in views], (-1, 3))
        crops, pixels = {}, 0
        for index in np.argsort(self._tree.query(positions)[0], kind="stable").tolist():
            if views[index].color is not None and pixels < MAX_CLOSE_UP_PIXELS:
                view = _restore_resolution(views[index])
                places = self._project(view)
                if len(places):
                    margin = max(CROP_MARGIN * np.ptp(places, axis=0).max(), MIN_CROP_SIDE_PX)
                    crops[index] = _crop(view, places.min(axis=0) - margin, places.max(axis=0) + margin)
                    pixels += get_view_color(crops[index])[0].size // 3
        return crops

    def choose_window(self, crop: DepthView, whole: DepthView, random: np.random.Generator) -> DepthView:
        """Return a window of `crop` near a random point on the objects, enlarged if the photo is small."""
        (color, intrinsics), (whole_color, whole_intrinsics) = get_view_color(crop), get_view_color(whole)
        zoom = max(MIN_ZOOM * whole_intrinsics[0, 0] / intrinsics[0, 0], 1.0)
        size = np.array(color.shape[1::-1])
        side = np.minimum(max(WINDOW_SIDE_SHARE * max(whole_color.shape) / zoom, MIN_CROP_SIDE_PX), size)
        places = self._project(crop)
        center = random.choice(places) if len(places) else size / 2
        low = np.clip(center + side * random.uniform(-0.8, -0.2, 2), 0, size - side)
        window = _crop(crop, low, low + side)
        color, intrinsics = resize_color(*get_view_color(window), zoom, cubic=True)
        return replace(window, color=color, color_intrinsics=intrinsics)

    def _project(self, view: DepthView) -> np.ndarray:
        """Return the (N, 2) pixel positions of the points that lie in the view's photo."""
        color, intrinsics = get_view_color(view)
        local = transform_points(invert(view.world_from_camera), self._points)
        local = local[local[:, 2] > 0]
        places = local / local[:, 2:] @ intrinsics[:2].T
        return np.asarray(places[((places > 0) & (places < color.shape[1::-1])).all(axis=1)])


def _restore_resolution(view: DepthView) -> DepthView:
    """Return the view with its full-size photo, at the exposure that its reduced photo was corrected to."""
    if not isinstance(view, PhotoView) or view.full_photo is None:
        return view
    color = view.full_photo.decode()
    full_mean, mean = (np.array(cv2.mean(image)[:3]) + 1 for image in (color, get_view_color(view)[0]))
    color = remove_gain(color, np.log(full_mean / mean))
    return replace(view, color=color, color_intrinsics=view.full_photo.intrinsics, full_photo=None)


def _crop(view: DepthView, low: np.ndarray, high: np.ndarray) -> DepthView:
    color, intrinsics = get_view_color(view)
    (left, top), (right, bottom) = np.array([low, high]).round().clip(0).astype(int).tolist()
    shifted = intrinsics - [[0, 0, left], [0, 0, top], [0, 0, 0]]
    return replace(view, color=color[top:bottom, left:right].copy(), color_intrinsics=shifted)
