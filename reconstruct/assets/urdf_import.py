"""Resize a URDF, and copy it into a scene in a self-contained form that PyBullet reads as intended."""

import logging
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import numpy as np
import trimesh

from reconstruct.assets.mesh_files import get_vertex_colors, read_link_meshes
from reconstruct.assets.mesh_repair import simplify_large_model, simplify_model
from reconstruct.bodies.booleans import unite_meshes
from reconstruct.bodies.convex_decomposition import decompose_convex, make_coarse_warning, make_collision_hull
from reconstruct.bodies.mass_prior import estimate_mass
from reconstruct.core.warnings import BuildWarning
from reconstruct.scene.mass_properties import Inertial, read_link_inertial
from reconstruct.scene.triangles import Triangles, write_obj
from reconstruct.scene.urdf import Urdf, add_inertial, parse_urdf, read_float_attribute, write_urdf_document

logger = logging.getLogger(__name__)

MIN_LINK_MASS_KG = 1e-6  # A link that is only a frame gets this mass. PyBullet would give it 1 kg.
ROBOT_DENSITY_KG_M3 = 500.0  # A robot link without a mass gets one from this density.
MIN_NOTABLE_MASS_KG = 0.002  # A lighter link is only a frame, and its inertia is replaced without a warning.
# No mass lies farther from the center of mass than the link's farthest corner. An inertia that needs it to
# lie this many times as far is a placeholder. The margin allows for collision shapes that omit parts.
MAX_RADIUS_RATIO = 3.0
SHAPELESS_RADIUS_M = 0.2  # A link without collision shapes is assumed to be this large.

# The attributes that hold lengths, with their defaults, by the path of their element.
LENGTH_ATTRIBUTES = {
    ".//origin": {"xyz": "0 0 0"},
    ".//geometry/mesh": {"scale": "1 1 1"},
    ".//geometry/box": {"size": "0 0 0"},
    ".//geometry/sphere": {"radius": "0"},
    ".//geometry/cylinder": {"radius": "0", "length": "0"},
    ".//geometry/capsule": {"radius": "0", "length": "0"},
    "joint[@type='prismatic']/limit": {"lower": "0", "upper": "0", "velocity": "0"},
    "joint[@type='prismatic']/mimic": {"offset": "0"},
}


def import_urdf(
    tree: Urdf,
    path: Path,
    hollow_links: Collection[str],
    household: bool = False,
    link_triangles: int | None = None,
) -> list[BuildWarning]:
    """Write a URDF to `path`, with its meshes in a folder `links` beside it, and return any warnings.

    Each shape collides as its convex hull, except that `hollow_links` get a convex decomposition. A link
    keeps its `<contact>`, and its inertia if physically possible. A missing mass is estimated: by the mass
    prior if `household` is set, and otherwise from a uniform density. With `link_triangles`, each link's
    visual meshes are decimated to about that many triangles.
    """
    (path.parent / "links").mkdir(parents=True)
    document = Element("robot", name=tree.document.get("name", "model"))
    warnings, impossible = [], []
    for number, name in enumerate(tree.links):
        link = SubElement(document, "link", name=name)
        link.extend(deepcopy(tree.links[name].findall("contact")))
        pieces, is_coarse = _make_colliders(tree, name, name in hollow_links)
        if is_coarse:
            warnings.append(make_coarse_warning(name))
        given = read_link_inertial(tree, name)
        if given is not None and _is_plausible_inertia(given, pieces):
            link.extend(deepcopy(tree.links[name].findall("inertial")))
        else:
            mass, center, inertia = _compute_mass_properties(pieces, given.mass if given else 0.0, household)
            if given is not None and given.mass > MIN_NOTABLE_MASS_KG and given.inertia.any():
                impossible.append(name)
                center = given.center_of_mass.tolist()
            add_inertial(link, mass, center, inertia)
        visuals = read_link_meshes(tree, name)
        if link_triangles is not None:
            visuals = simplify_model(visuals, link_triangles)
        _write_shapes(link, path.parent, f"links/{number}", visuals, pieces)
    if impossible:
        logger.warning(
            "In %s, the inertia of %s is impossible for the mass and size, so it is computed from the shape.",
            tree.path.name,
            ", ".join(impossible),
        )
    document.extend(_list_named_materials(tree))
    document.extend(_complete_joint(element, tree) for element in tree.document.findall("joint"))
    write_urdf_document(path, document)
    return warnings


def _list_named_materials(tree: Urdf) -> list[Element]:
    """Return the materials' names with their colors. No link uses them, but a correction may name one."""
    materials: dict[str, Element] = {}
    for source in tree.document.iter("material"):
        name, color = source.get("name"), source.find("color")
        if name and color is not None and name not in materials:
            materials[name] = Element("material", name=name)
            materials[name].append(deepcopy(color))
    return list(materials.values())


