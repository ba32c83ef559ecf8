"""RGB-D odometry: align two frames by point-to-plane ICP with a photometric term, from coarse to fine."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot

import cv2
import numpy as np

from reconstruct.scans.pyramid import (
    Agreement,
    PyramidLevel,
    Thumbnail,
    measure_agreement,
    measure_mutual_agreement,
    transform_level_points,
)
from reconstruct.tracking.twists import make_twist_units, twist_to_pose

POINTS_PER_LEVEL = (3000, 1200, 600)  # Per-level constants start with the finest level.
MAX_ICP_ITERATIONS = 10
CONVERGED_STEP_PX = (0.03, 0.08, 0.08)
MAX_MATCH_DISTANCE_PX = 8.0  # Measured along the ray in pixel widths, but never under 5% of the depth.
MIN_CORRESPONDENCES = 30

DEPTH_NOISE = 0.001  # The smallest assumed standard deviation of a depth residual, relative to depth.
SHADE_NOISE = 0.01  # The smallest assumed standard deviation of a residual in log brightness.
# Coarse levels assume more noise. A table aligns at once, and objects on it must not then count as outliers.
NOISE_MULTIPLIERS = (1.0, 4.0, 12.0)
ROBUST_SCALE = 2.0  # The scale of the Cauchy loss, in standard deviations.
# Neighboring points share their errors, so a frame counts as this many independent ones.
INDEPENDENT_POINTS = 100
DAMPING = 1e-6

# These fractions of points separate correct alignments of real frames from wrong ones.
MIN_FIT_OVERLAP = 0.2
MIN_DEPTH_INLIERS = 0.6
MIN_RGBD_INLIERS = 0.45
MAX_FREE_SPACE_VIOLATIONS = 0.1
PROBE_SHIFTS = (0.01, 0.07)  # A short and a long shift, as fractions of depth.
MIN_PROBE_LOSS = 0.02  # The long shift must lose this fraction of the short one's agreement.

Pyramid = Sequence[PyramidLevel]


@dataclass(frozen=True)
class IcpResult:
    target_from_source: np.ndarray
    information: np.ndarray  # (6, 6), of a twist in the target's frame
    agreement: Agreement

    @property
    def is_valid(self) -> bool:
        """Whether the aligned frames overlap enough, and agree in depth and brightness."""
        overlap, in_depth, in_both, off_plane, in_free_space = self.agreement
        agrees = min(in_depth, off_plane) > MIN_DEPTH_INLIERS and in_both > MIN_RGBD_INLIERS
        return bool(overlap > MIN_FIT_OVERLAP and agrees and in_free_space < MAX_FREE_SPACE_VIOLATIONS)


def build_pyramid(thumbnail: Thumbnail) -> Pyramid:
    levels = [PyramidLevel(thumbnail, POINTS_PER_LEVEL[0])]
    for samples in POINTS_PER_LEVEL[1:]:
        finer = levels[-1].thumbnail
        levels.append(PyramidLevel(finer.downsample(max(finer.depth.shape) / 2), samples))
    return levels


def align_rgbd(
    source: Pyramid,
    target: Pyramid,
    guess: np.ndarray,
    depth: float,
    prior: np.ndarray | float = 0.0,
    *,
    by_depth: bool = True,
    by_color: bool = True,
) -> IcpResult:
    """Estimate `target_from_source` by Gauss-Newton from `guess`. `depth` is the scan's typical depth.

    `prior` is the guess's inverse variance, which keeps unconstrained directions near the guess.
    """
    pose, information = guess, np.zeros((6, 6))
    units = make_twist_units(depth)
    levels = list(zip(source, target, CONVERGED_STEP_PX, NOISE_MULTIPLIERS, strict=True))
    for moving, fixed, tolerance, noise_multiplier in reversed(levels):
        for _ in range(MAX_ICP_ITERATIONS):
            hessian, gradient = build_normal_equations(
                moving, fixed, pose, noise_multiplier, by_depth=by_depth, by_color=by_color
            )
            information = hessian[:6, :6]
            trace = np.trace(information * np.outer(units, units))
            damping = (DAMPING * trace + 1e-9) / units**2 + prior / 10
            step = -np.linalg.solve(information + np.diag(damping), gradient[:6])
            pose = twist_to_pose(step) @ pose
            x, y, z, about_x, about_y, about_z = (step / units).tolist()
            if hypot(x + about_y, y - about_x, z / 2, about_z / 2) * fixed.pinhole[0] < tolerance:
                break
    agreement = measure_mutual_agreement(source[1], target[1], pose)
    if not by_color:
        agreement = agreement._replace(in_both=agreement.in_depth)
    return IcpResult(pose, information, agreement)


def is_well_constrained(fit: IcpResult, source: Pyramid, target: Pyramid, depth: float) -> bool:
    """Tell whether the frames determine their relative pose. Views of a bare wall, for example, do not.

    Noise makes the Hessian look well conditioned, so the pose is shifted along its two weakest eigenvectors
    to see if the agreement drops.
    """
    units = make_twist_units(depth)
    weakest = np.linalg.eigh(fit.information * np.outer(units, units))[1][:, :2].T * units
    # The baseline is a short shift, since pixels that coincide exactly would inflate the agreement.
    shifts = np.multiply.outer(PROBE_SHIFTS, [weakest, -weakest]).reshape(-1, 6)
    probes = twist_to_pose(shifts) @ fit.target_from_source
    short, long = measure_agreement(source[1], target[1], probes).in_both.reshape(2, 2, 2).mean(axis=1)
    return bool((short - long > MIN_PROBE_LOSS * short).all())


def build_normal_equations(
    source: PyramidLevel,
    target: PyramidLevel,
    pose: np.ndarray,
    noise_multiplier: float,
    *,
    by_depth: bool = True,
    by_color: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return ICP's (7, 7) Hessian and (7,) gradient, for a twist in the target's frame and a log scale."""
    points = transform_level_points(source, pose)
    u, v, pixels, depth = target.project(points)
    fx, fy = target.pinhole[:2]
    rows = np.flatnonzero(np.abs(points[2] - depth) < max(MAX_MATCH_DISTANCE_PX / fx, 0.05) * depth)
    hessian, gradient = np.zeros((7, 7)), np.zeros(7)
    if len(rows) < MIN_CORRESPONDENCES:
        return hessian, gradient
    points, planes = points.take(rows, axis=1), target.planes.take(pixels[rows], axis=0).T
    x, y, z = points
    # Each term is a residual and its gradient with respect to the point. Depth errors grow with depth.
    slopes = planes[:3] / z
    shade, across, down = cv2.remap(target.shading, u[None, rows], v[None, rows], cv2.INTER_LINEAR)[0].T
    across, down = across * fx / z, down * fy / z
    by_shade = (shade - source.shades[rows], np.stack([across, down, -(across * x + down * y) / z]))
    terms = [(*by_shade, SHADE_NOISE, np.isfinite(by_shade[0] + across + down) & by_color)]
    if by_depth:
        distances = np.einsum("ij,ij->j", slopes, points) - planes[3] / z
        terms.append((distances, slopes, DEPTH_NOISE, target.smooth.take(pixels[rows])))
    for term, (residuals, (a, b, c), noise, valid) in enumerate(terms):
        if np.count_nonzero(valid) < MIN_CORRESPONDENCES:
            continue
        by_rotation = (y * c - z * b, z * a - x * c, x * b - y * a)
        table = np.array([a, b, c, *by_rotation, x * a + y * b + z * c, residuals]).compress(valid, axis=1)
        is_photometric = term == 0  # A change of exposure is not a motion.
        if is_photometric:
            table[7] -= _median(table[7])
        sigma = max(1.48 * _median(np.abs(table[7])), noise_multiplier * noise)
        weights = 1 / (1 + (table[7] / (ROBUST_SCALE * sigma)) ** 2)
        table = table.astype(np.float64)
        if is_photometric:
            table -= (table @ weights / weights.sum())[:, None]
        sums = (table * weights) @ table.T * (INDEPENDENT_POINTS / source.points.shape[1] / sigma**2)
        hessian, gradient = hessian + sums[:7, :7], gradient + sums[:7, 7]
    return hessian, gradient


def _median(values: np.ndarray) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
