"""Localize a real camera in a scene from one image: PnP on feature matches, then photometric alignment."""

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
# Finer detail than this band is noise or is lost in the render, and coarser detail is lighting.
BAND_PASS_SIGMAS_PX = (1.5, 8.0)
MIN_SIMILARITY = 0.5
# Besides the scan's own viewpoints, the search starts from these directions around the workspace.
START_AZIMUTHS_RAD = np.radians(np.arange(0, 360, 40))
START_ELEVATIONS_RAD = np.radians([30, 60])
MAX_REFINED_POSES = 3
PHOTOMETRIC_ROUNDS = 3
MIN_INLIERS = 8
SUFFICIENT_INLIERS = 60  # The search stops at the first start pose with this many inliers.
MAX_PNP_ERROR_PX = 3.0


@dataclass(frozen=True)
class CameraImage:
    """An undistorted color image from a real camera, with its 3x3 intrinsics."""

    path: Path
    color: np.ndarray  # (H, W, 3) uint8
    intrinsics: np.ndarray

    def downscale(self) -> "CameraImage":
        scale = min(WORKING_SIDE_PX / max(self.color.shape), 1.0)
        return CameraImage(self.path, *resize_color(self.color, self.intrinsics, scale))


@dataclass(frozen=True)
class CameraFit:
    scene_from_camera: np.ndarray
    similarity: float  # The similarity of the image and the render from this pose, at most 1.
    render: np.ndarray


def localize_camera(scene: Scene, image: CameraImage) -> CameraFit:
    """Estimate the pose of the camera that took an image. Raise `InputError` if no pose explains it."""
    image = image.downscale()
    # At a depth of 1, a feature's point is its ray.
    features = _find_features(image.color, np.ones(image.color.shape[:2]), image.intrinsics)
    candidates = []
    for start in track(_list_start_poses(scene), "Looking for the camera"):
        candidates.append(_solve_pnp(scene, image, features, start))
        if candidates[-1][0] >= SUFFICIENT_INLIERS:
            break
    fits = []
    for inliers, pose in sorted(candidates, key=lambda pair: -pair[0])[:MAX_REFINED_POSES]:
        if inliers >= MIN_INLIERS:
            pose = _solve_pnp(scene, image, features, pose)[1]
            for _ in range(PHOTOMETRIC_ROUNDS):
                pose = _align_photometrically(scene, image, pose)
            render = _render_view(scene, image, pose).rgb
            fits.append(CameraFit(pose, measure_similarity(image.color, render), render))
    best = max(fits, key=lambda fit: fit.similarity, default=None)
    if best is None or best.similarity < MIN_SIMILARITY:
        reason = "too few features match" if best is None else f"its likeness is only {best.similarity:.2f}"
        raise InputError(
            f"{image.path} fits nowhere in the scene: {reason}. Check --intrinsics, and take it with the "
            "objects where they were scanned and the robot out of the way."
        )
    return best


