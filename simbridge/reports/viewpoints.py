"""The cameras through which a report shows a scene."""

import numpy as np

from reconstruct.core.pinhole import centred
from reconstruct.core.transforms import about_z, look_at, rigid
from reconstruct.scene.manifest import Camera, Manifest
from simbridge.rendering.camera_rig import resized

PICTURE_SIZE = 640  # The longer side, in pixels. Files of corrections name pixels, so it must not change.
NUMBERED_PICTURES = 6
FIELD_OF_VIEW = np.radians(30)
OVERVIEW_DIRECTION = (0.6, -0.4, 0.7)


def viewpoints(manifest: Manifest) -> list[Camera]:
    """The scan's cameras, turned upright. A scene without any gets one that looks at its workspace."""
    cameras = [camera for camera in manifest.scan_cameras if camera.mount == "scene"]
    if not cameras:
        low, high = np.array(manifest.workspace.low), np.array(manifest.workspace.high)
        radius = float(np.linalg.norm(high - low)) / 2
        return [facing((low + high) / 2, radius, np.array(OVERVIEW_DIRECTION), 640, 480)]
    for _ in range(upright_turns(cameras)):
        cameras = [_quarter_turned(camera) for camera in cameras]
    return cameras


def picture_cameras(manifest: Manifest) -> list[Camera]:
    """Return the viewpoints at the size of the report's pictures."""
    return [resized(camera, PICTURE_SIZE) for camera in viewpoints(manifest)]


def numbered_cameras(manifest: Manifest) -> list[Camera]:
    """Return the cameras of the pictures in which a user can point. Picture 1 is the first."""
    cameras = picture_cameras(manifest)
    chosen = np.linspace(0, len(cameras) - 1, min(NUMBERED_PICTURES, len(cameras))).round().astype(int)
    return [cameras[index] for index in chosen]


def upright_turns(cameras: list[Camera]) -> int:
    """Anticlockwise quarter turns. A phone stores its frames sideways when it is held upright.

    All are turned alike, since a camera that looks straight down has no upright of its own.
    """
    right, down = np.reshape([camera.mount_from_camera[2][:2] for camera in cameras], (-1, 2)).sum(axis=0)
    return int(np.argmax([-down, right, down, -right]))


def facing(center: np.ndarray, radius: float, direction: np.ndarray, width: int, height: int) -> Camera:
    """An upright camera that lies in `direction` from a ball, and whose image the ball fills."""
    distance = max(radius, 0.01) / np.sin(FIELD_OF_VIEW / 2)
    eye = center + distance * direction / np.linalg.norm(direction)
    focal = min(width, height) / 2 / np.tan(FIELD_OF_VIEW / 2)
    return Camera(
        name="overview",
        mount="scene",
        mount_from_camera=look_at(eye, center).tolist(),
        intrinsics=centred(focal, width, height).tolist(),
        width=width,
        height=height,
    )


def _quarter_turned(camera: Camera) -> Camera:
    """The camera whose image is this one's, turned anticlockwise."""
    (fx, _, cx), (_, fy, cy), _ = camera.intrinsics
    return camera.model_copy(
        update={
            "mount_from_camera": (camera.mount_from_camera @ rigid(about_z(np.pi / 2))).tolist(),
            "intrinsics": [[fy, 0, cy], [0, fx, camera.width - 1 - cx], [0, 0, 1]],
            "width": camera.height,
            "height": camera.width,
        }
    )
