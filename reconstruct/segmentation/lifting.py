"""Lift 2D masks to 3D instances by clustering superpoints (small patches) that views mask together."""

import heapq
from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree

from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.fusion.visibility import FreeSpace, project_to_pixels
from reconstruct.segmentation.candidates import Candidates
from reconstruct.segmentation.creases import colors_differ
from reconstruct.segmentation.sam_masks import MaskedKeyframe

HIDDEN, UNMASKED = -1, 0
DEPTH_TOLERANCE_VOXELS = 2.0
MIN_VISIBLE_COSINE = 0.1
MIN_VISIBLE_SHARE = 0.15  # A view shows a cluster if it shows this share of its vertices.
MIN_CONTAINED_SHARE = 0.8

SUPERPOINT_VOXELS = 3.0
MAX_SUPERPOINTS = 6000
SUPERPOINT_NEIGHBORS = 8
MIN_AGREEMENT = 0.5
UNMASKED_WEIGHT = 0.12  # The vote of a view that masks one cluster and leaves the other out.
GEOMETRY_WEIGHT = 0.15  # The vote of the geometric segmentation, relative to that of a confident mask.
MAX_GEOMETRIC_GAP_VOXELS = 8.0  # Across a wider gap, that vote needs a mask or a color to agree with it.
FULL_VOTE_VERTICES = 150  # A view that shows this much of a cluster has a whole vote on it.


