"""Place a real camera in a scene from one of its frames: by features first, and then by every pixel."""

from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import about_z, invert, look_at, rigid, transform_points
from reconstruct.runtime.progress import track
from reconstruct.scans.thumbnails import glance_of
from reconstruct.tracking.feature_matching import Features, features_of, like_pairs
from reconstruct.tracking.rgbd_odometry import align, pyramid_of
from simbridge.calibration.frames import LEAST_LIKENESS, SIDE, Shot, likeness
from simbridge.rendering.images import View
from simbridge.reports.viewpoints import viewpoints
from simbridge.scene import Scene

# Beside the scan's own views, the scene is drawn from all round.
BEARINGS, ELEVATIONS = np.radians(np.arange(0, 360, 40)), np.radians([30, 60])
FINALISTS, ALIGNMENTS = 3, 3
LEAST_MATCHES, AMPLE_MATCHES, TOLERANCE_PX = 8, 60, 3.0


@dataclass(frozen=True)
class CameraFit:
    scene_from_camera: np.ndarray
    similarity: float  # Of the frame and the render from there, up to 1.
    render: np.ndarray


def find_camera(scene: Scene, shot: Shot) -> CameraFit:
    """Raises `InputError` if the frame fits nowhere."""
    shot = shot.downscale()
    # At a depth of 1, a feature's point is its ray.
    wanted = features_of(glance_of(np.ones(shot.color.shape[:2]), shot.intrinsics, shot.color, None, SIDE))
    found = []
    for start in track(_starts(scene), "Looking for the camera"):
        found.append(_by_features(scene, shot, wanted, start))
        if found[-1][0] >= AMPLE_MATCHES:
            break
    fits = []
    for matches, pose in sorted(found, key=lambda pair: -pair[0])[:FINALISTS]:
        if matches >= LEAST_MATCHES:
            pose = _by_features(scene, shot, wanted, pose)[1]
            for _ in range(ALIGNMENTS):
                pose = _by_pixels(scene, shot, pose)
            render = _drawn(scene, shot, pose).rgb
            fits.append(CameraFit(pose, likeness(shot.color, render), render))
    best = max(fits, key=lambda fit: fit.similarity, default=None)
    if best is None or best.similarity < LEAST_LIKENESS:
        reason = (
            "too few features match" if best is None else f"its likeness is at best {best.similarity:.2f}"
        )
        raise InputError(
            f"{shot.path} fits nowhere in the scene: {reason}. Check --intrinsics, and take it with the "
            "objects where they were scanned and the robot out of the way."
        )
    return best


def _starts(scene: Scene) -> list[np.ndarray]:
    scanned = [np.array(camera.mount_from_camera) for camera in viewpoints(scene.manifest)]
    focus = scene.manifest.workspace.center() * (1, 1, 0.5)
    distance = 1.3 * np.median([np.linalg.norm(pose[:3, 3] - focus) for pose in scanned])
    ways = (about_z(bearing) @ (np.cos(up), 0, np.sin(up)) for up, bearing in product(ELEVATIONS, BEARINGS))
    return scanned + [look_at(focus + distance * way, focus) for way in ways]


def _drawn(scene: Scene, shot: Shot, pose: np.ndarray) -> View[np.ndarray]:
    return scene.render(shot.intrinsics, pose, shot.color.shape[1], shot.color.shape[0])


def _by_features(scene: Scene, shot: Shot, wanted: Features, pose: np.ndarray) -> tuple[int, np.ndarray]:
    """How many features of the view from `pose` agree on a place for the camera, and that place."""
    view = _drawn(scene, shot, pose)
    pairs = like_pairs(wanted, features_of(glance_of(view.depth, shot.intrinsics, view.rgb, None, SIDE)))
    if len(pairs) < LEAST_MATCHES:
        return 0, pose
    points, pixels = transform_points(pose, pairs[:, 3:]), pairs[:, :3] @ shot.intrinsics[:2].T
    solved, turn, shift, inliers = cv2.solvePnPRansac(
        points,
        pixels,
        shot.intrinsics,
        np.zeros(4),
        iterationsCount=1000,
        reprojectionError=TOLERANCE_PX,
        flags=cv2.SOLVEPNP_AP3P,
    )
    if not solved or inliers is None or len(inliers) < LEAST_MATCHES:
        return 0, pose
    rows = inliers.ravel().astype(int)
    _, turn, shift = cv2.solvePnP(
        points[rows], pixels[rows], shot.intrinsics, np.zeros(4), flags=cv2.SOLVEPNP_SQPNP
    )
    found = invert(rigid(cv2.Rodrigues(turn)[0], shift.ravel()))
    return (len(rows), found) if np.isfinite(found).all() else (0, pose)


def _by_pixels(scene: Scene, shot: Shot, pose: np.ndarray) -> np.ndarray:
    view = _drawn(scene, shot, pose)
    if not view.depth.any():
        return pose
    images = (view.rgb, _with_levels_of(shot.color, view.rgb))
    ours, theirs = (pyramid_of(glance_of(view.depth, shot.intrinsics, image, None, SIDE)) for image in images)
    depth = float(np.median(view.depth[view.depth > 0]))
    return pose @ invert(align(ours, theirs, np.eye(4), depth, by_depth=False).target_from_source)


def _with_levels_of(image: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Each channel with the other's histogram, whatever the camera's gain and gamma."""
    shares = np.linspace(0, 1, 17)
    ours, theirs = (np.quantile(each[::4, ::4].reshape(-1, 3), shares, axis=0).T for each in (image, other))
    table = np.column_stack(
        [np.interp(np.arange(256), a + 1e-3 * shares, b) for a, b in zip(ours, theirs, strict=True)]
    )
    return cv2.LUT(image, table.round().astype(np.uint8)[None])
