"""Lay splats that were trained elsewhere onto a scan, however they were moved, turned and rescaled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.tsdf import DepthView, Surface
from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import scale_camera
from reconstruct.core.transforms import transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.pyramid import measure_mutual_agreement
from reconstruct.scans.thumbnails import Thumbnail
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import make_view_thumbnail
from reconstruct.scene.splat_colors import get_splat_colors
from reconstruct.scene.splat_transforms import get_similarity_scale, transform_splats
from reconstruct.splats import coarse_alignment as guesses
from reconstruct.splats.importing import read_external_ply
from reconstruct.splats.photos import render_thumbnail
from reconstruct.tracking import feature_matching as features
from reconstruct.tracking.rgbd_odometry import (
    NOISE_MULTIPLIERS,
    Pyramid,
    build_normal_equations,
    build_pyramid,
)
from reconstruct.tracking.twists import compute_adjoint, twist_to_pose

ALIGNMENT_VIEWS, ALIGNMENT_SIDE_PIXELS, CLOUD_POINTS = 8, 320, 4000
ROUND_LEVELS = (
    (2, 2),
    (2, 1),
    (1, 1, 0),
    (0,),
)  # The layers that are fitted after each drawing of the splats.
STEPS_PER_LEVEL, MAX_STEP_SIZE = 4, 0.2
# Shares of points that agree in depth and brightness.
CERTAIN_AGREEMENT, MIN_IMPORT_AGREEMENT = 0.7, 0.45


@dataclass(frozen=True)
class ImportedSplats:
    path: Path
    splats: Gaussians
    warnings: list[BuildWarning]

    @classmethod
    def read(cls, path: Path) -> "ImportedSplats":
        return cls(path, *read_external_ply(path))


def align_splats(
    foreign: ImportedSplats,
    views: Sequence[DepthView],
    surface: Surface,
    scene_from_scan: np.ndarray,
    device: torch.device,
) -> Gaussians:
    """The splats in the frame of the views and the surface. Refuses those that fit nowhere."""
    splats, random = foreign.splats, np.random.default_rng(0)
    weights = splats.opacity_logits.sigmoid().double().numpy() + 1e-9
    rows = random.choice(len(splats), CLOUD_POINTS, p=weights / weights.sum())
    source = np.hstack([splats.means[rows].double(), get_splat_colors(splats[torch.from_numpy(rows)])])
    weights = surface.confidence.astype(float)
    rows = random.choice(len(surface.vertices), CLOUD_POINTS, p=weights / weights.sum())
    target = np.hstack([surface.vertices[rows], surface.colors[rows]])
    unit_from_file, unit_from_scene = (guesses.normalize_cloud(cloud[:, :3]) for cloud in (source, target))
    for cloud, unit in ((source, unit_from_file), (target, unit_from_scene)):
        cloud[:, :3] = transform_points(unit, cloud[:, :3])
    fitter = _ImageAligner(transform_splats(splats, unit_from_file).to(device), views)

    def candidates() -> Iterator[list[np.ndarray]]:
        yield [scene_from_scan @ np.linalg.inv(unit_from_file)]
        yield [np.linalg.solve(unit_from_scene, guess) for guess in guesses.align_by_icp(source, target)]
        yield fitter.by_looks()

    score, scene_from_unit = 0.0, np.eye(4)
    for group in candidates():
        score, scene_from_unit = max(
            [(score, scene_from_unit), *map(fitter.polished, group)], key=lambda fit: fit[0]
        )
        if score > CERTAIN_AGREEMENT:
            break
    if score < MIN_IMPORT_AGREEMENT:
        raise InputError(
            f"The splats in {foreign.path} do not fit the scan: at best {score:.0%} of the points agree. "
            "Give splats of the same place, unmirrored, or leave --splats out to train here."
        )
    return transform_splats(splats, scene_from_unit @ unit_from_file).to(device)


class _ImageAligner:
    """Compares drawings of the splats, which are in their unit frame, with some of the scan's views."""

    def __init__(self, splats: Gaussians, views: Sequence[DepthView]) -> None:
        colored = [view for view in views if view.color is not None]
        self._splats, self._views = (
            splats,
            [colored[index] for index in sample_indices(len(colored), ALIGNMENT_VIEWS)],
        )
        self._photos = [
            build_pyramid(make_view_thumbnail(view, ALIGNMENT_SIDE_PIXELS)) for view in self._views
        ]

    def by_looks(self) -> list[np.ndarray]:
        photos = [
            (make_view_thumbnail(view, features.FEATURE_SIDE_PX), view.world_from_camera)
            for view in self._views
        ]
        like = photos[0][0]
        shape, intrinsics = scale_camera(
            like.depth.shape, like.intrinsics, features.FEATURE_SIDE_PX / max(like.depth.shape)
        )
        return guesses.align_by_features(
            lambda camera: render_thumbnail(self._splats, camera, intrinsics, shape), photos
        )

    def polished(self, scene_from_unit: np.ndarray) -> tuple[float, np.ndarray]:
        """The best similarity near a guess, after how well the splats then agree with the views."""
        for layers in ROUND_LEVELS:
            drawings, change = self._drawings(scene_from_unit), np.eye(4)
            for layer in np.repeat(layers, STEPS_PER_LEVEL):
                change = self._step(drawings, layer, change) @ change
            scene_from_unit = change @ scene_from_unit
        pairs = zip(self._drawings(scene_from_unit), self._photos, strict=True)
        scores = [measure_mutual_agreement(a[1], b[1], np.eye(4)).score for a, b in pairs]
        return float(np.mean(scores)), scene_from_unit

    def _step(self, drawings: list[Pyramid], layer: int, change: np.ndarray) -> np.ndarray:
        hessian, gradient = np.eye(7), np.zeros(7)
        for view, drawing, photo in zip(self._views, drawings, self._photos, strict=True):
            camera = view.world_from_camera
            local = build_normal_equations(
                drawing[layer],
                photo[layer],
                np.linalg.solve(camera, change @ camera),
                NOISE_MULTIPLIERS[layer],
            )
            slopes = np.eye(7)  # Of the camera's twist and scale, with respect to the scene's.
            slopes[:6, :6], slopes[:3, 6] = (
                compute_adjoint(np.linalg.inv(camera)),
                camera[:3, 3] @ camera[:3, :3],
            )
            hessian, gradient = hessian + slopes.T @ local[0] @ slopes, gradient + slopes.T @ local[1]
        step = -np.linalg.solve(hessian, gradient).clip(-MAX_STEP_SIZE, MAX_STEP_SIZE)
        return twist_to_pose(step[:6]) @ np.diag([*[np.exp(step[6])] * 3, 1])

    def _drawings(self, scene_from_unit: np.ndarray) -> list[Pyramid]:
        scale, drawings = get_similarity_scale(scene_from_unit), []
        for view, (layer, *_) in zip(self._views, self._photos, strict=True):
            camera = np.linalg.solve(scene_from_unit, view.world_from_camera) * (scale, scale, scale, 1)
            image = render_thumbnail(
                self._splats, camera, layer.thumbnail.intrinsics, layer.thumbnail.depth.shape
            )
            drawings.append(
                build_pyramid(Thumbnail(image.depth * np.float32(scale), image.rgba, image.intrinsics))
            )
        return drawings
