"""Read, validate and write URDF files, and compute the forward kinematics of their links."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import make_pose
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.triangles import TexturedTriangles, Triangles

JOINT_KINDS = ("fixed", "revolute", "continuous", "prismatic")
# These limits apply where a URDF gives none, or gives 0.
DEFAULT_MAX_SPEED = 2.0  # rad/s or m/s
DEFAULT_MAX_EFFORT = 100.0  # N m or N

# An object resists rolling and spinning with a torque of this lever arm times the normal force times the
# other body's friction. A can on a table then has a rolling resistance coefficient of 0.012.
ROLLING_FRICTION_M = SPINNING_FRICTION_M = 0.0005


class Mimic(NamedTuple):
    """A joint's position as `multiplier` times the position of the joint `leader`, plus `offset`."""

    leader: str  # Chains are resolved, so the leader is never a mimic joint itself.
    multiplier: float
    offset: float


@dataclass(frozen=True, eq=False)
class Joint:
    name: str
    kind: str
    parent: str
    child: str
    parent_from_joint: np.ndarray
    axis: np.ndarray
    low: float
    high: float
    max_speed: float
    max_effort: float
    friction: float
    mimic: Mimic | None


def make_mimic_matrix(joints: Sequence[Joint], free: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and offsets that map the `free` joints' positions to the positions of `joints`."""
    rules = [joint.mimic or Mimic(joint.name, 1.0, 0.0) for joint in joints]
    gains = [[rule.multiplier * (rule.leader == name) for name in free] for rule in rules]
    return np.reshape(gains, (len(joints), len(free))), np.array([rule.offset for rule in rules])


class ForwardKinematics:
    """Forward kinematics of a tree or a chain, by Rodrigues' formula for all joints at once.

    Each of `joints` must come after the joint that moves its parent link. Fixed joints are folded into
    constant offsets, so they cost nothing in a call.
    """

    def __init__(self, base: str, joints: Sequence[Joint]) -> None:
        self.joints = [joint for joint in joints if joint.kind != "fixed"]
        # For each link, the index of the last movable joint before it (if any), and `joint_from_link`.
        self.mounts: dict[str, tuple[int | None, np.ndarray]] = {base: (None, np.eye(4))}
        self._parents: list[tuple[int, int]] = []
        offsets: list[np.ndarray] = []
        for joint in joints:
            parent, offset = self.mounts[joint.parent]
            offset = offset @ joint.parent_from_joint
            if joint.kind == "fixed":
                self.mounts[joint.child] = (parent, offset)
                continue
            index = len(offsets)
            offsets.append(offset)
            self.mounts[joint.child] = (index, np.eye(4))
            if parent is not None:
                self._parents.append((index, parent))
        self._offsets = np.reshape(offsets, (-1, 4, 4))
        self.axes = np.reshape([joint.axis for joint in self.joints], (-1, 3))
        self.is_prismatic = np.array([joint.kind == "prismatic" for joint in self.joints], bool)[:, None]
        self._cross, self._along = np.zeros((2, len(offsets), 4, 4))
        self._cross[:, :3, :3] = np.cross(np.eye(3), (self.axes * ~self.is_prismatic)[:, None])
        self._along[:, :3, 3] = self.axes * self.is_prismatic

    def base_from_joints(self, positions: np.ndarray) -> np.ndarray:
        """Return the (joints, 4, 4) pose of each movable joint's child link, given all their positions."""
        angles = positions[:, None, None]
        turns = np.sin(angles) * self._cross + (1 - np.cos(angles)) * self._cross @ self._cross
        frames = self._offsets @ (np.eye(4) + turns + angles * self._along)
        for index, parent in self._parents:
            frames[index] = frames[parent] @ frames[index]
        return np.asarray(frames)


@dataclass(frozen=True, eq=False)
class Urdf:
    """A parsed and validated URDF file."""

    path: Path
    document: Element
    links: dict[str, Element]  # The base is first, and each comes after its parent.
    joints: dict[str, Joint]  # They are in the order of their child links.
    # The meshes that are in memory instead of in files, by their `filename`.
    meshes: Mapping[str, Triangles | TexturedTriangles] = field(default_factory=dict)
    home: Mapping[str, float] | None = None  # The joint positions of an MJCF file's keyframe `home`.

    @property
    def base(self) -> str:
        return next(iter(self.links))

    @property
    def base_links(self) -> list[str]:
        """The base, and the links that are fixed to it."""
        return [link for link in self.links if all(joint.kind == "fixed" for joint in self.chain_to(link))]

    @property
    def free_joints(self) -> list[str]:
        """The names of the movable joints that mimic no other."""
        return [name for name, joint in self.joints.items() if joint.kind != "fixed" and joint.mimic is None]

    def complete_positions(self, given: Mapping[str, float]) -> dict[str, float]:
        """Return all movable joints' positions. Free joints default to 0, clipped to their limits."""
        free = {
            name: given.get(name, min(max(0.0, self.joints[name].low), self.joints[name].high))
            for name in self.free_joints
        }
        mimics = {name: joint.mimic for name, joint in self.joints.items() if joint.mimic}
        return free | {name: gain * free[leader] + offset for name, (leader, gain, offset) in mimics.items()}

    def base_from_links(self, given: Mapping[str, float]) -> dict[str, np.ndarray]:
        """Return each link's pose in the base's frame, given the positions of any of the free joints."""
        kinematics, positions = self._kinematics, self.complete_positions(given)
        frames = kinematics.base_from_joints(np.array([positions[joint.name] for joint in kinematics.joints]))
        return {
            link: offset.copy() if index is None else frames[index] @ offset
            for link, (index, offset) in kinematics.mounts.items()
        }

    @cached_property
    def _kinematics(self) -> ForwardKinematics:
        return ForwardKinematics(self.base, list(self.joints.values()))

    def chain_to(self, link: str) -> list[Joint]:
        """Return the joints from the base to `link`, in that order."""
        if link not in self.links:
            raise unknown_name_error(f"link of {self.path.name}", link, self.links)
        by_child = {joint.child: joint for joint in self.joints.values()}
        chain: list[Joint] = []
        while link in by_child:
            chain.insert(0, by_child[link])
            link = chain[0].parent
        return chain


def read_urdf(path: Path) -> Urdf:
    try:
        document = ElementTree.parse(path).getroot()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a URDF file.") from error
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML ({error}). Give a URDF file.") from error
    return parse_urdf(document, path)


def parse_urdf(document: Element, path: Path) -> Urdf:
    """Parse and validate a `<robot>` element. `path` locates its meshes, and names it in errors."""
    if any("xacro" in element.tag for element in document.iter()):
        raise InputError(f"{path} is a xacro file. Expand it to a URDF with `xacro` first.")
    links = {link.get("name", ""): link for link in document.findall("link")}
    elements = {element.get("name", ""): element for element in document.findall("joint")}
    joints = [_parse_joint(name, elements, path) for name in elements]
    order = [name for name in links if name not in {joint.child for joint in joints}][:1]
    ordered = {}
    for link in order:  # This is a breadth-first search, so the list grows.
        for joint in (joint for joint in joints if joint.parent == link and joint.child not in order):
            ordered[joint.name] = joint
            order.append(joint.child)
    if not links or set(order) != set(links) or len(ordered) != len(document.findall("joint")):
        raise InputError(f"The links and joints of {path} do not form one tree. Check their names.")
    return Urdf(path, document, {name: links[name] for name in order}, ordered)


def read_float_attribute(
    element: Element, child: str, attribute: str, default: str, path: Path
) -> np.ndarray:
    """Parse an attribute of a child element as floats. It must hold as many numbers as `default` does."""
    text = read_attribute(element, child, attribute, default)
    try:
        return np.asarray_chkfinite(text.split(), float).reshape(len(default.split()))
    except ValueError as error:
        advice = f'Write numbers, as in "{default}".'
        raise InputError(f'{path} has <{child} {attribute}="{text}">. {advice}') from error


def read_attribute(element: Element, child: str, attribute: str, default: str = "") -> str:
    node = element.find(child)
    return default if node is None else node.get(attribute, default)


def read_origin(element: Element, path: Path) -> np.ndarray:
    """Return the 4x4 pose in an element's `<origin>`, or the identity if it has none."""
    xyz, rpy = (read_float_attribute(element, "origin", name, "0 0 0", path) for name in ("xyz", "rpy"))
    return make_pose(Rotation.from_euler("xyz", rpy).as_matrix(), xyz)


def _parse_joint(name: str, elements: dict[str, Element], path: Path) -> Joint:
    element = elements[name]

    def number(child: str, attribute: str, default: float = 0.0) -> float:
        return float(read_float_attribute(element, child, attribute, repr(default), path)[0])

    kind = element.get("type")
    axis = read_float_attribute(element, "axis", "xyz", "1 0 0", path)
    if kind not in JOINT_KINDS or (kind != "fixed" and not axis.any()):
        raise InputError(
            f"The joint {name} in {path} is {kind}. It needs an axis and one of: {', '.join(JOINT_KINDS)}."
        )
    # The soft limits, where a URDF has them, are those that the real controller allows.
    low = number("safety_controller", "soft_lower_limit", number("limit", "lower"))
    high = number("safety_controller", "soft_upper_limit", number("limit", "upper"))
    if kind == "continuous":
        low, high = -2 * np.pi, 2 * np.pi
    if kind != "fixed" and low >= high:
        raise InputError(
            f"The joint {name} in {path} has no range. Give it limits, or make it fixed or continuous."
        )
    return Joint(
        name,
        kind,
        read_attribute(element, "parent", "link"),
        read_attribute(element, "child", "link"),
        read_origin(element, path),
        axis / (np.linalg.norm(axis) or 1),
        low,
        high,
        number("limit", "velocity") or DEFAULT_MAX_SPEED,
        number("limit", "effort") or DEFAULT_MAX_EFFORT,
        number("dynamics", "friction"),
        None if kind == "fixed" else _parse_mimic(name, elements, path),
    )


def _parse_mimic(name: str, elements: dict[str, Element], path: Path) -> Mimic | None:
    """Follow a chain of `<mimic>` elements to its free joint. Return None if the joint mimics none."""
    mimic = Mimic(name, 1.0, 0.0)
    for _ in elements:
        element = elements[mimic.leader]
        if not (leader := read_attribute(element, "mimic", "joint")):
            return None if mimic.leader == name else mimic
        if leader not in elements or elements[leader].get("type") == "fixed":
            break
        gain = float(read_float_attribute(element, "mimic", "multiplier", "1", path)[0])
        offset = float(read_float_attribute(element, "mimic", "offset", "0", path)[0])
        mimic = Mimic(leader, mimic.multiplier * gain, mimic.multiplier * offset + mimic.offset)
    raise InputError(f"The joint {name} in {path} mimics no free joint. Check its <mimic>.")


def write_urdf(path: Path, entry: SceneObject) -> None:
    """Write the URDF of a rigid object, with the physical values of its manifest entry."""
    robot = Element("robot", name=entry.name)
    link = SubElement(robot, "link", name="body")
    contact = SubElement(link, "contact")
    SubElement(contact, "lateral_friction", value=repr(entry.friction.value))
    SubElement(contact, "rolling_friction", value=repr(ROLLING_FRICTION_M))
    SubElement(contact, "spinning_friction", value=repr(SPINNING_FRICTION_M))
    SubElement(contact, "restitution", value=repr(entry.restitution.value))
    if entry.friction_anchor:
        SubElement(contact, "friction_anchor")
    add_inertial(link, entry.mass.value, entry.center_of_mass.value, entry.inertia.value)
    for role, mesh in (("visual", entry.mesh), ("collision", entry.collision)):
        geometry = SubElement(SubElement(link, role), "geometry")
        SubElement(geometry, "mesh", filename=Path(mesh).name)
    write_urdf_document(path, robot)


def write_urdf_document(path: Path, document: Element) -> None:
    """Write a `<robot>` element as an indented URDF file."""
    ElementTree.indent(document)
    ElementTree.ElementTree(document).write(path, encoding="utf-8", xml_declaration=True)


def add_inertial(link: Element, mass: float, center: list[float], inertia: list[list[float]]) -> None:
    """Add an `<inertial>` to a link. The 3x3 `inertia` is about `center`, in the link's axes."""
    inertial = SubElement(link, "inertial")
    SubElement(inertial, "origin", xyz=" ".join(map(repr, center)), rpy="0 0 0")
    SubElement(inertial, "mass", value=repr(mass))
    moments = {f"i{'xyz'[i]}{'xyz'[j]}": repr(inertia[i][j]) for i in range(3) for j in range(i, 3)}
    SubElement(inertial, "inertia", moments)
