"""Find what a backdrop photo shows of the robot and of movable objects, which must not stay in it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress, product
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.scene.entities import BACKGROUND_INDEX, HIDDEN_POSE, ROBOT_KINDS
from reconstruct.scene.manifest import Camera, Manifest
from reconstruct.scene.supports import is_over_support
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.images import View
from simbridge.rendering.snapshots import Snapshot
from simbridge.scene import Scene
from simbridge.sim import clearance
from simbridge.sim.world import World

WORKING_SIDE_PX = 400  # The sizes in pixels below are for images of this size.
SUPPORT_BAND_M = 0.02
WORK_AREA_MARGIN_M = 0.4  # Around the workspace, since the robot stands outside it.

COLOR_FIT_ROUNDS = 8
COLOR_FIT_SCALE_LEVELS = 6.0
MIN_FIT_PIXELS = 300
MISALIGNMENT_PX = 7  # A photo's pixel matches if it lies within the render's range over a window this wide.
MIN_CHANGE_LEVELS = 18.0
MIN_BLOB_SIDE_PX = 5
MAX_CHANGED_SHARE = 0.4  # If more of the work area differs, the photo was not taken from this pose.
MAX_SHOWN_ERROR_RATIO = 0.85  # A body is in the photo if drawing it cuts the error on its pixels this much.
MIN_SHADOW_LEVELS = 4
MIN_OUTLINE_CONTRAST = 1.5  # The photo's gradient on a silhouette's outline, relative to that around it.
MIN_SHADOW_GAIN, MAX_SHADOW_TINT_LEVELS = 0.45, 12.0
GRABCUT_ROUNDS = 3
MAX_GROWN_SHARE = 0.25  # A larger share of the image is a wall that resembles the robot.
MARGIN_PX = 11
OUTLINE_SHIFTS_PX = (-2, 0, 2)
BASE_LINK_COUNT = 2  # A robot's first links are in view whatever its posture.


class Ghosts(NamedTuple):
    mask: np.ndarray  # The pixels to erase.
    is_aligned: bool  # Whether the photo resembles the scene from the camera's pose.
    is_complete: bool  # False if the robot or an object may reach beyond what was found.


def find_ghosts(scene: Scene, camera: Camera, photo: np.ndarray, joints: Sequence[float] | None) -> Ghosts:
    """Find the robot, the objects and their shadows in an RGBA photo that has the camera's size.

    Bodies that are where the scene has them are found by their silhouettes. Anything else that stands on the
    support is found by comparison with the scan, and is followed beyond the support by GrabCut. `joints` is
    the arm's posture in the photo, if it is known.
    """
    colors, is_opaque = photo[..., :3], photo[..., 3] == 255
    with closing(World(scene.folder, scene.manifest)) as world:
        _pose_arm(world, joints)
        snapshot = Snapshot.from_world(world, goal=np.zeros(3))
        rig, entities = CameraRig(scene.splats, world, marker=None), world.entities
    plain = camera.model_copy(update={"backdrop": None, "color_map": None})

    def render(shown: Sequence[int]) -> View[np.ndarray]:
        poses = snapshot.scene_from_body.copy()
        poses[~np.isin(np.arange(len(poses)), [BACKGROUND_INDEX, *shown])] = HIDDEN_POSE
        return rig.render(plain, [replace(snapshot, scene_from_body=poses)]).to_numpy()[0]

    objects = entities.indices("object", "part")
    bare, furnished = render([]), render(objects)
    work_area = _find_work_area(scene.without_fill(), plain) & is_opaque
    color_fit = _fit_colors(bare.rgb, colors, work_area & (furnished.ids == BACKGROUND_INDEX))
    without, with_objects = (_apply_color_fit(color_fit, view.rgb) for view in (bare, furnished))
    changed = _find_changes(without, colors) & work_area
    is_aligned = bool(changed.sum() <= MAX_CHANGED_SHARE * work_area.sum())

    errors = (np.abs(image - colors).sum(axis=2) * work_area for image in (with_objects, without))
    drawn, undrawn = (ndimage.sum_labels(error, furnished.ids, objects) for error in errors)
    shown = list(compress(objects, is_aligned & (drawn < MAX_SHOWN_ERROR_RATIO * undrawn)))
    links = entities.indices(*ROBOT_KINDS) if scene.manifest.require_robot().source != "assumed" else []
    arm_ids = render(links).ids
    is_arm_shown = joints is not None or _has_outline(colors, np.isin(arm_ids, links))
    present = render(shown + links if is_arm_shown else shown)
    is_shaded = np.abs(present.rgb.astype(int) - bare.rgb).max(axis=2) >= MIN_SHADOW_LEVELS
    mask = (present.ids != BACKGROUND_INDEX) | is_shaded
    if not is_aligned:
        return Ghosts(_dilate(mask, MARGIN_PX), is_aligned, is_complete=False)
    # What the scene does not explain, such as an arm in another posture, may reach beyond the work area.
    unexplained = changed & ~_dilate(mask, MARGIN_PX) & ~_find_shadows(without, colors)
    at_border = unexplained & _dilate(~work_area & is_opaque, MARGIN_PX)
    seeds = ndimage.binary_propagation(at_border, mask=unexplained)
    mask |= ndimage.binary_fill_holes(changed)
    grown = _grow_regions(colors, seeds, (work_area & ~_dilate(mask, MARGIN_PX)) | ~is_opaque)
    if (grown & ~work_area).mean() < MAX_GROWN_SHARE:
        mask |= grown
    is_arm_missed = not is_arm_shown and (np.isin(arm_ids, links[:BASE_LINK_COUNT]) & is_opaque).any()
    return Ghosts(_dilate(mask, MARGIN_PX), is_aligned, is_complete=not (grown.any() or is_arm_missed))


def _pose_arm(world: World, joints: Sequence[float] | None) -> None:
    arm = world.robot
    if joints is None:
        start = clearance.find_start_joints(world)
        angles = arm.kinematics.rest if start is None else start
    elif arm.entry.source == "assumed":
        raise InputError("`backdrop_joints` needs the robot's pose. Calibrate the robot, or give its place.")
    elif len(joints) != len(names := arm.model.joint_names):
        raise InputError(f"Give `backdrop_joints` as {len(names)} values: {', '.join(names)}.")
    else:
        angles = np.array(joints)
    arm.teleport(angles, arm.model.gripper.start_opening)


def _find_work_area(scanned: Scene, camera: Camera) -> np.ndarray:
    """Return a mask of the pixels that show a support near the workspace, where the scan is accurate."""
    manifest: Manifest = scanned.manifest
    intrinsics, pose = np.array(camera.intrinsics), np.array(camera.mount_from_camera)
    away = dict.fromkeys(scanned.objects.names, HIDDEN_POSE)
    depth = scanned.render(intrinsics, pose, camera.width, camera.height, away).depth
    points = transform_points(pose, make_pixel_rays(intrinsics, depth.shape) * depth[..., None])
    on_support = np.zeros(depth.shape, bool)
    for support in manifest.supports:
        is_level = np.abs(points[..., 2] - support.scene_from_support[2][3]) < SUPPORT_BAND_M
        on_support |= is_level & is_over_support(support, points)
    low, high = np.array(manifest.workspace.low), np.array(manifest.workspace.high)
    is_near = (np.abs(points - points.clip(low, high)) < WORK_AREA_MARGIN_M).all(axis=-1)
    return np.asarray(
        ndimage.binary_erosion(on_support & is_near & (depth > 0), iterations=2, border_value=1)
    )


def _list_color_terms(rgb: np.ndarray) -> np.ndarray:
    """Return each pixel's regressors: its color, a constant, and its brightness times a vignetting model."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in rgb.shape[:2]), indexing="ij")
    brightness = rgb.mean(axis=2)
    return np.dstack([rgb, np.full(x.shape, 100.0), *(brightness * term for term in (x, y, x * x, y * y))])


