"""Replace a scene's robot, move its base, or set its home posture, its fingers' friction and its colors."""

from contextlib import closing
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import ROBOT_PLACEMENT
from reconstruct.runtime.config_files import resolve_config_path
from reconstruct.scene.manifest import Robot
from simbridge.editing.draft import MAX_PLACED_OVERLAP_M, Draft
from simbridge.editing.robot_colors import change_appearance
from simbridge.editing.schema import RobotChange
from simbridge.editing.values import apply_pose_change
from simbridge.placement import measure_stand, move_robot_entry
from simbridge.robots.built_in import BUILT_IN_ROBOTS
from simbridge.robots.description import RobotDescription, read_robot_description
from simbridge.robots.importing import replace_robot
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import load_robot_model
from simbridge.robots.rest_posture import POSTURE_TOLERANCE_RAD
from simbridge.sim import clearance
from simbridge.sim.world import ROBOT_NAME, World


def change_robot(draft: Draft, change: RobotChange, file: Path) -> None:
    """Apply a `[robot]` correction."""
    if change.description is not None:
        name = change.description
        source = name if name in BUILT_IN_ROBOTS else str(resolve_config_path(file, name))
        draft.place_robot(install_robot_in_draft(draft, read_robot_description(source)))
    draft.place_robot()
    if change.position is not None or change.yaw_degrees is not None:
        _move_base(draft, change)
    if change.home is not None or change.home_degrees is not None:
        _set_home(draft, change)
    if change.finger_friction is not None:
        robot = draft.manifest.require_robot()
        if not load_robot_model(draft.folder, robot).gripper.fingers:
            raise InputError(f"{robot.model} has no gripper. Leave out `finger_friction`.")
        draft.update_manifest(robot=robot.model_copy(update={"finger_friction": change.finger_friction}))
    change_appearance(draft, change)


def _set_home(draft: Draft, change: RobotChange) -> None:
    """Store the posture in which episodes start, if the joints allow it and the arm is clear of the scene."""
    robot = draft.manifest.require_robot()
    model = load_robot_model(draft.folder, robot)
    joints, names = Kinematics(model), model.joint_names
    key, given = (
        ("home", change.home) if change.home_degrees is None else ("home_degrees", change.home_degrees)
    )
    if given is None or len(given) != len(names):
        raise InputError(f"Give `{key}` as {len(names)} values, without the gripper: {', '.join(names)}.")
    units = np.where(joints.is_revolute & (key == "home_degrees"), np.radians(1), 1.0)
    angles = units * given
    home = angles.clip(joints.low, joints.high)
    for index in np.flatnonzero(np.abs(angles - home) > POSTURE_TOLERANCE_RAD * joints.is_revolute):
        low, high = joints.low[index] / units[index], joints.high[index] / units[index]
        advice = ", or give degrees as `home_degrees`" if key == "home" else ""
        raise InputError(
            f"`{key}` puts {names[index]} at {given[index]:g}. Give {low:.4g} to {high:.4g}{advice}."
        )
    robot = robot.model_copy(update={"home": dict(zip(names, home.tolist(), strict=True))})
    with closing(World(draft.folder, draft.manifest, {ROBOT_NAME: robot})) as world:
        if clearance.find_home_joints(world) is None:
            pairs = zip(world.objects, draft.manifest.objects, strict=True)
            touched = [entry.name for body, entry in pairs if not clearance.is_arm_clear(world, [body])]
            touched = ["itself"] if world.robot.touches_itself() else touched
            raise InputError(
                f"At `{key}` the robot would touch {', '.join(touched) or 'the table or the background'}. "
                "Give another posture, or set the robot's `position` and `yaw_degrees`."
            )
    draft.update_manifest(robot=robot)


def _move_base(draft: Draft, change: RobotChange) -> None:
    """Move the base. Its pose counts as measured once both position and yaw are known, unless `assumed`."""
    robot = draft.manifest.require_robot()
    known = robot.source != "assumed" or (change.position is not None and change.yaw_degrees is not None)
    # With x and y alone the robot stands on the main support. A third number is the z of its base's frame.
    on_support = change.position is not None and len(change.position) == 2
    above_underside = -load_robot_model(draft.folder, robot).foot_height if on_support else 0.0
    scene_from_base = apply_pose_change(np.array(robot.scene_from_base), change, above_underside)
    may_need_stand = on_support or (change.position is None and robot.stand_height_m is not None)
    robot = move_robot_entry(
        robot, scene_from_base, "measured" if known and not change.assumed else "assumed"
    )
    with closing(World(draft.folder, draft.manifest, {ROBOT_NAME: robot})) as world:
        for body, entry in zip(world.objects, draft.manifest.objects, strict=True):
            points = world.client.find_closest_points(world.robot.body, body, 0.0)
            depths = [-point.distance for point in points if point.link in world.robot.base_links]
            if max(depths, default=0.0) > MAX_PLACED_OVERLAP_M:
                raise InputError(f"The robot's base would be inside {entry.name}. Give another `position`.")
        if may_need_stand:
            stand_height = measure_stand(world, scene_from_base)
            robot = move_robot_entry(robot, scene_from_base, robot.source, stand_height)
    draft.remove_warnings(ROBOT_PLACEMENT)
    draft.update_manifest(robot=robot)


def install_robot_in_draft(draft: Draft, description: RobotDescription) -> Robot:
    """Store a robot's files in the draft, and return its manifest entry."""
    robot, cameras, warnings = replace_robot(draft.folder, draft.manifest, description)
    draft.remove_warnings(ROBOT_PLACEMENT)
    draft.add_warnings(*warnings)
    draft.update_manifest(cameras=cameras)
    return robot
