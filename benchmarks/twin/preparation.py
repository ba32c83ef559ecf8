"""Build, correct and calibrate the twin's scene from the stand-in's recordings, as the manual describes."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from benchmarks.product import RefusalError, run_simbridge
from benchmarks.records import read_record, update_record
from benchmarks.twin import recordings
from benchmarks.twin.stand_in import StandIn
from benchmarks.twin.workspace import TARGET, Workspace
from reconstruct.core.transforms import invert
from reconstruct.scene.reader import read_manifest

BUILT_SCENE = "built"  # The folder of the scene before any correction.
CAMERA_SIZE_PX = 224
MAX_OBJECT_OFFSET_M = 0.01  # A built object that stands farther from every true one does not exist.


class Step(NamedTuple):
    name: str
    apply: Callable[[Path], object]  # It changes the scene in this folder.
    is_optional: bool = False  # If simbridge refuses an optional step, the next step follows.


def prepare_scene(world: StandIn, quality: str, out: Path) -> tuple[Path, dict[str, str]]:
    """Return the calibrated scene, and the reason for each step that simbridge refused."""
    make_once(out / "scan", partial(recordings.write_scan, world))
    make_once(out / "empty-scan", partial(recordings.write_scan, world, is_empty=True))
    make_once(out / "views", partial(recordings.write_views, world))
    built = out / BUILT_SCENE
    if not built.exists():
        run_simbridge("build", out / "scan", "-o", built, "--quality", quality)
    return apply_steps(built, _list_steps(world, out), out / "steps")


def apply_steps(scene: Path, steps: list[Step], out: Path) -> tuple[Path, dict[str, str]]:
    """Apply each step to a copy of the scene before it. Return the last scene, and the refusals by step."""
    out.mkdir(exist_ok=True)
    refusals = out / "refusals.json"

    def apply_to_copy(step: Step, source: Path, copy: Path) -> None:
        try:
            step.apply(shutil.copytree(source, copy))
        except RefusalError as refusal:
            if not step.is_optional:
                raise
            update_record(refusals, **{step.name: str(refusal)})

    for step in steps:
        scene = make_once(out / step.name, partial(apply_to_copy, step, scene))
    return scene, read_record(refusals)


def make_once(folder: Path, write: Callable[[Path], object]) -> Path:
    """Let `write` create `folder`, unless it exists. An interruption leaves no folder of that name."""
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder


def locate_object(workspace: Workspace, scene: Path, name: str) -> np.ndarray:
    """Return the scanned pose of one of the scene's objects, in the frame of the true target."""
    manifest = read_manifest(scene)
    scene_from_target = manifest.scene_from_scan @ recordings.SCAN_FROM_TABLE @ workspace.items[TARGET].pose
    (entry,) = (entry for entry in manifest.objects if entry.name == name)
    return invert(scene_from_target) @ entry.scene_from_object


def list_false_objects(workspace: Workspace, scene: Path) -> list[str]:
    """Return the scene's objects that a user would delete, because nothing stands there."""
    occupied = shapely.union_all([item.footprint for item in workspace.items.values()])
    names = [entry.name for entry in read_manifest(scene).objects]
    poses = (workspace.items[TARGET].pose @ locate_object(workspace, scene, name) for name in names)
    distances = [occupied.distance(shapely.Point(pose[:2, 3])) for pose in poses]
    return [name for name, distance in zip(names, distances, strict=True) if distance > MAX_OBJECT_OFFSET_M]


def _list_steps(world: StandIn, out: Path) -> list[Step]:
    workspace, views = world.workspace, out / "views"

    def edit(scene: Path, corrections: str) -> None:
        (out / "corrections.toml").write_text(corrections)
        run_simbridge("edit", scene, out / "corrections.toml")

    def correct_objects(scene: Path) -> None:
        """Name and weigh the target, and drop the false objects."""
        names = [entry.name for entry in read_manifest(scene).objects]
        distances = [np.linalg.norm(locate_object(workspace, scene, name)[:3, 3]) for name in names]
        target = f'[objects.{names[np.argmin(distances)]}]\nname = "{TARGET}"\n'
        target += f"mass = {workspace.items[TARGET].mass:.3f}\n"
        drops = [f"[objects.{name}]\ndrop = true\n" for name in list_false_objects(workspace, scene)]
        edit(scene, target + "".join(drops))

    def calibrate_robot(scene: Path) -> None:
        options = "--robot", "panda", "--joints", views / "robot.csv", "--scene", scene
        run_simbridge("calibrate", "robot", views / "robot", *options)

    def calibrate_camera(command: str, camera: str, options: tuple[object, ...], scene: Path) -> None:
        photo = views / f"{camera}.png", "--intrinsics", views / f"{camera}.txt"
        run_simbridge("calibrate", command, scene, *photo, "--camera", camera, *options)

    def set_backdrop(scene: Path) -> None:
        posture = recordings.make_retracted_posture(workspace).tolist()
        edit(scene, f'[cameras.fixed]\nbackdrop = "views/fixed.png"\nbackdrop_joints = {posture}\n')

    def fit_robot_colors(scene: Path) -> None:
        run_simbridge("calibrate", "appearance", scene, views / "arm.png", "--joints", views / "arm.csv")

    def identify_motors(scene: Path) -> None:
        (out / "motion.csv").unlink(missing_ok=True)
        run_simbridge("calibrate", "explore", scene, "-o", out / "motion.csv")
        recordings.write_joint_log(world, out / "motion.csv", out / "joints.csv")
        run_simbridge("calibrate", "actuators", scene, out / "joints.csv")

    def identify_contact(scene: Path) -> None:
        recordings.write_slides(world, locate_object(workspace, scene, TARGET), out / "slides.csv")
        run_simbridge(
            "calibrate", "contact", scene, out / "slides.csv", "--object", TARGET, "--origin", "base"
        )

    size = "--size", CAMERA_SIZE_PX
    return [
        Step("objects", correct_objects),
        Step(
            "empty-table", partial(edit, corrections='[background]\nscan = "empty-scan"\n'), is_optional=True
        ),
        Step("robot-pose", calibrate_robot),
        Step("fixed-pose", partial(calibrate_camera, "camera", "fixed", size)),
        Step(
            "wrist-pose",
            partial(calibrate_camera, "camera", "wrist", (*size, "--joints", views / "wrist.csv")),
        ),
        Step("fixed-color", partial(calibrate_camera, "color", "fixed", ()), is_optional=True),
        Step("wrist-color", partial(calibrate_camera, "color", "wrist", ()), is_optional=True),
        Step("robot-colors", fit_robot_colors, is_optional=True),
        Step("backdrop", set_backdrop, is_optional=True),
        Step("motors", identify_motors, is_optional=True),
        Step("contact", identify_contact, is_optional=True),
    ]
