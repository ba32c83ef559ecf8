"""Register two scans of one table by its appearance from above and its outline.

Both scans have the table at z = 0, which leaves a turn and a shift. Masked normalized cross-correlation
(Padfield 2012) tries all of them on coarse images, and the best are refined on fine ones.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy import fft, ndimage
from scipy.optimize import minimize

from cuda_kernels.gaussians import Gaussians
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose, rotation_about_z, transform_points
from reconstruct.scene.splat_operations import select_splats
from reconstruct.splats.occlusion import Occlusion, ScanCamera
from reconstruct.splats.quilting import blur_known
from reconstruct.splats.support_inpainting import SLAB_VOXELS
from reconstruct.splats.top_view import TopView

COARSE_SIDE_PX, FINE_SIDE_PX = 128, 384
YAW_STEPS = 180
DETAIL_SIGMAS_PX = (
    0.8,
    5.0,
)  # Images are compared between these scales, so exposure and shading do not count.
MIN_CONTRAST = 0.01  # Fainter detail in log brightness is noise.
OUTLINE_WEIGHT = 4.0
MAX_CANDIDATES, REFINED_POINTS = 8, 8000
DISTINCT_PX = 4.0  # Two poses differ if they move the coarse image's points this far apart.

MIN_OVERLAP = 0.25  # The share of the smaller image that both scans must show.
MIN_CORRELATION, MAX_CHANCE_CORRELATION = 0.3, 0.6
MAX_RIVAL_SHARE = 0.8  # No other pose may score this share of the best one.


class ScannedBackground(NamedTuple):
    splats: Gaussians
    cameras: list[ScanCamera]
    center: np.ndarray  # The middle of the workspace.


@dataclass(frozen=True)
class _Map:
    """Band-passed images of a table from above: its brightness, and where it is."""

    view: TopView
    detail: np.ndarray  # (H, W, 2), and 0 where unknown.
    known: np.ndarray  # (H, W, 2) float32

    @classmethod
    def draw_pyramid(cls, scan: ScannedBackground, radius: float, voxel: float) -> list[Self]:
        """Return the coarse and the fine map of what the scan measured within `radius` of its center."""
        measured = select_splats(scan.splats, ~scan.splats.is_inferred().numpy())
        table = select_splats(measured, np.abs(measured.means.numpy()[:, 2]) < SLAB_VOXELS * voxel)
        occlusion = Occlusion(scan.splats, np.zeros(len(scan.splats)), scan.cameras)
        maps = []
        for side in (COARSE_SIDE_PX, FINE_SIDE_PX):
            view = TopView(scan.center * (1, 1, 0), 2 * radius / side, (side, side))
            image, sightings = view.render(table), occlusion.count_sightings(view.points)
            in_range = np.linalg.norm(view.points - view.center, axis=2) < radius
            covered = ndimage.binary_erosion(image.opacity > 0.8) & in_range
            beyond = (sightings.passed > sightings.seen) & (image.opacity < 0.5) & in_range
            shade = _band_pass(np.log(image.color.mean(axis=2).clip(0) + 0.05), covered)
            # Dividing by the local contrast keeps a few strong edges, or glare, from deciding alone.
            shade /= np.sqrt(blur_known(shade[..., None] ** 2, covered, side / 16)[..., 0] + MIN_CONTRAST**2)
            outline = OUTLINE_WEIGHT * _band_pass(covered, covered | beyond)
            known = np.dstack([covered, covered | beyond]).astype(np.float32)
            maps.append(cls(view, np.dstack([shade.clip(-3, 3), outline]), known))
        return maps


def _band_pass(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    narrow, wide = (blur_known(image[..., None], known, sigma)[..., 0] for sigma in DETAIL_SIGMAS_PX)
    return (narrow - wide) * known


def register_backgrounds(
    first: ScannedBackground, second: ScannedBackground, stated: np.ndarray, radius: float, voxel: float
) -> np.ndarray:
    """Return the 4x4 `first_from_second`.

    Args:
        first: The background of one scene.
        second: That of another scan of the same table, under any exposure.
        stated: The transform if both scans' poses had one world frame. It decides between equal matches.
        radius: How far from each center the table is compared, in meters.
        voxel: The voxel size in meters.

    Raises:
        InputError: The scans match nowhere, or in several places.
    """
    fixed, moving = (_Map.draw_pyramid(scan, radius, voxel) for scan in (first, second))
    if not (fixed[0].known[..., 0].any() and moving[0].known[..., 0].any()):
        raise InputError("one of the scans shows too little of the table. Scan more of it.")
    level = make_pose(rotation_about_z(np.arctan2(stated[1, 0], stated[0, 0])), stated[:3, 3] * (1, 1, 0))
    fits, view = [], moving[0].view
    for pose in [level, *_search_poses(fixed[0], moving[0])]:
        for maps in zip(fixed, moving, strict=True):
            score, pose = _refine_pose(*maps, pose)
        fits.append((score, pose))
    score, pose = max(fits, key=lambda fit: fit[0])
    if fits[0][0] > max(MAX_RIVAL_SHARE * score, MIN_CORRELATION) and not _are_distinct(
        fits[0][1], level, view
    ):
        return fits[0][1]
    rivals = [rival for rival, other in fits if _are_distinct(other, pose, view)]
    if score >= MIN_CORRELATION and max(rivals, default=0) <= MAX_RIVAL_SHARE * score:
        return pose
    if score < MAX_CHANCE_CORRELATION:
        raise InputError(
            "it does not match the scene's table. Scan the same table, with its edges or with some marks "
            "that both scans show."
        )
    raise InputError(
        "it matches the scene's table in several places. Include the table's corners, or some marks that "
        "both scans show."
    )


def _are_distinct(first: np.ndarray, second: np.ndarray, view: TopView) -> bool:
    points = view.points[view.shape[0] // 4 :: view.shape[0] // 2, view.shape[1] // 4 :: view.shape[1] // 2]
    gaps = np.linalg.norm(transform_points(first, points) - transform_points(second, points), axis=-1)
    return bool(gaps.max() > DISTINCT_PX * view.spacing)


def _make_level_pose(yaw: float, pivot: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the pose that turns by `yaw` about the vertical, and takes `pivot` to `target`."""
    return make_pose(rotation_about_z(yaw), target) @ make_pose(None, -pivot)


