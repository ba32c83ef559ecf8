"""Merge objects, or split one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.assets.mesh_splats import sample_meshes
from reconstruct.bodies.booleans import split_mesh, unite_meshes
from reconstruct.bodies.convex_decomposition import decompose_convex, make_coarse_warning, make_collision_hull
from reconstruct.bodies.mass_prior import MassEstimate
from reconstruct.bodies.rigid_bodies import make_rigid_body
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, transform_points
from reconstruct.scene.manifest import SceneObject, Source
from reconstruct.scene.mass_properties import (
    combine_inertials,
    get_object_inertial,
    scale_mass_range,
    sum_mass_ranges,
)
from reconstruct.scene.reader import read_convex_pieces, read_triangles
from reconstruct.scene.splat_operations import (
    interpolate_colors,
    make_disc_splats,
    select_splats,
    transform_splats,
)
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.writer import RigidBody, write_object
from simbridge.editing.draft import Draft
from simbridge.editing.schema import Merge, Split

FLAT_BASE_TOLERANCE_M = 0.0015
MIN_PART_THICKNESS_M = 0.002
CUT_FACE_SAMPLES = 8000  # Over a whole half.


def merge_objects(draft: Draft, order: Merge) -> None:
    # What an earlier form of the same merge took is in its result.
    wanted = (order.name if draft.was_removed(name) else name for name in order.objects)
    names = list(dict.fromkeys(map(draft.resolve_name, wanted)))
    entries, fixed = (
        [_require_rigid(draft, name, "merged") for name in names],
        any(map(draft.is_fixed, names)),
    )
    if len(entries) < 2:
        raise InputError(f"{' and '.join(order.objects)} are one object already. Name two or more.")
    frame = np.array(min(entries, key=lambda entry: entry.scene_from_object[2][3]).scene_from_object)
    poses = [invert(frame) @ np.array(entry.scene_from_object) for entry in entries]
    meshes, pieces, splats = [], [], []
    for entry, pose in zip(entries, poses, strict=True):
        meshes.append(trimesh.Trimesh(*read_triangles(draft.folder / entry.mesh)).apply_transform(pose))
        pieces += [
            make_collision_hull(transform_points(pose, each))
            for each in read_convex_pieces(draft.folder / entry.collision)
        ]
        splats.append(transform_splats(read_ply(draft.folder / entry.splats), pose))
    inertial = combine_inertials(
        [get_object_inertial(entry).transform(pose) for entry, pose in zip(entries, poses, strict=True)]
    )
    estimate = MassEstimate(inertial.mass, sum_mass_ranges([entry.mass for entry in entries]))
    body = replace(make_rigid_body(unite_meshes(meshes), pieces, frame, estimate), **inertial._asdict())
    for name in names:
        draft.remove(name)
    entry = write_new_object(
        draft, order.name, replace(body, unseen=_find_least_observed(entries).unseen), concatenate(splats)
    )
    source: Source = "measured" if all(each.mass.source == "measured" for each in entries) else "assumed"
    kept = {"friction": entries[0].friction, "restitution": entries[0].restitution}
    draft.put(
        entry.model_copy(update=kept | {"mass": entry.mass.model_copy(update={"source": source})}),
        fixed=fixed,
    )


def split_object(draft: Draft, order: Split) -> None:
    entry, axis = _require_rigid(draft, draft.resolve_name(order.object), "split"), "xyz".index(order.axis)
    if set(order.names) <= set(draft.entries):
        raise InputError(f"{' and '.join(order.names)} exist already. To cut elsewhere, merge them first.")
    fixed = draft.is_fixed(entry.name)
    whole, splats = (
        trimesh.Trimesh(*read_triangles(draft.folder / entry.mesh)),
        read_ply(draft.folder / entry.splats),
    )
    low, high = whole.bounds[:, axis]
    at = (low + high) / 2 if order.at is None else order.at
    if not low + MIN_PART_THICKNESS_M < at < high - MIN_PART_THICKNESS_M:
        raise InputError(
            f"{entry.name} spans {low:.3f} to {high:.3f} m along {order.axis}. Give `at` within that."
        )
    draft.remove(entry.name)
    beyond = splats.means.numpy()[:, axis] > at
    for name, mesh, own in zip(order.names, split_mesh(whole, axis, at), (~beyond, beyond), strict=True):
        part = _add_cut_face(select_splats(splats, own), mesh, axis, at)
        floor = make_pose(None, (0, 0, mesh.bounds[0, 2]))
        pieces = decompose_convex(mesh.apply_transform(invert(floor)), FLAT_BASE_TOLERANCE_M)
        share = float(mesh.volume / whole.volume)
        estimate = MassEstimate(share * entry.mass.value, scale_mass_range(entry.mass.range, share))
        body = make_rigid_body(mesh, pieces.hulls, entry.scene_from_object @ floor, estimate)
        made = write_new_object(
            draft,
            name,
            replace(body, coarse=pieces.coarse, unseen=entry.unseen),
            transform_splats(part, invert(floor)),
        )
        draft.put(
            made.model_copy(update={"friction": entry.friction, "restitution": entry.restitution}),
            fixed=fixed,
        )


def write_new_object(draft: Draft, name: str, body: RigidBody, splats: Gaussians) -> SceneObject:
    """Write a new object's files, with its origin moved to the middle of its underside."""
    draft.require_unused_name(name)
    low, high = body.mesh.vertices.min(axis=0), body.mesh.vertices.max(axis=0)
    origin = np.array([*(low + high)[:2] / 2, low[2]])
    mesh, *pieces = (
        each._replace(vertices=each.vertices - origin) for each in (body.mesh, *body.convex_pieces)
    )
    body = replace(
        body,
        scene_from_object=body.scene_from_object @ make_pose(None, origin),
        mesh=mesh,
        convex_pieces=pieces,
        center_of_mass=body.center_of_mass - origin,
    )
    draft.add_warnings(*[make_coarse_warning(name)] * body.coarse)
    return write_object(draft.folder, name, body, transform_splats(splats, make_pose(None, -origin)))


def _require_rigid(draft: Draft, name: str, done: str) -> SceneObject:
    if (entry := draft.require_entry(name)).kind != "rigid":
        raise InputError(f"{name} has joints, so it cannot be {done}. Change its URDF, and add it again.")
    return entry


def _find_least_observed(entries: Sequence[SceneObject]) -> SceneObject:
    return max(entries, key=lambda entry: -1 if entry.unseen is None else entry.unseen.share)


def _add_cut_face(splats: Gaussians, mesh: trimesh.Trimesh, axis: int, at: float) -> Gaussians:
    points, normals, _, spacing = sample_meshes([mesh], CUT_FACE_SAMPLES)
    cut = np.abs(points[:, axis] - at) < 1e-5
    return concatenate(
        [
            splats,
            make_disc_splats(
                points[cut], normals[cut], interpolate_colors(splats, points[cut]), 0.65 * spacing
            ),
        ]
    )
