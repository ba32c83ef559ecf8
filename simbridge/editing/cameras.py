"""Add, change or drop the cameras that give policies their observations."""

import logging
from collections.abc import Mapping

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import invert, look_at, orthonormalize_pose, transform_points
from reconstruct.scene.manifest import Camera
from simbridge.editing.draft import Draft
from simbridge.editing.schema import CameraChange
from simbridge.rendering.camera_placement import DEFAULT_IMAGE_SIDE_PX, is_in_view
from simbridge.robots.model import load_robot_model

logger = logging.getLogger(__name__)

BASE_FRAME = "base"
DEFAULT_FIELD_OF_VIEW_DEGREES = 60.0
DEFAULT_UPS = {"scene": (0.0, 0.0, 1.0), "tool": (1.0, 0.0, 0.0)}  # By mount, in the mount's frame.
MIN_AIM_DISTANCE_M = 1e-3
MAX_WRIST_OFFSET_M = 1.0


def change_cameras(draft: Draft, changes: Mapping[str, CameraChange]) -> None:
    """Apply the `[cameras.NAME]` corrections."""
    draft.place_robot()
    cameras = {camera.name: camera for camera in draft.manifest.cameras}
    dropped = set(draft.manifest.edits.dropped_cameras)
    for name, change in changes.items():
        if change.drop:
            if cameras.pop(name, None) is None and name not in dropped:
                raise unknown_name_error("camera", name, cameras)
            dropped.add(name)
            continue
        if name not in cameras and not change.has_whole_pose:
            unknown = unknown_name_error("camera", name, cameras)
            raise InputError(f"{unknown} To add it, give its `pose`, or its `position` and `look_at`.")
        try:
            cameras[name] = _change_camera(draft, cameras.get(name) or _make_camera(name), change)
        except InputError as error:
            raise InputError(f"cameras.{name}: {error}") from error
    if not cameras:
        raise InputError("Every camera would be dropped. Keep one, for reports and videos.")
    draft.update_manifest(cameras=list(cameras.values()))
    draft.record_edits(dropped_cameras=sorted(dropped - set(cameras)))


def _make_camera(name: str) -> Camera:
    side = DEFAULT_IMAGE_SIDE_PX
    lens = _make_intrinsics(DEFAULT_FIELD_OF_VIEW_DEGREES, side, side).tolist()
    pose = np.eye(4).tolist()
    return Camera(name=name, mount="scene", mount_from_camera=pose, intrinsics=lens, width=side, height=side)


def _make_intrinsics(fov_degrees: float, width: int, height: int) -> np.ndarray:
    return np.asarray(
        make_centered_intrinsics(width / 2 / np.tan(np.radians(fov_degrees) / 2), width, height)
    )


def _change_camera(draft: Draft, camera: Camera, change: CameraChange) -> Camera:
    mount, mount_from_frame = _resolve_frame(draft, change, camera.mount)
    if mount != camera.mount and not change.has_whole_pose:
        raise InputError("A camera on another mount needs a `pose`, or a `position` and a `look_at`.")
    pose = _compute_pose(np.array(camera.mount_from_camera), change, mount, mount_from_frame)
    width, height = change.size or (camera.width, camera.height)
    # A calibration stays valid for another resolution, but not for another pose or lens.
    is_same_view = np.allclose(pose, camera.mount_from_camera) and not (
        change.fov_degrees or change.intrinsics
    )
    backdrop = camera.backdrop
    if backdrop is not None and not (mount == camera.mount and np.allclose(pose, camera.mount_from_camera)):
        backdrop = None
        if change.backdrop is None:
            logger.warning("The camera %s has moved, so its backdrop is removed.", camera.name)
    changed = camera.model_copy(
        update={
            "mount": mount,
            "mount_from_camera": pose.tolist(),
            "intrinsics": _compute_intrinsics(camera, change, width, height).tolist(),
            "width": width,
            "height": height,
            "calibrated": camera.calibrated and is_same_view,
            "edited": True,
            "backdrop": backdrop,
        }
    )
    if mount == "tool" and (offset := np.linalg.norm(pose[:3, 3])) > MAX_WRIST_OFFSET_M:
        raise InputError(f"It would be {offset:.1f} m from the fingertips. Give meters, in the tool's frame.")
    if mount == "scene" and not is_in_view(changed, draft.manifest.workspace.center() * (1, 1, 0)):
        logger.warning(
            "The camera %s does not see the middle of the workspace. A camera's z axis points forward, and "
            "its y axis down.",
            camera.name,
        )
    return changed


