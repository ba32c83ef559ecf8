"""Store a photo from a real fixed camera as its backdrop, with the robot and the objects erased from it."""

import logging
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import scale_and_crop, scale_camera
from reconstruct.runtime.config_files import resolve_config_path
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scans.images import BrokenFrameError, ImageFile, read_color
from reconstruct.scene.manifest import Backdrop, Camera, Manifest
from simbridge.editing.ghosts import WORKING_SIDE_PX, find_ghosts
from simbridge.editing.schema import CameraChange
from simbridge.rendering.backdrops import read_backdrop
from simbridge.rendering.scene_splats import load_scene_splats
from simbridge.scene import Scene

logger = logging.getLogger(__name__)

MAX_STORED_SIDE_PX = 1920
MIN_PHOTO_SIDE_PX = 16
MAX_ASPECT_RATIO_ERROR = 0.02
FILE_PATTERN = "photos/backdrop_{}.png"
WRIST_REFUSAL = "A camera on the hand moves, so one photo cannot be its backdrop. Give it to a fixed camera."


def change_backdrops(
    folder: Path, manifest: Manifest, changes: Mapping[str, CameraChange], file: Path
) -> Manifest:
    """Apply the `backdrop` keys of the `[cameras.NAME]` corrections, after the cameras' other keys."""
    cameras = []
    for camera in manifest.cameras:
        change = changes.get(camera.name, CameraChange())
        try:
            if isinstance(change.backdrop, str):
                if camera.mount != "scene":
                    raise InputError(WRIST_REFUSAL)
                photo = _read_upright_photo(resolve_config_path(file, change.backdrop))
                intrinsics = _fit_intrinsics(camera, photo)
                camera = set_backdrop(folder, manifest, camera, photo, intrinsics, change.backdrop_joints)
        except InputError as error:
            raise InputError(f"cameras.{camera.name}: {error}") from error
        cameras.append(camera.model_copy(update={"backdrop": None}) if change.backdrop is False else camera)
    return manifest.model_copy(update={"cameras": cameras})


def set_backdrop(
    folder: Path,
    manifest: Manifest,
    camera: Camera,
    photo: np.ndarray,
    intrinsics: np.ndarray,
    joints: Sequence[float] | None = None,
) -> Camera:
    """Store an RGB or RGBA photo, which has these intrinsics and the camera's pose, and return the camera."""
    rgba = photo if photo.shape[2] == 4 else cv2.cvtColor(photo, cv2.COLOR_RGB2RGBA)
    rgba, intrinsics = _reduce(rgba, intrinsics, MAX_STORED_SIDE_PX)
    small, small_intrinsics = _reduce(rgba, intrinsics, WORKING_SIDE_PX)
    lens = {"intrinsics": small_intrinsics.tolist(), "width": small.shape[1], "height": small.shape[0]}
    device = torch.device("cpu")
    with report_if_slow(f"Erasing the robot and the objects from the backdrop of {camera.name}"):
        scene = Scene(folder, manifest, device, load_scene_splats(folder, manifest, device))
        ghosts = find_ghosts(scene, camera.model_copy(update=lens), small, joints)
    if not ghosts.is_aligned:
        logger.warning(
            "The backdrop of %s does not match the scene from that camera, so objects in it were not erased. "
            "Use `simbridge calibrate camera --backdrop` to find the photo's pose.",
            camera.name,
        )
    elif not ghosts.is_complete:
        logger.warning(
            "Part of the robot or of an object may remain in the backdrop of %s. Look at it in the report. "
            "Give the arm's posture as `backdrop_joints`, or take the photo without them.",
            camera.name,
        )
    is_erased = cv2.resize(ghosts.mask.astype(np.float32), rgba.shape[1::-1]) > 0.5
    rgba = np.where((is_erased | (rgba[..., 3] < 255))[..., None], 0, rgba).astype(np.uint8)
    name = FILE_PATTERN.format(sha256(rgba.tobytes() + repr(rgba.shape).encode()).hexdigest()[:12])
    (folder / name).parent.mkdir(exist_ok=True)
    Image.fromarray(rgba).save(folder / name)
    backdrop = Backdrop(photo=name, intrinsics=intrinsics.tolist(), erased=_list_movable(manifest))
    return camera.model_copy(update={"backdrop": backdrop})


def update_backdrops(folder: Path, manifest: Manifest) -> Manifest:
    """Erase the objects that have become movable from each backdrop, and delete unused backdrop photos."""
    cameras = []
    for camera in manifest.cameras:
        if (old := camera.backdrop) is not None and not set(_list_movable(manifest)) <= set(old.erased):
            photo = read_backdrop(folder / old.photo)
            camera = set_backdrop(folder, manifest, camera, photo, np.array(old.intrinsics))
        cameras.append(camera)
    manifest = manifest.model_copy(update={"cameras": cameras})
    for path in set(folder.glob(FILE_PATTERN.format("*"))) - {folder / name for name in manifest.files()}:
        path.unlink()
    return manifest


def _list_movable(manifest: Manifest) -> list[str]:
    return [entry.name for entry in manifest.objects]


def _read_upright_photo(path: Path) -> np.ndarray:
    """Read a photo as an RGBA image, turned as its EXIF orientation says. No other metadata is kept."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a photo from the camera.")
    try:
        source = ImageFile(path)
        if min(source.read_size()) < MIN_PHOTO_SIDE_PX:
            raise BrokenFrameError(path, f"is under {MIN_PHOTO_SIDE_PX} pixels wide or high")
        photo = Image.fromarray(read_color(source)).convert("RGBA")
    except BrokenFrameError as error:
        raise InputError(f"{error}. Give a photo from the camera.") from error
    with Image.open(path) as original:
        if original.has_transparency_data:
            photo.putalpha(original.convert("RGBA").getchannel("A"))
        photo.getexif()[ExifTags.Base.Orientation] = original.getexif().get(ExifTags.Base.Orientation, 1)
    return np.array(ImageOps.exif_transpose(photo))


def _fit_intrinsics(camera: Camera, photo: np.ndarray) -> np.ndarray:
    """Return the intrinsics of a photo that gives the camera's image when scaled and center-cropped."""
    height, width = photo.shape[:2]
    if abs(width / height * camera.height / camera.width - 1) > MAX_ASPECT_RATIO_ERROR:
        logger.warning(
            "The backdrop of %s is %dx%d and its images are %dx%d, so they show only the photo's middle.",
            *(camera.name, width, height, camera.width, camera.height),
        )
    image_from_photo = scale_and_crop(np.eye(3), (width, height), (camera.width, camera.height))
    return np.asarray(np.linalg.solve(image_from_photo, camera.intrinsics))


def _reduce(photo: np.ndarray, intrinsics: np.ndarray, max_side: int) -> tuple[np.ndarray, np.ndarray]:
    shape, reduced = scale_camera(photo.shape, intrinsics, min(max_side / max(photo.shape), 1.0))
    return cv2.resize(photo, shape[::-1], interpolation=cv2.INTER_AREA), reduced
