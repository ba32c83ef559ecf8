"""What physics needs of a solid: a light mesh, convex pieces and mass properties."""

import coacd
import numpy as np
import trimesh
from scipy.spatial import ConvexHull

from reconstruct.geometry.footprints import outline, outside_by
from reconstruct.geometry.meshes import simplified
from reconstruct.geometry.solids import Solid
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody

# A scan shows only shape. These suit wood, plastic and cardboard packets alike to within a factor of a few.
DENSITY = 500.0
FRICTION = 0.6
RESTITUTION = 0.0

MESH_TRIANGLES = 3000
DECOMPOSED_TRIANGLES = 1200
HULL_TRIANGLES = 120
NEARLY_CONVEX = 0.85  # The solid's share of its hull's volume.
LEAST_PIECE = 1e-4  # Of the volume. CoACD can return flat pieces.
LEAST_TIPPING_ANGLE = np.radians(4)

# CoACD's search is cut to a fraction of its default, which takes 15 s for a mug.
DECOMPOSITION = {
    "threshold": 0.06,
    "mcts_nodes": 8,
    "mcts_iterations": 30,
    "mcts_max_depth": 2,
    "resolution": 1000,
}


def stands_up(solid: Solid) -> bool:
    """False for what was seen from one side only, whose sliver of a solid would fall over."""
    centre = trimesh.Trimesh(*solid.mesh, process=False).center_mass
    base = solid.mesh.vertices[solid.mesh.vertices[:, 2] < solid.voxel / 2, :2]
    return bool(-outside_by(outline(base), centre[None, :2])[0] > np.tan(LEAST_TIPPING_ANGLE) * centre[2])


def rigid_body(solid: Solid) -> RigidBody:
    mesh = _lighter(solid.mesh, MESH_TRIANGLES)
    mesh.density = DENSITY
    return RigidBody(
        scene_from_object=solid.scene_from_object,
        mesh=Triangles(np.array(mesh.vertices), np.array(mesh.faces)),
        convex_pieces=[_hull(piece, solid.voxel) for piece in _pieces(mesh)],
        mass=float(mesh.mass),
        center_of_mass=mesh.center_mass,
        inertia=mesh.moment_inertia,
        friction=FRICTION,
        restitution=RESTITUTION,
    )


def _lighter(closed: Triangles, triangles: int) -> trimesh.Trimesh:
    """With `triangles` faces, or as many more as it takes to stay closed."""
    low, high = closed.vertices.min(axis=0), closed.vertices.max(axis=0)
    while triangles < len(closed.faces):
        vertices, faces = simplified(closed, triangles)
        mesh = trimesh.Trimesh(vertices.clip(low, high), faces)
        if mesh.is_volume:
            return mesh
        triangles *= 2
    return trimesh.Trimesh(*closed, process=False)


def _pieces(mesh: trimesh.Trimesh) -> list[np.ndarray]:
    """The vertices of each convex piece."""
    if mesh.volume > NEARLY_CONVEX * mesh.convex_hull.volume:
        return [mesh.vertices]
    mesh = _lighter(Triangles(mesh.vertices, mesh.faces), DECOMPOSED_TRIANGLES)
    coacd.set_log_level("off")
    # Its remeshing would thicken thin walls, and a closed mesh does not need it.
    pieces = coacd.run_coacd(
        coacd.Mesh(mesh.vertices, mesh.faces), preprocess_mode="off", seed=0, **DECOMPOSITION
    )
    least = LEAST_PIECE * mesh.volume
    return [corners for corners, _ in pieces if ConvexHull(corners, qhull_options="QJ").volume > least]


def _hull(points: np.ndarray, voxel: float) -> Triangles:
    """A hull with few corners, those near the underside set on it so that the object does not rock."""
    hull = trimesh.convex.convex_hull(points)
    corners = simplified(Triangles(np.array(hull.vertices), np.array(hull.faces)), HULL_TRIANGLES).vertices
    corners = corners.clip(*hull.bounds)
    if hull.bounds[1, 2] > voxel:
        corners[corners[:, 2] < voxel / 2, 2] = 0
    hull = trimesh.convex.convex_hull(corners)
    return Triangles(np.array(hull.vertices), np.array(hull.faces))
