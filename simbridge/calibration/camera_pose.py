"""Place a real camera in a scene from one of its frames: by features first, and then by every pixel."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, look_at, make_pose, rotation_about_z, transform_points
from reconstruct.runtime.progress import track
from reconstruct.scans.images import BrokenFrameError, ImageFile, read_color
from reconstruct.scans.intrinsics import parse_calibration
from reconstruct.scans.pyramid import make_thumbnail
from reconstruct.scans.views import resize_color
from reconstruct.tracking.feature_matching import Features, detect_features, match_descriptors
from reconstruct.tracking.icp_odometry import align_rgbd, build_pyramid
from simbridge.rendering.images import View
from simbridge.reports.viewpoints import list_viewpoints
from simbridge.scene import Scene

WORKING_SIDE_PX = 640
BAND_PASS_SIGMAS_PX = (
    1.5,
    8.0,
)  # Pixels. Finer detail is noise or lost in the render, and coarser is lighting.
MIN_SIMILARITY = 0.5


@dataclass(frozen=True)
class CameraImage:
    path: Path
    color: np.ndarray  # (H, W, 3) uint8
    intrinsics: np.ndarray

    def downscale(self) -> "CameraImage":
        return CameraImage(
            self.path,
            *resize_color(self.color, self.intrinsics, min(WORKING_SIDE_PX / max(self.color.shape), 1.0)),
        )


def read_photo(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a colour image from the camera.")
    try:
        return read_color(ImageFile(path))
    except BrokenFrameError as error:
        raise InputError(f"{error}. Give a colour image from the camera.") from error


def read_camera_image(path: Path, intrinsics: str) -> CameraImage:
    color = read_photo(path)
    size = (color.shape[1], color.shape[0])
    optics = parse_calibration(intrinsics).scale_to_image(size, [size])
    return CameraImage(path, optics.undistort(color, smoothly=True), optics.intrinsics())


def measure_similarity(photo: np.ndarray, render: np.ndarray) -> float:
    """The correlation of their detail, with strong edges held down so that no one thing decides."""
    details = []
    for image in (photo, render):
        grey = image.mean(axis=2, dtype=np.float32)
        band = np.subtract(*(cv2.GaussianBlur(grey, (0, 0), sigma) for sigma in BAND_PASS_SIGMAS_PX))
        details.append(np.tanh(band / (2 * np.abs(band).mean() + 1e-3)).ravel())
    return float(details[0] @ details[1] / (np.prod(np.linalg.norm(details, axis=1)) + 1e-9))


# Beside the scan's own views, the scene is drawn from all round.
START_AZIMUTHS_RAD, START_ELEVATIONS_RAD = np.radians(np.arange(0, 360, 40)), np.radians([30, 60])
MAX_REFINED_POSES, PHOTOMETRIC_ROUNDS = 3, 3
MIN_INLIERS, SUFFICIENT_INLIERS, MAX_REPROJECTION_ERROR_PX = 8, 60, 3.0


@dataclass(frozen=True)
class CameraFit:
    scene_from_camera: np.ndarray
    similarity: float  # Of the frame and the render from there, up to 1.
    render: np.ndarray


def localize_camera(scene: Scene, shot: CameraImage) -> CameraFit:
    """Raises `InputError` if the frame fits nowhere."""
    shot = shot.downscale()
    # At a depth of 1, a feature's point is its ray.
    wanted = detect_features(
        make_thumbnail(np.ones(shot.color.shape[:2]), shot.intrinsics, shot.color, None, WORKING_SIDE_PX)
    )
    found = []
    for start in track(_list_start_poses(scene), "Looking for the camera"):
        found.append(_solve_pnp(scene, shot, wanted, start))
        if found[-1][0] >= SUFFICIENT_INLIERS:
            break
    fits = []
    for matches, pose in sorted(found, key=lambda pair: -pair[0])[:MAX_REFINED_POSES]:
        if matches >= MIN_INLIERS:
            pose = _solve_pnp(scene, shot, wanted, pose)[1]
            for _ in range(PHOTOMETRIC_ROUNDS):
                pose = _align_photometrically(scene, shot, pose)
            render = _render_view(scene, shot, pose).rgb
            fits.append(CameraFit(pose, measure_similarity(shot.color, render), render))
    best = max(fits, key=lambda fit: fit.similarity, default=None)
    if best is None or best.similarity < MIN_SIMILARITY:
        reason = (
            "too few features match" if best is None else f"its likeness is at best {best.similarity:.2f}"
        )
        raise InputError(
            f"{shot.path} fits nowhere in the scene: {reason}. Check --intrinsics, and take it with the "
            "objects where they were scanned and the robot out of the way."
        )
    return best


def _list_start_poses(scene: Scene) -> list[np.ndarray]:
    scanned = [np.array(camera.mount_from_camera) for camera in list_viewpoints(scene.manifest)]
    focus = scene.manifest.workspace.center() * (1, 1, 0.5)
    distance = 1.3 * np.median([np.linalg.norm(pose[:3, 3] - focus) for pose in scanned])
    ways = (
        rotation_about_z(bearing) @ (np.cos(up), 0, np.sin(up))
        for up, bearing in product(START_ELEVATIONS_RAD, START_AZIMUTHS_RAD)
    )
    return scanned + [look_at(focus + distance * way, focus) for way in ways]


def _render_view(scene: Scene, shot: CameraImage, pose: np.ndarray) -> View[np.ndarray]:
    return scene.render(shot.intrinsics, pose, shot.color.shape[1], shot.color.shape[0])


def _solve_pnp(scene: Scene, shot: CameraImage, wanted: Features, pose: np.ndarray) -> tuple[int, np.ndarray]:
    """How many features of the view from `pose` agree on a place for the camera, and that place."""
    view = _render_view(scene, shot, pose)
    pairs = match_descriptors(
        wanted, detect_features(make_thumbnail(view.depth, shot.intrinsics, view.rgb, None, WORKING_SIDE_PX))
    )
    if len(pairs) < MIN_INLIERS:
        return 0, pose
    points, pixels = transform_points(pose, pairs[:, 3:]), pairs[:, :3] @ shot.intrinsics[:2].T
    solved, turn, shift, inliers = cv2.solvePnPRansac(
        points,
        pixels,
        shot.intrinsics,
        np.zeros(4),
        iterationsCount=1000,
        reprojectionError=MAX_REPROJECTION_ERROR_PX,
        flags=cv2.SOLVEPNP_AP3P,
    )
    if not solved or inliers is None or len(inliers) < MIN_INLIERS:
        return 0, pose
    rows = inliers.ravel().astype(int)
    _, turn, shift = cv2.solvePnP(
        points[rows], pixels[rows], shot.intrinsics, np.zeros(4), flags=cv2.SOLVEPNP_SQPNP
    )
    found = invert(make_pose(cv2.Rodrigues(turn)[0], shift.ravel()))
    return (len(rows), found) if np.isfinite(found).all() else (0, pose)


def _align_photometrically(scene: Scene, shot: CameraImage, pose: np.ndarray) -> np.ndarray:
    view = _render_view(scene, shot, pose)
    if not view.depth.any():
        return pose
    images = (view.rgb, _match_histograms(shot.color, view.rgb))
    ours, theirs = (
        build_pyramid(make_thumbnail(view.depth, shot.intrinsics, image, None, WORKING_SIDE_PX))
        for image in images
    )
    depth = float(np.median(view.depth[view.depth > 0]))
    return pose @ invert(align_rgbd(ours, theirs, np.eye(4), depth, by_depth=False).target_from_source)


def _match_histograms(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Each channel with the other's histogram, whatever the camera's gain and gamma."""
    shares = np.linspace(0, 1, 17)
    ours, theirs = (np.quantile(each[::4, ::4].reshape(-1, 3), shares, axis=0).T for each in (image, other))
    table = np.column_stack(
        [np.interp(np.arange(256), a + 1e-3 * shares, b) for a, b in zip(ours, theirs, strict=True)]
    )
    return cv2.LUT(image, table.round().astype(np.uint8)[None])
