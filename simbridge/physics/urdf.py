"""What PyBullet does not tell of a URDF until it is loaded: the arm's joints and the links' meshes."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.transforms import rigid


@dataclass(frozen=True)
class Joint:
    """A revolute joint of the arm."""

    name: str
    previous_from_joint: np.ndarray  # From the previous moving link, through any fixed joints.
    axis: np.ndarray
    low: float
    high: float
    max_speed: float
    max_torque: float


@dataclass(frozen=True)
class Visual:
    link: str
    mesh: Path
    link_from_mesh: np.ndarray


def read_chain(path: Path, tool_link: str) -> tuple[list[Joint], np.ndarray]:
    """The moving joints from the base to `tool_link`, and the tool's pose on the last moving link."""
    by_child = {_field(joint, "child", "link"): joint for joint in ElementTree.parse(path).findall("joint")}
    elements: list[ElementTree.Element] = []
    link = tool_link
    while link in by_child:
        elements.insert(0, by_child[link])
        link = _field(by_child[link], "parent", "link")
    joints, offset = [], np.eye(4)
    for element in elements:
        offset = offset @ _origin(element)
        if element.get("type") == "fixed":
            continue
        # The soft limits, where a URDF has them, are those that the real controller allows.
        low, high = (
            float(_field(element, "safety_controller", f"soft_{end}_limit", _field(element, "limit", end)))
            for end in ("lower", "upper")
        )
        speed, torque = (float(_field(element, "limit", name)) for name in ("velocity", "effort"))
        axis = np.array(_field(element, "axis", "xyz", "1 0 0").split(), dtype=float)
        joints.append(Joint(element.attrib["name"], offset, axis, low, high, speed, torque))
        offset = np.eye(4)
    return joints, offset


def read_visuals(path: Path) -> list[Visual]:
    return [
        Visual(
            link.attrib["name"],
            path.parent / _field(visual, "geometry/mesh", "filename").removeprefix("package://"),
            _origin(visual),
        )
        for link in ElementTree.parse(path).findall("link")
        for visual in link.findall("visual")
    ]


def _field(element: ElementTree.Element, child: str, attribute: str, default: str = "") -> str:
    found = element.find(child)
    return default if found is None else found.get(attribute, default)


def _origin(element: ElementTree.Element) -> np.ndarray:
    xyz, rpy = (np.array(_field(element, "origin", name, "0 0 0").split(), float) for name in ("xyz", "rpy"))
    return rigid(Rotation.from_euler("xyz", rpy).as_matrix(), xyz)
