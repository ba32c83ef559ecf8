"""Add an object that the scan did not show, from a mesh, a URDF or a separate scan."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh

from cuda_kernels.illumination import Illumination
from reconstruct.assets.mesh_files import get_vertex_colors, read_link_meshes, read_meshes
from reconstruct.assets.mesh_repair import close_scan_holes, flatten_domed_base, simplify_large_model
from reconstruct.assets.mesh_splats import sample_meshes
from reconstruct.assets.urdf_import import import_urdf, scale_urdf
from reconstruct.bodies.booleans import unite_meshes
from reconstruct.bodies.convex_decomposition import decompose_convex
from reconstruct.bodies.rigid_bodies import make_rigid_body
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import invert, make_pose, transform_points
from reconstruct.runtime.config_files import resolve_config_path
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Part, SceneObject
from reconstruct.scene.mass_properties import combine_inertials, read_link_inertial, scale_mass_range
from reconstruct.scene.reader import read_convex_pieces
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.scene.triangles import Triangles, write_obj
from reconstruct.scene.urdf import Urdf, read_attribute, read_float_attribute, read_urdf
from reconstruct.scene.writer import write_object
from reconstruct.splats.illumination import get_illumination
from simbridge.editing.draft import Draft
from simbridge.editing.reshaping import FLAT_BASE_TOLERANCE_M, write_new_object
from simbridge.editing.schema import Addition
from simbridge.editing.second_scan import open_second_scan
from simbridge.editing.values import check_joint_positions, copy_object_files

SPLATS_PER_OBJECT = 12_000
SIZE_RANGE_M = (0.003, 3.0)
Z_UP_FROM_Y_UP = make_pose([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


def import_object(draft: Draft, addition: Addition, file: Path) -> SceneObject:
    """Write a new object's files, and return its entry, not yet placed. Paths are relative to `file`."""
    if addition.mesh is not None:
        path = resolve_config_path(file, addition.mesh)
        is_y_up = addition.up == "y" or (addition.up is None and path.suffix.lower() in (".glb", ".gltf"))
        transform = (Z_UP_FROM_Y_UP if is_y_up else np.eye(4)) @ np.diag([*[addition.scale or 1.0] * 3, 1])
        with report_if_slow(f"Reading {path.name}"):
            meshes = [mesh.apply_transform(transform) for mesh in read_meshes(path)]
        with report_if_slow(f"Making {addition.name} from {path.name}"):
            return _import_meshes(draft, addition.name, meshes, path)
    if addition.urdf is not None:
        tree = read_urdf(resolve_config_path(file, addition.urdf))
        with report_if_slow(f"Making {addition.name} from {tree.path.name}"):
            return _import_urdf(draft, addition, scale_urdf(tree, addition.scale) if addition.scale else tree)
    path = resolve_config_path(file, str(addition.scan))
    with open_second_scan(draft, path) as second:
        return _import_from_scene(draft, addition, second, path)


def _import_meshes(draft: Draft, name: str, meshes: list[trimesh.Trimesh], source: Path) -> SceneObject:
    _check_size(np.ptp(np.vstack([mesh.bounds for mesh in meshes]), axis=0), source)
    lowest = min(mesh.bounds[0, 2] for mesh in meshes)
    meshes = [mesh.apply_translation((0, 0, -lowest)) for mesh in meshes]
    # Sample the splats before the mesh is simplified, to keep its colors at full resolution.
    splats = sample_meshes(meshes, SPLATS_PER_OBJECT).to_splats(np.eye(4), _read_illumination(draft))
    joined = trimesh.util.append_faces([mesh.vertices for mesh in meshes], [mesh.faces for mesh in meshes])
    (mesh,) = simplify_large_model([close_scan_holes(trimesh.Trimesh(*joined))], source.name)
    if mesh.is_watertight:
        mesh.fix_normals()
    pieces = decompose_convex(flatten_domed_base(mesh), FLAT_BASE_TOLERANCE_M)
    solid = mesh if mesh.is_volume else unite_meshes([trimesh.Trimesh(*piece) for piece in pieces.hulls])
    body = replace(make_rigid_body(solid, pieces.hulls, np.eye(4)), coarse=pieces.coarse)
    return _add_visual(draft, write_new_object(draft, name, body, splats), meshes)


def _read_illumination(draft: Draft) -> Illumination:
    return get_illumination(draft.manifest, read_ply(draft.folder / draft.manifest.background.splats))


def _add_visual(draft: Draft, entry: SceneObject, meshes: list[trimesh.Trimesh]) -> SceneObject:
    """Store the meshes that cameras draw. They are in the frame in which the new `entry` has its pose."""
    meshes = simplify_large_model(meshes, f"the look of {entry.name}")
    object_from_model = invert(np.array(entry.scene_from_object))
    parts = [Triangles(mesh.vertices, mesh.faces).transform(object_from_model) for mesh in meshes]
    name = Path(entry.mesh).with_name("visual.obj").as_posix()
    write_obj(draft.folder / name, parts, [get_vertex_colors(mesh) for mesh in meshes])
    return entry.model_copy(update={"visual": name})


