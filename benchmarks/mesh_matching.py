"""Match reconstructed bodies to true objects by their surfaces, so that merges and fragments do not count."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import open3d
import trimesh

from benchmarks.tabletops import measure_surface_error

MAX_DISTANCE_M = 0.01
MIN_SHARED_SURFACE = 0.6  # More than half, so that matches are one to one.
MAX_FOREIGN_SURFACE = 0.25
MIN_HULL_VOLUME_RATIO = 0.6  # Half of a small object is within `MAX_DISTANCE_M` of most of its surface.
SAMPLES = 3000


@dataclass(frozen=True)
class Match:
    """The indices of a true object and the reconstructed body that matches it."""

    true_index: int
    found_index: int
    surface_error_m: float  # The symmetric mean distance between the two whole surfaces.


@dataclass(frozen=True)
class MeshScore:
    """The outcome of `match_meshes`. Each body is in exactly one of `matches`, `malformed` and `false`."""

    matches: list[Match]
    missed: list[int]  # True objects without a match.
    malformed: list[int]  # Bodies that lie on true objects but match none: merges, fragments, wrong shapes.
    false: list[int]  # Bodies of which less than `MAX_FOREIGN_SURFACE` lies on any true object.


def match_meshes(true: Sequence[trimesh.Trimesh], found: Sequence[trimesh.Trimesh]) -> MeshScore:
    """Decide which true objects were found, and measure their surface errors.

    A point of a body lies on the nearest true object, if that is within 10 mm. A point of a true object is
    covered by the nearest body within 10 mm whose closest point lies on that object. An object is found if
    one body covers at least 60% of its surface, at least 60% of the body lies on it, the body covers at most
    25% of any other object (a merge), no other body covers more than 25% of it (a split), and the body's
    convex hull has at least 60% of the volume of the object's (a fragment).

    Args:
        true: The true objects, in meters.
        found: The reconstructed bodies, in the same frame. Normals face outward, and holes are allowed.

    Returns:
        The one-to-one matches, and the unmatched objects and bodies.
    """
    if not true or not found:
        return MeshScore([], list(range(len(true))), [], list(range(len(found))))
    truth = [_Surface(mesh) for mesh in true]
    bodies = [_Surface(mesh) for mesh in found]
    # Both arrays have one row for each true object and one column for each body.
    recall = np.array([_measure_coverage(index, truth, bodies) for index in range(len(truth))])
    owners = (_find_owners(truth, body.points, body.normals) for body in bodies)
    precision = np.column_stack([_count_fractions(each, len(truth)) for each in owners])

    overlaps = recall > MAX_FOREIGN_SURFACE
    is_exclusive = (overlaps.sum(axis=0) == 1) & (overlaps.sum(axis=1, keepdims=True) == 1)
    is_match = is_exclusive & (np.minimum(recall, precision) >= MIN_SHARED_SURFACE)
    for row, column in np.argwhere(is_match):
        ratio = found[column].convex_hull.volume / true[row].convex_hull.volume
        is_match[row, column] = ratio >= MIN_HULL_VOLUME_RATIO
    is_false = (precision.sum(axis=0) < MAX_FOREIGN_SURFACE) & ~overlaps.any(axis=0)
    return MeshScore(
        [
            Match(row, column, measure_surface_error(found[column], true[row]))
            for row, column in np.argwhere(is_match).tolist()
        ],
        missed=np.flatnonzero(~is_match.any(axis=1)).tolist(),
        malformed=np.flatnonzero(~is_match.any(axis=0) & ~is_false).tolist(),
        false=np.flatnonzero(is_false).tolist(),
    )


def _measure_coverage(index: int, truth: list["_Surface"], bodies: list["_Surface"]) -> np.ndarray:
    """Return the share of true object `index` that each body covers."""
    distances = []
    for body in bodies:
        points, normals, distance = body.find_closest(truth[index].points)
        distances.append(np.where(_find_owners(truth, points, normals) == index, distance, np.inf))
    is_covered = np.min(distances, axis=0) <= MAX_DISTANCE_M
    return _count_fractions(np.where(is_covered, np.argmin(distances, axis=0), -1), len(bodies))


def _find_owners(truth: list["_Surface"], points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the index of the true object that each point of a body lies on, or -1.

    Where two objects touch, both are equally near, so a surface that faces the same way is preferred.
    """
    costs = []
    for surface in truth:
        _, true_normals, distances = surface.find_closest(points)
        penalties = np.where(np.sum(normals * true_normals, axis=1) < 0, MAX_DISTANCE_M, 0)
        costs.append(np.where(distances <= MAX_DISTANCE_M, distances + penalties, np.inf))
    return np.where(np.isfinite(costs).any(axis=0), np.argmin(costs, axis=0), -1)


def _count_fractions(owners: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(owners[owners >= 0], minlength=count) / len(owners)


class _Surface:
    """A mesh's evenly sampled points and their normals, with closest-point queries."""

    def __init__(self, mesh: trimesh.Trimesh) -> None:
        self.points, faces = trimesh.sample.sample_surface(mesh, SAMPLES, seed=0)[:2]
        self.normals = mesh.face_normals[faces]
        self._scene = open3d.t.geometry.RaycastingScene()
        self._scene.add_triangles(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32))

    def find_closest(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the closest point of the surface to each query, its normal and its distance."""
        closest = self._scene.compute_closest_points(np.array(queries, np.float32))
        points = closest["points"].numpy()
        return points, closest["primitive_normals"].numpy(), np.linalg.norm(points - queries, axis=1)
