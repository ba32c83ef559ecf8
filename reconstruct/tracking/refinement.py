"""Make a build's frames agree with each other in pose, exposure and white balance.

Depth is never rescaled, so the scale stays metric. The given poses pull back, so the world stays theirs.
Refined poses are never accepted if depth agrees less well under them: color that is not registered to its
depth, or that shines, would otherwise bend good poses.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.progress import console, track
from reconstruct.scans.pyramid import PyramidLevel, Thumbnail, measure_depth_disagreement
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import make_view_thumbnail
from reconstruct.tracking.exposure import fit_gains, measure_relative_gain, remove_gain
from reconstruct.tracking.icp_odometry import Pyramid, align_rgbd, build_pyramid
from reconstruct.tracking.pose_graph import PoseEdge, compute_edge_errors, optimize_pose_graph
from reconstruct.tracking.twists import (
    compute_adjoint,
    make_twist_units,
    pose_to_twist,
    twist_to_pose,
    view_distances,
)

GP_LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)  # As `view_gaps` measures them.
GP_NOISE_RATIOS = (
    0.01,
    0.03,
    0.1,
    0.3,
    1.0,
    3.0,
    10.0,
    1e6,
)  # The variance of a frame's own part, over the trend's.
MIN_CORRECTION_RATIO = (
    2.5  # A correction under this many times the measurements' own disagreement is not made.
)
# Where the frames' own faults are many times that, they would leak into the trend, so between these two
# multiples all caution is given up. Three real scans have 0.5 to 1.5.
ROUGHNESS_RANGE = (1.8, 2.2)


class CorrectionFilter:
    """From the (N, D) corrections of N views, their (N, N) gaps, and what the fit left of each measurement.

    The trend is the mean of the Gaussian process that best predicts each view from the others. Only up to a
    length of `most` is it put down to the sensor.
    """

    def __init__(self, corrections: np.ndarray, gaps: np.ndarray, left: np.ndarray, most: float) -> None:
        fits = []
        for length, noise in product(GP_LENGTH_SCALES, GP_NOISE_RATIOS):
            inverse = np.linalg.inv(_matern_kernel(gaps / length) + noise * np.eye(len(gaps)))
            weights = inverse @ corrections
            fits.append((np.square(weights / inverse.diagonal()[:, None]).sum(), length, weights))
        _, self._length, self._weights = min(fits, key=lambda fit: fit[0])
        self._most, self._caution = most, 1.0
        self._doubt = MIN_CORRECTION_RATIO * np.median(np.linalg.norm(left, axis=1)) if len(left) else 0.0
        roughness = np.median(_row_norms(self._remove_trend(corrections, gaps))) / (self._doubt + 1e-12)
        self._caution = float(np.interp(roughness, ROUGHNESS_RANGE, (1, 0)))

    def __call__(self, corrections: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """What to apply of (..., D) corrections, for views with these (..., N) gaps to the first ones."""
        own = self._remove_trend(corrections, gaps)
        return own * (1 - (self._caution * self._doubt / (_row_norms(own) + 1e-12)) ** 2).clip(0)

    def _remove_trend(self, corrections: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        trend = _matern_kernel(gaps / self._length) @ self._weights
        return corrections - self._caution * trend * self._most / np.maximum(_row_norms(trend), self._most)


def _matern_kernel(gaps: np.ndarray) -> np.ndarray:
    return (1 + gaps) * np.exp(-gaps)


def _row_norms(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-1, keepdims=True)


CHECK_SIDE_PX, CHECK_POINTS = 160, 2000
MAX_CHECKED_VIEWS = 24
# Each source is compared with the views nearest to these gaps, as `view_gaps` measures them. Bent poses keep
# neighbors in agreement, and show only across the wider ones.
CHECK_VIEW_DISTANCES = (0.1, 0.3, 0.6, 1.0)


def make_depth_level(glance: Thumbnail) -> PyramidLevel:
    """Return a small copy of a frame's depth. Its color is dropped, so that it cannot guide the sampling."""
    small = glance.downsample(CHECK_SIDE_PX)
    return PyramidLevel(Thumbnail(small.depth, np.zeros_like(small.rgba), small.intrinsics), CHECK_POINTS)


def is_depth_worse(before: Sequence[float], after: Sequence[float]) -> bool:
    """Compare the pairs' depth disagreements under two sets of poses. NaN is a pair without overlap."""
    judged = np.isfinite(before)
    return bool(np.nan_to_num(after, nan=1.0)[judged].sum() > np.asarray(before)[judged].sum())


