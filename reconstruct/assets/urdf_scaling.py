"""Resize a URDF."""

from copy import deepcopy
from xml.etree.ElementTree import Element

from reconstruct.scene.urdf import Tree, numbers_of, parse_urdf

# The attributes that hold lengths, with their defaults, by the path of their element.
LENGTHS = {
    ".//origin": {"xyz": "0 0 0"},
    ".//geometry/mesh": {"scale": "1 1 1"},
    ".//geometry/box": {"size": "0 0 0"},
    ".//geometry/sphere": {"radius": "0"},
    ".//geometry/cylinder": {"radius": "0", "length": "0"},
    ".//geometry/capsule": {"radius": "0", "length": "0"},
    "joint[@type='prismatic']/limit": {"lower": "0", "upper": "0", "velocity": "0"},
    "joint[@type='prismatic']/mimic": {"offset": "0"},
}


def scale_urdf(tree: Tree, scale: float) -> Tree:
    """Multiply every length by `scale`. Masses stay as they are, so inertias follow its square."""
    document = deepcopy(tree.document)

    def multiply(element: Element, attribute: str, factor: float, default: str = "0") -> None:
        values = factor * numbers_of(element, ".", attribute, default, tree.path)
        element.set(attribute, " ".join(map(repr, values.tolist())))

    for path, defaults in LENGTHS.items():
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
        if (mimic := element.find("mimic")) is not None:  # Its multiplier may be in meters per radian.
            power = (element.get("name") in slides) - (mimic.get("joint") in slides)
            multiply(mimic, "multiplier", scale**power, "1")
    return parse_urdf(document, tree.path)
