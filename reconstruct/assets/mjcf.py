"""Convert the robot in an MJCF file to a URDF, from the model that MuJoCo compiles."""

import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement

import mujoco
import numpy as np
import trimesh
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from reconstruct.assets.mjcf_couplings import Rule, find_joint_rules, list_actuated_joints, name_joint
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.triangles import TexturedTriangles, Triangles
from reconstruct.scene.urdf import Urdf, add_inertial, parse_urdf

logger = logging.getLogger(__name__)

BASE_LINK = "world"  # MuJoCo reserves this name, so no body has it.
HOME_KEYFRAME = "home"
VISIBLE_GROUPS = 3  # MuJoCo shows the geoms of groups 0 to 2.
DEFAULT_GEOM_RGBA = (0.5, 0.5, 0.5, 1.0)  # Any other color overrides the geom's material.
MAX_LINKS = 128  # This is PyBullet's limit.
FULL_TURN_RAD = 2 * np.pi
MIN_SIDEWAYS_REACH_M = 0.1

JointType, GeomType = mujoco.mjtJoint, mujoco.mjtGeom


@contextmanager
def _log_mujoco_warnings() -> Iterator[None]:
    """Send MuJoCo's warnings to the debug log. It would write MUJOCO_LOG.TXT in the current folder."""
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(logger.debug)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        mujoco.set_mju_user_warning(previous)


@_log_mujoco_warnings()
def read_mjcf(path: Path, body: str | None = None) -> tuple[Urdf, list[Path]]:
    """Convert the robot in an MJCF file, and leave out any floor, objects and mocap bodies around it.

    Each body and each named site becomes a link with the same frame, and joint positions equal `qpos`.

    Args:
        path: The file.
        body: The robot's base, which gives the base frame. By default it is the one tree of bodies that has
            actuated joints, and the base frame has that tree's origin and the world's axes.

    Returns:
        The URDF, whose meshes are in memory, and the file with all its includes and assets.

    Raises:
        InputError: If MuJoCo refuses the file, or a URDF cannot represent the robot.
    """
    try:
        model = mujoco.MjSpec.from_file(str(path)).compile()
        files = sorted(map(Path, mujoco.mju_getXMLDependencies(str(path))))
    except (ValueError, mujoco.FatalError) as error:
        raise InputError(f"MuJoCo cannot compile {path}: {' '.join(str(error).split())}") from error
    root = _find_root_body(model, body, path)
    bodies = _list_subtree(model, root)
    joints = np.flatnonzero(np.isin(model.jnt_bodyid, bodies)).tolist()
    ranges = {joint: _read_range(model, joint, path) for joint in joints}
    keys = [key for key in map(model.key, range(model.nkey)) if key.name == HOME_KEYFRAME]
    qpos = keys[0].qpos if keys else model.qpos0
    home = {name_joint(model, joint): float(qpos[model.jnt_qposadr[joint]]) for joint in joints}
    converter = _Converter(model, ranges, find_joint_rules(model, ranges, path), path)
    base_from_root = np.eye(4) if body else _orient_base(model, root, ranges, qpos, path)
    converter.add_body(root, BASE_LINK, base_from_root)
    for child in bodies[1:]:
        pose = _make_pose(model.body_pos[child], model.body_quat[child])
        converter.add_body(child, _name_body(model, model.body_parentid[child]), pose)
    if (count := len(converter.document.findall("link"))) > MAX_LINKS:
        raise InputError(f"{path} has {count} bodies and sites, and the limit is {MAX_LINKS}. Remove some.")
    tree = parse_urdf(converter.document, path)
    return replace(tree, meshes=converter.meshes, home=home if keys else None), files


def _name_body(model: Any, body: int) -> str:
    return str(model.body(body).name or f"body_{body}")


def _list_subtree(model: Any, root: int) -> list[int]:
    bodies = [root]
    for body in range(root + 1, model.nbody):  # A body comes after its parent.
        if model.body_parentid[body] in bodies:
            bodies.append(body)
    return bodies