class DepthCheck:
    """A sample of pairs of views, near and far apart. `gaps` are the (N, N) gaps between the views."""

    def __init__(self, glances: Sequence[Thumbnail], gaps: np.ndarray) -> None:
        pairs = set()
        for source in sample_indices(len(glances), MAX_CHECKED_VIEWS):
            others = np.flatnonzero(np.arange(len(glances)) != source)
            for gap in CHECK_VIEW_DISTANCES if len(others) else ():
                target = int(others[np.abs(gaps[source, others] - gap).argmin()])
                pairs.add((min(source, target), max(source, target)))
        self._pairs = sorted(pairs)
        self._surfaces = {number: make_depth_level(glances[number]) for number in set().union(*pairs)}

    def measure(self, poses: np.ndarray) -> list[float]:
        """Return each pair's depth disagreement under the views' (N, 4, 4) poses."""
        return [
            measure_depth_disagreement(
                self._surfaces[a], self._surfaces[b], np.linalg.solve(poses[b], poses[a])
            )
            for a, b in self._pairs
        ]


REFINEMENT_SIDE_PX = 320
MAX_CACHED_PYRAMIDS = 24
POSE_PRIOR_SIGMA = 0.01  # What given poses are taken to be off by, in radians and as a share of depth.
MAX_POSE_TREND, MAX_GAIN_TREND = 0.03, 0.3
ORBIT_WEIGHT = (
    0.4  # How much a turn about the point that a camera looks at changes its picture, against a shift.
)

# Gaps are as `view_distances` measures them. A frame is linked to its nearest others, and to the nearest beyond
# each wider gap, which stiffens the whole.
NEIGHBOR_EDGES, WIDE_EDGE_DISTANCES, MAX_EDGE_VIEW_DISTANCE = 3, (0.25, 0.5), 1.2
MAX_CORRECTION_DISTANCE = 0.25
# A frame that fits none of its close neighbours is dropped, if at least this share of the frames do fit.
MIN_LINKED_FRACTION, CLOSE_VIEW_DISTANCE = 0.8, 0.5


