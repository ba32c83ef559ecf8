"""Choose the cameras from which a report shows a scene."""

import numpy as np

from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z
from reconstruct.scene.manifest import Camera, Manifest
from simbridge.rendering.camera_placement import resize_camera

PICTURE_SIZE_PX = 640  # The longer side. Corrections files refer to pixels, so it must not change.
MAX_NUMBERED_PICTURES = 6
FIELD_OF_VIEW_RAD = np.radians(30)
OVERVIEW_DIRECTION = (0.6, -0.4, 0.7)


def list_viewpoints(manifest: Manifest) -> list[Camera]:
    """Return the scan's cameras, rotated upright, or one view of the workspace if the scene has none."""
    cameras = [camera for camera in manifest.scan_cameras if camera.mount == "scene"]
    if not cameras:
        low, high = np.array(manifest.workspace.low), np.array(manifest.workspace.high)
        radius = float(np.linalg.norm(high - low)) / 2
        return [frame_sphere((low + high) / 2, radius, np.array(OVERVIEW_DIRECTION), 640, 480)]
    for _ in range(count_upright_turns(cameras)):
        cameras = [_rotate_quarter_turn(camera) for camera in cameras]
    return cameras


def list_picture_cameras(manifest: Manifest) -> list[Camera]:
    """Return the viewpoints at the size of the report's pictures."""
    return [resize_camera(camera, PICTURE_SIZE_PX) for camera in list_viewpoints(manifest)]


def list_numbered_cameras(manifest: Manifest) -> list[Camera]:
    """Return the cameras of the report's clickable pictures, which are numbered from 1."""
    cameras = list_picture_cameras(manifest)
    chosen = np.linspace(0, len(cameras) - 1, min(MAX_NUMBERED_PICTURES, len(cameras))).round().astype(int)
    return [cameras[index] for index in chosen]


def count_upright_turns(cameras: list[Camera]) -> int:
    """Return the counterclockwise quarter turns that make the images upright, as phones store them sideways.

    All cameras get the same rotation, since one that looks straight down has no upright of its own.
    """
    right, down = np.reshape([camera.mount_from_camera[2][:2] for camera in cameras], (-1, 2)).sum(axis=0)
    return int(np.argmax([-down, right, down, -right]))


def frame_sphere(center: np.ndarray, radius: float, direction: np.ndarray, width: int, height: int) -> Camera:
    """Return an upright camera that lies in `direction` from a sphere, and whose image the sphere fills."""
    distance = max(radius, 0.01) / np.sin(FIELD_OF_VIEW_RAD / 2)
    eye = center + distance * direction / np.linalg.norm(direction)
    focal = min(width, height) / 2 / np.tan(FIELD_OF_VIEW_RAD / 2)
    return Camera(
        name="overview",
        mount="scene",
        mount_from_camera=look_at(eye, center).tolist(),
        intrinsics=make_centered_intrinsics(focal, width, height).tolist(),
        width=width,
        height=height,
    )


def _rotate_quarter_turn(camera: Camera) -> Camera:
    """Return the camera whose image is this camera's, rotated 90 degrees counterclockwise."""
    (fx, _, cx), (_, fy, cy), _ = camera.intrinsics
    pose = (camera.mount_from_camera @ make_pose(rotation_about_z(np.pi / 2))).tolist()
    intrinsics = [[fy, 0, cy], [0, fx, camera.width - 1 - cx], [0, 0, 1]]
    size = {"width": camera.height, "height": camera.width}
    return camera.model_copy(update={"mount_from_camera": pose, "intrinsics": intrinsics, **size})