class MaskVotes:
    """The mask that covers each vertex in each view.

    `labels` has shape (views, V). It holds a mask label, `UNMASKED`, or `HIDDEN` if out of sight.
    """

    def __init__(
        self, surface: SceneSurface, candidates: np.ndarray, views: Sequence[MaskedKeyframe]
    ) -> None:
        self.views = views
        shape = (len(views), len(surface.vertices))
        self.labels, self._covering = np.full(shape, HIDDEN, np.int16), np.full(shape, HIDDEN, np.int16)
        rows, tolerance = np.flatnonzero(candidates), DEPTH_TOLERANCE_VOXELS * surface.voxel
        points, normals = surface.vertices[rows], surface.normals[rows]
        for number, view in enumerate(views):
            keyframe = view.keyframe
            x, y, depths, inside = project_to_pixels(points, keyframe)
            to_camera = keyframe.world_from_camera[:3, 3] - points
            facing = np.einsum("ij,ij->i", to_camera, normals) > MIN_VISIBLE_COSINE * depths
            visible = inside & facing & (np.abs(keyframe.depth[y, x] - depths) < tolerance)
            self.labels[number, rows] = np.where(visible, view.labels[y, x], HIDDEN)
            self._covering[number, rows] = np.where(inside, view.labels[y, x], HIDDEN)

    def count_showing(self, rows: np.ndarray) -> int:
        """Return the number of views that show the vertices `rows`."""
        return int(np.sum(np.mean(self.labels[:, rows] != HIDDEN, axis=1) > MIN_VISIBLE_SHARE))

    def is_left_out(self, rows: np.ndarray) -> bool:
        """Return whether the vertices `rows` are visible in the views but mostly outside every mask."""
        labels = self.labels[:, rows]
        return bool(np.sum(labels == UNMASKED) > 2 * np.sum(labels > UNMASKED) + 0.1 * len(rows))

    def count_joint_views(self, first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
        """Return how many views put two clusters in the same mask, and how many in different masks."""
        masks = [self._find_main_masks(rows) for rows in (first, second)]
        both = (masks[0] > 0) & (masks[1] > 0)
        return int(np.sum(both & (masks[0] == masks[1]))), int(np.sum(both & (masks[0] != masks[1])))

    def are_two_sides(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Return whether two clusters are the front and back of one object.

        Cameras on opposite sides see no surface in common, so the two never share a mask. Instead each must
        project into the other's masks, and the views must not mostly mask them apart.
        """
        joint, separate = self.count_joint_views(first, second)
        if separate > joint:
            return False
        masks = [self._find_main_masks(rows) for rows in (first, second)]
        judged = False
        for own_masks, other in zip(masks, (second, first), strict=True):
            covering = self._covering[own_masks > 0][:, other]
            if not covering.size:
                continue
            # Another mask in front may hide a part of it.
            hidden = (self.labels[own_masks > 0][:, other] == HIDDEN) & (covering != UNMASKED)
            inside = covering == own_masks[own_masks > 0, None]
            if np.mean(inside | hidden) < MIN_CONTAINED_SHARE or inside.mean() < MIN_CONTAINED_SHARE / 2:
                return False
            judged = True
        return judged

    def _find_main_masks(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each view, the mask that covers most of a cluster, or 0 if the view hardly shows it."""
        main = np.zeros(len(self.labels), int)
        for number, labels in enumerate(self.labels[:, rows]):
            counts = np.bincount(labels[labels > UNMASKED], minlength=1)
            main[number] = counts.argmax() if counts.max() > MIN_VISIBLE_SHARE * len(rows) else 0
        return main


def lift_masks(
    surface: SceneSurface, candidates: Candidates, votes: MaskVotes, free_space: FreeSpace
) -> np.ndarray:
    """Return a cluster label for each vertex, and -1 for those that are not candidates.

    Two clusters are merged when most of the views that show both put them in one mask. The geometric
    segmentation counts as one more view of low weight, so it decides only where the masks give no evidence.
    """
    rows = np.flatnonzero(candidates.mask)
    if not votes.views or not len(rows):
        return candidates.segments
    view_labels = [*votes.labels[:, rows], candidates.segments[rows] + 1]
    weights = [np.array([UNMASKED_WEIGHT, *view.confidences[1:] ** 2]) for view in votes.views]
    weights.append(np.full(view_labels[-1].max() + 1, GEOMETRY_WEIGHT))
    superpoints = _make_superpoints(surface, candidates, rows)
    clustering = _Clustering(superpoints, view_labels, weights)

    count = superpoints.max() + 1
    sums = np.column_stack([np.bincount(superpoints, axis) for axis in surface.vertices[rows].T])
    centers = sums / np.bincount(superpoints)[:, None]
    distances, neighbors = KDTree(centers).query(centers, [*range(1, min(SUPERPOINT_NEIGHBORS, count) + 1)])
    near = distances < 3 * np.median(distances[:, -1])
    clustering.merge_pairs(np.column_stack([np.nonzero(near)[0], neighbors[near]]))

    # Occlusion and holes in the depth break an object into pieces that do not touch.
    def may_bridge(first: int, second: int) -> bool:
        first_centers, second_centers = (centers[clustering.owners == cluster] for cluster in (first, second))
        gaps, nearest = KDTree(second_centers).query(first_centers)
        if gaps.min() > MAX_GEOMETRIC_GAP_VOXELS * surface.voxel:
            sides = [rows[clustering.owners[superpoints] == cluster] for cluster in (first, second)]
            share_a_mask = votes.count_joint_views(*sides)[0] > 0
            if not share_a_mask and colors_differ(*(surface.mesh.colors[side] for side in sides)):
                return False
        closest = np.argsort(gaps)[:5]
        bridges = np.linspace(first_centers[closest], second_centers[nearest[closest]], 7)[1:-1]
        return not free_space.contains(bridges.reshape(-1, 3)).reshape(len(bridges), -1).any(axis=0).all()

    remaining = np.flatnonzero(np.bincount(clustering.owners[superpoints]) >= MIN_VERTICES)
    clustering.merge_pairs(remaining[np.column_stack(np.triu_indices(len(remaining), 1))], may_bridge)

    labels = np.full(len(surface.vertices), -1)
    labels[rows] = np.unique(clustering.owners[superpoints], return_inverse=True)[1]
    return labels


def _make_superpoints(surface: SceneSurface, candidates: Candidates, rows: np.ndarray) -> np.ndarray:
    """Group the vertices `rows` into superpoints by grid cell, normal direction and convex patch."""
    side = surface.voxel * max(SUPERPOINT_VOXELS, np.sqrt(len(rows) / MAX_SUPERPOINTS))
    normals = surface.normals[rows]
    directions = np.hstack([normals, -normals]).argmax(axis=1)
    keys = np.column_stack([surface.vertices[rows] // side, directions, candidates.patches[rows]])
    return np.unique(keys.astype(int), axis=0, return_inverse=True)[1]


class _Clustering:
    """Agglomerative clustering of superpoints that compares their per-view histograms of mask labels."""

    def __init__(
        self, superpoints: np.ndarray, view_labels: list[np.ndarray], weights: list[np.ndarray]
    ) -> None:
        count = superpoints.max() + 1
        self.owners = np.arange(count)
        self._starts = np.cumsum([0, *map(len, weights[:-1])])
        self._weights = np.concatenate(weights).astype(np.float32)
        self._counts = np.zeros((count, len(self._weights)), np.float32)
        for start, labels in zip(self._starts, view_labels, strict=True):
            np.add.at(self._counts, (superpoints[labels >= 0], start + labels[labels >= 0]), 1)
        self._sizes = np.bincount(superpoints).astype(np.float32)
        self._directions = np.zeros_like(self._counts)
        self._view_weights = np.zeros((count, len(weights)), np.float32)
        self._view_of_mask = np.repeat(np.arange(len(weights)), [len(per_mask) for per_mask in weights])
        self._update_histograms(self.owners)

    def merge_pairs(self, pairs: np.ndarray, is_allowed: Callable[[int, int], bool] | None = None) -> None:
        """Greedily merge the clusters that `pairs` links, those on which the views agree most first."""
        links: dict[int, set[int]] = {}
        for first, second in pairs[pairs[:, 0] != pairs[:, 1]].tolist():
            links.setdefault(first, set()).add(second)
            links.setdefault(second, set()).add(first)
        queue = [(-self._find_partner(cluster, others)[0], cluster) for cluster, others in links.items()]
        heapq.heapify(queue)
        while queue:
            _, cluster = heapq.heappop(queue)
            if not links.get(cluster):
                continue
            agreement, partner = self._find_partner(cluster, links[cluster])
            if agreement < MIN_AGREEMENT:
                continue
            is_best = not queue or agreement >= -queue[0][0] - 1e-6
            if is_best and is_allowed is not None and not is_allowed(cluster, partner):
                links[cluster].discard(partner)
                links[partner].discard(cluster)
            elif is_best:
                for other in links.pop(partner):
                    links[other].discard(partner)
                    if other != cluster:
                        links[other].add(cluster)
                        links[cluster].add(other)
                self._absorb(cluster, partner)
            heapq.heappush(queue, (-agreement, cluster))

    def _absorb(self, cluster: int, other: int) -> None:
        self._counts[cluster] += self._counts[other]
        self._sizes[cluster] += self._sizes[other]
        self.owners[self.owners == other] = cluster
        self._update_histograms(np.array([cluster]))

    def _update_histograms(self, clusters: np.ndarray) -> None:
        """Recompute the clusters' normalized histogram in each view, and the weight of each view's vote."""
        counts = self._counts[clusters]
        lengths = np.sqrt(np.add.reduceat(counts**2, self._starts, axis=1))
        self._directions[clusters] = counts / np.maximum(lengths, 1e-6)[:, self._view_of_mask]
        shown = np.add.reduceat(counts, self._starts, axis=1)
        confidence = np.add.reduceat(counts * self._weights, self._starts, axis=1) / np.maximum(shown, 1)
        enough = np.minimum(self._sizes[clusters, None], FULL_VOTE_VERTICES)
        self._view_weights[clusters] = confidence * np.minimum(shown / enough, 1)

    def _find_partner(self, cluster: int, others: set[int]) -> tuple[float, int]:
        """Return the highest agreement between `cluster` and any of `others`, and which cluster has it.

        Agreement is the cosine similarity of two clusters' mask histograms, as a weighted mean over the
        views.
        """
        partners = np.array(sorted(others))
        ours, theirs = self._directions[cluster], self._directions[partners]
        cosines = np.add.reduceat(theirs * ours, self._starts, axis=1)
        weights = np.minimum(self._view_weights[partners], self._view_weights[cluster])
        # A view that leaves both clusters out of its masks says nothing about them.
        weights *= 1 - theirs[:, self._starts] * ours[self._starts]
        agreements = (weights * cosines).sum(axis=1) / (weights.sum(axis=1) + 0.02)
        return float(agreements.max()), int(partners[agreements.argmax()])
