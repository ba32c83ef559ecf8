"""The map that tracking builds: keyframes and the pose graph between them, with loop closure.

Lost tracking starts a new submap, which has its own world frame until it is merged with another.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import islice

import numpy as np

from reconstruct.scans.pyramid import Thumbnail, make_frame_thumbnail
from reconstruct.scans.scan import Scan
from reconstruct.tracking import icp_odometry as icp
from reconstruct.tracking.feature_matching import FEATURE_SIDE_PX, Features, detect_features, match_features
from reconstruct.tracking.icp_odometry import IcpResult, Pyramid
from reconstruct.tracking.periodicity import measure_period
from reconstruct.tracking.pose_graph import PoseEdge, optimize_pose_graph
from reconstruct.tracking.twists import view_distances

TRACKING_SIDE_PX = 160
MAX_CACHED_PYRAMIDS = 48
NEIGHBOR_EDGES = 3  # Each keyframe is aligned to this many of its nearest keyframes.
LOOP_EDGES = 2  # It is also aligned to this many from earlier passes over the same place.
MAX_EDGE_VIEW_DISTANCE = 0.8  # The unit is defined by `view_distances`.
RECENT_KEYFRAMES = 8  # This many preceding keyframes count as the same pass.
MAX_RELOCALIZATION_KEYFRAMES = 40
MAX_LOOP_CANDIDATES = 3
MAX_VERIFIED_MATCHES = 2
MAX_LOOP_DRIFT = 0.5  # A feature match that implies more drift, as a view distance, is a lookalike place.
WEAK_PRIOR_INFORMATION = 1e-3
FOCAL_TEST_EDGES = 6  # Other focal lengths are tested on the edges that rotate the most.
FOCAL_TEST_FACTOR = 1.25
MAX_FOCAL_MISFIT_RATIO = 0.85


@dataclass(eq=False)
class MapKeyframe:
    index: int  # The frame's index in the scan.
    image: Thumbnail
    pose: np.ndarray
    submap: int


class KeyframeMap:
    """The keyframes in `keys` and their pose graph. `depth` is the scan's typical depth in meters."""

    def __init__(self, scan: Scan, depth: float) -> None:
        self.keys: list[MapKeyframe] = []
        self._scan, self._depth = scan, depth
        self._edges: list[PoseEdge] = []
        self._tried: set[frozenset[int]] = set()
        self._pyramid = lru_cache(MAX_CACHED_PYRAMIDS)(lambda key: icp.build_pyramid(self.keys[key].image))
        self._features = cache(lambda key: self._detect_features(self.keys[key].index))

    def find_nearest(self, pose: np.ndarray, submap: int) -> list[int]:
        """Return the keyframes of a submap that may overlap a view from `pose`, nearest first."""
        members = [number for number, key in enumerate(self.keys) if key.submap == submap]
        poses = np.array([self.keys[number].pose for number in members])
        distances = view_distances(pose, poses, self._depth)
        limit = max(MAX_EDGE_VIEW_DISTANCE, distances.min() + 1e-9)
        return [members[row] for row in np.argsort(distances) if distances[row] < limit]

    def align_to_keyframe(self, pyramid: Pyramid, key: int, key_from_camera: np.ndarray) -> IcpResult | None:
        """Align a frame to a keyframe by ICP. Return None unless the result is valid and well constrained."""
        target = self._pyramid(key)
        fit = icp.align_rgbd(pyramid, target, key_from_camera, self._depth)
        return fit if fit.is_valid and icp.is_well_constrained(fit, pyramid, target, self._depth) else None

    def relocalize(self, index: int, pyramid: Pyramid, keys: list[int]) -> Iterator[tuple[int, IcpResult]]:
        """Yield (keyframe, ICP result) for those of `keys` that match frame `index` by SIFT and ICP."""
        if len(keys) > MAX_RELOCALIZATION_KEYFRAMES:
            older_count = MAX_RELOCALIZATION_KEYFRAMES - RECENT_KEYFRAMES
            spread = np.linspace(0, len(keys) - RECENT_KEYFRAMES - 1, older_count).astype(int)
            keys = [keys[row] for row in spread] + keys[-RECENT_KEYFRAMES:]
        if not keys or not self._scan.stored[index].images.color or measure_period(pyramid[0]):
            return
        number = next((n for n, key in enumerate(self.keys) if key.index == index), None)
        query = self._detect_features(index) if number is None else self._features(number)
        attempts = ((key, match_features(query, self._features(key))) for key in keys)
        matches = [(key, match) for key, match in attempts if match]
        for key, match in sorted(matches, key=lambda pair: -pair[1].inliers)[:MAX_VERIFIED_MATCHES]:
            if fit := self.align_to_keyframe(pyramid, key, match.target_from_source):
                yield key, fit

    def add(self, index: int, pyramid: Pyramid, anchor: tuple[int, IcpResult] | None) -> int:
        """Add a keyframe and return its number. Without an `anchor` keyframe, it starts a new submap."""
        number = len(self.keys)
        key = MapKeyframe(index, pyramid[0].thumbnail, np.eye(4), number)
        self.keys.append(key)
        if anchor is not None:
            self._merge_submaps(number, *anchor)
            self._add_edges(number, self.find_nearest(key.pose, key.submap)[: NEIGHBOR_EDGES + 1])
            unconnected = [row for row, other in enumerate(self.keys) if other.submap != key.submap]
            for other, fit in islice(self.relocalize(index, pyramid, unconnected), 1):
                self._merge_submaps(number, other, fit)
        return number

    def close_loops(self) -> None:
        """Add loop-closure edges between passes over the same place, and optimize the pose graph."""
        for _ in range(2):  # Closing one loop brings others within reach.
            for number in range(len(self.keys)):
                self._add_loop_edges(number)
            poses = np.array([key.pose for key in self.keys])
            poses = optimize_pose_graph(poses, self._edges, np.full(6, WEAK_PRIOR_INFORMATION))
            for key, pose in zip(self.keys, poses, strict=True):
                key.pose = pose

    def estimate_focal_factor(self) -> float:
        """Return a scale for the focal length that clearly improves the keyframes' alignment, or else 1."""
        by_rotation = sorted(self._edges, key=lambda edge: np.trace(edge.fit.target_from_source[:3, :3]))
        edges = by_rotation[:FOCAL_TEST_EDGES]
        misfits = {}
        for factor in (1, FOCAL_TEST_FACTOR, 1 / FOCAL_TEST_FACTOR) if len(edges) == FOCAL_TEST_EDGES else ():
            misfits[factor] = 1 - np.mean([self._measure_zoomed_agreement(edge, factor) for edge in edges])
        better = [factor for factor in misfits if misfits[factor] < MAX_FOCAL_MISFIT_RATIO * misfits[1]]
        return better[0] if better else 1

    def _measure_zoomed_agreement(self, edge: PoseEdge, factor: float) -> np.ndarray:
        images = (self.keys[end].image for end in edge[:2])
        zoom = np.diag([factor, factor, 1])
        source, target = (icp.build_pyramid(replace(im, intrinsics=im.intrinsics @ zoom)) for im in images)
        return icp.align_rgbd(source, target, edge.fit.target_from_source, self._depth).agreement.in_both

    def _add_loop_edges(self, number: int) -> None:
        key = self.keys[number]
        near = [row for row in self.find_nearest(key.pose, key.submap) if row < number - RECENT_KEYFRAMES]
        untried = [other for other in near[:LOOP_EDGES] if frozenset((number, other)) not in self._tried]
        if not untried or self._add_edges(number, untried):
            return
        for other, fit in self.relocalize(key.index, self._pyramid(number), near[:MAX_LOOP_CANDIDATES]):
            matched_pose = self.keys[other].pose @ fit.target_from_source
            if view_distances(key.pose, matched_pose, self._depth) < MAX_LOOP_DRIFT:
                self._edges.append(PoseEdge(number, other, fit))

    def _detect_features(self, index: int) -> Features:
        return detect_features(make_frame_thumbnail(self._scan[index], FEATURE_SIDE_PX))

    def _merge_submaps(self, number: int, other: int, fit: IcpResult) -> None:
        """Move the submap of keyframe `number` into the world of keyframe `other`, and add their edge."""
        key, anchor = self.keys[number], self.keys[other]
        new_from_old = anchor.pose @ fit.target_from_source @ np.linalg.inv(key.pose)
        for member in [member for member in self.keys if member.submap == key.submap]:
            member.pose = new_from_old @ member.pose
            member.submap = anchor.submap
        self._edges.append(PoseEdge(number, other, fit))
        self._tried.add(frozenset((number, other)))

    def _add_edges(self, number: int, others: list[int]) -> bool:
        """Add pose graph edges from keyframe `number` to `others` by ICP. Tell whether any was added."""
        before = len(self._edges)
        for other in others:
            if other != number and (pair := frozenset((number, other))) not in self._tried:
                self._tried.add(pair)
                guess = np.linalg.solve(self.keys[other].pose, self.keys[number].pose)
                if fit := self.align_to_keyframe(self._pyramid(number), other, guess):
                    self._edges.append(PoseEdge(number, other, fit))
        return len(self._edges) > before