def _find_link_visual(entry: SceneObject, tree: Urdf, link: str) -> str | None:
    """Return the path of a link's visual mesh in the object's own copy of its URDF."""
    name = read_attribute(tree.links[link], "visual/geometry/mesh", "filename")
    return (Path(entry.urdf).parent / name).as_posix() if name else None


def _import_urdf(draft: Draft, addition: Addition, tree: Urdf) -> SceneObject:
    """Import a URDF. Without movable joints it becomes a rigid body. Otherwise it keeps its base frame."""
    joints = check_joint_positions(tree, addition.name, addition.joints)
    poses = tree.base_from_links(joints)
    visuals = {link: read_link_meshes(tree, link) for link in tree.links}
    posed = [mesh.copy().apply_transform(poses[link]) for link, meshes in visuals.items() for mesh in meshes]
    if not any(link.find("collision") is not None for link in tree.links.values()):
        raise InputError(f"No link of {tree.path} has a <collision> shape. Add one, or give its mesh.")
    _check_size(trimesh.util.concatenate(posed).extents, tree.path)
    draft.require_unused_name(addition.name)
    with tempfile.TemporaryDirectory() as scratch:
        urdf = Path(scratch, "object.urdf")
        # The warnings are about links, but must follow the object when it is renamed or dropped.
        warnings = import_urdf(tree, urdf, tree.links, household=True)
        draft.add_warnings(*(replace(warning, subject=addition.name) for warning in warnings))
        copy = read_urdf(urdf)
        pieces = []
        for link, element in copy.links.items():
            for mesh in element.findall("collision/geometry/mesh"):
                for corners in read_convex_pieces(urdf.parent / mesh.attrib["filename"]):
                    pieces.append(trimesh.convex.convex_hull(transform_points(poses[link], corners)))
        inertial = combine_inertials(
            [part.transform(poses[link]) for link in copy.links if (part := read_link_inertial(copy, link))]
        )
        hulls = [Triangles(piece.vertices, piece.faces) for piece in pieces]
        body = make_rigid_body(unite_meshes(pieces), hulls, np.eye(4))
        friction = read_float_attribute(
            tree.document, "link/contact/lateral_friction", "value", repr(body.friction), tree.path
        )
        has_masses = any(part.mass > 0 for link in tree.links if (part := read_link_inertial(tree, link)))
        mass_range = None if has_masses else scale_mass_range(body.mass_range, inertial.mass / body.mass)
        body = replace(body, friction=float(friction[0]), mass_range=mass_range, **inertial._asdict())
        dots = {link: sample_meshes(meshes, SPLATS_PER_OBJECT // 2) for link, meshes in visuals.items()}
        illumination = _read_illumination(draft)
        base, *others = (dots[link].to_splats(poses[link], illumination) for link in tree.links)
        if not tree.free_joints:
            splats = sample_meshes(posed, SPLATS_PER_OBJECT).to_splats(np.eye(4), illumination)
            return _add_visual(draft, write_new_object(draft, addition.name, body, splats), posed)
        entry = write_object(draft.folder, addition.name, body, base)
        shutil.copytree(scratch, (draft.folder / entry.urdf).parent, dirs_exist_ok=True)
    parts = []
    for number, (link, splats) in enumerate(zip(list(tree.links)[1:], others, strict=True), start=1):
        name = (Path(entry.urdf).parent / "links" / f"{number}.ply").as_posix()
        write_ply(draft.folder / name, splats)
        visual = _find_link_visual(entry, copy, link)
        parts.append(Part(link=link, object_from_part=poses[link].tolist(), splats=name, visual=visual))
    base_inertial = read_link_inertial(tree, tree.base)  # PyBullet fixes a base whose mass is 0.
    anchored = base_inertial is not None and not base_inertial.mass
    changes = {"kind": "articulated", "parts": parts, "joints": joints, "anchored": anchored}
    return entry.model_copy(update={**changes, "visual": _find_link_visual(entry, copy, tree.base)})


def _import_from_scene(draft: Draft, addition: Addition, scene: Draft, source: Path) -> SceneObject:
    """Copy an object from another scene: the named one, or by default the largest scanned one."""
    entries = {entry.name: entry for entry in scene.manifest.objects}
    if not entries:
        raise InputError(f"{source} shows no movable object. Scan it from all sides, alone on a table.")
    if addition.object is not None and addition.object not in entries:
        raise InputError(f"In {source}: {unknown_name_error('object', addition.object, entries)}")
    draft.require_unused_name(addition.name)
    entry = entries[addition.object or next(iter(entries))]
    return copy_object_files(entry, scene.folder, draft.folder, addition.name)


def _check_size(size: np.ndarray, source: Path) -> None:
    if not SIZE_RANGE_M[0] < size.max() < SIZE_RANGE_M[1]:
        raise InputError(
            f"{source} would be {size.max():.3g} m long. For a model in millimeters, give scale = 0.001."
        )
    if size.min() < 1e-4:
        raise InputError(f"{source} is flat. Give it a thickness.")
