"""Read a stored object's surface and splats, with the record of which of its sides were seen."""

from dataclasses import dataclass

import numpy as np
import trimesh
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.core.errors import InputError
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import invert
from reconstruct.runtime.devices import choose_device
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.triangles import Triangles
from reconstruct.splats.object_registration import ScannedSurface
from reconstruct.splats.object_surface import (
    MAX_OPPOSITE_COSINE,
    MAX_SAMPLES,
    SAMPLE_SPACING_VOXELS,
    ObjectSurface,
    normalize_rows,
)
from reconstruct.splats.observation import observe_from_cameras
from reconstruct.splats.occlusion import ScanCamera
from reconstruct.splats.resurfacing import observe_stored_splats, resurface_object
from simbridge.editing.draft import Draft

POINTS_PER_SAMPLE = 6


@dataclass(frozen=True)
class ScannedObject:
    """A stored object, in its own frame."""

    mesh: Triangles
    splats: Gaussians
    scan: ScannedSurface


def sample_surface(mesh: Triangles, voxel: float) -> ObjectSurface:
    """Sample a closed mesh. Normals are rounded at its edges, so that colors can be continued across them."""
    solid = trimesh.Trimesh(*mesh, process=False)
    count = POINTS_PER_SAMPLE * round(
        np.clip(solid.area / (SAMPLE_SPACING_VOXELS * voxel) ** 2, 10, MAX_SAMPLES)
    )
    points, faces = trimesh.sample.sample_surface(solid, count, seed=0)
    normals = solid.face_normals[faces]
    nearby = normals[KDTree(points).query(points, POINTS_PER_SAMPLE + 2, eps=0.3)[1]]
    normals = np.einsum("nk,nki->ni", np.einsum("nki,ni->nk", nearby, normals) > MAX_OPPOSITE_COSINE, nearby)
    body = SurfacePoints(np.array(points), normalize_rows(normals), float(np.sqrt(solid.area / count)))
    return ObjectSurface.from_body(body, voxel)


def read_scanned_object(draft: Draft, entry: SceneObject) -> ScannedObject:
    """Read a rigid object. Raise `InputError` if the scene cannot tell which of its sides were seen."""
    mesh, splats = read_triangles(draft.folder / entry.mesh), read_ply(draft.folder / entry.splats)
    if not splats.is_inferred().any() and not entry.second_scans:
        splats = _resurface_from_scan_cameras(draft, entry, mesh, splats)
    surface = sample_surface(mesh, draft.manifest.built_from.voxel_size_m)
    colors, seen, *_ = observe_stored_splats(splats, surface)
    if not seen.any():
        raise InputError(f"no side of {entry.name} was seen clearly. Scan it from closer.")
    return ScannedObject(mesh, splats, ScannedSurface(surface, colors, seen))


def _resurface_from_scan_cameras(
    draft: Draft, entry: SceneObject, mesh: Triangles, splats: Gaussians
) -> Gaussians:
    """Find the seen sides of an object whose splats do not say which of them are guesses."""
    manifest = draft.manifest
    if entry.name in manifest.edits.added:
        raise InputError(f"{entry.name} was added, not scanned. Change its model instead.")
    if entry.name in map(draft.resolve_name, manifest.edits.placed) or not manifest.scan_cameras:
        raise InputError(f"the scene does not record which sides of {entry.name} were seen. Build it again.")
    device, pose = choose_device("auto"), np.array(entry.scene_from_object)
    parts = [transform_splats(splats, pose), read_ply(draft.folder / manifest.background.splats)]
    for other in (other for other in draft.entries.values() if other.name != entry.name):
        parts.append(
            transform_splats(read_ply(draft.folder / other.splats), np.array(other.scene_from_object))
        )
    surface = sample_surface(mesh.transform(pose), manifest.built_from.voxel_size_m)
    cameras = ScanCamera.from_stored(manifest.scan_cameras)
    scene = concatenate(parts).to(device)
    is_own = np.arange(len(scene)) < len(splats)
    (observation,), visibilities = observe_from_cameras(scene, is_own, [surface], cameras)
    resurfaced = resurface_object(parts[0], surface, observation, visibilities[is_own])
    return transform_splats(resurfaced, invert(pose))
