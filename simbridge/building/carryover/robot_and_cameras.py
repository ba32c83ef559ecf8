"""The robot and the cameras."""

import shutil
from collections.abc import Iterator

from simbridge.building.carryover.scene_match import AlignedScene
from simbridge.calibration.robot_extraction import extract_scanned_robot
from simbridge.editing.draft import Draft
from simbridge.robots.importing import ROBOT_FOLDER
from simbridge.robots.model import load_robot_model
from simbridge.robots.replacement import remount_wrist_camera


def carry_robot(draft: Draft, former: AlignedScene, keeps_model: bool) -> Iterator[str]:
    """The draft has the robot that the build was given, not yet placed. Yields what is lost, and why."""
    old, given = former.manifest.robot, draft.manifest.robot
    assert given is not None
    if old is None:
        return
    if keeps_model:
        shutil.rmtree(draft.folder / ROBOT_FOLDER, ignore_errors=True)
        if old.description is not None:
            shutil.copytree(former.folder / ROBOT_FOLDER, draft.folder / ROBOT_FOLDER)
    elif not is_same_arm(draft, former):
        if old.source != "assumed" or old.motors:
            yield f"the place and motors of {old.model}, since the robot is now {given.model}"
        return
    model = {} if keeps_model else {"model": given.model, "description": given.description}
    robot = old.model_copy(update={"splats": {}, "scanned_posture": None, **model})
    if former.new_from_old is None:
        if old.source != "assumed":
            yield "the robot's place, since it is not known in this scan"
        robot = robot.model_copy(update={"source": "assumed", "residual_m": None})
    else:
        robot = robot.model_copy(update={"scene_from_base": former.to_new_frame(old.scene_from_base)})
        if old.scanned_posture is not None:
            robot = extract_scanned_robot(draft, robot, old.scanned_posture)
        elif old.splats:
            yield "the robot's removal from the scan, since its posture was not stored"
    draft.update_manifest(robot=robot)


def carry_cameras(draft: Draft, former: AlignedScene, same_arm: bool) -> Iterator[str]:
    cameras = []
    for camera in former.manifest.cameras:
        on_hand = camera.mount == "tool"
        if on_hand and same_arm:
            old = load_robot_model(former.folder, former.manifest.require_robot())
            new = load_robot_model(draft.folder, draft.manifest.require_robot())
            cameras.append(remount_wrist_camera(camera, old, new))
            continue
        if not on_hand and former.new_from_old is not None:
            pose = former.to_new_frame(camera.mount_from_camera)
            cameras.append(camera.model_copy(update={"mount_from_camera": pose}))
            continue
        if camera.calibrated or camera.color_map:
            why = "the robot is another" if on_hand else "its place is not known in this scan"
            yield f"the calibration of the camera {camera.name}, since {why}"
        if camera.name in ("fixed", "wrist"):
            cameras.append(camera.model_copy(update={"calibrated": False, "color_map": None}))
    draft.update_manifest(cameras=cameras)


def is_same_arm(draft: Draft, former: AlignedScene) -> bool:
    new, old = draft.manifest.robot, former.manifest.robot
    if new is None or old is None:
        return False
    return set(load_robot_model(draft.folder, new).tree.links) == set(
        load_robot_model(former.folder, old).tree.links
    )
