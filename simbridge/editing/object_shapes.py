"""Correct the guessed part of an object's shape with a second scan."""

from dataclasses import replace

import numpy as np
import trimesh
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians
from reconstruct.bodies.convex_decomposition import make_coarse_warning
from reconstruct.bodies.rigid_bodies import build_body_from_solid
from reconstruct.bodies.solids import Solid
from reconstruct.bodies.voxel_grid import VoxelGrid
from reconstruct.core.transforms import make_pose, transform_points
from reconstruct.core.warnings import COARSE_COLLISION
from reconstruct.fusion.raycasting import Raycaster
from reconstruct.fusion.tsdf import Resolution
from reconstruct.runtime.devices import choose_device
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.splat_ply import write_ply
from reconstruct.scene.triangles import Triangles, write_obj
from simbridge.editing.draft import Draft
from simbridge.editing.extraction.extract import list_neighbors, trim_overlaps
from simbridge.editing.object_surfaces import ScannedObject

# The shape changes only if this share of the surface was guessed wrong by more than the scans' noise.
MIN_WRONG_SHARE, MIN_ERROR_VOXELS = 0.03, 1.5
BLEND_VOXELS = 2.0
MAX_VOLUME_RATIO = 2.5
MAX_HOLLOW_FILL = 0.6  # A shape that fills less of its convex hull is decomposed as finely as a container.
MAX_LIFT_VOXELS = 1.0  # The object must still stand on its underside's plane.


def blend_shapes(
    first: ScannedObject, second: ScannedObject, first_from_second: np.ndarray
) -> Triangles | None:
    """Return the first shape with its guessed part taken from the second, or None to keep it as it is."""
    surface, voxel = first.scan.surface, max(first.scan.surface.voxel, second.scan.surface.voxel)
    theirs = transform_points(first_from_second, second.scan.surface.points[second.scan.seen])
    rows = surface.locate(theirs).rows
    is_wrong = ~first.scan.seen[rows] & (
        np.linalg.norm(theirs - surface.points[rows], axis=1) > MIN_ERROR_VOXELS * voxel
    )
    if is_wrong.sum() < MIN_WRONG_SHARE * len(second.scan.surface):
        return None
    other = second.mesh.transform(first_from_second)
    grid = VoxelGrid(
        np.vstack([first.mesh.vertices, other.vertices]),
        0.0,
        Resolution(voxel, 0.0, 0.0),
        choose_device("auto"),
    )
    fields = [Raycaster([mesh]).signed_distances(grid.positions) for mesh in (first.mesh, other)]
    # Each voxel takes the signed distance of the scan that saw surface nearer to it.
    disputed = np.abs(fields[0] - fields[1]) > grid.voxel / 4
    disputed &= (np.minimum(*fields) < 2 * grid.voxel) & (np.maximum(*fields) > -2 * grid.voxel)
    gaps = [
        KDTree(points).query(grid.positions[disputed], eps=0.3)[0]
        for points in (surface.points[first.scan.seen], theirs)
    ]
    shares = ((gaps[0] - gaps[1]) / (BLEND_VOXELS * voxel)).clip(0, 1)
    fields[0][disputed] += shares * (fields[1] - fields[0])[disputed]
    if (extracted := grid.extract(fields[0])) is None:
        return None
    mesh = extracted[0].transform(extracted[1])
    before, after = (abs(trimesh.Trimesh(*shape, process=False).volume) for shape in (first.mesh, mesh))
    is_sound = 1 / MAX_VOLUME_RATIO < after / before < MAX_VOLUME_RATIO
    return mesh if is_sound and mesh.vertices[:, 2].min() < MAX_LIFT_VOXELS * voxel else None


def replace_shape(draft: Draft, entry: SceneObject, mesh: Triangles, splats: Gaussians) -> None:
    """Store an object with a new dense mesh and splats, both in its frame. Its mass and known values stay."""
    low, high = mesh.vertices.min(axis=0), mesh.vertices.max(axis=0)
    origin = np.array([*(low + high)[:2] / 2, low[2]])
    pose, new_from_old = entry.scene_from_object @ make_pose(None, origin), make_pose(None, -origin)
    solid = Solid(pose, mesh.transform(new_from_old), draft.manifest.built_from.voxel_size_m / 2, None)
    solid = replace(solid, is_container=_is_hollow(mesh))
    neighbors = list_neighbors(draft, [solid.to_surface_points()], [entry])
    (body,) = trim_overlaps(draft, [build_body_from_solid(solid)], neighbors)
    write_obj(draft.folder / entry.mesh, [body.mesh])
    write_obj(draft.folder / entry.collision, body.convex_pieces)
    write_ply(draft.folder / entry.splats, transform_splats(splats, new_from_old))
    is_assumed = entry.center_of_mass.source == "assumed"
    center = body.center_of_mass if is_assumed else entry.center_of_mass.value - origin
    changes = {
        "scene_from_object": pose.tolist(),
        "size": np.ptp(body.mesh.vertices, axis=0).tolist(),
        "center_of_mass": entry.center_of_mass.model_copy(update={"value": center.tolist()}),
    }
    if entry.inertia.source == "assumed":
        moments = body.inertia * entry.mass.value / body.mass
        changes["inertia"] = entry.inertia.model_copy(update={"value": moments.tolist()})
    draft.remove_warnings(COARSE_COLLISION, entry.name)
    if body.coarse:
        draft.add_warnings(make_coarse_warning(entry.name))
    draft.put(entry.model_copy(update=changes))


def _is_hollow(mesh: Triangles) -> bool:
    solid = trimesh.Trimesh(*mesh, process=False)
    return bool(abs(solid.volume) < MAX_HOLLOW_FILL * solid.convex_hull.volume)
