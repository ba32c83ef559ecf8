"""What tracking has seen: key frames, placed and linked. Each piece has its own world until it is joined."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import islice

import numpy as np

from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import Glance, glance_at
from reconstruct.tracking import feature_matching as features
from reconstruct.tracking.periodicity import measure_period
from reconstruct.tracking.pose_graph import Link, optimised
from reconstruct.tracking.rgbd_odometry import Fit, Pyramid, align, is_pinned, pyramid_of
from reconstruct.tracking.twists import view_gaps

SIDE = 160
PYRAMIDS_KEPT = 48
LINKS, LOOP_LINKS = 3, 2  # For each key frame: to the nearest others, and to the nearest from another pass.
FARTHEST_LINK = 0.8  # As `view_gaps` measures it.
SAME_PASS = 8  # Key frames.
RECALLED, RECALLED_FOR_LOOPS = 40, 3  # Key frames that are searched for features.
MATCHES_TRIED = 2
# A link from features may move a frame this far. Beyond that it is a like place, and not the same one.
MOST_DRIFT = 0.5
NO_TRUST = 1e-3
FOCAL_LINKS, FOCAL_STEP, CLEARLY_LESS = 6, 1.25, 0.85  # Those links are tried that turn the most.


@dataclass(eq=False)
class Key:
    index: int  # In the scan.
    glance: Glance
    pose: np.ndarray
    submap: int


class Model:
    def __init__(self, scan: Scan, depth: float) -> None:
        self.keys: list[Key] = []
        self._scan, self._depth = scan, depth
        self._links: list[Link] = []
        self._tried: set[frozenset[int]] = set()
        self._pyramid = lru_cache(PYRAMIDS_KEPT)(lambda key: pyramid_of(self.keys[key].glance))
        self._features = cache(lambda key: self._detect_features(self.keys[key].index))

    def find_nearest(self, pose: np.ndarray, piece: int) -> list[int]:
        """The key frames of a piece that may overlap a view from `pose`, the likeliest first."""
        own = np.array([number for number, key in enumerate(self.keys) if key.submap == piece])
        gaps = view_gaps(pose, np.array([self.keys[number].pose for number in own]), self._depth)
        return [
            int(own[row]) for row in np.argsort(gaps) if gaps[row] < max(FARTHEST_LINK, gaps.min() + 1e-9)
        ]

    def align_to_keyframe(self, pyramid: Pyramid, key: int, key_from_camera: np.ndarray) -> Fit | None:
        """None unless the frames agree, and only there."""
        fit = align(pyramid, self._pyramid(key), key_from_camera, self._depth)
        return fit if fit.is_valid and is_pinned(fit, pyramid, self._pyramid(key), self._depth) else None

    def relocalize(self, index: int, pyramid: Pyramid, keys: list[int]) -> Iterator[tuple[int, Fit]]:
        """Key frames that show the same place as a frame, found with no guess of its pose."""
        if len(keys) > RECALLED:
            spread = np.linspace(0, len(keys) - SAME_PASS - 1, RECALLED - SAME_PASS).astype(int)
            keys = [keys[row] for row in spread] + keys[-SAME_PASS:]
        if not keys or not self._scan.stored[index].images.color or measure_period(pyramid[0]):
            return
        number = next((n for n, key in enumerate(self.keys) if key.index == index), None)
        seen = self._detect_features(index) if number is None else self._features(number)
        matches = [(key, found) for key in keys if (found := features.match(seen, self._features(key)))]
        for key, found in sorted(matches, key=lambda pair: -pair[1].inliers)[:MATCHES_TRIED]:
            if fit := self.align_to_keyframe(pyramid, key, found.target_from_source):
                yield key, fit

    def add(self, index: int, pyramid: Pyramid, anchor: tuple[int, Fit] | None) -> int:
        """Make a frame a key frame: beside its `anchor`, or else as the start of a new piece."""
        number = len(self.keys)
        self.keys.append(Key(index, pyramid[0].thumbnail, np.eye(4), number))
        if anchor is not None:
            self._merge_submaps(number, *anchor)
            self._add_edges(
                number, self.find_nearest(self.keys[number].pose, self.keys[number].submap)[: LINKS + 1]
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
            poses = optimised(np.array([key.pose for key in self.keys]), self._links, np.full(6, NO_TRUST))
            for key, pose in zip(self.keys, poses, strict=True):
                key.pose = pose

    def estimate_focal_factor(self) -> float:
        """A factor with which linked frames agree clearly better, or 1."""
        by_turn = sorted(self._links, key=lambda link: np.trace(link.fit.target_from_source[:3, :3]))
        links = by_turn[:FOCAL_LINKS]
        misfits = {}
        for factor in (1, FOCAL_STEP, 1 / FOCAL_STEP) if len(links) == FOCAL_LINKS else ():
            zoom, shares = np.diag([factor, factor, 1]), []
            for *ends, fit in links:
                glances = (self.keys[end].glance for end in ends)
                source, target = (pyramid_of(replace(g, intrinsics=g.intrinsics @ zoom)) for g in glances)
                shares.append(align(source, target, fit.target_from_source, self._depth).agreement.in_both)
            misfits[factor] = 1 - np.mean(shares)
        return next((factor for factor in misfits if misfits[factor] < CLEARLY_LESS * misfits[1]), 1)

    def _add_loop_edges(self, number: int) -> None:
        key = self.keys[number]
        near = [other for other in self.find_nearest(key.pose, key.submap) if other < number - SAME_PASS]
        untried = [other for other in near[:LOOP_LINKS] if frozenset((number, other)) not in self._tried]
        if not untried or self._add_edges(number, untried):
            return
        for other, fit in self.relocalize(key.index, self._pyramid(number), near[:RECALLED_FOR_LOOPS]):
            if view_gaps(key.pose, self.keys[other].pose @ fit.target_from_source, self._depth) < MOST_DRIFT:
                self._links.append(Link(number, other, fit))

    def _detect_features(self, index: int) -> features.Features:
        return features.features_of(glance_at(self._scan[index], features.SIDE))

    def _merge_submaps(self, number: int, other: int, fit: Fit) -> None:
        """Carry the piece of one key frame into the world of another."""
        key, anchor = self.keys[number], self.keys[other]
        new_from_old, piece = anchor.pose @ fit.target_from_source @ np.linalg.inv(key.pose), key.submap
        for each in (each for each in self.keys if each.submap == piece):
            each.pose, each.submap = new_from_old @ each.pose, anchor.submap
        self._links.append(Link(number, other, fit))
        self._tried.add(frozenset((number, other)))

    def _add_edges(self, number: int, others: list[int]) -> bool:
        before = len(self._links)
        for other in others:
            if other != number and (pair := frozenset((number, other))) not in self._tried:
                self._tried.add(pair)
                guess = np.linalg.solve(self.keys[other].pose, self.keys[number].pose)
                if fit := self.align_to_keyframe(self._pyramid(number), other, guess):
                    self._links.append(Link(number, other, fit))
        return len(self._links) > before
