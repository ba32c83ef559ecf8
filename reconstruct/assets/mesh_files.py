"""Read a mesh file, or the geometry of a URDF link, as meshes with vertex colors."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import trimesh

from reconstruct.assets.mesh_textures import bake_texture
from reconstruct.assets.ros_packages import WORKSPACE_PATTERNS, find_package, list_ancestors, read_search_path
from reconstruct.core.errors import InputError
from reconstruct.scene.triangles import TexturedTriangles
from reconstruct.scene.urdf import Urdf, read_attribute, read_float_attribute, read_origin

DEFAULT_MESH_COLOR = np.array([0.95, 0.95, 0.95])
MAX_TEXTURED_TRIANGLES = 80_000  # To hold the detail of its textures, a file is split into about this many.
MAX_MESH_BYTES = 500_000_000
MAX_MESH_TRIANGLES = 10_000_000
MESH_FORMATS = "OBJ, STL, PLY, GLB or DAE"
PLY_HEADER_BYTES = 10_000


def read_meshes(path: Path, default_color: np.ndarray = DEFAULT_MESH_COLOR) -> list[trimesh.Trimesh]:
    """Read the parts of an OBJ, STL, PLY, GLB or DAE file. Parts without a color get `default_color`."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a mesh as {MESH_FORMATS}.")
    _check_file_size(path)
    try:
        scene = trimesh.load_scene(path, process=False)
        parts = (scene.geometry[scene.graph[node][1]] for node in scene.graph.nodes_geometry)
        _check_triangles(path, sum(len(part.faces) for part in parts if isinstance(part, trimesh.Trimesh)))
        if path.suffix.lower() == ".dae" and scene.units:
            scene = scene.convert_units("meters")
        surfaces = [part for part in scene.dump() if isinstance(part, trimesh.Trimesh) and part.area > 0]
        area = sum(part.area for part in surfaces)
        meshes = [_bake_vertex_colors(part, default_color, part.area / area) for part in surfaces]
    except InputError:
        raise
    except Exception as error:  # trimesh raises many kinds of error for a damaged file.
        raise InputError(f"{path} cannot be read as a mesh. Save it again as {MESH_FORMATS}.") from error
    if not meshes or not all(np.isfinite(mesh.vertices).all() for mesh in meshes):
        raise InputError(f"{path} holds no triangles. Give a mesh, not a point cloud.")
    return meshes


def _check_file_size(path: Path) -> None:
    """Refuse an oversized mesh before loading it, judging by its file size and its PLY header."""
    if (size := path.stat().st_size) > MAX_MESH_BYTES:
        raise _too_large_error(path, f"is {size / 1e6:,.0f} MB", f"{MAX_MESH_BYTES / 1e6:.0f} MB")
    if path.suffix.lower() == ".ply":
        with path.open("rb") as file:
            declared = re.search(rb"element face (\d+)", file.read(PLY_HEADER_BYTES))
        _check_triangles(path, int(declared[1]) if declared else 0)


def _check_triangles(path: Path, count: int) -> None:
    if count > MAX_MESH_TRIANGLES:
        raise _too_large_error(path, f"has {count:,} triangles", f"{MAX_MESH_TRIANGLES:,}")


def _too_large_error(path: Path, size: str, limit: str) -> InputError:
    advice = "Decimate it, for example in MeshLab or Blender."
    return InputError(f"{path} {size}, and the limit for a mesh is {limit}. {advice}")


def read_link_meshes(tree: Urdf, link: str, role: str = "visual") -> list[trimesh.Trimesh]:
    """Read a link's "visual" or "collision" meshes in its frame. Without visuals, use its collisions."""
    elements = tree.links[link].findall(role) or tree.links[link].findall("collision")
    return [
        mesh.apply_transform(read_origin(element, tree.path))
        for element in elements
        for mesh in _read_geometry(tree, element)
    ]


def get_vertex_colors(mesh: trimesh.Trimesh) -> np.ndarray:
    """Return a mesh's (V, 3) vertex colors, in [0, 1]."""
    return np.asarray(getattr(mesh.visual, "vertex_colors"))[:, :3] / 255  # noqa: B009  # Not in the base type.


def _read_geometry(tree: Urdf, element: Element) -> list[trimesh.Trimesh]:
    shape, color = element.find("geometry/*"), _read_material_color(tree, element)
    kind = "nothing" if shape is None else shape.tag

    def numbers(attribute: str, default: str = "0") -> np.ndarray:
        return read_float_attribute(element, f"geometry/{kind}", attribute, default, tree.path)

    if kind == "mesh":
        name = read_attribute(element, "geometry/mesh", "filename")
        if isinstance(source := tree.meshes.get(name), TexturedTriangles):
            return [_make_colored_mesh(*bake_texture(*source, MAX_TEXTURED_TRIANGLES))]
        if source is not None:
            return [_make_colored_mesh(*source, color)]
        path = find_mesh_file(name, tree.path)
        return [mesh.apply_scale(numbers("scale", "1 1 1")) for mesh in read_meshes(path, color)]
    makers = {
        "box": lambda: trimesh.creation.box(numbers("size", "0 0 0")),
        "sphere": lambda: trimesh.creation.icosphere(2, numbers("radius")[0]),
        "cylinder": lambda: trimesh.creation.cylinder(numbers("radius")[0], numbers("length")[0]),
        "capsule": lambda: trimesh.creation.capsule(numbers("length")[0], numbers("radius")[0]),
    }
    if kind not in makers:
        raise InputError(f"{tree.path} has {kind} as a geometry. Use a mesh or one of: {', '.join(makers)}.")
    return [_bake_vertex_colors(mesh, color) for mesh in [makers[kind]()] if mesh.area > 0]


