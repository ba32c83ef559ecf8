"""Import 3D or 2D Gaussian splats from another trainer's PLY file, and align them with the scan.

The file may have any frame and scale. Colored ICP and feature matching propose similarity transforms, and
direct image alignment refines and scores them. A cloud's "unit frame" is its frame after `normalize_cloud`.
"""

from collections.abc import Callable, Iterator, Sequence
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
from reconstruct.scans.views import get_view_color, make_view_thumbnail
from reconstruct.scene.dilation import IMPORTED_SIDE_PX, bake_dilation, reduce_focal_length
from reconstruct.scene.splat_operations import get_similarity_scale, get_splat_colors, transform_splats
from reconstruct.scene.splat_ply import declares_pixel_filter, read_vertices
from reconstruct.splats.photos import render_thumbnail
from reconstruct.tracking import feature_matching
from reconstruct.tracking.icp_odometry import (
    NOISE_MULTIPLIERS,
    Pyramid,
    build_normal_equations,
    build_pyramid,
)
from reconstruct.tracking.twists import compute_adjoint, twist_to_pose

MAX_IMPORTED_SPLATS = 20_000_000
SHAPE_PROPERTIES = ("opacity", "scale_0", "scale_1", "rot_0", "rot_1", "rot_2", "rot_3")
FLAT_LOG_SCALE_GAP = 5.0  # A 2D Gaussian gets a third log scale this far below its smaller one.
MAX_LOG_SCALE = 30.0
DILATION_VIEWS = 12

ALIGNMENT_VIEWS, ALIGNMENT_SIDE_PIXELS, CLOUD_POINTS = 8, 320, 4000
ROUND_LEVELS = ((2, 2), (2, 1), (1, 1, 0), (0,))  # The pyramid levels fitted after each render.
STEPS_PER_LEVEL, MAX_STEP_SIZE = 4, 0.2
# Agreement is the share of points that match in depth and brightness.
CERTAIN_AGREEMENT, MIN_IMPORT_AGREEMENT = 0.7, 0.45

CORE_SHARE = 0.7  # The share of the points that give a cloud its axes, and of the pairs that ICP uses.
ICP_START_YAWS, ICP_ITERATIONS, ICP_POINTS = 18, 14, 500
COLOR_WEIGHT = 0.8  # A difference from black to white counts as this many radii.
MAX_INITIAL_ALIGNMENTS = 3

VIEW_AZIMUTHS, VIEW_ELEVATION_RAD = 8, np.radians(50)
VIEW_DISTANCES_RADII = (1.2, 2.8)