def _make_colliders(tree: Urdf, link: str, hollow: bool) -> tuple[list[Triangles], bool]:
    """Return a link's convex pieces, and whether they are a coarse fallback because CoACD failed."""
    meshes = read_link_meshes(tree, link, "collision")
    if not hollow:
        return [make_collision_hull(mesh.vertices) for mesh in meshes], False
    meshes = simplify_large_model(meshes, f"the collision shape of {link}")
    results = [decompose_convex(trimesh.Trimesh(mesh.vertices, mesh.faces)) for mesh in meshes]
    return [hull for result in results for hull in result.hulls], any(result.coarse for result in results)


def _write_shapes(
    link: Element, folder: Path, stem: str, visuals: list[trimesh.Trimesh], pieces: list[Triangles]
) -> None:
    visuals = simplify_large_model(visuals, link.attrib["name"])
    visual_shapes = [Triangles(mesh.vertices, mesh.faces) for mesh in visuals]
    visual_colors = [get_vertex_colors(mesh) for mesh in visuals]
    for role, shapes, colors in (("visual", visual_shapes, visual_colors), ("collision", pieces, None)):
        if shapes:
            file = f"{stem}_{role}.obj"
            write_obj(folder / file, shapes, colors)
            SubElement(SubElement(SubElement(link, role), "geometry"), "mesh", filename=file)


def _is_plausible_inertia(inertial: Inertial, pieces: list[Triangles]) -> bool:
    """Tell whether an inertia is physically possible for the link's mass and collision `pieces`."""
    smallest, middle, largest = np.linalg.eigvalsh(inertial.inertia)
    if inertial.mass <= 0 or smallest <= 0 or largest > smallest + middle:  # PyBullet would zero it.
        return False
    radii = [np.linalg.norm(piece.vertices - inertial.center_of_mass, axis=1).max() for piece in pieces]
    rms_radius = np.sqrt((smallest + middle + largest) / (2 * inertial.mass))
    return bool(rms_radius <= MAX_RADIUS_RATIO * max(radii, default=SHAPELESS_RADIUS_M))


def _compute_mass_properties(
    pieces: list[Triangles], mass: float, household: bool
) -> tuple[float, list[float], list[list[float]]]:
    """Return the mass, center of mass and inertia of `pieces`. If `mass` is 0, it is estimated."""
    if not pieces:
        mass = max(mass, MIN_LINK_MASS_KG)
        return mass, [0.0] * 3, (1e-6 * mass * np.eye(3)).tolist()
    solid = trimesh.Trimesh(*trimesh.util.append_faces(*zip(*pieces, strict=True)), process=False)
    if mass <= 0 and household:
        mass = estimate_mass(unite_meshes([trimesh.Trimesh(*piece) for piece in pieces])).mass
    solid.density = mass / solid.volume if mass > 0 else ROBOT_DENSITY_KG_M3
    return float(solid.mass), solid.center_mass.tolist(), solid.moment_inertia.tolist()


def _complete_joint(source: Element, tree: Urdf) -> Element:
    """Return a copy of a joint's element with an explicit axis and explicit limits."""
    element = deepcopy(source)
    joint = tree.joints[source.get("name", "")]
    if joint.kind != "fixed":
        for old in (*element.findall("limit"), *element.findall("axis")):
            element.remove(old)
        SubElement(element, "axis", xyz=" ".join(map(repr, joint.axis.tolist())))
        ends = [joint.low, joint.high]
        if joint.mimic is not None:
            # ROS ignores a mimic joint's limits, so they are often wrong. PyBullet would enforce them.
            leader = tree.joints[joint.mimic.leader]
            ends += [joint.mimic.multiplier * end + joint.mimic.offset for end in (leader.low, leader.high)]
        limit = SubElement(element, "limit", lower=repr(min(ends)), upper=repr(max(ends)))
        limit.attrib.update(effort=repr(joint.max_effort), velocity=repr(joint.max_speed))
    return element


def scale_urdf(tree: Urdf, scale: float) -> Urdf:
    """Return the URDF with every length multiplied by `scale`, inertias by `scale**2`, and masses kept."""
    document = deepcopy(tree.document)

    def multiply(element: Element, attribute: str, factor: float, default: str = "0") -> None:
        values = factor * read_float_attribute(element, ".", attribute, default, tree.path)
        element.set(attribute, " ".join(map(repr, values.tolist())))

    for path, defaults in LENGTH_ATTRIBUTES.items():
        for element in document.iterfind(path):
            for attribute, default in defaults.items():
                multiply(element, attribute, scale, default)
    for element in document.iterfind("link/inertial/inertia"):
        for attribute in list(element.attrib):
            multiply(element, attribute, scale**2)
    for element in document.iterfind("joint[@type='prismatic']/safety_controller"):
        for attribute in {"soft_lower_limit", "soft_upper_limit"} & set(element.attrib):
            multiply(element, attribute, scale)
    slides = {name for name, joint in tree.joints.items() if joint.kind == "prismatic"}
    for element in document.iterfind("joint"):
        if (mimic := element.find("mimic")) is not None:  # The multiplier may be in meters per radian.
            power = (element.get("name") in slides) - (mimic.get("joint") in slides)
            multiply(mimic, "multiplier", scale**power, "1")
    return parse_urdf(document, tree.path)