def _fit_colors(rendered: np.ndarray, photo: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Fit a linear map from a render's color terms to the photo's colors, by reweighted least squares."""
    terms, targets = _list_color_terms(rendered)[mask], photo[mask].astype(float)
    fit = np.eye(terms.shape[1], 3)
    if len(terms) < MIN_FIT_PIXELS:
        return fit
    prior = fit = fit * np.median(targets, axis=0) / np.median(terms[:, :3], axis=0).clip(1)
    ridge = COLOR_FIT_SCALE_LEVELS**2 * np.eye(len(fit))  # A plain table determines only a few of the terms.
    for _ in range(COLOR_FIT_ROUNDS):
        weights = 1 / (1 + np.square((terms @ fit - targets) / COLOR_FIT_SCALE_LEVELS).mean(axis=1))
        weighted = terms.T * weights / weights.sum()
        fit = np.linalg.solve(weighted @ terms + ridge, weighted @ targets + ridge @ prior)
    return fit


def _apply_color_fit(fit: np.ndarray, rendered: np.ndarray) -> np.ndarray:
    return np.asarray((_list_color_terms(rendered) @ fit).clip(0, 255), np.float32)


def _find_changes(expected: np.ndarray, photo: np.ndarray) -> np.ndarray:
    """Return a mask of the blobs in which a photo's colors leave the range of the expected ones nearby."""
    smooth = cv2.GaussianBlur(photo.astype(np.float32), (0, 0), 1.0)
    window = np.ones((MISALIGNMENT_PX, MISALIGNMENT_PX), np.uint8)
    excess = np.maximum(smooth - cv2.dilate(expected, window), cv2.erode(expected, window) - smooth)
    is_changed = excess.max(axis=2) > MIN_CHANGE_LEVELS
    blobs = ndimage.binary_opening(is_changed, np.ones((MIN_BLOB_SIDE_PX, MIN_BLOB_SIDE_PX)))
    return np.asarray(ndimage.binary_propagation(blobs, mask=is_changed))


def _find_shadows(expected: np.ndarray, photo: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels that have the expected hue, and are darker but not black."""
    gains = photo.sum(axis=2) / expected.sum(axis=2).clip(1)
    tints = np.abs(photo - gains[..., None] * expected).max(axis=2)
    return np.asarray((gains > MIN_SHADOW_GAIN) & (gains < 1) & (tints < MAX_SHADOW_TINT_LEVELS))


def _has_outline(photo: np.ndarray, silhouette: np.ndarray) -> bool:
    """Tell whether a photo has edges along the outline of a silhouette."""
    edges = cv2.morphologyEx(photo, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)).max(axis=2)
    outline = silhouette & _dilate(~silhouette, 3)
    around = _dilate(silhouette, 2 * MARGIN_PX + 1) & ~_dilate(silhouette, MARGIN_PX)
    if not outline.any() or not around.any():
        return False
    shifted = (np.roll(edges, shift, axis=(0, 1)) for shift in product(OUTLINE_SHIFTS_PX, repeat=2))
    on_outline = max(np.quantile(each[outline], 0.25) for each in shifted)
    return bool(on_outline > MIN_OUTLINE_CONTRAST * max(np.median(edges[around]), MIN_SHADOW_LEVELS))


def _grow_regions(photo: np.ndarray, seeds: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    """Return the regions that adjoin `seeds` and resemble them, by GrabCut. They avoid `excluded` pixels."""
    seeds = ndimage.binary_erosion(seeds, iterations=2)
    if min(seeds.sum(), (~seeds).sum()) < MIN_BLOB_SIDE_PX**2:
        return np.asarray(seeds)
    labels = np.select([seeds, excluded], [cv2.GC_FGD, cv2.GC_BGD], cv2.GC_PR_BGD).astype(np.uint8)
    cv2.setRNGSeed(0)
    models = np.zeros((1, 65)), np.zeros((1, 65))
    cv2.grabCut(
        np.ascontiguousarray(photo), labels, (0, 0, 0, 0), *models, GRABCUT_ROUNDS, cv2.GC_INIT_WITH_MASK
    )
    is_like_seeds = _dilate(np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD)), MIN_BLOB_SIDE_PX)
    return np.asarray(ndimage.binary_propagation(seeds, mask=is_like_seeds))


def _dilate(mask: np.ndarray, side: int) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    return np.asarray(cv2.dilate(mask.astype(np.uint8), disc) > 0)
