"""Find how far off and how wide the lamp is, from the robot's shadow in photos.

Objects are too low to show either well. An arm is tall: under a lamp on the ceiling its shadow falls a
long way from where parallel rays would put it, and the soft edge is wider than a scan's own blur.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy.optimize import minimize

from cuda_kernels.shadows import Shadows
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.entities import BACKGROUND_INDEX, ROBOT_KINDS, EntityTable
from reconstruct.scene.manifest import Light
from reconstruct.scene.shadow_casters import fit_shadow_casters, make_lighting
from reconstruct.scene.urdf import Urdf
from reconstruct.splats.lighting import (
    LAMP_RADIUS_RANGE,
    MIN_EXPLAINED_VARIANCE,
    MIN_LIGHT_FIT_POINTS,
    fit_light_shares,
)
from simbridge.calibration.robot_pose import RobotViews
from simbridge.rendering.robot_splats import get_link_samples
from simbridge.rendering.visual_randomization import is_on_support_top
from simbridge.robots.model import load_robot_model
from simbridge.scene import Scene

MAX_SHADOW_SAMPLES = 8000  # Over all photos.
MIN_LAMP_DISTANCE_M, DISTANCE_GUESSES = 0.8, 11
MIN_LAMP_RADIUS_RAD = 0.005  # Radians, which is the sun's radius.
INITIAL_SIMPLEX_STEPS = (0.1, 0.1, -0.5, 0.1)  # In the arguments of `_move_lamp`.
SMOOTHING_PX, MIN_RENDER_LEVEL = 1.5, 20  # The second is in levels of 255.
MAX_RELATIVE_BRIGHTNESS = 2.0  # Of a photo's usual share of the render's light. More is a glint.


class _SupportSamples(NamedTuple):
    """What one photo shows of the support."""

    points: np.ndarray
    light: np.ndarray  # As a share of the unshaded render's.
    scene_from_body: np.ndarray


def fit_lamp(scene: Scene, source: RobotViews, scene_from_world: np.ndarray) -> Light | None:
    """The scene's light with the lamp as the photos show it, or None if it fits them as well as it is."""
    light, robot = scene.manifest.light, scene.manifest.robot
    if light is None or light.source == "assumed" or robot is None:
        return None
    model = load_robot_model(scene.folder, robot)
    entities = EntityTable(scene.folder, scene.manifest, {robot.model: (robot, model.tree)})
    scene_from_base = np.array(robot.scene_from_base)
    grounds = list(_sample_support(scene, entities, model.tree, scene_from_base, source, scene_from_world))
    if not grounds:
        return None
    dots = get_link_samples(model)
    links = [fit_shadow_casters(dots[each.link].points, cuts=0) for each in entities.of_kind(*ROBOT_KINDS)]
    shadows = Shadows.from_casters([*scene.splats.casters, *links], make_lighting(light), torch.device("cpu"))

    def left_by(tried: Light) -> float:
        lit, left = shadows.with_lighting(make_lighting(tried)), 0.0
        for points, seen, scene_from_body in grounds:
            hidden = lit.compute_occlusion(points, np.zeros(len(points), np.int32), scene_from_body)
            left += fit_light_shares(seen, hidden, points[:, :2] - points[:, :2].mean(axis=0))[1]
        return left

    def misfit(numbers: np.ndarray) -> float:
        return left_by(_move_lamp(light, *numbers))

    def descended(first: np.ndarray) -> tuple[np.ndarray, float]:
        simplex = [first, *(first + np.diag(INITIAL_SIMPLEX_STEPS[: len(first)]))]
        options = {"initial_simplex": simplex, "xatol": 0.005, "maxfev": 200}
        found = minimize(misfit, first, method="Nelder-Mead", options=options)
        return found.x, found.fun

    first = np.append(np.divide(light.to_lamp[:2], max(light.to_lamp[2], 0.1)), np.log(light.lamp_radius))
    guesses = [
        np.append(first, nearness) for nearness in np.linspace(0, 1 / MIN_LAMP_DISTANCE_M, DISTANCE_GUESSES)
    ]
    best, least = None, left_by(light)
    for numbers, left in (descended(first), descended(min(guesses, key=misfit))):  # The simpler one first.
        if left < (1 - MIN_EXPLAINED_VARIANCE) * least:
            best, least = _move_lamp(light, *numbers), left
    return best


def _move_lamp(
    light: Light, slope_x: float, slope_y: float, log_radius: float, nearness: float = 0.0
) -> Light:
    way = np.array([slope_x, slope_y, 1])
    return light.model_copy(
        update={
            "to_lamp": (way / np.linalg.norm(way)).tolist(),
            "lamp_radius": float(np.clip(np.exp(log_radius), MIN_LAMP_RADIUS_RAD, LAMP_RADIUS_RANGE[1])),
            "lamp_distance": max(1 / float(nearness), MIN_LAMP_DISTANCE_M) if nearness > 0 else None,
        }
    )


def _sample_support(
    scene: Scene,
    entities: EntityTable,
    tree: Urdf,
    scene_from_base: np.ndarray,
    source: RobotViews,
    scene_from_world: np.ndarray,
) -> Iterator[_SupportSamples]:
    manifest, unshaded = scene.manifest, replace(scene.splats, lighting=None)
    casting = entities.indices("background", "object", "part", *ROBOT_KINDS)
    for row, photo in source.photos.items():
        view, (height, width) = source.views[row], photo.shape
        pose = scene_from_world @ photo.world_from_camera
        points = transform_points(
            pose, make_pixel_rays(view.intrinsics, view.depth.shape) * view.depth[..., None]
        )
        level = is_on_support_top(points, manifest.supports[0]) & (view.depth > 0)
        points = points[cv2.erode(level.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0]
        pixels = transform_points(invert(pose), points) @ photo.intrinsics.T
        pixels = (pixels[:, :2] / pixels[:, 2:]).round().astype(int)
        inside = ((pixels >= 0) & (pixels < (width, height))).all(axis=1)
        points, (x, y) = points[inside], pixels[inside].T
        render = unshaded.render(photo.intrinsics, pose, width, height, entities.poses()[None]).to_numpy()[0]
        ours, theirs = (
            cv2.GaussianBlur(image.mean(axis=2), (0, 0), SMOOTHING_PX)[y, x]
            for image in (render.rgb, photo.color)
        )
        rows = np.flatnonzero((render.ids[y, x] == BACKGROUND_INDEX) & (ours > MIN_RENDER_LEVEL))
        if len(rows) >= MIN_LIGHT_FIT_POINTS:
            rows = np.random.default_rng(row).permutation(rows)[: MAX_SHADOW_SAMPLES // len(source.photos)]
            light, in_base = (theirs[rows] / ours[rows]) ** 2, tree.base_from_links(source.postures[row])
            links = {
                each.index: scene_from_base @ in_base[each.link] for each in entities.of_kind(*ROBOT_KINDS)
            }
            yield _SupportSamples(
                points[rows] * (1, 1, 0),
                light.clip(max=MAX_RELATIVE_BRIGHTNESS * np.quantile(light, 0.75)),
                entities.poses(links)[casting],
            )
