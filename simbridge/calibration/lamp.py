"""Estimate the lamp's direction, distance and angular radius from the robot's shadow in color images.

Objects are too low to show the distance or the radius well. An arm is tall, so its shadow under a ceiling
lamp falls far from where parallel rays would put it, and its penumbra is wider than the scan's blur.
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
from reconstruct.scene.shadow_casters import make_lighting
from reconstruct.scene.urdf import Urdf
from reconstruct.splats import lighting
from simbridge.calibration.robot_pose import RobotViews
from simbridge.rendering.robot_meshes import make_link_looks
from simbridge.rendering.visual_randomization import is_on_support_top
from simbridge.robots.model import load_robot_model
from simbridge.scene import Scene

MAX_SHADOW_SAMPLES = 8000  # The total over all images.
MIN_LAMP_DISTANCE_M = 0.8
DISTANCE_GUESSES = 11
MIN_LAMP_RADIUS_RAD = 0.005  # The sun's angular radius.
INITIAL_SIMPLEX_STEPS = (0.1, 0.1, -0.5, 0.1)  # One for each parameter of `_move_lamp`.
SMOOTHING_PX = 1.5
MIN_RENDER_LEVEL = 20  # Pixels that render darker than this level, out of 255, are not sampled.
MAX_RELATIVE_BRIGHTNESS = 2.0  # Highlights are clipped to this multiple of an image's upper quartile.


class _SupportSamples(NamedTuple):
    """Points on the main support that one image shows, and the body poses at that moment."""

    points: np.ndarray
    light: np.ndarray  # The observed brightness as a fraction of the shadowless render's.
    scene_from_body: np.ndarray


def fit_lamp(scene: Scene, source: RobotViews, scene_from_world: np.ndarray) -> Light | None:
    """Fit the lamp by Nelder-Mead. Return the new light, or None unless it clearly beats the stored one."""
    light, robot = scene.manifest.light, scene.manifest.robot
    if light is None or light.source == "assumed" or robot is None:
        return None
    model = load_robot_model(scene.folder, robot)
    entities = EntityTable(scene.folder, scene.manifest, {robot.model: (robot, model.tree)})
    samples = list(_sample_support(scene, entities, model.tree, source, scene_from_world))
    if not samples:
        return None
    links = [look.casters for look in make_link_looks(entities, scene.splats.illumination).values()]
    shadows = Shadows.from_casters([*scene.splats.casters, *links], make_lighting(light), torch.device("cpu"))

    def measure_error(candidate: Light) -> float:
        lit = shadows.with_lighting(make_lighting(candidate))
        error = 0.0
        for points, brightness, scene_from_body in samples:
            hidden = lit.compute_occlusion(points, np.zeros(len(points), np.int32), scene_from_body)
            centered = points[:, :2] - points[:, :2].mean(axis=0)
            error += lighting.fit_light_shares(brightness, hidden, centered)[1]
        return error

    def objective(params: np.ndarray) -> float:
        return measure_error(_move_lamp(light, *params))

    def optimize(start: np.ndarray) -> tuple[np.ndarray, float]:
        simplex = [start, *(start + np.diag(INITIAL_SIMPLEX_STEPS[: len(start)]))]
        options = {"initial_simplex": simplex, "xatol": 0.005, "maxfev": 200}
        result = minimize(objective, start, method="Nelder-Mead", options=options)
        return result.x, result.fun

    start = np.append(np.divide(light.to_lamp[:2], max(light.to_lamp[2], 0.1)), np.log(light.lamp_radius))
    guesses = [np.append(start, x) for x in np.linspace(0, 1 / MIN_LAMP_DISTANCE_M, DISTANCE_GUESSES)]
    best = None
    best_error = measure_error(light)
    for params, error in (optimize(start), optimize(min(guesses, key=objective))):  # A distant lamp is first.
        if error < (1 - lighting.MIN_EXPLAINED_VARIANCE) * best_error:
            best = _move_lamp(light, *params)
            best_error = error
    return best


def _move_lamp(
    light: Light, slope_x: float, slope_y: float, log_radius: float, inv_distance: float = 0.0
) -> Light:
    direction = np.array([slope_x, slope_y, 1])
    to_lamp = (direction / np.linalg.norm(direction)).tolist()
    radius = float(np.clip(np.exp(log_radius), MIN_LAMP_RADIUS_RAD, lighting.LAMP_RADIUS_RANGE[1]))
    distance = max(1 / float(inv_distance), MIN_LAMP_DISTANCE_M) if inv_distance > 0 else None
    return light.model_copy(update={"to_lamp": to_lamp, "lamp_radius": radius, "lamp_distance": distance})


def _sample_support(
    scene: Scene, entities: EntityTable, tree: Urdf, source: RobotViews, scene_from_world: np.ndarray
) -> Iterator[_SupportSamples]:
    unshaded = replace(scene.splats, lighting=None)
    scene_from_base = np.array(scene.manifest.require_robot().scene_from_base)
    casting = entities.indices("background", "object", "part", *ROBOT_KINDS)
    for row, photo in source.photos.items():
        view, (height, width) = source.views[row], photo.shape
        pose = scene_from_world @ photo.world_from_camera
        rays = make_pixel_rays(view.intrinsics, view.depth.shape)
        points = transform_points(pose, rays * view.depth[..., None])
        level = is_on_support_top(points, scene.manifest.supports[0]) & (view.depth > 0)
        points = points[cv2.erode(level.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0]
        pixels = transform_points(invert(pose), points) @ photo.intrinsics.T
        pixels = (pixels[:, :2] / pixels[:, 2:]).round().astype(int)
        inside = ((pixels >= 0) & (pixels < (width, height))).all(axis=1)
        points, (x, y) = points[inside], pixels[inside].T
        render = unshaded.render(photo.intrinsics, pose, width, height, entities.poses()[None]).to_numpy()[0]
        rendered = cv2.GaussianBlur(render.rgb.mean(axis=2), (0, 0), SMOOTHING_PX)[y, x]
        observed = cv2.GaussianBlur(photo.color.mean(axis=2), (0, 0), SMOOTHING_PX)[y, x]
        rows = np.flatnonzero((render.ids[y, x] == BACKGROUND_INDEX) & (rendered > MIN_RENDER_LEVEL))
        if len(rows) >= lighting.MIN_LIGHT_FIT_POINTS:
            rows = np.random.default_rng(row).permutation(rows)[: MAX_SHADOW_SAMPLES // len(source.photos)]
            light = (observed[rows] / rendered[rows]) ** 2
            light = light.clip(max=MAX_RELATIVE_BRIGHTNESS * np.quantile(light, 0.75))
            poses = tree.base_from_links(source.postures[row])
            robot_links = entities.of_kind(*ROBOT_KINDS)
            links = {body.index: scene_from_base @ poses[body.link] for body in robot_links}
            yield _SupportSamples(points[rows] * (1, 1, 0), light, entities.poses(links)[casting])