def _read_material_color(tree: Urdf, element: Element) -> np.ndarray:
    name = read_attribute(element, "material", "name")
    named = (node for node in tree.document.iter("material") if node.get("name") == name)
    for material in (*element.findall("material"), *named):
        if material.find("color") is not None:
            return read_float_attribute(material, "color", "rgba", "1 1 1 1", tree.path)[:3].clip(0, 1)
    return DEFAULT_MESH_COLOR


def find_mesh_file(name: str, urdf: Path) -> Path:
    """Find the file that a URDF's `<mesh filename>` names."""
    for path in _list_candidate_paths(Path(name.replace("\\", "/").split("://")[-1]), urdf):
        if os.access(path, os.F_OK) and path.is_file():  # `is_file` raises in an unreadable folder.
            return path
    raise InputError(
        f"{urdf} names the mesh {name}, which is not found. Put it beside the URDF, under that path, "
        "or add the folder that holds its package to ROS_PACKAGE_PATH."
    )


def _list_candidate_paths(relative: Path, urdf: Path) -> Iterator[Path]:
    """Yield the paths at which to look for a mesh, best first. `relative` may start with a ROS package."""
    ancestors, sourced = list_ancestors(urdf), read_search_path("ROS_PACKAGE_PATH")
    installed = [prefix / "share" for prefix in read_search_path("AMENT_PREFIX_PATH")]
    for root in (*ancestors, *sourced, *installed):
        yield root / relative
    for workspace in (*(folder for folder in ancestors if folder.name == "src"), *sourced):
        for pattern in WORKSPACE_PATTERNS:
            yield from (root / relative for root in sorted(workspace.glob(f"{pattern}/")))
    for root in (*ancestors, *sourced):  # A downloaded package's folder may have another name.
        yield root.joinpath(*relative.parts[1:])
    if relative.parts and (package := find_package(relative.parts[0], urdf)):
        yield package.joinpath(*relative.parts[1:])


def _bake_vertex_colors(
    mesh: trimesh.Trimesh, default_color: np.ndarray, share: float = 1.0
) -> trimesh.Trimesh:
    """Convert a texture, face colors or a material to vertex colors. `share` is of the file's whole area."""
    vertices, faces, visual = np.array(mesh.vertices), np.array(mesh.faces), mesh.visual
    material, uv = getattr(visual, "material", None), getattr(visual, "uv", None)
    image = getattr(material, "image", None) or getattr(material, "baseColorTexture", None)
    tint = getattr(material, "main_color", None)
    if image is not None and uv is not None and min(image.size) > 2:
        pixels, budget = np.asarray(image.convert("RGB")), int(share * MAX_TEXTURED_TRIANGLES)
        vertices, faces, colors = bake_texture(vertices, faces, np.asarray(uv), pixels, budget)
        if (factor := getattr(material, "baseColorFactor", None)) is not None and min(factor[:3]) < max(
            factor[:3]
        ):
            colors = (
                colors * factor[:3] / 255
            )  # Exporters write a gray factor by default, so only a tint counts.
    elif visual is not None and visual.kind in ("vertex", "face"):
        colors = get_vertex_colors(mesh)
    elif tint is not None and not np.array_equal(tint, trimesh.visual.DEFAULT_COLOR):
        colors = np.asarray(tint)[:3] / 255
    else:
        colors = default_color
    return _make_colored_mesh(vertices, faces, colors)


def _make_colored_mesh(vertices: np.ndarray, faces: np.ndarray, colors: np.ndarray) -> trimesh.Trimesh:
    levels = np.rint(255 * np.broadcast_to(colors, vertices.shape)).astype(np.uint8)
    return trimesh.Trimesh(vertices, faces, vertex_colors=levels, process=False)


def subdivide_long_edges(
    table: np.ndarray, faces: np.ndarray, longest: float
) -> tuple[np.ndarray, np.ndarray]:
    """Bisect edges until none exceeds `longest`. Each row of `table` is a vertex: xyz, then attributes."""
    while True:
        corners = table[faces, :3]
        sides = np.linalg.norm(corners - np.roll(corners, -1, axis=1), axis=2)
        long = sides.max(axis=1) > longest
        if not long.any():
            return table, faces
        order = (sides[long].argmax(axis=1)[:, None] + np.arange(3)) % 3
        a, b, c = np.take_along_axis(faces[long], order, 1).T
        middle = len(table) + np.arange(len(a))
        table = np.concatenate([table, (table[a] + table[b]) / 2])
        faces = np.vstack([faces[~long], np.column_stack([a, middle, c]), np.column_stack([middle, b, c])])