def read_photo(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a color image from the camera.")
    try:
        return read_color(ImageFile(path))
    except BrokenFrameError as error:
        raise InputError(f"{error}. Give a color image from the camera.") from error


def read_camera_image(path: Path, intrinsics: str) -> CameraImage:
    color = read_photo(path)
    size = (color.shape[1], color.shape[0])
    optics = parse_calibration(intrinsics).scale_to_image(size, [size])
    return CameraImage(path, optics.undistort(color, smoothly=True), optics.intrinsics())


def measure_similarity(photo: np.ndarray, render: np.ndarray, mask: np.ndarray | None = None) -> float:
    """Return the normalized correlation of two band-passed images. Strong edges are compressed first.

    Pixels outside `mask` are excluded from both the blur and the correlation.
    """
    weights = np.ones(photo.shape[:2], np.float32) if mask is None else mask.astype(np.float32)

    def blur(values: np.ndarray, sigma: float) -> np.ndarray:
        total, weight = (cv2.GaussianBlur(layer, (0, 0), sigma) for layer in (values * weights, weights))
        return np.asarray(total[weights > 0] / weight[weights > 0])

    details = []
    for image in (photo, render):
        gray = image.mean(axis=2, dtype=np.float32)
        band = np.subtract(*(blur(gray, sigma) for sigma in BAND_PASS_SIGMAS_PX))
        details.append(np.tanh(band / (2 * np.abs(band).mean() + 1e-3)))
    return float(details[0] @ details[1] / (np.prod(np.linalg.norm(details, axis=1)) + 1e-9))


def _list_start_poses(scene: Scene) -> list[np.ndarray]:
    scanned = [np.array(camera.mount_from_camera) for camera in list_viewpoints(scene.manifest)]
    focus = scene.manifest.workspace.center() * (1, 1, 0.5)
    distance = 1.3 * np.median([np.linalg.norm(pose[:3, 3] - focus) for pose in scanned])
    directions = (
        rotation_about_z(azimuth) @ (np.cos(up), 0, np.sin(up))
        for up, azimuth in product(START_ELEVATIONS_RAD, START_AZIMUTHS_RAD)
    )
    return scanned + [look_at(focus + distance * direction, focus) for direction in directions]


def _render_view(scene: Scene, image: CameraImage, pose: np.ndarray) -> View[np.ndarray]:
    return scene.without_fill().render(image.intrinsics, pose, image.color.shape[1], image.color.shape[0])


def _find_features(color: np.ndarray, depth: np.ndarray, intrinsics: np.ndarray) -> Features:
    return detect_features(make_thumbnail(depth, intrinsics, color, None, WORKING_SIDE_PX))


def _solve_pnp(scene: Scene, image: CameraImage, query: Features, pose: np.ndarray) -> tuple[int, np.ndarray]:
    """Match features with the render from `pose`, and return the RANSAC inlier count and the PnP pose."""
    view = _render_view(scene, image, pose)
    pairs = match_descriptors(query, _find_features(view.rgb, view.depth, image.intrinsics))
    if len(pairs) < MIN_INLIERS:
        return 0, pose
    points = transform_points(pose, pairs[:, 3:])
    pixels = pairs[:, :3] @ image.intrinsics[:2].T
    camera = (image.intrinsics, np.zeros(4))  # The image has no distortion.
    solved, _, _, inliers = cv2.solvePnPRansac(
        points,
        pixels,
        *camera,
        iterationsCount=1000,
        reprojectionError=MAX_PNP_ERROR_PX,
        flags=cv2.SOLVEPNP_AP3P,
    )
    if not solved or inliers is None or len(inliers) < MIN_INLIERS:
        return 0, pose
    rows = inliers.ravel().astype(int)
    _, rvec, tvec = cv2.solvePnP(points[rows], pixels[rows], *camera, flags=cv2.SOLVEPNP_SQPNP)
    solution = invert(make_pose(cv2.Rodrigues(rvec)[0], tvec.ravel()))
    return (len(rows), solution) if np.isfinite(solution).all() else (0, pose)


def _align_photometrically(scene: Scene, photo: CameraImage, pose: np.ndarray) -> np.ndarray:
    view = _render_view(scene, photo, pose)
    if not view.depth.any():
        return pose
    images = (view.rgb, _match_histograms(photo.color, view.rgb))
    thumbnails = (make_thumbnail(view.depth, photo.intrinsics, rgb, None, WORKING_SIDE_PX) for rgb in images)
    rendered, observed = map(build_pyramid, thumbnails)
    depth = float(np.median(view.depth[view.depth > 0]))
    return pose @ invert(align_rgbd(rendered, observed, np.eye(4), depth, by_depth=False).target_from_source)


def _match_histograms(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Map each channel of `image` to the histogram of `reference`, to cancel a camera's gain and gamma."""
    quantiles = np.linspace(0, 1, 17)
    source, target = (np.quantile(x[::4, ::4].reshape(-1, 3), quantiles, axis=0) for x in (image, reference))
    curves = [np.interp(np.arange(256), source[:, c] + 1e-3 * quantiles, target[:, c]) for c in range(3)]
    return cv2.LUT(image, np.column_stack(curves).round().astype(np.uint8)[None])