def _find_root_body(model: Any, name: str | None, path: Path) -> int:
    if name is not None:
        names = {_name_body(model, body): body for body in range(1, model.nbody)}
        if name not in names:
            raise unknown_name_error(f"body of {path.name}", name, names)
        return names[name]
    actuated = [joint for actuator in range(model.nu) for joint in list_actuated_joints(model, actuator)]
    joints = actuated or np.flatnonzero(model.jnt_type != JointType.mjJNT_FREE).tolist()
    roots = sorted({int(model.body_rootid[model.jnt_bodyid[joint]]) for joint in joints})
    if not roots:
        raise InputError(f"{path} has no joint that moves. Give the model of an arm.")
    if len(roots) > 1:
        raise InputError(
            f"{path} holds several robots ({', '.join(_name_body(model, root) for root in roots)}). "
            "Give a TOML description that names one as its `base_body`."
        )
    return roots[0]


def _read_range(model: Any, joint: int, path: Path) -> tuple[float, float]:
    """Return a joint's limits, or else those of its position servo, or else one full turn each way."""
    if int(model.jnt_type[joint]) not in (JointType.mjJNT_HINGE, JointType.mjJNT_SLIDE):
        kind = "free" if model.jnt_type[joint] == JointType.mjJNT_FREE else "ball"
        raise InputError(
            f"The body {_name_body(model, model.jnt_bodyid[joint])} in {path} has a {kind} joint. simbridge "
            "takes a fixed arm with hinges and slides. Remove the joint, or name the arm's `base_body`."
        )
    if model.jnt_limited[joint]:
        return float(model.jnt_range[joint, 0]), float(model.jnt_range[joint, 1])
    for actuator in np.flatnonzero(model.actuator_ctrllimited).tolist():
        is_servo = model.actuator_biasprm[actuator, 1] == -model.actuator_gainprm[actuator, 0]
        if is_servo and list_actuated_joints(model, actuator) == {joint: 1.0}:
            return float(model.actuator_ctrlrange[actuator, 0]), float(model.actuator_ctrlrange[actuator, 1])
    if model.jnt_type[joint] == JointType.mjJNT_SLIDE:
        raise InputError(f"The slide {name_joint(model, joint)} in {path} has no range. Give it one.")
    return -FULL_TURN_RAD, FULL_TURN_RAD


def _read_effort(model: Any, joint: int) -> float:
    """Return the greatest force or torque that the actuators apply to a joint, or 0 if there is no limit."""
    total = 0.0
    for actuator in range(model.nu):
        if gear := list_actuated_joints(model, actuator).get(joint):
            limits = [np.inf]
            if model.actuator_forcelimited[actuator]:
                limits.append(np.abs(model.actuator_forcerange[actuator]).max())
            is_motor = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_NONE
            if is_motor and model.actuator_ctrllimited[actuator]:
                forces = model.actuator_gainprm[actuator, 0] * model.actuator_ctrlrange[actuator]
                limits.append(np.abs(forces).max())
            total += abs(gear) * min(limits)
    if model.jnt_actfrclimited[joint]:
        total = min(total or np.inf, np.abs(model.jnt_actfrcrange[joint]).max())
    return float(total) if np.isfinite(total) else 0.0


def _orient_base(
    model: Any, root: int, ranges: dict[int, tuple[float, float]], qpos: np.ndarray, path: Path
) -> np.ndarray:
    """Return the root body's rotation in the world, with a quarter turn if the arm faces along y."""
    rotation = _make_pose((0, 0, 0), model.body_quat[root])
    pan, (low, high) = next(iter(ranges.items()))
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    data.qpos[model.jnt_qposadr[pan]] = (low + high) / 2
    mujoco.mj_kinematics(model, data)
    x, y, _ = data.xanchor[max(ranges)] - data.xanchor[pan]
    is_pan = model.jnt_type[pan] == JointType.mjJNT_HINGE and abs(data.xaxis[pan, 2]) > 0.99
    if not is_pan or high - low >= FULL_TURN_RAD or abs(y) < max(2 * abs(x), MIN_SIDEWAYS_REACH_M):
        return rotation
    logger.info("The arm in %s faces along y, so its base frame is turned to make it face +x.", path.name)
    return make_pose(rotation_about_z(-np.sign(y) * np.pi / 2)) @ rotation


def _make_pose(position: ArrayLike, wxyz: ArrayLike) -> np.ndarray:
    return make_pose(Rotation.from_quat(wxyz, scalar_first=True).as_matrix(), position)


def _to_text(numbers: ArrayLike) -> str:
    return " ".join(map(repr, np.ravel(numbers).astype(float).tolist()))


