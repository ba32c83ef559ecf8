"""The motion between two frames, from their depth and brightness together."""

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

POINTS_PER_LEVEL = (3000, 1200, 600)  # At each size, from the largest.
MAX_ICP_ITERATIONS = 10
CONVERGED_STEP_PX = (0.03, 0.08, 0.08)  # Pixels.
MAX_MATCH_DISTANCE_PX = 8.0  # Along the ray, in pixel widths; but never less than 5% of the depth.
MIN_CORRESPONDENCES = 30

# The least scatter that each residual is taken to have.
DEPTH_NOISE, SHADE_NOISE = 0.001, 0.01
# Times that, at each size. A table fits at once, and the things on it must not then be taken for outliers.
NOISE_MULTIPLIERS = (1.0, 4.0, 12.0)
ROBUST_SCALE = 2.0  # In scatters.
# Neighbouring points share their errors, so a frame counts as this many independent ones.
INDEPENDENT_POINTS = 100
DAMPING = 1e-6

# What a right alignment of real frames has, and a wrong one lacks.
MIN_FIT_OVERLAP, MIN_DEPTH_INLIERS, MIN_RGBD_INLIERS, MAX_FREE_SPACE_VIOLATIONS = 0.2, 0.6, 0.45, 0.1
PROBE_SHIFTS, MIN_PROBE_LOSS = (0.01, 0.07), 0.02  # Shifts as shares of depth, and what the longer must lose.

Pyramid = Sequence[PyramidLevel]


@dataclass(frozen=True)
class IcpResult:
    target_from_source: np.ndarray
    information: np.ndarray  # (6, 6), of a twist in the target's frame
    agreement: Agreement

    @property
    def is_valid(self) -> bool:
        overlap, in_depth, in_both, in_relief, in_the_air = self.agreement
        agrees = min(in_depth, in_relief) > MIN_DEPTH_INLIERS and in_both > MIN_RGBD_INLIERS
        return bool(overlap > MIN_FIT_OVERLAP and agrees and in_the_air < MAX_FREE_SPACE_VIOLATIONS)


def build_pyramid(glance: Thumbnail) -> Pyramid:
    layers = [PyramidLevel(glance, POINTS_PER_LEVEL[0])]
    for samples in POINTS_PER_LEVEL[1:]:
        layers.append(
            PyramidLevel(layers[-1].thumbnail.downsample(max(layers[-1].thumbnail.depth.shape) / 2), samples)
        )
    return layers


def align_rgbd(
    source: Pyramid,
    target: Pyramid,
    guess: np.ndarray,
    depth: float,
    trust: np.ndarray | float = 0.0,
    *,
    by_depth: bool = True,
    by_color: bool = True,
) -> IcpResult:
    """Gauss-Newton from the smallest layers to the largest. `depth` is the scan's typical one.

    `trust` in the guess shortens the steps, so that a motion which the frames do not fix stays near it.
    """
    pose, information, units = guess, np.zeros((6, 6)), make_twist_units(depth)
    for moving, fixed, settled, lenience in reversed(
        list(zip(source, target, CONVERGED_STEP_PX, NOISE_MULTIPLIERS, strict=True))
    ):
        for _ in range(MAX_ICP_ITERATIONS):
            hessian, gradient = build_normal_equations(
                moving, fixed, pose, lenience, by_depth=by_depth, by_color=by_color
            )
            information = hessian[:6, :6]
            damping = (
                DAMPING * np.trace(information * np.outer(units, units)) + 1e-9
            ) / units**2 + trust / 10
            step = -np.linalg.solve(information + np.diag(damping), gradient[:6])
            pose = twist_to_pose(step) @ pose
            x, y, z, about_x, about_y, about_z = (step / units).tolist()
            if hypot(x + about_y, y - about_x, z / 2, about_z / 2) * fixed.pinhole[0] < settled:
                break
    found = measure_mutual_agreement(source[1], target[1], pose)
    return IcpResult(pose, information, found if by_color else found._replace(in_both=found.in_depth))


def is_well_constrained(fit: IcpResult, source: Pyramid, target: Pyramid, depth: float) -> bool:
    """Whether the frames fix the motion. On a bare wall they agree just as well after sliding along it.

    Noise makes the equations look determined, so their weakest directions are tried for real.
    """
    units = make_twist_units(depth)
    weakest = np.linalg.eigh(fit.information * np.outer(units, units))[1][:, :2].T * units
    # The short slip takes away the luck of pixels that fall exactly on each other.
    slips = (
        twist_to_pose(np.multiply.outer(PROBE_SHIFTS, [weakest, -weakest]).reshape(-1, 6))
        @ fit.target_from_source
    )
    short, long = measure_agreement(source[1], target[1], slips).in_both.reshape(2, 2, 2).mean(axis=1)
    return bool((short - long > MIN_PROBE_LOSS * short).all())


def build_normal_equations(
    source: PyramidLevel,
    target: PyramidLevel,
    pose: np.ndarray,
    lenience: float,
    *,
    by_depth: bool = True,
    by_color: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """(7, 7) and (7,), for a twist in the target's frame and the logarithm of a scale about its origin."""
    points = transform_level_points(source, pose)
    u, v, pixels, depth = target.project(points)
    fx, fy = target.pinhole[:2]
    near = np.abs(points[2] - depth) < max(MAX_MATCH_DISTANCE_PX / fx, 0.05) * depth
    rows = np.flatnonzero(near)
    hessian, gradient = np.zeros((7, 7)), np.zeros(7)
    if len(rows) < MIN_CORRESPONDENCES:
        return hessian, gradient
    points, planes = points.take(rows, axis=1), target.planes.take(pixels[rows], axis=0).T
    x, y, z = points
    # Each term is a residual and its slope with respect to the point. Depth errors grow with depth.
    slopes = planes[:3] / z
    shade, across, down = cv2.remap(target.shading, u[None, rows], v[None, rows], cv2.INTER_LINEAR)[0].T
    across, down = across * fx / z, down * fy / z
    by_shade = (shade - source.shades[rows], np.stack([across, down, -(across * x + down * y) / z]))
    terms = [(*by_shade, SHADE_NOISE, np.isfinite(by_shade[0] + across + down) & by_color)]
    if by_depth:
        distances = np.einsum("ij,ij->j", slopes, points) - planes[3] / z
        terms.append((distances, slopes, DEPTH_NOISE, target.smooth.take(pixels[rows])))
    for term, (residuals, (a, b, c), noise, kept) in enumerate(terms):
        if np.count_nonzero(kept) < MIN_CORRESPONDENCES:
            continue
        turns = (y * c - z * b, z * a - x * c, x * b - y * a)
        table = np.array([a, b, c, *turns, x * a + y * b + z * c, residuals]).compress(kept, axis=1)
        exposed = term == 0  # A change of exposure is not a motion.
        if exposed:
            table[7] -= _median(table[7])
        scatter = max(1.48 * _median(np.abs(table[7])), lenience * noise)
        weights, table = 1 / (1 + (table[7] / (ROBUST_SCALE * scatter)) ** 2), table.astype(np.float64)
        if exposed:
            table -= (table @ weights / weights.sum())[:, None]
        sums = (table * weights) @ table.T * (INDEPENDENT_POINTS / source.points.shape[1] / scatter**2)
        hessian, gradient = hessian + sums[:7, :7], gradient + sums[:7, 7]
    return hessian, gradient


def _median(values: np.ndarray) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