def _score(products: np.ndarray, first: np.ndarray, second: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """Return the correlation from sums over the overlap, reduced in proportion if the overlap is small."""
    return products / np.sqrt(np.maximum(first * second, 1.0)) * np.minimum(overlap / MIN_OVERLAP, 1)


def _search_poses(fixed: _Map, moving: _Map) -> list[np.ndarray]:
    """Return the best distinct poses, of all turns and shifts."""
    side = fixed.view.shape[0]

    def transform(detail: np.ndarray, known: np.ndarray) -> np.ndarray:
        return fft.rfft2(np.stack([detail, detail**2, known]).transpose(0, 3, 1, 2), (2 * side, 2 * side))

    ours, area = transform(fixed.detail, fixed.known), min(m.known[..., 0].sum() for m in (fixed, moving))
    peaks = []
    for yaw in np.linspace(0, 2 * np.pi, YAW_STEPS, endpoint=False):
        turn = cv2.getRotationMatrix2D(((side - 1) / 2, (side - 1) / 2), np.degrees(yaw), 1)
        theirs = transform(
            *(cv2.warpAffine(image, turn, (side, side)) for image in (moving.detail, moving.known))
        )
        sums = [(ours[a] * theirs[b].conj()).sum(axis=0) for a, b in ((0, 0), (1, 2), (2, 1))]
        products, first, second, overlap = fft.irfft2(np.stack([*sums, ours[2, 0] * theirs[2, 0].conj()]))
        overlap = overlap.clip(0) / area
        # A chance correlation falls with the square root of the area.
        scores = _score(products, first, second, overlap) * np.sqrt(overlap)
        row, column = (np.array(np.unravel_index(scores.argmax(), scores.shape)) + side) % (2 * side) - side
        target = fixed.view.center + fixed.view.spacing * np.array([column, -row, 0])
        peaks.append((scores.max(), _make_level_pose(yaw, moving.view.center, target)))
    poses: list[np.ndarray] = []
    for _, pose in sorted(peaks, key=lambda peak: -peak[0]):
        if len(poses) < MAX_CANDIDATES and all(_are_distinct(pose, other, moving.view) for other in poses):
            poses.append(pose)
    return poses


def _refine_pose(fixed: _Map, moving: _Map, pose: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the correlation and the pose at the nearest maximum, by the Nelder-Mead method."""
    pixels = np.random.default_rng(0).permutation(np.argwhere(moving.known[..., 1] > 0))[:REFINED_POINTS]
    points, detail, known = (image[*pixels.T] for image in (moving.view.points, moving.detail, moving.known))
    area = known[:, 0].sum() * min(fixed.known[..., 0].sum() / max(moving.known[..., 0].sum(), 1), 1)
    layers, view = np.dstack([fixed.detail, fixed.known]), fixed.view
    pivot = transform_points(pose, moving.view.center)

    def move(step: np.ndarray) -> np.ndarray:
        shift = view.spacing * np.array([step[0], step[1], 0])
        return _make_level_pose(3 * step[2] / view.shape[0], pivot, pivot + shift) @ pose

    def measure_cost(step: np.ndarray) -> float:
        offsets = (transform_points(move(step), points) - view.center).T / view.spacing
        x, y = (offsets[:2] * [[1], [-1]] + (view.shape[0] - 1) / 2).astype(np.float32)
        values, seen = np.hsplit(cv2.remap(layers, x[None], y[None], cv2.INTER_LINEAR)[0], 2)
        sums = (values * detail).sum(), (values**2 * known).sum(), (detail**2 * seen).sum()
        return -float(_score(*sums, seen[:, 0] @ known[:, 0] / max(area, 1)))

    options = {"initial_simplex": np.vstack([np.zeros(3), 1.5 * np.eye(3)]), "xatol": 0.1, "maxfev": 120}
    result = minimize(measure_cost, np.zeros(3), method="Nelder-Mead", options=options)
    return -float(result.fun), move(result.x)