def read_external_ply(path: Path) -> tuple[Gaussians, list[BuildWarning]]:
    """Read splats in the file's own frame and unit, and return them with warnings about what was left out."""
    table = read_vertices(path, "Export it again as a standard, uncompressed 3DGS PLY.", MAX_IMPORTED_SPLATS)
    names = table.dtype.names or ()
    warnings = []
    if not set(SHAPE_PROPERTIES) & set(names):
        raise InputError(
            f"{path} is a plain point cloud or mesh, not Gaussian splats: it has no opacity or scales. "
            "Give the PLY that the trainer exported, or leave --splats out to train here."
        )
    has_rgb = {"red", "green", "blue"} <= set(names) and "f_dc_0" not in names
    colors = ("red", "green", "blue") if has_rgb else ("f_dc_0", "f_dc_1", "f_dc_2")
    rest = [f"f_rest_{index}" for index in range(sum(name.startswith("f_rest_") for name in names))]
    if missing := [name for name in ("x", "y", "z", *SHAPE_PROPERTIES, *colors, *rest) if name not in names]:
        raise InputError(f"{path} lacks {', '.join(missing)}. Export it again as a standard 3DGS PLY.")
    count, remainder = divmod(len(rest), 3)
    if remainder or round((count + 1) ** 0.5) ** 2 != count + 1:
        raise InputError(
            f"{path} has {len(rest)} f_rest values, which no degree of harmonics has. Export it again."
        )
    if count > SH_REST_COUNTS[-1]:
        text = f"The harmonics above degree 3 in {path.name} are left out."
        warnings.append(BuildWarning("splats_left_out", text))

    def columns(*wanted: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.array([table[name] for name in wanted], np.float32).reshape(len(wanted), len(table)).T

    scales = columns("scale_0", "scale_1", "scale_2" if "scale_2" in names else "scale_1")
    if "scale_2" not in names:
        scales[:, 2] = scales.min(axis=1) - FLAT_LOG_SCALE_GAP
    dc = columns(*colors)
    if has_rgb:
        dc = (dc / (255 if table.dtype["red"].kind in "ui" else 1) - 0.5) / np.float32(SH_DC)
    # The file lists all of red, then green, then blue.
    harmonics = columns(*rest).reshape(len(table), 3, count).mT[:, : SH_REST_COUNTS[-1]]
    logits, wxyz = columns("opacity")[:, 0].clip(-20, 20), columns(*SHAPE_PROPERTIES[3:])
    arrays = (columns("x", "y", "z"), scales.clip(min=-MAX_LOG_SCALE), wxyz, logits, dc, harmonics)
    valid = np.all([(np.abs(array) < 1e15).all(axis=tuple(range(1, array.ndim))) for array in arrays], axis=0)
    valid &= (np.abs(wxyz).max(axis=1) > 1e-15) & (scales.max(axis=1) < MAX_LOG_SCALE)
    if not valid.any():
        raise InputError(f"{path} holds no splat that can be drawn. Export it again.")
    if not valid.all():
        text = f"Left out {np.sum(~valid)} of the {len(valid)} splats in {path.name}, which are not finite."
        warnings.append(BuildWarning("splats_left_out", text))
    return Gaussians(*(torch.from_numpy(np.ascontiguousarray(array[valid])) for array in arrays)), warnings


def align_splats(
    splats: Gaussians,
    path: Path,
    views: Sequence[DepthView],
    surface: Surface,
    scene_from_scan: np.ndarray,
    device: torch.device,
) -> Gaussians:
    """Align imported splats with the scan, and return them in the scene frame, or raise `InputError`."""
    random = np.random.default_rng(0)
    weights = splats.opacity_logits.sigmoid().double().numpy() + 1e-9
    rows = random.choice(len(splats), CLOUD_POINTS, p=weights / weights.sum())
    source = np.hstack([splats.means[rows].double(), get_splat_colors(splats[torch.from_numpy(rows)])])
    weights = surface.confidence.astype(float)
    rows = random.choice(len(surface.vertices), CLOUD_POINTS, p=weights / weights.sum())
    target = np.hstack([surface.vertices[rows], surface.colors[rows]])
    unit_from_file, unit_from_scene = (normalize_cloud(cloud[:, :3]) for cloud in (source, target))
    for cloud, unit in ((source, unit_from_file), (target, unit_from_scene)):
        cloud[:, :3] = transform_points(unit, cloud[:, :3])
    aligner = _ImageAligner(transform_splats(splats, unit_from_file).to(device), views)

    def propose_alignments() -> Iterator[list[np.ndarray]]:
        yield [scene_from_scan @ np.linalg.inv(unit_from_file)]
        yield [np.linalg.solve(unit_from_scene, guess) for guess in align_by_icp(source, target)]
        yield aligner.match_features()

    score, scene_from_unit = 0.0, np.eye(4)
    for group in propose_alignments():
        fits = [(score, scene_from_unit), *map(aligner.refine, group)]
        score, scene_from_unit = max(fits, key=lambda fit: fit[0])
        if score > CERTAIN_AGREEMENT:
            break
    if score < MIN_IMPORT_AGREEMENT:
        raise InputError(
            f"The splats in {path} do not fit the scan: at best {score:.0%} of the points agree. "
            "Give splats of the same place, unmirrored, or leave --splats out to train here."
        )
    aligned = transform_splats(splats, scene_from_unit @ unit_from_file).to(device)
    return aligned if declares_pixel_filter(path) else _bake_dilation_of(aligned, views)


def _bake_dilation_of(splats: Gaussians, views: Sequence[DepthView]) -> Gaussians:
    """Bake in the dilation that the splats had if they were trained on the photos of `views`."""
    colored = [view for view in views if view.color is not None]
    chosen = [colored[index] for index in sample_indices(len(colored), DILATION_VIEWS)]
    focals = [
        reduce_focal_length(intrinsics[0, 0], max(color.shape), IMPORTED_SIDE_PX)
        for color, intrinsics in map(get_view_color, chosen)
    ]
    return bake_dilation(
        splats, np.array([view.world_from_camera[:3, 3] for view in chosen]), np.array(focals)
    )


class _ImageAligner:
    """Aligns normalized splats with the scan by comparing their renders with some of the scan's views."""

    def __init__(self, splats: Gaussians, views: Sequence[DepthView]) -> None:
        colored = [view for view in views if view.color is not None]
        self._splats = splats
        self._views = [colored[index] for index in sample_indices(len(colored), ALIGNMENT_VIEWS)]
        thumbnails = (make_view_thumbnail(view, ALIGNMENT_SIDE_PIXELS) for view in self._views)
        self._photos = [build_pyramid(thumbnail) for thumbnail in thumbnails]

    def match_features(self) -> list[np.ndarray]:
        side = feature_matching.FEATURE_SIDE_PX
        photos = [(make_view_thumbnail(view, side), view.world_from_camera) for view in self._views]
        first = photos[0][0]
        shape, intrinsics = scale_camera(first.depth.shape, first.intrinsics, side / max(first.depth.shape))
        return align_by_features(lambda pose: render_thumbnail(self._splats, pose, intrinsics, shape), photos)

    def refine(self, scene_from_unit: np.ndarray) -> tuple[float, np.ndarray]:
        """Refine a similarity transform by Gauss-Newton. Return its agreement score and the transform."""
        for levels in ROUND_LEVELS:
            renders, change = self._render(scene_from_unit), np.eye(4)
            for level in np.repeat(levels, STEPS_PER_LEVEL):
                change = self._step(renders, level, change) @ change
            scene_from_unit = change @ scene_from_unit
        pairs = zip(self._render(scene_from_unit), self._photos, strict=True)
        scores = [measure_mutual_agreement(a[1], b[1], np.eye(4)).score for a, b in pairs]
        return float(np.mean(scores)), scene_from_unit

    def _step(self, renders: list[Pyramid], level: int, change: np.ndarray) -> np.ndarray:
        hessian, gradient = np.eye(7), np.zeros(7)
        for view, rendered, photo in zip(self._views, renders, self._photos, strict=True):
            camera = view.world_from_camera
            motion = np.linalg.solve(camera, change @ camera)
            local = build_normal_equations(rendered[level], photo[level], motion, NOISE_MULTIPLIERS[level])
            jacobian = np.eye(7)  # Maps the scene's twist and scale to the camera's.
            jacobian[:6, :6] = compute_adjoint(np.linalg.inv(camera))
            jacobian[:3, 6] = camera[:3, 3] @ camera[:3, :3]
            hessian, gradient = hessian + jacobian.T @ local[0] @ jacobian, gradient + jacobian.T @ local[1]
        step = -np.linalg.solve(hessian, gradient).clip(-MAX_STEP_SIZE, MAX_STEP_SIZE)
        return twist_to_pose(step[:6]) @ np.diag([*[np.exp(step[6])] * 3, 1])

    def _render(self, scene_from_unit: np.ndarray) -> list[Pyramid]:
        scale = get_similarity_scale(scene_from_unit)
        renders = []
        for view, (level, *_) in zip(self._views, self._photos, strict=True):
            camera = np.linalg.solve(scene_from_unit, view.world_from_camera) * (scale, scale, scale, 1)
            photo = level.thumbnail
            image = render_thumbnail(self._splats, camera, photo.intrinsics, photo.depth.shape)
            scaled = Thumbnail(image.depth * np.float32(scale), image.rgba, image.intrinsics)
            renders.append(build_pyramid(scaled))
        return renders


def normalize_cloud(points: np.ndarray) -> np.ndarray:
    """Return the similarity transform that gives points zero median, median radius 1, and PCA axes."""
    middle = np.median(points, axis=0)
    radii = np.linalg.norm(points - middle, axis=1)
    core = points[radii <= np.quantile(radii, CORE_SHARE)] - middle
    axes = np.linalg.eigh(core.T @ core)[1][:, ::-1].T
    axes[2] *= np.linalg.det(axes)
    return make_pose(axes / max(np.median(radii), 1e-12)) @ make_pose(None, -middle)


def align_by_icp(source: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    """Return the best similarity transforms from source to target, by colored ICP from many rotations.

    Each cloud is (N, 6): XYZ, already transformed by `normalize_cloud`, then RGB.
    """
    clouds = [
        np.hstack([points[:, :3], COLOR_WEIGHT * (points[:, 3:] - np.median(points[:, 3:], axis=0))])
        for points in (source, target)
    ]
    trees = [KDTree(cloud) for cloud in clouds]
    results = []
    for turn, side in product(range(ICP_START_YAWS), (1, -1)):
        motion = make_pose(rotation_about_z(2 * np.pi * turn / ICP_START_YAWS) * (1, side, side))
        for _ in range(ICP_ITERATIONS):
            # Points are matched both ways, or else the source would shrink onto one spot of the target.
            starts, ends, gaps = [], [], []
            for index, pose in enumerate((motion, np.linalg.inv(motion))):
                sample = clouds[index][:ICP_POINTS]
                moved = np.hstack([transform_points(pose, sample[:, :3]), sample[:, 3:]])
                gap, rows = trees[1 - index].query(moved, eps=0.5)
                near = gap <= np.quantile(gap, CORE_SHARE)
                pair = (sample[near, :3], clouds[1 - index][rows[near], :3])
                starts.append(pair[index])
                ends.append(pair[1 - index])
                gaps.append(gap[near].mean())
            motion = feature_matching.fit_kabsch(np.concatenate(starts), np.concatenate(ends), scaled=True)
        results.append((sum(gaps), motion))
    return _keep_distinct([motion for _, motion in sorted(results, key=lambda result: result[0])])


def align_by_features(
    draw: Callable[[np.ndarray], Thumbnail], photos: Sequence[tuple[Thumbnail, np.ndarray]]
) -> list[np.ndarray]:
    """Return the best similarity transforms from the splats' unit frame to the scene, by SIFT matching.

    `draw` renders the splats from a camera pose in their unit frame. Each photo comes with its pose.
    """
    photo_features = [(feature_matching.detect_features(image), pose) for image, pose in photos]
    results = []
    for turn, side, distance in product(range(VIEW_AZIMUTHS), (1, -1), VIEW_DISTANCES_RADII):
        slant = (np.cos(VIEW_ELEVATION_RAD), 0, side * np.sin(VIEW_ELEVATION_RAD))
        outward = rotation_about_z(2 * np.pi * turn / VIEW_AZIMUTHS) @ slant
        camera = look_at(distance * outward, (0, 0, 0), (0, 0, side))
        rendered = feature_matching.detect_features(draw(camera))
        for photo, pose in photo_features:
            if match := feature_matching.match_features(rendered, photo, scaled=True):
                results.append((match.inliers, pose @ match.target_from_source @ np.linalg.inv(camera)))
    return _keep_distinct([motion for _, motion in sorted(results, key=lambda result: -result[0])])


def _keep_distinct(motions: list[np.ndarray]) -> list[np.ndarray]:
    kept: list[np.ndarray] = []
    for motion in (motion for motion in motions if np.linalg.det(motion) > 1e-12):
        if all(np.abs(np.linalg.solve(other, motion) - np.eye(4)).max() > 0.1 for other in kept):
            kept.append(motion)
    return kept[:MAX_INITIAL_ALIGNMENTS]