def _resolve_frame(draft: Draft, change: CameraChange, old_mount: str) -> tuple[str, np.ndarray]:
    """Return the camera's mount, and the pose of the correction's frame relative to that mount."""
    if change.frame is None:
        return change.mount or old_mount, np.eye(4)
    if change.frame in DEFAULT_UPS and change.mount in (None, change.frame):
        return change.frame, np.eye(4)
    robot = draft.manifest.require_robot()
    model = load_robot_model(draft.folder, robot)
    tree, link = model.tree, model.tree.base if change.frame == BASE_FRAME else change.frame

    def list_movable(name: str) -> list[str]:
        return [joint.name for joint in tree.chain_to(name) if joint.kind != "fixed"]

    mount = "tool" if list_movable(link) else "scene"
    if list_movable(link) not in ([], list_movable(model.tool_link)) or change.mount not in (None, mount):
        raise InputError(
            f"The frame {change.frame} does not fit the mount. For a fixed camera give `{BASE_FRAME}`, and "
            f"for a wrist camera a link of the hand, such as {model.tool_link}."
        )
    mount_from_base = invert(model.base_from_tool_at_zero()) if mount == "tool" else robot.scene_from_base
    return mount, mount_from_base @ tree.base_from_links({})[link]


def _compute_pose(
    old: np.ndarray, change: CameraChange, mount: str, mount_from_frame: np.ndarray
) -> np.ndarray:
    """Return `mount_from_camera`. A position alone keeps the orientation, and a target alone the position."""
    if change.pose is not None:
        if (frame_from_camera := orthonormalize_pose(np.array(change.pose))) is None:
            raise InputError("`pose` is not a rotation and a translation. Give the 4x4 matrix row by row.")
        return np.asarray(mount_from_frame @ frame_from_camera)
    pose = old.copy()
    if change.position is not None:
        pose[:3, 3] = transform_points(mount_from_frame, np.array(change.position))
    if change.look_at is None:
        return pose
    target = transform_points(mount_from_frame, np.array(change.look_at))
    if np.linalg.norm(target - pose[:3, 3]) < MIN_AIM_DISTANCE_M:
        raise InputError("`look_at` is the camera's own position. Give a point in front of it.")
    up = DEFAULT_UPS[mount] if change.up is None else mount_from_frame[:3, :3] @ change.up
    return look_at(pose[:3, 3], target, up)


def _compute_intrinsics(camera: Camera, change: CameraChange, width: int, height: int) -> np.ndarray:
    """Return the given intrinsics, or else the old ones, resized at the same horizontal field of view."""
    if change.fov_degrees is not None:
        return _make_intrinsics(change.fov_degrees, width, height)
    if change.intrinsics is not None:
        fx, fy, cx, cy = change.intrinsics
        if not (0 < cx < width and 0 < cy < height):
            raise InputError(f"`intrinsics` puts the center outside {width}x{height}. Give their `size` too.")
        return np.array([[fx, 0.0, cx], [0.0, fy, cy], [0.0, 0.0, 1.0]])
    scale = width / camera.width
    shift_x, shift_y = (
        np.array([width, height]) - 1 - scale * (np.array([camera.width, camera.height]) - 1)
    ) / 2
    return np.array([[scale, 0.0, shift_x], [0.0, scale, shift_y], [0.0, 0.0, 1.0]]) @ camera.intrinsics
