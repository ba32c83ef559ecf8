"""Read a mesh file, or the shapes of a URDF's link, as meshes with a colour at each vertex."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import trimesh

from reconstruct.errors import InputError
from reconstruct.scene.urdf import Tree, numbers_of, origin_of, text_of

PLAIN = np.array([0.95, 0.95, 0.95])
TEXTURE_EDGES = 60  # Along its diagonal, a textured mesh is cut into so many before its colours are read.
PACKAGE_LEVELS = 4  # Folders above the URDF in which its package is looked for.


def read_meshes(path: Path, plain: np.ndarray = PLAIN) -> list[trimesh.Trimesh]:
    """Those that have no colour of their own get the `plain` one."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a mesh as OBJ, STL, PLY, GLB or DAE.")
    try:
        scene = trimesh.load_scene(path, process=False)
        if path.suffix.lower() == ".dae" and scene.units:
            scene = scene.convert_units("meters")
        meshes = [
            _colored(each, plain)
            for each in scene.dump()
            if isinstance(each, trimesh.Trimesh) and each.area > 0
        ]
    except Exception as error:  # Loaders meet damage with errors of every kind.
        raise InputError(
            f"{path} cannot be read as a mesh. Save it again as OBJ, STL, PLY, GLB or DAE."
        ) from error
    if not meshes or not all(np.isfinite(mesh.vertices).all() for mesh in meshes):
        raise InputError(f"{path} holds no triangles. Give a mesh, not a point cloud.")
    return meshes


def link_meshes(tree: Tree, link: str, role: str = "visual") -> list[trimesh.Trimesh]:
    """In the link's frame. `role` is "visual" or "collision". A link with no look shows what collides."""
    elements = tree.links[link].findall(role) or tree.links[link].findall("collision")
    return [
        mesh.apply_transform(origin_of(element, tree.path))
        for element in elements
        for mesh in _geometry(tree, element)
    ]


def colors_on(mesh: trimesh.Trimesh) -> np.ndarray:
    """(V, 3), from 0 to 1."""
    return np.asarray(getattr(mesh.visual, "vertex_colors"))[:, :3] / 255  # noqa: B009  # Only this kind has it.


def _geometry(tree: Tree, element: Element) -> list[trimesh.Trimesh]:
    shape, color = element.find("geometry/*"), _material(tree, element)
    kind = "nothing" if shape is None else shape.tag

    def numbers(attribute: str, default: str = "0") -> np.ndarray:
        return numbers_of(element, f"geometry/{kind}", attribute, default, tree.path)

    if kind == "mesh":
        path = mesh_path(text_of(element, "geometry/mesh", "filename"), tree.path)
        return [mesh.apply_scale(numbers("scale", "1 1 1")) for mesh in read_meshes(path, color)]
    makers = {
        "box": lambda: trimesh.creation.box(numbers("size", "0 0 0")),
        "sphere": lambda: trimesh.creation.icosphere(2, numbers("radius")[0]),
        "cylinder": lambda: trimesh.creation.cylinder(numbers("radius")[0], numbers("length")[0]),
        "capsule": lambda: trimesh.creation.capsule(numbers("length")[0], numbers("radius")[0]),
    }
    if kind not in makers:
        raise InputError(f"{tree.path} has {kind} as a geometry. Use a mesh or one of: {', '.join(makers)}.")
    return [_colored(mesh, color) for mesh in [makers[kind]()] if mesh.area > 0]


def _material(tree: Tree, element: Element) -> np.ndarray:
    name = text_of(element, "material", "name")
    named = (each for each in tree.document.iter("material") if each.get("name") == name)
    for material in (*element.findall("material"), *named):
        if material.find("color") is not None:
            return numbers_of(material, "color", "rgba", "1 1 1 1", tree.path)[:3].clip(0, 1)
    return PLAIN


def mesh_path(name: str, urdf: Path) -> Path:
    """A ROS package is looked for around the URDF and on ROS_PACKAGE_PATH, whatever its folder's name."""
    relative = Path(name.replace("\\", "/").split("://")[-1])
    homes = [
        *urdf.absolute().parents[:PACKAGE_LEVELS],
        *map(Path, filter(None, os.environ.get("ROS_PACKAGE_PATH", "").split(os.pathsep))),
    ]
    for place in (home / tail for tail in (relative, Path(*relative.parts[1:])) for home in homes):
        if place.is_file():
            return place
    raise InputError(
        f"{urdf} names the mesh {name}, which is not found. Put it beside the URDF, under that path."
    )


def _colored(mesh: trimesh.Trimesh, plain: np.ndarray) -> trimesh.Trimesh:
    vertices, faces, visual = np.array(mesh.vertices), np.array(mesh.faces), mesh.visual
    material, uv = getattr(visual, "material", None), getattr(visual, "uv", None)
    image = getattr(material, "image", None) or getattr(material, "baseColorTexture", None)
    tint = getattr(material, "main_color", None)
    if image is not None and uv is not None and min(image.size) > 2:
        table = np.hstack([vertices, uv])
        table, faces = subdivided(table, faces, mesh.scale / TEXTURE_EDGES)
        vertices, colors = table[:, :3], trimesh.visual.color.uv_to_color(table[:, 3:], image)[:, :3] / 255
    elif visual is not None and visual.kind in ("vertex", "face"):
        colors = colors_on(mesh)
    elif tint is not None and not np.array_equal(tint, trimesh.visual.DEFAULT_COLOR):
        colors = np.asarray(tint)[:3] / 255
    else:
        colors = plain
    levels = np.rint(255 * np.broadcast_to(colors, vertices.shape)).astype(np.uint8)
    return trimesh.Trimesh(vertices, faces, vertex_colors=levels, process=False)


def subdivided(table: np.ndarray, faces: np.ndarray, longest: float) -> tuple[np.ndarray, np.ndarray]:
    """Halve the longest side of each face until none is over `longest`. Rows begin with x, y and z."""
    while True:
        corners = table[faces, :3]
        sides = np.linalg.norm(corners - np.roll(corners, -1, axis=1), axis=2)
        long = sides.max(axis=1) > longest
        if not long.any():
            return table, faces
        a, b, c = np.take_along_axis(
            faces[long], (sides[long].argmax(axis=1)[:, None] + np.arange(3)) % 3, 1
        ).T
        middle = len(table) + np.arange(len(a))
        table = np.concatenate([table, (table[a] + table[b]) / 2])
        faces = np.concatenate(
            [faces[~long], np.column_stack([a, middle, c]), np.column_stack([middle, b, c])]
        )
