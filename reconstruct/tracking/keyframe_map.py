"""What tracking has seen: key frames, placed and linked. Each piece has its own world until it is joined."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import islice

import numpy as np

from reconstruct.scans.pyramid import Thumbnail, make_frame_thumbnail
from reconstruct.scans.scan import Scan
from reconstruct.tracking import feature_matching as features
from reconstruct.tracking.icp_odometry import (
    IcpResult,
    Pyramid,
    align_rgbd,
    build_pyramid,
    is_well_constrained,
)
from reconstruct.tracking.periodicity import measure_period
from reconstruct.tracking.pose_graph import PoseEdge, optimize_pose_graph
from reconstruct.tracking.twists import view_distances

TRACKING_SIDE_PX = 160
MAX_CACHED_PYRAMIDS = 48
NEIGHBOR_EDGES, LOOP_EDGES = (
    3,
    2,
)  # For each key frame: to the nearest others, and to the nearest from another pass.
MAX_EDGE_VIEW_DISTANCE = 0.8  # As `view_distances` measures it.
RECENT_KEYFRAMES = 8  # Key frames.
MAX_RELOCALIZATION_KEYFRAMES, MAX_LOOP_CANDIDATES = 40, 3  # Key frames that are searched for features.
MAX_VERIFIED_MATCHES = 2
# A link from features may move a frame this far. Beyond that it is a like place, and not the same one.
MAX_LOOP_DRIFT = 0.5
WEAK_PRIOR_INFORMATION = 1e-3
FOCAL_TEST_EDGES, FOCAL_TEST_FACTOR, MAX_FOCAL_MISFIT_RATIO = (
    6,
    1.25,
    0.85,
)  # Those links are tried that turn the most.


@dataclass(eq=False)
class MapKeyframe:
    index: int  # In the scan.
    glance: Thumbnail
    pose: np.ndarray
    submap: int


class KeyframeMap:
    def __init__(self, scan: Scan, depth: float) -> None:
        self.keys: list[MapKeyframe] = []
        self._scan, self._depth = scan, depth
        self._links: list[PoseEdge] = []
        self._tried: set[frozenset[int]] = set()
        self._pyramid = lru_cache(MAX_CACHED_PYRAMIDS)(lambda key: build_pyramid(self.keys[key].glance))
        self._features = cache(lambda key: self._detect_features(self.keys[key].index))

    def find_nearest(self, pose: np.ndarray, piece: int) -> list[int]:
        """The key frames of a piece that may overlap a view from `pose`, the likeliest first."""
        own = np.array([number for number, key in enumerate(self.keys) if key.submap == piece])
        gaps = view_distances(pose, np.array([self.keys[number].pose for number in own]), self._depth)
        return [
            int(own[row])
            for row in np.argsort(gaps)
            if gaps[row] < max(MAX_EDGE_VIEW_DISTANCE, gaps.min() + 1e-9)
        ]

    def align_to_keyframe(self, pyramid: Pyramid, key: int, key_from_camera: np.ndarray) -> IcpResult | None:
        """None unless the frames agree, and only there."""
        fit = align_rgbd(pyramid, self._pyramid(key), key_from_camera, self._depth)
        return (
            fit
            if fit.is_valid and is_well_constrained(fit, pyramid, self._pyramid(key), self._depth)
            else None
        )

    def relocalize(self, index: int, pyramid: Pyramid, keys: list[int]) -> Iterator[tuple[int, IcpResult]]:
        """Key frames that show the same place as a frame, found with no guess of its pose."""
        if len(keys) > MAX_RELOCALIZATION_KEYFRAMES:
            spread = np.linspace(
                0, len(keys) - RECENT_KEYFRAMES - 1, MAX_RELOCALIZATION_KEYFRAMES - RECENT_KEYFRAMES
            ).astype(int)
            keys = [keys[row] for row in spread] + keys[-RECENT_KEYFRAMES:]
        if not keys or not self._scan.stored[index].images.color or measure_period(pyramid[0]):
            return
        number = next((n for n, key in enumerate(self.keys) if key.index == index), None)
        seen = self._detect_features(index) if number is None else self._features(number)
        matches = [
            (key, found) for key in keys if (found := features.match_features(seen, self._features(key)))
        ]
        for key, found in sorted(matches, key=lambda pair: -pair[1].inliers)[:MAX_VERIFIED_MATCHES]:
            if fit := self.align_to_keyframe(pyramid, key, found.target_from_source):
                yield key, fit

    def add(self, index: int, pyramid: Pyramid, anchor: tuple[int, IcpResult] | None) -> int:
        """Make a frame a key frame: beside its `anchor`, or else as the start of a new piece."""
        number = len(self.keys)
        self.keys.append(MapKeyframe(index, pyramid[0].thumbnail, np.eye(4), number))
        if anchor is not None:
            self._merge_submaps(number, *anchor)
            self._add_edges(
                number,
                self.find_nearest(self.keys[number].pose, self.keys[number].submap)[: NEIGHBOR_EDGES + 1],
            )
        strangers = [other for other, key in enumerate(self.keys) if key.submap != self.keys[number].submap]
        for other, fit in islice(self.relocalize(index, pyramid, strangers if anchor else []), 1):
            self._merge_submaps(number, other, fit)
        return number

    def close_loops(self) -> None:
        """Link each key frame to those from other passes over its place, and spread the drift."""
        for _ in range(2):  # Closing one loop brings others within reach.
            for number in range(len(self.keys)):
                self._add_loop_edges(number)
            poses = optimize_pose_graph(
                np.array([key.pose for key in self.keys]), self._links, np.full(6, WEAK_PRIOR_INFORMATION)
            )
            for key, pose in zip(self.keys, poses, strict=True):
                key.pose = pose

    def estimate_focal_factor(self) -> float:
        """A factor with which linked frames agree clearly better, or 1."""
        by_turn = sorted(self._links, key=lambda link: np.trace(link.fit.target_from_source[:3, :3]))
        links = by_turn[:FOCAL_TEST_EDGES]
        misfits = {}
        for factor in (1, FOCAL_TEST_FACTOR, 1 / FOCAL_TEST_FACTOR) if len(links) == FOCAL_TEST_EDGES else ():
            zoom, shares = np.diag([factor, factor, 1]), []
            for *ends, fit in links:
                glances = (self.keys[end].glance for end in ends)
                source, target = (build_pyramid(replace(g, intrinsics=g.intrinsics @ zoom)) for g in glances)
                shares.append(
                    align_rgbd(source, target, fit.target_from_source, self._depth).agreement.in_both
                )
            misfits[factor] = 1 - np.mean(shares)
        return next(
            (factor for factor in misfits if misfits[factor] < MAX_FOCAL_MISFIT_RATIO * misfits[1]), 1
        )

    def _add_loop_edges(self, number: int) -> None:
        key = self.keys[number]
        near = [
            other for other in self.find_nearest(key.pose, key.submap) if other < number - RECENT_KEYFRAMES
        ]
        untried = [other for other in near[:LOOP_EDGES] if frozenset((number, other)) not in self._tried]
        if not untried or self._add_edges(number, untried):
            return
        for other, fit in self.relocalize(key.index, self._pyramid(number), near[:MAX_LOOP_CANDIDATES]):
            if (
                view_distances(key.pose, self.keys[other].pose @ fit.target_from_source, self._depth)
                < MAX_LOOP_DRIFT
            ):
                self._links.append(PoseEdge(number, other, fit))

    def _detect_features(self, index: int) -> features.Features:
        return features.detect_features(make_frame_thumbnail(self._scan[index], features.FEATURE_SIDE_PX))

    def _merge_submaps(self, number: int, other: int, fit: IcpResult) -> None:
        """Carry the piece of one key frame into the world of another."""
        key, anchor = self.keys[number], self.keys[other]
        new_from_old, piece = anchor.pose @ fit.target_from_source @ np.linalg.inv(key.pose), key.submap
        for each in (each for each in self.keys if each.submap == piece):
            each.pose, each.submap = new_from_old @ each.pose, anchor.submap
        self._links.append(PoseEdge(number, other, fit))
        self._tried.add(frozenset((number, other)))

    def _add_edges(self, number: int, others: list[int]) -> bool:
        before = len(self._links)
        for other in others:
            if other != number and (pair := frozenset((number, other))) not in self._tried:
                self._tried.add(pair)
                guess = np.linalg.solve(self.keys[other].pose, self.keys[number].pose)
                if fit := self.align_to_keyframe(self._pyramid(number), other, guess):
                    self._links.append(PoseEdge(number, other, fit))
        return len(self._links) > before
