"""Splats that were trained elsewhere: a PLY file of 3D or 2D Gaussians, whoever wrote it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree

from cuda_kernels.gaussians import SH_DC, SH_REST_COUNTS, Gaussians
from cuda_kernels.tsdf import DepthView, Surface
from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import scale_camera
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z, transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.pyramid import Thumbnail, measure_mutual_agreement
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import make_view_thumbnail
from reconstruct.scene.splat_operations import get_similarity_scale, get_splat_colors, transform_splats
from reconstruct.scene.splat_ply import read_vertices
from reconstruct.splats import importing as guesses
from reconstruct.splats.photos import render_thumbnail
from reconstruct.tracking import feature_matching as features
from reconstruct.tracking.icp_odometry import (
    NOISE_MULTIPLIERS,
    Pyramid,
    build_normal_equations,
    build_pyramid,
)
from reconstruct.tracking.twists import compute_adjoint, twist_to_pose

MAX_IMPORTED_SPLATS = 20_000_000
SHAPE_PROPERTIES = ("opacity", "scale_0", "scale_1", "rot_0", "rot_1", "rot_2", "rot_3")
FLAT_LOG_SCALE_GAP = 5.0  # A 2D Gaussian gets a third scale, this many e-folds below its smaller one.
MAX_LOG_SCALE = 30.0


def read_external_ply(path: Path) -> tuple[Gaussians, list[BuildWarning]]:
    """The splats, in the file's own frame and unit, and warnings."""
    table = read_vertices(path, "Export it again as a standard, uncompressed 3DGS PLY.", MAX_IMPORTED_SPLATS)
    names, warnings = table.dtype.names or (), []
    if not set(SHAPE_PROPERTIES) & set(names):
        raise InputError(
            f"{path} is a plain point cloud or mesh, not Gaussian splats: it has no opacity or scales. "
            "Give the PLY that the trainer exported, or leave --splats out to train here."
        )
    painted = {"red", "green", "blue"} <= set(names) and "f_dc_0" not in names
    colors = ("red", "green", "blue") if painted else ("f_dc_0", "f_dc_1", "f_dc_2")
    rest = [f"f_rest_{index}" for index in range(sum(name.startswith("f_rest_") for name in names))]
    if missing := [name for name in ("x", "y", "z", *SHAPE_PROPERTIES, *colors, *rest) if name not in names]:
        raise InputError(f"{path} lacks {', '.join(missing)}. Export it again as a standard 3DGS PLY.")
    count, spare = divmod(len(rest), 3)
    if spare or round((count + 1) ** 0.5) ** 2 != count + 1:
        raise InputError(
            f"{path} has {len(rest)} f_rest values, which no degree of harmonics has. Export it again."
        )
    if count > SH_REST_COUNTS[-1]:
        warnings.append(
            BuildWarning("splats_left_out", f"The harmonics above degree 3 in {path.name} are left out.")
        )

    def columns(*wanted: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.array([table[name] for name in wanted], np.float32).reshape(len(wanted), len(table)).T

    scales = columns("scale_0", "scale_1", "scale_2" if "scale_2" in names else "scale_1")
    if "scale_2" not in names:
        scales[:, 2] = scales.min(axis=1) - FLAT_LOG_SCALE_GAP
    dc = columns(*colors)
    if painted:
        dc = (dc / (255 if table.dtype["red"].kind in "ui" else 1) - 0.5) / np.float32(SH_DC)
    # The file lists all of red, then green, then blue.
    harmonics = columns(*rest).reshape(len(table), 3, count).mT[:, : SH_REST_COUNTS[-1]]
    logits, wxyz = columns("opacity")[:, 0].clip(-20, 20), columns(*SHAPE_PROPERTIES[3:])
    arrays = (columns("x", "y", "z"), scales.clip(min=-MAX_LOG_SCALE), wxyz, logits, dc, harmonics)
    sound = np.all([(np.abs(array) < 1e15).all(axis=tuple(range(1, array.ndim))) for array in arrays], axis=0)
    sound &= (np.abs(wxyz).max(axis=1) > 1e-15) & (scales.max(axis=1) < MAX_LOG_SCALE)
    if not sound.any():
        raise InputError(f"{path} holds no splat that can be drawn. Export it again.")
    if not sound.all():
        warnings.append(
            BuildWarning(
                "splats_left_out",
                f"Left out {np.sum(~sound)} of the {len(sound)} splats in {path.name}, which are not finite.",
            )
        )
    return Gaussians(*(torch.from_numpy(np.ascontiguousarray(array[sound])) for array in arrays)), warnings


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


CORE_SHARE = 0.7  # The share of the points, nearest the middle, that give a cloud its axes.
ICP_START_YAWS, ICP_ITERATIONS, ICP_POINTS = 18, 14, 500
COLOR_WEIGHT = 0.8  # A difference from black to white counts as this many radii.
MAX_INITIAL_ALIGNMENTS = 3

VIEW_AZIMUTHS, VIEW_ELEVATION_RAD = 8, np.radians(50)
VIEW_DISTANCES_RADII = (1.2, 2.8)  # In radii.


def normalize_cloud(points: np.ndarray) -> np.ndarray:
    """A similarity that centres a cloud, gives it a median radius of 1, and lays it flat in x and y."""
    middle = np.median(points, axis=0)
    radii = np.linalg.norm(points - middle, axis=1)
    core = points[radii <= np.quantile(radii, CORE_SHARE)] - middle
    axes = np.linalg.eigh(core.T @ core)[1][:, ::-1].T
    axes[2] *= np.linalg.det(axes)
    return make_pose(axes / max(np.median(radii), 1e-12)) @ make_pose(None, -middle)


def align_by_icp(source: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    """From (N, 6) points with colours, each cloud in its unit frame: closest points, from every turn."""
    clouds = [
        np.hstack([c[:, :3], COLOR_WEIGHT * (c[:, 3:] - np.median(c[:, 3:], axis=0))])
        for c in (source, target)
    ]
    trees, results = [KDTree(cloud) for cloud in clouds], []
    for turn, side in product(range(ICP_START_YAWS), (1, -1)):
        motion = make_pose(rotation_about_z(2 * np.pi * turn / ICP_START_YAWS) * (1, side, side))
        for _ in range(ICP_ITERATIONS):
            # Partners are sought both ways, or else the source would shrink onto one spot of the target.
            starts, ends, gaps = [], [], []
            for own, carry in enumerate((motion, np.linalg.inv(motion))):
                some = clouds[own][:ICP_POINTS]
                gap, rows = trees[1 - own].query(
                    np.hstack([transform_points(carry, some[:, :3]), some[:, 3:]]), eps=0.5
                )
                near = gap <= np.quantile(gap, CORE_SHARE)
                pair = (some[near, :3], clouds[1 - own][rows[near], :3])
                starts.append(pair[own])
                ends.append(pair[1 - own])
                gaps.append(gap[near].mean())
            motion = features.fit_kabsch(np.concatenate(starts), np.concatenate(ends), scaled=True)
        results.append((sum(gaps), motion))
    return _keep_distinct([motion for _, motion in sorted(results, key=lambda result: result[0])])


def align_by_features(
    draw: Callable[[np.ndarray], Thumbnail], photos: Sequence[tuple[Thumbnail, np.ndarray]]
) -> list[np.ndarray]:
    """From features. `draw` shows the source from a pose in its unit frame, and each photo has its pose."""
    seen, results = [(features.detect_features(glance), pose) for glance, pose in photos], []
    for turn, side, distance in product(range(VIEW_AZIMUTHS), (1, -1), VIEW_DISTANCES_RADII):
        outward = rotation_about_z(2 * np.pi * turn / VIEW_AZIMUTHS) @ (
            np.cos(VIEW_ELEVATION_RAD),
            0,
            side * np.sin(VIEW_ELEVATION_RAD),
        )
        camera = look_at(distance * outward, (0, 0, 0), (0, 0, side))
        drawn = features.detect_features(draw(camera))
        for photo, pose in seen:
            if found := features.match_features(drawn, photo, scaled=True):
                results.append((found.inliers, pose @ found.target_from_source @ np.linalg.inv(camera)))
    return _keep_distinct([motion for _, motion in sorted(results, key=lambda result: -result[0])])


def _keep_distinct(motions: list[np.ndarray]) -> list[np.ndarray]:
    kept: list[np.ndarray] = []
    for motion in (motion for motion in motions if np.linalg.det(motion) > 1e-12):
        if all(np.abs(np.linalg.solve(other, motion) - np.eye(4)).max() > 0.1 for other in kept):
            kept.append(motion)
    return kept[:MAX_INITIAL_ALIGNMENTS]
