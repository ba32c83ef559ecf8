"""Score photos at depth frames by whether they show the same texture as their neighbors there.

This needs poses and no steps in depth, so it also works on flat things under a phone's LiDAR.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scans.edges import sample_image
from reconstruct.scans.images import BrokenFrameError, ImageSource, read_color
from reconstruct.scans.pyramid import DEPTH_TOLERANCE, compute_shading
from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import Thumbnail, make_frame_thumbnail

TEXTURE_SIDE_PX = 128
TEXTURE_WINDOW_PX = 15  # Brightness that varies more slowly is lighting.
MIN_SHARED_PIXELS = 500
CACHED_VIEWS = 256


class _TexturedView(NamedTuple):
    glance: Thumbnail
    texture: np.ndarray  # (H, W), NaN where there is no color
    pose: np.ndarray


class PhotoConsistency:
    """Compares two photos, each laid on a depth frame of a scan with poses."""

    def __init__(self, scan: Scan, photos: Mapping[int, ImageSource]) -> None:
        self._scan = scan
        self._view = lru_cache(maxsize=CACHED_VIEWS)(self._make_view)
        self._photo = lru_cache(maxsize=4)(lambda key: read_color(photos[key]))

    def compare(self, first: tuple[int, int], second: tuple[int, int]) -> float | None:
        """Return the correlation of two photos' textures on the surface that both of their frames see.

        Each argument is a photo's key and a frame's index. The result is None if they share too little.
        """
        source, target = self._view(*first), self._view(*second)
        if source is None or target is None:
            return None
        depth = source.glance.depth
        points = (make_pixel_rays(source.glance.intrinsics, depth.shape) * depth[..., None])[depth > 0]
        points = transform_points(invert(target.pose) @ source.pose, points)
        pixels = points @ target.glance.intrinsics[:2].T / np.maximum(points[:, 2:], 1e-6)
        seen_depth, seen = sample_image(np.dstack([target.glance.depth, target.texture]), pixels).T
        own = source.texture[depth > 0]
        shared = (np.abs(seen_depth - points[:, 2]) < DEPTH_TOLERANCE * seen_depth) & np.isfinite(own + seen)
        if shared.sum() < MIN_SHARED_PIXELS or not own[shared].std() * seen[shared].std():
            return None
        return float(np.corrcoef(own[shared], seen[shared])[0, 1])

    def _make_view(self, photo: int, index: int) -> _TexturedView | None:
        frame, optics = self._scan.load_without_color(index), self._scan.stored[index].color_optics
        try:
            color = self._photo(photo)
        except BrokenFrameError:
            return None
        if color.shape[1::-1] != optics.size or frame.world_from_camera is None:
            return None
        glance = make_frame_thumbnail(
            replace(frame, color=optics.undistort(color, smoothly=True)), TEXTURE_SIDE_PX
        )
        shade = compute_shading(glance.rgba)[..., 0]
        total, share = (
            cv2.blur(image, (TEXTURE_WINDOW_PX, TEXTURE_WINDOW_PX))
            for image in (np.nan_to_num(shade), np.isfinite(shade).astype(np.float32))
        )
        return _TexturedView(
            glance, shade - total / np.maximum(share, np.float32(1e-6)), frame.world_from_camera
        )