def _add_origin(element: Element, pose: np.ndarray) -> None:
    rpy = Rotation.from_matrix(pose[:3, :3]).as_euler("xyz", suppress_warnings=True)
    SubElement(element, "origin", xyz=_to_text(pose[:3, 3]), rpy=_to_text(rpy))


def _choose_free_name(name: str, taken: Collection[str], suffix: str) -> str:
    return _choose_free_name(name + suffix, taken, suffix) if name in taken else name


class _Converter:
    """Builds the URDF's document and meshes, one body at a time."""

    def __init__(
        self, model: Any, ranges: dict[int, tuple[float, float]], rules: dict[int, Rule], path: Path
    ) -> None:
        self._model, self._ranges, self._rules, self._path = model, ranges, rules, path
        self._link_names = {_name_body(model, body) for body in range(model.nbody)}
        self._joint_names = {name_joint(model, joint) for joint in range(model.njnt)}
        self.document = Element("robot", name=path.stem)
        SubElement(self.document, "link", name=BASE_LINK)
        self.meshes: dict[str, Triangles | TexturedTriangles] = {}

    def add_body(self, body: int, parent: str, parent_from_body: np.ndarray) -> None:
        """Add a body with its joints and sites.

        A URDF joint is at its child's origin, so a joint that is elsewhere, or that another joint of the
        same body follows, gets a massless link of its own.
        """
        model, name = self._model, _name_body(self._model, body)
        joints = np.flatnonzero(model.jnt_bodyid == body).tolist()
        for joint in joints:
            anchor = model.jnt_pos[joint]
            is_own = joint == joints[-1] and not anchor.any()
            child = name if is_own else self._add_frame(name_joint(model, joint), "_link")
            self._add_joint(joint, parent, child, parent_from_body @ make_pose(None, anchor))
            parent, parent_from_body = child, make_pose(None, -anchor)
        if parent != name:
            self._add_fixed_joint(parent, name, parent_from_body)
        link = SubElement(self.document, "link", name=name)
        if model.body_mass[body] > 0:
            axes = Rotation.from_quat(model.body_iquat[body], scalar_first=True).as_matrix()
            inertia = axes @ np.diag(model.body_inertia[body]) @ axes.T
            add_inertial(link, float(model.body_mass[body]), model.body_ipos[body].tolist(), inertia.tolist())
        for geom in np.flatnonzero(model.geom_bodyid == body).tolist():
            self._add_geom(link, geom)
        for site in map(model.site, np.flatnonzero(model.site_bodyid == body).tolist()):
            if site.name:
                frame = self._add_frame(site.name, "_site")
                self._add_fixed_joint(name, frame, _make_pose(site.pos, site.quat))

    def _add_frame(self, name: str, suffix: str) -> str:
        name = _choose_free_name(name, self._link_names, suffix)
        self._link_names.add(name)
        SubElement(self.document, "link", name=name)
        return name

    def _connect(self, name: str, kind: str, parent: str, child: str, pose: np.ndarray) -> Element:
        element = SubElement(self.document, "joint", name=name, type=kind)
        SubElement(element, "parent", link=parent)
        SubElement(element, "child", link=child)
        _add_origin(element, pose)
        return element

    def _add_fixed_joint(self, parent: str, child: str, pose: np.ndarray) -> None:
        name = _choose_free_name(f"{child}_mount", self._joint_names, "_mount")
        self._joint_names.add(name)
        self._connect(name, "fixed", parent, child, pose)

    def _add_joint(self, joint: int, parent: str, child: str, parent_from_anchor: np.ndarray) -> None:
        model, rule = self._model, self._rules.get(joint)
        is_fixed = rule is not None and rule.leader is None
        is_slide = model.jnt_type[joint] == JointType.mjJNT_SLIDE
        # A body is at its stated pose when the joint is at `ref`, and a URDF's when the joint is at 0.
        position = rule.offset if rule is not None and is_fixed else 0.0
        shift = (position - model.qpos0[model.jnt_qposadr[joint]]) * model.jnt_axis[joint]
        motion = make_pose(None, shift) if is_slide else make_pose(Rotation.from_rotvec(shift).as_matrix())
        kind = "fixed" if is_fixed else "prismatic" if is_slide else "revolute"
        element = self._connect(name_joint(model, joint), kind, parent, child, parent_from_anchor @ motion)
        if is_fixed:
            return
        SubElement(element, "axis", xyz=_to_text(model.jnt_axis[joint]))
        low, high = map(repr, self._ranges[joint])
        SubElement(element, "limit", lower=low, upper=high, effort=repr(_read_effort(model, joint)))
        if rule is not None and rule.leader is not None:
            mimic = {"multiplier": repr(rule.multiplier), "offset": repr(rule.offset)}
            SubElement(element, "mimic", mimic, joint=name_joint(model, rule.leader))

    def _add_geom(self, link: Element, geom: int) -> None:
        model = self._model
        rgba, image = self._read_material(geom)
        is_paired = geom in model.pair_geom1 or geom in model.pair_geom2
        roles = {
            "visual": model.geom_group[geom] < VISIBLE_GROUPS and rgba[3] > 0,
            "collision": model.geom_contype[geom] or model.geom_conaffinity[geom] or is_paired,
        }
        for role in (role for role, is_used in roles.items() if is_used):
            element = SubElement(link, role)
            _add_origin(element, _make_pose(model.geom_pos[geom], model.geom_quat[geom]))
            textured = self._make_textured_shape(geom, image) if role == "visual" else None
            SubElement(element, "geometry").append(self._make_shape(geom) if textured is None else textured)
            if role == "visual":
                material = model.geom_matid[geom]
                name = model.material(material).name if material >= 0 else f"geom_{geom}"
                SubElement(SubElement(element, "material", name=name), "color", rgba=_to_text(rgba))

    def _make_textured_shape(self, geom: int, image: np.ndarray | None) -> Element | None:
        """Return a mesh with its texture, or None unless it has both that and texture coordinates."""
        model, mesh = self._model, self._model.geom_dataid[geom]
        if image is None or model.geom_type[geom] != GeomType.mjGEOM_MESH or model.mesh_texcoordadr[mesh] < 0:
            return None
        rows = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] + model.mesh_face[rows].ravel()].astype(float)
        u, v = model.mesh_texcoord[model.mesh_texcoordadr[mesh] + model.mesh_facetexcoord[rows].ravel()].T
        faces, name = np.arange(len(vertices)).reshape(-1, 3), f"geom_{geom}_textured"
        self.meshes[name] = TexturedTriangles(vertices, faces, np.column_stack([u, 1 - v]), image)
        return Element("mesh", filename=name)

    def _make_shape(self, geom: int) -> Element:
        model = self._model
        kind, size = GeomType(model.geom_type[geom]), model.geom_size[geom]
        tag = kind.name.removeprefix("mjGEOM_").lower()
        if tag == "box":
            return Element(tag, size=_to_text(2 * size))
        if tag == "sphere":
            return Element(tag, radius=_to_text(size[0]))
        if tag in ("cylinder", "capsule"):
            return Element(tag, radius=_to_text(size[0]), length=_to_text(2 * size[1]))
        if tag == "ellipsoid":
            sphere = trimesh.creation.icosphere(2)
            triangles = Triangles(np.array(sphere.vertices) * size, np.array(sphere.faces))
        elif tag in ("mesh", "sdf"):  # MuJoCo has scaled the mesh, and moved it to the geom's frame.
            mesh = model.geom_dataid[geom]
            vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
            triangles = Triangles(vertices.astype(float), faces.astype(int))
        else:
            body = _name_body(model, model.geom_bodyid[geom])
            raise InputError(f"The body {body} in {self._path} has a {tag}. Use a mesh or a solid primitive.")
        self.meshes[f"geom_{geom}"] = triangles
        return Element("mesh", filename=f"geom_{geom}")

    def _read_material(self, geom: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a geom's mean RGBA color, and its tinted (H, W, 3) texture if it has one."""
        model = self._model
        rgba, material = model.geom_rgba[geom].astype(float), model.geom_matid[geom]
        if material < 0:
            return rgba, None
        if np.allclose(rgba, DEFAULT_GEOM_RGBA):
            rgba = model.mat_rgba[material].astype(float)
        if (texture := model.mat_texid[material, mujoco.mjtTextureRole.mjTEXROLE_RGB]) < 0:
            return rgba, None
        shape = (model.tex_height[texture], model.tex_width[texture], model.tex_nchannel[texture])
        texels = model.tex_data[model.tex_adr[texture] :][: np.prod(shape)].reshape(shape)[..., :3]
        image = np.rint(texels * rgba[:3].clip(0, 1).astype(np.float32)).astype(np.uint8)
        return np.append(image.mean(axis=(0, 1)) / 255, rgba[3]), image
