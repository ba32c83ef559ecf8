"""Merge several objects into one, or split one at a plane."""

from dataclasses import replace

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.bodies.booleans import split_mesh, unite_meshes
from reconstruct.bodies.convex_decomposition import (
    decompose_convex,
    make_coarse_warning,
    make_collision_hull,
    to_triangles,
)
from reconstruct.bodies.mass_prior import MassEstimate
from reconstruct.bodies.rigid_bodies import make_rigid_body
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, transform_points
from reconstruct.scene import mass_properties
from reconstruct.scene.manifest import SceneObject, Source
from reconstruct.scene.reader import read_convex_pieces, read_triangles
from reconstruct.scene.splat_operations import select_splats, transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.writer import RigidBody, write_object
from reconstruct.splats.resurfacing import close_object
from simbridge.editing.draft import Draft
from simbridge.editing.object_surfaces import sample_surface
from simbridge.editing.schema import Merge, Split

FLAT_BASE_TOLERANCE_M = 0.0015
MIN_PART_THICKNESS_M = 0.002


def merge_objects(draft: Draft, merge: Merge) -> None:
    # An object that an earlier version of this merge consumed is now part of its result.
    current = (merge.name if draft.was_removed(name) else name for name in merge.objects)
    names = list(dict.fromkeys(map(draft.resolve_name, current)))
    entries = [_require_rigid(draft, name, "merged") for name in names]
    fixed = any(map(draft.is_fixed, names))
    if len(entries) < 2:
        raise InputError(f"{' and '.join(merge.objects)} are one object already. Name two or more.")
    frame = np.array(min(entries, key=lambda entry: entry.scene_from_object[2][3]).scene_from_object)
    poses = [invert(frame) @ np.array(entry.scene_from_object) for entry in entries]
    meshes, pieces, splats, inertials = [], [], [], []
    for entry, pose in zip(entries, poses, strict=True):
        meshes.append(trimesh.Trimesh(*read_triangles(draft.folder / entry.mesh)).apply_transform(pose))
        hulls = read_convex_pieces(draft.folder / entry.collision)
        pieces += [make_collision_hull(transform_points(pose, hull)) for hull in hulls]
        splats.append(transform_splats(read_ply(draft.folder / entry.splats), pose))
        inertials.append(mass_properties.get_object_inertial(entry).transform(pose))
    inertial = mass_properties.combine_inertials(inertials)
    estimate = MassEstimate(inertial.mass, mass_properties.sum_mass_ranges([entry.mass for entry in entries]))
    body = replace(make_rigid_body(unite_meshes(meshes), pieces, frame, estimate), **inertial._asdict())
    for name in names:
        draft.remove(name)
    unseen = max(filter(None, (entry.unseen for entry in entries)), key=lambda part: part.share, default=None)
    entry = write_new_object(draft, merge.name, replace(body, unseen=unseen), concatenate(splats))
    source: Source = "measured" if all(part.mass.source == "measured" for part in entries) else "assumed"
    entry = entry.model_copy(update={"mass": entry.mass.model_copy(update={"source": source})})
    draft.put(copy_second_scans(copy_contact_values(entry, entries[0]), entries), fixed=fixed)


def split_object(draft: Draft, split: Split) -> None:
    entry = _require_rigid(draft, draft.resolve_name(split.object), "split")
    axis = "xyz".index(split.axis)
    if set(split.names) <= set(draft.entries):
        raise InputError(f"{' and '.join(split.names)} exist already. To cut elsewhere, merge them first.")
    fixed = draft.is_fixed(entry.name)
    whole = trimesh.Trimesh(*read_triangles(draft.folder / entry.mesh))
    splats = read_ply(draft.folder / entry.splats)
    low, high = whole.bounds[:, axis]
    at = (low + high) / 2 if split.at is None else split.at
    if not low + MIN_PART_THICKNESS_M < at < high - MIN_PART_THICKNESS_M:
        span = f"{low:.3f} to {high:.3f} m"
        raise InputError(f"{entry.name} spans {span} along {split.axis}. Give `at` within that.")
    draft.remove(entry.name)
    voxel = draft.manifest.built_from.voxel_size_m
    beyond = splats.means.numpy()[:, axis] > at
    for name, mesh, side in zip(split.names, split_mesh(whole, axis, at), (~beyond, beyond), strict=True):
        part = close_object(select_splats(splats, side), sample_surface(to_triangles(mesh), voxel))
        floor = make_pose(None, (0, 0, mesh.bounds[0, 2]))
        pieces = decompose_convex(mesh.apply_transform(invert(floor)), FLAT_BASE_TOLERANCE_M)
        share = float(mesh.volume / whole.volume)
        mass_range = mass_properties.scale_mass_range(entry.mass.range, share)
        estimate = MassEstimate(share * entry.mass.value, mass_range)
        body = make_rigid_body(mesh, pieces.hulls, entry.scene_from_object @ floor, estimate)
        body = replace(body, coarse=pieces.coarse, unseen=entry.unseen)
        half = write_new_object(draft, name, body, transform_splats(part, invert(floor)))
        draft.put(copy_second_scans(copy_contact_values(half, entry), [entry]), fixed=fixed)


def write_new_object(draft: Draft, name: str, body: RigidBody, splats: Gaussians) -> SceneObject:
    """Write a new object's files with its origin at the center of its underside, and return its entry."""
    draft.require_unused_name(name)
    low = body.mesh.vertices.min(axis=0)
    high = body.mesh.vertices.max(axis=0)
    origin = np.array([*(low + high)[:2] / 2, low[2]])
    shapes = (body.mesh, *body.convex_pieces)
    mesh, *pieces = (shape._replace(vertices=shape.vertices - origin) for shape in shapes)
    body = replace(body, mesh=mesh, convex_pieces=pieces, center_of_mass=body.center_of_mass - origin)
    body = replace(body, scene_from_object=body.scene_from_object @ make_pose(None, origin))
    if body.coarse:
        draft.add_warnings(make_coarse_warning(name))
    return write_object(draft.folder, name, body, transform_splats(splats, make_pose(None, -origin)))


def _require_rigid(draft: Draft, name: str, verb: str) -> SceneObject:
    if (entry := draft.require_entry(name)).kind != "rigid":
        raise InputError(f"{name} has joints, so it cannot be {verb}. Change its URDF, and add it again.")
    return entry


def copy_second_scans(entry: SceneObject, sources: list[SceneObject]) -> SceneObject:
    """Record that an object holds what second scans saw of `sources`, so that a rebuild keeps it."""
    return entry.model_copy(
        update={"second_scans": [scan for source in sources for scan in source.second_scans]}
    )


def copy_contact_values(entry: SceneObject, source: SceneObject) -> SceneObject:
    return entry.model_copy(update={"friction": source.friction, "restitution": source.restitution})
