"""Objects that the scene's scan did not show: from a mesh, a URDF or a scan of their own."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh

from reconstruct.assets.mesh_files import read_link_meshes, read_meshes
from reconstruct.assets.mesh_repair import close_scan_holes, simplify_large_model
from reconstruct.assets.mesh_splats import sample_meshes
from reconstruct.assets.urdf_import import import_urdf, scale_urdf
from reconstruct.bodies.booleans import unite_meshes
from reconstruct.bodies.convex_decomposition import decompose_convex
from reconstruct.bodies.rigid_bodies import make_rigid_body
from reconstruct.building.build import build
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import make_pose, transform_points
from reconstruct.runtime.config_files import resolve_config_path
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Part, SceneObject
from reconstruct.scene.mass_properties import combine_inertials, read_link_inertial, scale_mass_range
from reconstruct.scene.reader import MANIFEST_NAME, read_convex_pieces, read_manifest
from reconstruct.scene.splat_ply import write_ply
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.urdf import Urdf, read_float_attribute, read_urdf
from reconstruct.scene.writer import write_object
from simbridge.editing.draft import Draft
from simbridge.editing.reshaping import FLAT_BASE_TOLERANCE_M, write_new_object
from simbridge.editing.schema import Addition
from simbridge.editing.values import check_joint_positions, copy_object_files

SPLATS_PER_OBJECT = 12_000
SIZE_RANGE_M = (0.003, 3.0)
Z_UP_FROM_Y_UP = make_pose([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


def import_object(draft: Draft, order: Addition, file: Path) -> SceneObject:
    """Write its files, and return its entry, which is yet to be placed. Paths are relative to `file`."""
    if order.mesh is not None:
        path = resolve_config_path(file, order.mesh)
        lying = order.up == "y" or (order.up is None and path.suffix.lower() in (".glb", ".gltf"))
        turn = (Z_UP_FROM_Y_UP if lying else np.eye(4)) @ np.diag([*[order.scale or 1.0] * 3, 1])
        with report_if_slow(f"Reading {path.name}"):
            meshes = [mesh.apply_transform(turn) for mesh in read_meshes(path)]
        with report_if_slow(f"Making {order.name} from {path.name}"):
            return _import_meshes(draft, order.name, meshes, path)
    if order.urdf is not None:
        tree = read_urdf(resolve_config_path(file, order.urdf))
        with report_if_slow(f"Making {order.name} from {tree.path.name}"):
            return _import_urdf(draft, order, scale_urdf(tree, order.scale) if order.scale else tree)
    path = resolve_config_path(file, str(order.scan))
    if (path / MANIFEST_NAME).is_file():
        return _import_from_scene(draft, order, path, path)
    with tempfile.TemporaryDirectory() as folder:
        return _import_from_scene(
            draft, order, build(path, Path(folder, "scene"), draft.manifest.built_from.quality), path
        )


def _import_meshes(draft: Draft, name: str, meshes: list[trimesh.Trimesh], source: Path) -> SceneObject:
    _check_size(np.ptp(np.vstack([mesh.bounds for mesh in meshes]), axis=0), source)
    lowest = min(mesh.bounds[0, 2] for mesh in meshes)
    meshes = [mesh.apply_translation((0, 0, -lowest)) for mesh in meshes]
    splats = sample_meshes(meshes, SPLATS_PER_OBJECT).to_splats(
        np.eye(4), draft.manifest.light
    )  # With the colours in full.
    mesh = trimesh.Trimesh(
        *trimesh.util.append_faces([m.vertices for m in meshes], [m.faces for m in meshes])
    )
    (mesh,) = simplify_large_model([close_scan_holes(mesh)], source.name)
    if mesh.is_watertight:
        mesh.fix_normals()
    pieces = decompose_convex(mesh, FLAT_BASE_TOLERANCE_M)
    solid = mesh if mesh.is_volume else unite_meshes([trimesh.Trimesh(*piece) for piece in pieces.hulls])
    body = replace(make_rigid_body(solid, pieces.hulls, np.eye(4)), coarse=pieces.coarse)
    return write_new_object(draft, name, body, splats)


def _import_urdf(draft: Draft, order: Addition, tree: Urdf) -> SceneObject:
    """Its frame stays that of its base link. Without joints that move, it is one rigid body all the same."""
    joints = check_joint_positions(tree, order.name, order.joints)
    poses, looks = tree.base_from_links(joints), {link: read_link_meshes(tree, link) for link in tree.links}
    posed = [mesh.copy().apply_transform(poses[link]) for link, meshes in looks.items() for mesh in meshes]
    if not any(link.find("collision") is not None for link in tree.links.values()):
        raise InputError(f"No link of {tree.path} has a <collision> shape. Add one, or give its mesh.")
    _check_size(trimesh.util.concatenate(posed).extents, tree.path)
    draft.require_unused_name(order.name)
    with tempfile.TemporaryDirectory() as scratch:
        urdf = Path(scratch, "object.urdf")
        draft.add_warnings(*import_urdf(tree, urdf, tree.links, household=True))
        copy, pieces = read_urdf(urdf), []
        for link, element in copy.links.items():
            for mesh in element.findall("collision/geometry/mesh"):
                corners = read_convex_pieces(urdf.parent / mesh.attrib["filename"])
                pieces += [
                    trimesh.convex.convex_hull(transform_points(poses[link], each)) for each in corners
                ]
        inertial = combine_inertials(
            [own.transform(poses[link]) for link in copy.links if (own := read_link_inertial(copy, link))]
        )
        body = make_rigid_body(
            unite_meshes(pieces), [Triangles(piece.vertices, piece.faces) for piece in pieces], np.eye(4)
        )
        friction = read_float_attribute(
            tree.document, "link/contact/lateral_friction", "value", repr(body.friction), tree.path
        )
        has_masses = any(own.mass > 0 for link in tree.links if (own := read_link_inertial(tree, link)))
        mass_range = None if has_masses else scale_mass_range(body.mass_range, inertial.mass / body.mass)
        body = replace(body, friction=float(friction[0]), mass_range=mass_range, **inertial._asdict())
        dots = {link: sample_meshes(meshes, SPLATS_PER_OBJECT // 2) for link, meshes in looks.items()}
        base, *others = (dots[link].to_splats(poses[link], draft.manifest.light) for link in tree.links)
        if not tree.free_joints:
            return write_new_object(
                draft,
                order.name,
                body,
                sample_meshes(posed, SPLATS_PER_OBJECT).to_splats(np.eye(4), draft.manifest.light),
            )
        entry = write_object(draft.folder, order.name, body, base)
        home = (draft.folder / entry.urdf).parent
        shutil.copytree(scratch, home, dirs_exist_ok=True)
    parts = []
    for number, (link, splats) in enumerate(zip(list(tree.links)[1:], others, strict=True), start=1):
        write_ply(path := home / "links" / f"{number}.ply", splats)
        name = path.relative_to(draft.folder).as_posix()
        parts.append(Part(link=link, object_from_part=poses[link].tolist(), splats=name))
    given = read_link_inertial(tree, tree.base)  # PyBullet fastens a base whose mass is 0.
    changes = {
        "kind": "articulated",
        "parts": parts,
        "joints": joints,
        "anchored": given is not None and not given.mass,
    }
    return entry.model_copy(update=changes)


def _import_from_scene(draft: Draft, order: Addition, scene: Path, source: Path) -> SceneObject:
    """By default its first object, which is the largest that was scanned."""
    entries = {entry.name: entry for entry in read_manifest(scene).objects}
    if not entries:
        raise InputError(f"{source} shows no movable object. Scan it from all sides, alone on a table.")
    if order.object is not None and order.object not in entries:
        raise InputError(f"In {source}: {unknown_name_error('object', order.object, entries)}")
    draft.require_unused_name(order.name)
    return copy_object_files(entries[order.object or next(iter(entries))], scene, draft.folder, order.name)


def _check_size(size: np.ndarray, source: Path) -> None:
    if not SIZE_RANGE_M[0] < size.max() < SIZE_RANGE_M[1]:
        raise InputError(
            f"{source} would be {size.max():.3g} m long. For a model in millimetres, give scale = 0.001."
        )
    if size.min() < 1e-4:
        raise InputError(f"{source} is flat. Give it a thickness.")
