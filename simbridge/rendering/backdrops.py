"""Show a photo from the real camera behind the robot and the objects, by differential rendering.

The scene is rendered as usual. Each pixel then gains the difference between the photo and a render of the
bare background, in proportion to how much of the background's light reaches it. Occlusion, soft edges and
shadows therefore carry over to the photo.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from cuda_kernels.shadows import Lighting
from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.entities import BACKGROUND_INDEX, HIDDEN_POSE
from reconstruct.scene.manifest import Camera
from reconstruct.splats.push_pull import extend_colors
from simbridge.rendering.images import View, apply_color_map, as_array_like, get_array_module
from simbridge.rendering.scene_splats import SplatBodies

MAX_CACHED_DIFFERENCES = 64  # Each randomized episode has its own camera pose, and so its own difference.
EMPTY_PIXEL_DEPTH_M = 10.0
SUPPORT_BAND_M = 0.03  # The main support counts as scanned even where it was inpainted or continued.
# Where the photo ends or was erased, it fades into the render. These are shares of the image's longer side.
FEATHER_SHARE, SMOOTHING_SHARE = 0.01, 0.015


class BackdropRenderer:
    """Composites renders of `splats` over the backdrops of the scene in `folder`.

    `fixtures` has the pose of each fixture that is a body of its own. The photo shows them too.
    """

    def __init__(
        self, splats: SplatBodies, folder: Path, fixtures: Mapping[int, np.ndarray] | None = None
    ) -> None:
        self._splats, self._folder = splats, folder
        self._static_poses = {BACKGROUND_INDEX: np.eye(4), **(fixtures or {})}
        self._get_photo = lru_cache(MAX_CACHED_DIFFERENCES)(lambda name: read_backdrop(folder / name))
        self._get_difference = lru_cache(MAX_CACHED_DIFFERENCES)(self._compute_difference)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the renderer without its caches, so that a scene that has rendered can still be pickled."""
        return type(self), (self._splats, self._folder, self._static_poses)

    def composite(
        self,
        views: View[Any],
        camera: Camera,
        scene_from_camera: np.ndarray,
        scene_from_body: np.ndarray,
        fixed: bool,
        scales: np.ndarray | None = None,
        lighting: Lighting | None = None,
    ) -> View[Any]:
        """Return rendered views over the camera's backdrop, and with its color map applied to all the rest.

        The views share the 4x4 `scene_from_camera`. The other arguments are those of `SplatBodies.render`.
        """
        rgb = views.rgb if camera.color_map is None else apply_color_map(views.rgb, camera.color_map)
        view = (np.array(camera.intrinsics), scene_from_camera, camera.width, camera.height)
        matte = self._matte.render(*view, scene_from_body, fixed, scales, lighting)
        xp = get_array_module(rgb)
        shares = xp.asarray(matte.to_numpy().rgb if xp is np else matte.rgb, dtype=xp.int32)
        difference = self._get_difference(camera.model_dump_json(), scene_from_camera.tobytes())[0]
        added = (shares * as_array_like(rgb, difference) + 127) // 255
        return replace(views, rgb=xp.asarray((rgb + added).clip(0, 255), dtype=xp.uint8))

    def find_photo_pixels(self, camera: Camera, scene_from_camera: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the pixels that show the photo, given the (V, H, W) ids of rendered views."""
        is_known = self._get_difference(camera.model_dump_json(), scene_from_camera.tobytes())[1]
        return np.asarray(is_known & (ids == BACKGROUND_INDEX))

    @cached_property
    def _matte(self) -> SplatBodies:
        """The same bodies, of which the static ones are white and all others are black."""
        bodies = self._splats.bodies
        is_static = torch.isin(bodies, bodies.new_tensor(list(self._static_poses)))
        return self._splats.with_flat_colors(is_static, background=1.0)

    @cached_property
    def _inferred(self) -> SplatBodies:
        """The same bodies, in white where they are inferred and otherwise in black."""
        return self._splats.with_flat_colors(self._splats.gaussians.is_inferred(), background=1.0)

    def _compute_difference(self, camera_json: str, pose_bytes: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return the photo minus the bare background, and a mask of the pixels that the photo has.

        Elsewhere the difference is extended smoothly, which matches the render's colors to the photo's.
        """
        camera, pose = Camera.model_validate_json(camera_json), np.frombuffer(pose_bytes).reshape(4, 4)
        assert camera.backdrop is not None
        bodies = np.array([[self._static_poses.get(i, HIDDEN_POSE) for i in range(self._splats.body_count)]])
        size = (camera.width, camera.height)
        bare = self._splats.render(np.array(camera.intrinsics), pose, *size, bodies).to_numpy()[0]
        rendered = bare.rgb if camera.color_map is None else apply_color_map(bare.rgb, camera.color_map)
        rays = make_pixel_rays(np.array(camera.intrinsics), bare.depth.shape)
        points = transform_points(
            pose, rays * np.where(bare.depth > 0, bare.depth, EMPTY_PIXEL_DEPTH_M)[..., None]
        )
        photo, is_known = _reproject(self._get_photo(camera.backdrop.photo), camera, points)
        difference = photo - rendered.astype(np.float32)
        if not is_known.all():
            margins = cv2.distanceTransform(is_known.astype(np.uint8), cv2.DIST_L2, 3)
            weights = np.minimum(margins / (FEATHER_SHARE * max(size)), 1)[..., None]
            # The photo resembles what was scanned far more than the fill, so the two are extended apart.
            guesses = self._inferred.render(np.array(camera.intrinsics), pose, *size, bodies).to_numpy()[0]
            is_scanned = (guesses.rgb[..., 0] < 32) | (np.abs(points[..., 2]) < SUPPORT_BAND_M)
            scanned, rest = (
                extend_colors(difference, known if known.any() else is_known, SMOOTHING_SHARE * max(size))
                for known in (is_known & is_scanned, is_known & ~is_scanned)
            )
            smooth = np.where(is_scanned[..., None], scanned, rest)
            difference = weights * difference + (1 - weights) * smooth
        return np.rint(difference).astype(np.int32), is_known


def read_backdrop(path: Path) -> np.ndarray:
    """Read a scene's backdrop as an (H, W, 4) uint8 image, which is transparent where it was erased."""
    try:
        with Image.open(path) as image:
            return np.array(image.convert("RGBA"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is damaged. Give the camera its `backdrop` again.") from error


def _reproject(photo: np.ndarray, camera: Camera, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the photo's colors at (H, W, 3) points in the scene frame, and a mask of those it shows."""
    assert camera.backdrop is not None
    intrinsics = np.array(camera.backdrop.intrinsics)
    if (scale := camera.intrinsics[0][0] / intrinsics[0, 0]) < 1:
        shape, intrinsics = scale_camera(photo.shape, intrinsics, scale)
        photo = cv2.resize(photo, shape[::-1], interpolation=cv2.INTER_AREA)
    points = transform_points(invert(np.array(camera.mount_from_camera)), points)
    pixels = ((points / points[..., 2:].clip(1e-6)) @ intrinsics[:2].T).astype(np.float32)
    warped = cv2.remap(
        photo, pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    is_inside = ((pixels > -1) & (pixels < photo.shape[1::-1])).all(axis=-1)
    return warped[..., :3], is_inside & (warped[..., 3] == 255)
