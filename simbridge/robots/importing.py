"""From a description to a robot that is stored in a scene. What the user did not say is measured."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.errors import InputError
from reconstruct.models.copies import copy_model
from reconstruct.models.shapes import link_meshes
from reconstruct.scene.manifest import Robot
from reconstruct.scene.urdf import Tree
from reconstruct.transforms import rigid, transform_points
from simbridge.poses import difference, pointing_down
from simbridge.robots.description import Description, RobotForm
from simbridge.robots.hands import Hand
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import PANDA, RobotModel, write_model

FOLDER, SPLATS_FOLDER = "robot", "robot_splats"
STARTS = 24
UPRIGHT = 0.05  # Radians.
REACH_MARGIN = 0.06
FOOT_HEIGHT_M = 0.03

# In units of the arm's span.
REST_PLACE = (0.48, 0.0, 0.24)
WORK_HEIGHT = 0.06


def measured(tree: Tree, form: RobotForm) -> RobotModel:
    """Refuses an arm that the simulator cannot use."""
    link = form.tool_link or _only_end(tree)
    chain = [joint for joint in tree.chain_to(link) if joint.kind != "fixed"]
    if not chain or (form.gripper and form.gripper.joint in [joint.name for joint in chain]):
        raise InputError(
            f"{link} in {tree.path} is not on the hand. Give a `tool_link` between arm and fingers."
        )
    hand = Hand(tree, link, rigid(Rotation.from_euler("xyz", form.tool_rpy).as_matrix()))
    gripper = hand.flange() if form.gripper is None else hand.gripper(form.gripper)
    camera = (
        gripper.palm_size[0] / 2 + 0.048,
        gripper.middles[-1] / 2,
        gripper.tip - gripper.finger_length - 0.025,
    )
    placement = tuple(hand.link_from_tool.ravel().tolist())
    model = _with_reach(
        RobotModel(tree.path, link, gripper, (), 0.0, (0.0, 0.0), 0.0, camera, placement), form.rest
    )
    force = (form.gripper.force or PANDA.gripper.force * model.size) if form.gripper else 0.0
    return replace(
        model,
        gripper=replace(gripper, force=force),
        base_radius=_base_radius(tree),
        payload=form.payload or PANDA.payload * model.size**2,
    )


def install(
    description: Description, folder: Path, scene_from_base: np.ndarray, keep_splats: bool = False
) -> tuple[Robot, list[str]]:
    """Store the robot in the scene `folder`, in place of any other. Returns its entry, and any warnings."""
    for name in (FOLDER,) if keep_splats else (FOLDER, SPLATS_FOLDER):
        shutil.rmtree(folder / name, ignore_errors=True)
    robot = Robot(model=description.name, scene_from_base=scene_from_base.tolist())
    if description.form is None:
        return robot, []
    model, urdf = measured(description.tree, description.form), folder / FOLDER / "robot.urdf"
    warnings = copy_model(description.tree, urdf, [side[0] for side in model.gripper.fingers])
    write_model(urdf.with_suffix(".json"), replace(model, urdf=urdf))
    return robot.model_copy(update={"description": f"{FOLDER}/robot.json"}), warnings


def _only_end(tree: Tree) -> str:
    parents = {joint.parent for joint in tree.joints.values()}
    chains = {link: tree.chain_to(link) for link in tree.links if link not in parents}
    ends = [link for link, chain in chains.items() if any(joint.kind != "fixed" for joint in chain)]
    if len(ends) > 1:
        raise InputError(
            f"{tree.path} ends in several links ({', '.join(ends[:4])}). Give a TOML file that names its "
            "`urdf`, its `tool_link` and its `[gripper]`."
        )
    return ends[0]


def _with_reach(model: RobotModel, rest: list[float] | None) -> RobotModel:
    """With a posture to rest in, and the distances at which the tool can point down."""
    kinematics, random = Kinematics(model), np.random.default_rng(0)
    low, high = np.maximum(kinematics.low, -np.pi), np.minimum(kinematics.high, np.pi)
    span = max(
        np.linalg.norm(kinematics.forward(each)[0][:2, 3])
        for each in random.uniform(low, high, (500, len(low)))
    )
    if rest is not None and len(rest) != len(low):
        raise InputError(f"`rest` has {len(rest)} values, and the arm in {model.urdf} has {len(low)} joints.")
    wanted = pointing_down(span * np.array(REST_PLACE), 0.0)
    starts = (low + high) / 2 + (high - low) * random.uniform(-0.3, 0.3, (STARTS, len(low)))
    solved = (kinematics.inverse(wanted, start, 10 * STARTS) for start in starts)
    postures = [np.array(rest)] if rest else [angles for angles, arrived in solved if arrived]
    if postures:
        best = max(postures, key=lambda angles: _comfort(model.tree, kinematics, angles, float(span)))
        kinematics = Kinematics(model := replace(model, rest_joints=tuple(best.tolist())))
    distances = span * np.arange(0.15, 1, 0.01)
    reached = [
        each for each in distances if postures and _points_down(kinematics, (each, 0, WORK_HEIGHT * span))
    ]
    if len(reached) < 2:
        raise InputError(
            f"The arm in {model.urdf} cannot point {model.tool_link} down in front of its base, along +x. "
            "Check that the link's z axis points out of the hand, or turn it with `tool_rpy`."
        )
    near, far = (1 + REACH_MARGIN) * reached[0], (1 - REACH_MARGIN) * reached[-1]
    return replace(model, reach=(float(max(near, PANDA.reach[0] / PANDA.reach[1] * far)), float(far)))


def _points_down(kinematics: Kinematics, place: tuple[float, float, float]) -> bool:
    wanted = pointing_down(place, 0.0)
    angles, arrived = kinematics.inverse(wanted, kinematics.rest)
    return arrived and bool(np.linalg.norm(difference(kinematics.forward(angles)[0], wanted)[3:]) < UPRIGHT)


def _comfort(tree: Tree, kinematics: Kinematics, angles: np.ndarray, span: float) -> float:
    """Links high and in the arm's own plane, and joints near the middle of their range."""
    poses = tree.base_from_links(dict(zip(kinematics.names, angles, strict=True)))
    _, sideways, heights = np.array([pose[:3, 3] for pose in poses.values()]).T / span
    off_centre = angles - (kinematics.low + kinematics.high) / 2
    return float(heights.mean() - 2 * np.abs(sideways).mean() - 0.02 * np.square(off_centre).mean())


def _base_radius(tree: Tree) -> float:
    poses = tree.base_from_links({})
    meshes = [
        (poses[link], mesh) for link in tree.base_links for mesh in link_meshes(tree, link, "collision")
    ]
    points = np.concatenate(
        [[(0.05, 0, 0)], *(transform_points(pose, mesh.vertices) for pose, mesh in meshes)]
    )
    return float(np.linalg.norm(points[points[:, 2] < FOOT_HEIGHT_M, :2], axis=1).max())
