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
from reconstruct.core.pinhole import rays
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.entities import BACKGROUND_INDEX, ROBOT_KINDS, EntityTable
from reconstruct.scene.manifest import Light
from reconstruct.scene.shadow_casters import casters_of, lighting_of
from reconstruct.scene.urdf import Tree
from reconstruct.splats.light_estimation import LEAST_EXPLAINED, LEAST_SAMPLES, RADIUS_RANGE, fit_shade
from simbridge.calibration.sources import Source
from simbridge.rendering.robot_splats import link_dots
from simbridge.rendering.surfaces import on_support
from simbridge.robots.model import robot_model
from simbridge.scene import Scene

SAMPLES = 8000  # Over all photos.
NEAREST_M, GUESSES = 0.8, 11
NARROWEST = 0.005  # Radians, which is the sun's radius.
FIRST_STEPS = (0.1, 0.1, -0.5, 0.1)  # In the arguments of `_moved`.
SMOOTHING_PX, DARKEST = 1.5, 20  # The second is in levels of 255.
BRIGHTEST = 2.0  # Of a photo's usual share of the render's light. More is a glint.


class _Ground(NamedTuple):
    """What one photo shows of the support."""

    points: np.ndarray
    light: np.ndarray  # As a share of the unshaded render's.
    scene_from_body: np.ndarray


def placed_lamp(scene: Scene, source: Source, scene_from_world: np.ndarray) -> Light | None:
    """The scene's light with the lamp as the photos show it, or None if it fits them as well as it is."""
    light, robot = scene.manifest.light, scene.manifest.robot
    if light is None or light.source == "assumed" or robot is None:
        return None
    model = robot_model(scene.folder, robot)
    entities = EntityTable(scene.folder, scene.manifest, {robot.model: (robot, model.tree)})
    scene_from_base = np.array(robot.scene_from_base)
    grounds = list(_grounds(scene, entities, model.tree, scene_from_base, source, scene_from_world))
    if not grounds:
        return None
    dots = link_dots(model)
    links = [casters_of(dots[each.link].points, cuts=0) for each in entities.of_kind(*ROBOT_KINDS)]
    shadows = Shadows.from_casters([*scene.splats.casters, *links], lighting_of(light), torch.device("cpu"))

    def left_by(tried: Light) -> float:
        lit, left = shadows.with_lighting(lighting_of(tried)), 0.0
        for points, seen, scene_from_body in grounds:
            hidden = lit.compute_occlusion(points, np.zeros(len(points), np.int32), scene_from_body)
            left += fit_shade(seen, hidden, points[:, :2] - points[:, :2].mean(axis=0))[1]
        return left

    def misfit(numbers: np.ndarray) -> float:
        return left_by(_moved(light, *numbers))

    def descended(first: np.ndarray) -> tuple[np.ndarray, float]:
        simplex = [first, *(first + np.diag(FIRST_STEPS[: len(first)]))]
        options = {"initial_simplex": simplex, "xatol": 0.005, "maxfev": 200}
        found = minimize(misfit, first, method="Nelder-Mead", options=options)
        return found.x, found.fun

    first = np.append(np.divide(light.to_lamp[:2], max(light.to_lamp[2], 0.1)), np.log(light.lamp_radius))
    guesses = [np.append(first, nearness) for nearness in np.linspace(0, 1 / NEAREST_M, GUESSES)]
    best, least = None, left_by(light)
    for numbers, left in (descended(first), descended(min(guesses, key=misfit))):  # The simpler one first.
        if left < (1 - LEAST_EXPLAINED) * least:
            best, least = _moved(light, *numbers), left
    return best


def _moved(light: Light, slope_x: float, slope_y: float, log_radius: float, nearness: float = 0.0) -> Light:
    way = np.array([slope_x, slope_y, 1])
    return light.model_copy(
        update={
            "to_lamp": (way / np.linalg.norm(way)).tolist(),
            "lamp_radius": float(np.clip(np.exp(log_radius), NARROWEST, RADIUS_RANGE[1])),
            "lamp_distance": max(1 / float(nearness), NEAREST_M) if nearness > 0 else None,
        }
    )


def _grounds(
    scene: Scene,
    entities: EntityTable,
    tree: Tree,
    scene_from_base: np.ndarray,
    source: Source,
    scene_from_world: np.ndarray,
) -> Iterator[_Ground]:
    manifest, unshaded = scene.manifest, replace(scene.splats, lighting=None)
    casting = entities.indices("background", "object", "part", *ROBOT_KINDS)
    for row, photo in source.photos.items():
        view, (height, width) = source.views[row], photo.shape
        pose = scene_from_world @ photo.world_from_camera
        points = transform_points(pose, rays(view.intrinsics, view.depth.shape) * view.depth[..., None])
        level = on_support(points, manifest.supports[0]) & (view.depth > 0)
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
        rows = np.flatnonzero((render.ids[y, x] == BACKGROUND_INDEX) & (ours > DARKEST))
        if len(rows) >= LEAST_SAMPLES:
            rows = np.random.default_rng(row).permutation(rows)[: SAMPLES // len(source.photos)]
            light, in_base = (theirs[rows] / ours[rows]) ** 2, tree.base_from_links(source.postures[row])
            links = {
                each.index: scene_from_base @ in_base[each.link] for each in entities.of_kind(*ROBOT_KINDS)
            }
            yield _Ground(
                points[rows] * (1, 1, 0),
                light.clip(max=BRIGHTEST * np.quantile(light, 0.75)),
                entities.poses(links)[casting],
            )
