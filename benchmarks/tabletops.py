"""Generate crowded tabletops, and measure the surface error of reconstructed objects."""

import numpy as np
import open3d
import trimesh
from scipy.spatial import ConvexHull, KDTree

from reconstruct.core.transforms import make_pose, rotation_about_z
from simbridge.demo import assets
from simbridge.demo.ray_casting import TexturedSurface, merge_surfaces
from simbridge.demo.tabletop import Tabletop, TrueObject, sample_tilted_frame

GAPS_M = (0.01, 0.01, 0.015, 0.02, 0.04)  # Each object after the first has this gap to its nearest neighbor.
SAMPLES = 20_000


def make_crowded_tabletop(seed: int) -> Tabletop:
    """Generate a box, a can, a cup, a bowl and two more such objects, in random sizes and order."""
    random = np.random.default_rng([seed, 2])
    kinds = ["box", "can", "cup", "bowl"]
    objects: list[TrueObject] = []
    for kind, gap in zip(random.permutation([*kinds, *random.choice(kinds, 2)]), (0, *GAPS_M), strict=True):
        turn = make_pose(rotation_about_z(random.uniform(0, 2 * np.pi)))
        surfaces = [surface.transform(turn) for surface in _sample_shape(kind, random)]
        place = _place_beside(
            [_sample_outline(entry.surfaces) for entry in objects], _sample_outline(surfaces), gap, random
        )
        surfaces = [surface.transform(make_pose(None, (*place, 0))) for surface in surfaces]
        objects.append(TrueObject(str(kind), merge_surfaces(surfaces), kind in ("cup", "bowl"), surfaces))
    return Tabletop(objects, sample_tilted_frame(random), seed)


def measure_surface_error(ours: trimesh.Trimesh, true: trimesh.Trimesh) -> float:
    """Return the symmetric mean distance between two whole surfaces, undersides included."""
    means = []
    for source, target in ((ours, true), (true, ours)):
        scene = open3d.t.geometry.RaycastingScene()
        scene.add_triangles(np.array(target.vertices, np.float32), np.array(target.faces, np.uint32))
        points = trimesh.sample.sample_surface(source, SAMPLES, seed=0)[0]
        means.append(scene.compute_distance(np.array(points, np.float32)).numpy().mean())
    return float(np.mean(means))


def _sample_shape(kind: str, random: np.random.Generator) -> list[TexturedSurface]:
    if kind == "box":
        return assets.make_box(*random.uniform((0.06, 0.03, 0.03), (0.12, 0.06, 0.12)))
    if kind == "can":
        return assets.make_can(*random.uniform((0.022, 0.05), (0.04, 0.12)))
    if kind == "cup":
        return assets.make_cup(*random.uniform((0.032, 0.06), (0.045, 0.1)))
    return assets.make_bowl(random.uniform(0.055, 0.075))


def _sample_outline(surfaces: list[TexturedSurface]) -> np.ndarray:
    """Return dense points on the convex outline of a shape, as seen from above."""
    points = np.concatenate([surface.grid[..., :2].reshape(-1, 2) for surface in surfaces])
    corners = points[ConvexHull(points).vertices]
    return np.linspace(corners, np.roll(corners, 1, axis=0), 2 + 800 // len(corners)).reshape(-1, 2)


def _place_beside(
    others: list[np.ndarray], outline: np.ndarray, gap: float, random: np.random.Generator
) -> np.ndarray:
    """Slide the outline inward from three directions until `gap` is left, and return the innermost place."""
    if not others:
        return random.uniform(-0.03, 0.03, 2)
    tree, places = KDTree(np.concatenate(others)), []
    for angle in random.uniform(0, 2 * np.pi, 3):
        direction, distance = rotation_about_z(angle)[:2, 0], 0.5
        while (spare := tree.query(outline + distance * direction)[0].min() - gap) > 1e-4:
            distance -= spare
        places.append(distance * direction)
    return min(places, key=lambda place: float(np.linalg.norm(place)))
