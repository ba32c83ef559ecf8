"""Make the default wrist camera, and resize cameras. `fixed_camera` places the default fixed one."""

import numpy as np

from reconstruct.core.pinhole import make_centered_intrinsics, scale_and_crop, scale_intrinsics
from reconstruct.core.transforms import invert, look_at, transform_points
from reconstruct.scene.manifest import Camera
from simbridge.core.arguments import ImageSize
from simbridge.robots.model import CameraModel, RobotModel

DEFAULT_IMAGE_SIDE_PX = 224
MAX_DEPTH_M = 100.0  # Depth observations are clipped to this.
OBSERVED_POINT_COUNT = 1024  # The size of the `points` observation.

WRIST_FIELD_OF_VIEW_RAD = np.radians(80)
WRIST_AIM_POINT_M = (0.0, 0.0, 0.07)  # In the tool frame. It puts the fingertips in the image's lower half.


def make_wrist_camera(model: RobotModel) -> Camera:
    if (own := model.wrist_camera) is not None and own.tool_from_camera is not None:
        return make_camera("wrist", "tool", np.reshape(own.tool_from_camera, (4, 4)), own)
    tool_from_camera = look_at(model.wrist_camera_position, WRIST_AIM_POINT_M, up=(1.0, 0.0, 0.0))
    return make_camera("wrist", "tool", tool_from_camera, make_square_model(WRIST_FIELD_OF_VIEW_RAD))


def resize_camera(camera: Camera, size: ImageSize | None) -> Camera:
    """Return the camera with another image size, or unchanged for None.

    A single number sets the longer side, keeps the field of view, and makes both sides even. For a width and
    a height, the image is scaled until it covers them and is then cropped about its center.
    """
    if size is None:
        return camera
    if isinstance(size, tuple):
        width, height = size
        intrinsics = scale_and_crop(camera.intrinsics, (camera.width, camera.height), size)
    else:
        scale = size / max(camera.width, camera.height)
        width, height = (max(2, 2 * round(side * scale / 2)) for side in (camera.width, camera.height))
        intrinsics = scale_intrinsics(camera.intrinsics, width / camera.width, height / camera.height)
    return camera.model_copy(update={"intrinsics": intrinsics.tolist(), "width": width, "height": height})


def is_in_view(camera: Camera, point: np.ndarray) -> bool:
    x, y, z = camera.intrinsics @ transform_points(invert(np.array(camera.mount_from_camera)), point)
    return bool(0 < x < camera.width * z and 0 < y < camera.height * z)


def make_square_model(field_of_view: float) -> CameraModel:
    return CameraModel(DEFAULT_IMAGE_SIDE_PX, DEFAULT_IMAGE_SIDE_PX, float(field_of_view))


def make_camera(name: str, mount: str, mount_from_camera: np.ndarray, model: CameraModel) -> Camera:
    focal = model.width / 2 / np.tan(model.field_of_view / 2)
    return Camera.model_validate(
        {
            "name": name,
            "mount": mount,
            "mount_from_camera": mount_from_camera,
            "intrinsics": make_centered_intrinsics(focal, model.width, model.height),
            "width": model.width,
            "height": model.height,
        }
    )