class ViewRefiner:
    """`views` are the given ones, refined. Further views can then be made to agree with them.

    A view that fits none of its close neighbors is left out, unless `keep_all` is set.
    """

    def __init__(self, views: Sequence[DepthView], depth: float, *, keep_all: bool = False) -> None:
        self._depth, self._given = depth, np.array([view.world_from_camera for view in views])
        self._trust = (POSE_PRIOR_SIGMA * make_twist_units(depth)) ** -2
        self._colored = np.array([view.color is not None for view in views])
        # Carries a camera's twist to six numbers whose length says how far its picture moves.
        about_focus = compute_adjoint(twist_to_pose(np.array([0, 0, -depth, 0, 0, 0])))
        self._seen = np.repeat([1 / depth, ORBIT_WEIGHT], 3)[:, None] * about_focus
        glances = [make_view_thumbnail(view, REFINEMENT_SIDE_PX) for view in views]
        self._pyramid = lru_cache(MAX_CACHED_PYRAMIDS)(lambda number: build_pyramid(glances[number]))

        self._surface = lru_cache(MAX_CACHED_PYRAMIDS)(lambda number: make_depth_level(glances[number]))

        gaps = view_distances(self._given[:, None], self._given, depth)
        check = DepthCheck(glances, gaps)
        before = check.measure(self._given)
        self._refined: np.ndarray = self._given
        linked = np.zeros(len(views), bool)
        for by_color in (True, False):
            self._by_color = by_color
            linked |= self._fit(gaps)
            self._moves_poses = not is_depth_worse(before, check.measure(self._refined))
            if self._moves_poses:
                break
        else:
            console.print("The poses are kept as they were, since depth agrees less well under refined ones.")
            self._refined = self._given

        # A lone view from afar has nothing to be checked against, and stays.
        self._kept = (
            linked
            | (linked.mean() < MIN_LINKED_FRACTION)
            | (gaps[:, linked].min(axis=1, initial=np.inf) > CLOSE_VIEW_DISTANCE)
        )
        self._kept |= keep_all
        self.views = [
            self._apply_correction(
                view, self._refined[number], self._gains[number] if linked[number] else None, gaps[number]
            )
            for number, view in enumerate(views)
            if self._kept[number]
        ]
        self.warnings: list[BuildWarning] = []
        if left_out := np.sum(~self._kept):
            self.warnings.append(
                BuildWarning(
                    "frames_skipped",
                    f"Left out {left_out} of {len(views)} key frames, which fit none of their neighbours. "
                    "Their poses may be wrong, or something moved.",
                )
            )

    def refine_view(self, view: DepthView, links: int = NEIGHBOR_EDGES) -> DepthView | None:
        """Another view of the scan, refined likewise. None if it has close neighbours and fits none."""
        given, pyramid = view.world_from_camera, build_pyramid(make_view_thumbnail(view, REFINEMENT_SIDE_PX))
        gaps = view_distances(given, self._given, self._depth)
        unlike = MAX_EDGE_VIEW_DISTANCE * ~self._kept + CLOSE_VIEW_DISTANCE * (
            ~self._colored & (view.color is not None)
        )
        hessian, gradient, gains = np.diag(self._trust), np.zeros(6), []
        targets = np.argsort(gaps + unlike)[:links]
        for target in targets:
            link, gain = self._measure_edge(-1, pyramid, given, target)
            if link:
                slopes = compute_adjoint(link.fit.target_from_source)
                information = slopes.T @ link.fit.information @ slopes
                measured = pose_to_twist(
                    np.linalg.solve(given, self._poses[target] @ link.fit.target_from_source)
                )
                hessian, gradient = hessian + information, gradient + information @ measured
            gains += [] if gain is None else [self._gains[target] - gain]
        if not gradient.any():
            return None if gaps.min() < CLOSE_VIEW_DISTANCE else view
        pose = self._filter_pose(given, given @ twist_to_pose(np.linalg.solve(hessian, gradient)), gaps)
        if not self._moves_poses or self._harms_depth(pyramid, given, pose, targets):
            pose = given
        return self._apply_correction(view, pose, np.mean(gains, axis=0) if gains else None, gaps)

    def _fit(self, gaps: np.ndarray) -> np.ndarray:
        """Align neighboring views, fit all poses and gains to that, and return which views were linked."""
        links, steps = [], []
        description = "Refining poses" if self._by_color else "Refining poses by depth alone"
        for source, target in track(self._choose_pairs(gaps), description):
            link, gain = self._measure_edge(source, self._pyramid(source), self._given[source], target)
            links += [link] if link else []
            steps += [] if gain is None else [(source, target, gain)]
        self._poses, self._gains = (
            optimize_pose_graph(self._given, links, self._trust),
            fit_gains(len(gaps), steps),
        )

        corrections = pose_to_twist(np.linalg.solve(self._given, self._poses)) @ self._seen.T
        self._pose_sieve = CorrectionFilter(
            corrections, gaps, compute_edge_errors(self._poses, links) @ self._seen.T, MAX_POSE_TREND
        )
        left = np.array([self._gains[target] - self._gains[source] - gain for source, target, gain in steps])
        self._gain_sieve = CorrectionFilter(self._gains, gaps, left, MAX_GAIN_TREND)

        linked = np.isin(np.arange(len(gaps)), [link[:2] for link in links])
        self._refined = self._given.copy()
        for number in np.flatnonzero(linked):
            self._refined[number] = self._filter_pose(self._given[number], self._poses[number], gaps[number])
        return linked

    def _filter_pose(self, given: np.ndarray, fitted: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Return the pose that has only that part of a fitted correction which is the frame's own fault."""
        correction = self._seen @ pose_to_twist(np.linalg.solve(given, fitted))
        return given @ twist_to_pose(np.linalg.solve(self._seen, self._pose_sieve(correction, gaps)))

    def _harms_depth(
        self, pyramid: Pyramid, given: np.ndarray, pose: np.ndarray, targets: np.ndarray
    ) -> bool:
        """Tell whether a further view agrees less well with the refined targets at `pose` than at `given`."""
        surface = make_depth_level(pyramid[0].thumbnail)
        before, after = (
            [
                measure_depth_disagreement(surface, self._surface(k), np.linalg.solve(self._refined[k], own))
                for k in targets
            ]
            for own in (given, pose)
        )
        return is_depth_worse(before, after)

    def _apply_correction(
        self, view: DepthView, pose: np.ndarray, gain: np.ndarray | None, gaps: np.ndarray
    ) -> DepthView:
        if view.color is not None and gain is not None:
            view = replace(view, color=remove_gain(view.color, self._gain_sieve(gain, gaps)))
        return replace(view, world_from_camera=pose)

    def _choose_pairs(self, every_gap: np.ndarray) -> list[tuple[int, int]]:
        pairs = set()
        for number, gaps in enumerate(every_gap):
            order = [
                int(other)
                for other in np.argsort(gaps)
                if other != number and gaps[other] < MAX_EDGE_VIEW_DISTANCE
            ]
            order = [other for other in order if self._colored[other] >= self._colored[number]] or order
            wider = [
                next((other for other in order if gaps[other] > gap), None) for gap in WIDE_EDGE_DISTANCES
            ]
            pairs |= {
                (min(number, o), max(number, o)) for o in order[:NEIGHBOR_EDGES] + wider if o is not None
            }
        return sorted(pairs)

    def _measure_edge(
        self, source: int, pyramid: Pyramid, given: np.ndarray, target: int
    ) -> tuple[PoseEdge | None, np.ndarray | None]:
        guess, fixed = np.linalg.solve(self._given[target], given), self._pyramid(target)
        fit = align_rgbd(pyramid, fixed, guess, self._depth, self._trust, by_color=self._by_color)
        if (
            not fit.is_valid
            or view_distances(guess, fit.target_from_source, self._depth) > MAX_CORRECTION_DISTANCE
        ):
            return None, None
        return PoseEdge(source, target, fit), measure_relative_gain(
            pyramid[1], fixed[1], fit.target_from_source
        )
