"""Refine the poses, exposure and white balance of a build's frames, by pairwise ICP and a pose graph.

Depth is never rescaled, and the given poses act as a prior, so the scale and the world frame are kept.
Refined poses are rejected if depth agrees less well under them, because unregistered color or specular
surfaces would otherwise distort good poses.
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
    make_image_motion_matrix,
    make_twist_units,
    pose_to_twist,
    twist_to_pose,
    view_distances,
)

GP_LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)  # Distances between views are in the unit of `view_distances`.
GP_NOISE_RATIOS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 1e6)  # Per-frame variance over trend variance.
MIN_CORRECTION_RATIO = 2.5  # A correction under this many times the median residual is not applied.
# Large per-frame errors would leak into the trend, so the filter fades out as their ratio to that threshold
# crosses this range. Three real scans have 0.5 to 1.5.
ROUGHNESS_RANGE = (1.8, 2.2)

CHECK_SIDE_PX = 160
CHECK_POINTS = 2000
MAX_CHECKED_VIEWS = 24
# Each checked view is compared with views at about these distances, since a smooth bend shows only far apart.
CHECK_VIEW_DISTANCES = (0.1, 0.3, 0.6, 1.0)

REFINEMENT_SIDE_PX = 320
MAX_CACHED_PYRAMIDS = 24
POSE_PRIOR_SIGMA = 0.01  # The assumed error of given poses, in radians and as a fraction of depth.
MAX_POSE_TREND = 0.03
MAX_GAIN_TREND = 0.3

NEIGHBOR_EDGES = 3  # Each view is aligned to this many of its nearest views.
WIDE_EDGE_DISTANCES = (0.25, 0.5)  # Edges to the nearest view beyond each distance stiffen the graph.
MAX_EDGE_VIEW_DISTANCE = 1.2
MAX_CORRECTION_DISTANCE = 0.25
MIN_LINKED_FRACTION = 0.8  # A view that fits no close neighbor is dropped only if this many do fit.
CLOSE_VIEW_DISTANCE = 0.5


class ViewRefiner:
    """Jointly refines the views' poses and exposures, and stores the result in the attribute `views`.

    A view that aligns with none of its close neighbors is left out, unless `keep_all` is set.
    """

    def __init__(self, views: Sequence[DepthView], depth: float, *, keep_all: bool = False) -> None:
        self._depth = depth
        self._given = np.array([view.world_from_camera for view in views])
        self._prior = (POSE_PRIOR_SIGMA * make_twist_units(depth)) ** -2
        self._colored = np.array([view.color is not None for view in views])
        self._to_image = make_image_motion_matrix(depth)
        thumbnails = [make_view_thumbnail(view, REFINEMENT_SIDE_PX) for view in views]
        self._pyramid = lru_cache(MAX_CACHED_PYRAMIDS)(lambda number: build_pyramid(thumbnails[number]))
        self._surface = lru_cache(MAX_CACHED_PYRAMIDS)(lambda number: make_depth_level(thumbnails[number]))

        distances = view_distances(self._given[:, None], self._given, depth)
        check = DepthCheck(thumbnails, distances)
        before = check.measure(self._given)
        self._refined: np.ndarray = self._given
        linked = np.zeros(len(views), bool)
        for by_color in (True, False):
            self._by_color = by_color
            linked |= self._fit(distances)
            self._moves_poses = not is_depth_worse(before, check.measure(self._refined))
            if self._moves_poses:
                break
        else:
            console.print("The poses are kept as they were, since depth agrees less well under refined ones.")
            self._refined = self._given

        # An isolated view has no neighbors to be checked against, so it is kept.
        is_isolated = distances[:, linked].min(axis=1, initial=np.inf) > CLOSE_VIEW_DISTANCE
        self._kept = linked | is_isolated | (linked.mean() < MIN_LINKED_FRACTION) | keep_all
        self.views: list[DepthView] = []
        for row in np.flatnonzero(self._kept).tolist():
            gain = self._gains[row] if linked[row] else None
            self.views.append(self._apply_correction(views[row], self._refined[row], gain, distances[row]))
        self.warnings: list[BuildWarning] = []
        if left_out := np.sum(~self._kept):
            text = f"Left out {left_out} of {len(views)} key frames, which fit none of their neighbors."
            advice = "Their poses may be wrong, or something moved."
            self.warnings.append(BuildWarning("frames_skipped", f"{text} {advice}"))

    def refine_view(self, view: DepthView, links: int = NEIGHBOR_EDGES) -> DepthView | None:
        """Align one more view to the refined ones. Return None if it has close neighbors and fits none."""
        given = view.world_from_camera
        pyramid = build_pyramid(make_view_thumbnail(view, REFINEMENT_SIDE_PX))
        distances = view_distances(given, self._given, self._depth)
        lacks_color = ~self._colored & (view.color is not None)
        penalties = MAX_EDGE_VIEW_DISTANCE * ~self._kept + CLOSE_VIEW_DISTANCE * lacks_color
        hessian, gradient, gains = np.diag(self._prior), np.zeros(6), []
        targets = np.argsort(distances + penalties)[:links]
        for target in targets:
            edge, gain = self._measure_edge(-1, pyramid, given, target)
            if edge:
                jacobian = compute_adjoint(edge.fit.target_from_source)
                information = jacobian.T @ edge.fit.information @ jacobian
                measured = np.linalg.solve(given, self._poses[target] @ edge.fit.target_from_source)
                hessian, gradient = hessian + information, gradient + information @ pose_to_twist(measured)
            gains += [] if gain is None else [self._gains[target] - gain]
        if not gradient.any():
            return None if distances.min() < CLOSE_VIEW_DISTANCE else view
        pose = self._filter_pose(given, given @ twist_to_pose(np.linalg.solve(hessian, gradient)), distances)
        surface = make_depth_level(pyramid[0].thumbnail)
        checks = (self._check_depth(surface, option, targets) for option in (given, pose))
        if not self._moves_poses or is_depth_worse(*checks):
            pose = given
        return self._apply_correction(view, pose, np.mean(gains, axis=0) if gains else None, distances)

    def _fit(self, distances: np.ndarray) -> np.ndarray:
        """Align neighboring views by ICP, and fit all poses and gains. Return a mask of aligned views."""
        edges, steps = [], []
        description = "Refining poses" if self._by_color else "Refining poses by depth alone"
        for source, target in track(self._choose_pairs(distances), description):
            edge, gain = self._measure_edge(source, self._pyramid(source), self._given[source], target)
            edges += [edge] if edge else []
            steps += [] if gain is None else [(source, target, gain)]
        self._poses = optimize_pose_graph(self._given, edges, self._prior)
        self._gains = fit_gains(len(distances), steps)

        corrections = pose_to_twist(np.linalg.solve(self._given, self._poses)) @ self._to_image.T
        pose_errors = compute_edge_errors(self._poses, edges) @ self._to_image.T
        self._pose_filter = CorrectionFilter(corrections, distances, pose_errors, MAX_POSE_TREND)
        gain_errors = np.array([self._gains[end] - self._gains[start] - gain for start, end, gain in steps])
        self._gain_filter = CorrectionFilter(self._gains, distances, gain_errors, MAX_GAIN_TREND)

        linked = np.isin(np.arange(len(distances)), [edge[:2] for edge in edges])
        self._refined = self._given.copy()
        for row in np.flatnonzero(linked):
            self._refined[row] = self._filter_pose(self._given[row], self._poses[row], distances[row])
        return linked

    def _filter_pose(self, given: np.ndarray, fitted: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return the `given` pose, corrected toward `fitted` as far as the `CorrectionFilter` allows."""
        correction = self._to_image @ pose_to_twist(np.linalg.solve(given, fitted))
        return given @ twist_to_pose(
            np.linalg.solve(self._to_image, self._pose_filter(correction, distances))
        )

    def _check_depth(self, surface: PyramidLevel, pose: np.ndarray, targets: np.ndarray) -> list[float]:
        """Return the depth disagreement of `surface` at `pose` with each refined view in `targets`."""
        return [
            measure_depth_disagreement(surface, self._surface(row), np.linalg.solve(self._refined[row], pose))
            for row in targets
        ]

    def _apply_correction(
        self, view: DepthView, pose: np.ndarray, gain: np.ndarray | None, distances: np.ndarray
    ) -> DepthView:
        if view.color is not None and gain is not None:
            view = replace(view, color=remove_gain(view.color, self._gain_filter(gain, distances)))
        return replace(view, world_from_camera=pose)

    def _choose_pairs(self, all_distances: np.ndarray) -> list[tuple[int, int]]:
        pairs = set()
        for number, distances in enumerate(all_distances):
            nearest = np.argsort(distances).tolist()
            order = [row for row in nearest if row != number and distances[row] < MAX_EDGE_VIEW_DISTANCE]
            order = [row for row in order if self._colored[row] >= self._colored[number]] or order
            chosen = order[:NEIGHBOR_EDGES]
            for limit in WIDE_EDGE_DISTANCES:
                chosen += [row for row in order if distances[row] > limit][:1]
            pairs |= {(min(number, row), max(number, row)) for row in chosen}
        return sorted(pairs)

    def _measure_edge(
        self, source: int, pyramid: Pyramid, given: np.ndarray, target: int
    ) -> tuple[PoseEdge | None, np.ndarray | None]:
        """Align a view to view `target` by ICP. Return their edge and log gain, each None on failure."""
        guess, fixed = np.linalg.solve(self._given[target], given), self._pyramid(target)
        fit = align_rgbd(pyramid, fixed, guess, self._depth, self._prior, by_color=self._by_color)
        pose = fit.target_from_source
        if not fit.is_valid or view_distances(guess, pose, self._depth) > MAX_CORRECTION_DISTANCE:
            return None, None
        return PoseEdge(source, target, fit), measure_relative_gain(pyramid[1], fixed[1], pose)


class CorrectionFilter:
    """Remove the viewpoint-dependent trend from pose or gain corrections, and shrink the rest toward zero.

    Sensor distortion and specular surfaces also make frames disagree, and correcting for them bends good
    poses. The trend is the mean of a Gaussian process, chosen by leave-one-out error and limited to the norm
    `max_trend`. `corrections` is (N, D), `distances` is (N, N), and `residuals` has a row per edge.
    """

    def __init__(
        self, corrections: np.ndarray, distances: np.ndarray, residuals: np.ndarray, max_trend: float
    ) -> None:
        fits = []
        for length, noise in product(GP_LENGTH_SCALES, GP_NOISE_RATIOS):
            inverse = np.linalg.inv(_matern_kernel(distances / length) + noise * np.eye(len(distances)))
            weights = inverse @ corrections
            fits.append((np.square(weights / inverse.diagonal()[:, None]).sum(), length, weights))
        _, self._length, self._weights = min(fits, key=lambda fit: fit[0])
        self._limit = max_trend
        self._strength = 1.0
        noise = np.median(np.linalg.norm(residuals, axis=1)) if len(residuals) else 0.0
        self._threshold = MIN_CORRECTION_RATIO * noise
        roughness = np.median(_row_norms(self._remove_trend(corrections, distances))) / (
            self._threshold + 1e-12
        )
        self._strength = float(np.interp(roughness, ROUGHNESS_RANGE, (1, 0)))

    def __call__(self, corrections: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return filtered (..., D) corrections, given the (..., N) view distances to the fitted views."""
        detrended = self._remove_trend(corrections, distances)
        return detrended * (
            1 - (self._strength * self._threshold / (_row_norms(detrended) + 1e-12)) ** 2
        ).clip(0)

    def _remove_trend(self, corrections: np.ndarray, distances: np.ndarray) -> np.ndarray:
        trend = _matern_kernel(distances / self._length) @ self._weights
        return corrections - self._strength * trend * self._limit / np.maximum(_row_norms(trend), self._limit)


def _matern_kernel(distances: np.ndarray) -> np.ndarray:
    return (1 + distances) * np.exp(-distances)


def _row_norms(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-1, keepdims=True)


def make_depth_level(thumbnail: Thumbnail) -> PyramidLevel:
    """Return a downsampled, depth-only `PyramidLevel` of a frame, for judging poses by depth alone."""
    small = thumbnail.downsample(CHECK_SIDE_PX)
    return PyramidLevel(Thumbnail(small.depth, np.zeros_like(small.rgba), small.intrinsics), CHECK_POINTS)


def is_depth_worse(before: Sequence[float], after: Sequence[float]) -> bool:
    """Tell whether the summed depth disagreement is larger `after` than `before`. NaN means no overlap."""
    judged = np.isfinite(before)
    return bool(np.nan_to_num(after, nan=1.0)[judged].sum() > np.asarray(before)[judged].sum())


class DepthCheck:
    """A sample of near and distant pairs of views, on which poses are judged by depth alone."""

    def __init__(self, thumbnails: Sequence[Thumbnail], distances: np.ndarray) -> None:
        pairs = set()
        for source in sample_indices(len(thumbnails), MAX_CHECKED_VIEWS):
            others = np.flatnonzero(np.arange(len(thumbnails)) != source)
            for distance in CHECK_VIEW_DISTANCES if len(others) else ():
                target = int(others[np.abs(distances[source, others] - distance).argmin()])
                pairs.add((min(source, target), max(source, target)))
        self._pairs = sorted(pairs)
        self._levels = {number: make_depth_level(thumbnails[number]) for number in set().union(*pairs)}

    def measure(self, poses: np.ndarray) -> list[float]:
        """Return each pair's depth disagreement under the views' (N, 4, 4) poses."""
        return [
            measure_depth_disagreement(self._levels[a], self._levels[b], np.linalg.solve(poses[b], poses[a]))
            for a, b in self._pairs
        ]
