"""Grade how far a scene, or a task in it, can be trusted for evaluation, and say how to improve it."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import NO_PERCEPTUAL_DISTANCE
from reconstruct.physics.settling import measure_drifts
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import InferredShare, Manifest, SceneObject, Support
from simbridge.placement import find_unreachable_objects, place_robot_and_cameras
from simbridge.sim.world import World
from simbridge.tasks.setup import set_up_task
from simbridge.tasks.task import Task

if TYPE_CHECKING:  # Grading does not load PyTorch.
    from simbridge.rollout.env_spec import EnvSpec
    from simbridge.rollout.episode import SceneTask

logger = logging.getLogger(__name__)

GRADE_LEVELS = READY, USABLE, POOR = ("ready", "usable", "poor")

# Each pair is the worst value that is still ready, and still usable. They are not fitted to robot data.
PSNR_LIMITS_DB = (25.0, 20.0)
PERCEPTUAL_DISTANCE_LIMITS = (0.2, 0.5)
INFERRED_SHARE_LIMITS = (0.15, 0.5)
DEPTH_ERROR_LIMITS_M = (0.004, 0.01)
UNSEEN_SHARE_LIMITS = (0.15, 0.4)
DRIFT_LIMITS_M = (0.001, 0.005)
VIEW_SPREAD_LIMITS_DEG = (45.0, 20.0)
REST_TEST_S = 10.0

SIDE_NAMES = {"inside": "the inside", "lower": "the lower sides", "top": "the top"}

MAX_SCENES_NAMED = 3


@dataclass(frozen=True)
class GradeCheck:
    topic: str
    level: str
    finding: str
    fix: str | None = None  # None if the level is ready.


@dataclass(frozen=True)
class Grade:
    subject: str
    checks: list[GradeCheck]

    @property
    def level(self) -> str:
        """The level of the worst check."""
        return max((check.level for check in self.checks), key=GRADE_LEVELS.index)

    def list_worst_first(self) -> list[GradeCheck]:
        return sorted(self.checks, key=lambda check: -GRADE_LEVELS.index(check.level))


def grade_scene(
    folder: Path, manifest: Manifest, kind: type[Task] | None = None, target: int | None = None
) -> Grade:
    """Grade a scene, or the task `kind` in it. For a task, only the target's scan coverage is graded.

    Nothing is rendered. The cameras' inferred shares are those that `policy_views` recorded in the manifest.
    """
    manifest, subject = place_robot_and_cameras(folder, manifest), "scene"
    with closing(World(folder, manifest)) as world:
        entries, reach = manifest.objects, [_check_reach(world)]
        if kind is not None:
            entries, reach = _check_task(world, kind, target)
            subject = " ".join([kind.name, *(entry.name for entry in entries)])
    checks = [
        *_check_fidelity(manifest),
        _check_view_spread(manifest),
        *(_check_inferred(manifest, camera) for camera in manifest.quality.inferred),
        *map(_check_coverage, entries),
        _check_stability(folder, manifest),
        *reach,
        *_check_assumptions(manifest, entries),
    ]
    # A missing figure is no fault of the scene.
    warnings = manifest.without_warnings(NO_PERCEPTUAL_DISTANCE).quality.warnings
    checks += [GradeCheck("build", USABLE, "The build gave a warning.", warning) for warning in warnings]
    return Grade(subject, checks)


def _rate_value(topic: str, value: float, bounds: tuple[float, float], finding: str, fix: str) -> GradeCheck:
    direction = np.sign(bounds[1] - bounds[0])
    level = GRADE_LEVELS[sum(not direction * value <= direction * bound for bound in bounds)]
    return GradeCheck(topic, level, finding, None if level == READY else fix)


def _check_fidelity(manifest: Manifest) -> Iterator[GradeCheck]:
    psnr, error = manifest.quality.workspace_psnr_db, manifest.quality.workspace_depth_error_m
    if psnr is None or error is None:
        fix = "Scan it again, with 40 frames or more."
        yield GradeCheck("images", POOR, "No held-out frame shows the workspace.", fix)
    else:
        longer = ", or build with --quality standard" if manifest.built_from.quality == "draft" else ""
        fix = f"Scan again more slowly, in steady light and with the exposure locked{longer}."
        finding = f"Held-out views render at {psnr:.1f} dB PSNR in the workspace."
        yield _rate_value("images", psnr, PSNR_LIMITS_DB, finding, fix)
        if (distance := manifest.quality.workspace_perceptual_distance) is not None:
            fix = f"Scan again from nearer and more slowly, in more light{longer}."
            finding = f"Held-out views have a perceptual distance of {distance:.2f} in the workspace."
            yield _rate_value("features", distance, PERCEPTUAL_DISTANCE_LIMITS, finding, fix)
        fix = "Scan from nearer. If the poses came with the scan, try --poses track."
        finding = f"Held-out views have a median depth error of {1000 * error:.1f} mm in the workspace."
        yield _rate_value("depth", error, DEPTH_ERROR_LIMITS_M, finding, fix)


def _check_view_spread(manifest: Manifest) -> GradeCheck:
    center = manifest.workspace.center()
    poses = np.reshape([camera.mount_from_camera for camera in manifest.scan_cameras], (-1, 4, 4))
    directions = poses[:, :3, 3] - center
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-12
    spread = float(np.degrees(np.arccos(np.clip((directions @ directions.T).min(initial=1), -1, 1))))
    finding = f"The scan's views span {spread:.0f}°."
    fix = "Walk around the workspace as you scan."
    return _rate_value("views", spread, VIEW_SPREAD_LIMITS_DEG, finding, fix)


def _check_inferred(manifest: Manifest, inferred: InferredShare) -> GradeCheck:
    name, share = f"the {inferred.camera} camera", float(np.mean(list(inferred.shares.values())))
    is_fixed = any(camera.mount == "scene" for camera in manifest.cameras if camera.name == inferred.camera)
    backdrop = ", or give it a photo as its `backdrop`" if is_fixed else ""
    fix = {
        "object": f"Scan {inferred.object} from all sides, or add a second scan of it.",
        "support": f"Scan all of the table that {name} sees, or add a second scan of the empty table.",
        "surroundings": f"Scan what {name} sees around the table, from where that camera is{backdrop}.",
    }[inferred.mostly]
    moments = _join_with_and([f"{value:.0%} at the {moment}" for moment, value in inferred.shares.items()])
    finding = f"{share:.0%} of {name}'s pixels are inferred: {moments}."
    if not manifest.built_from.marks_inferred:
        finding = f"At least {finding} Inpainted splats are not counted, since the build did not mark them."
    return _rate_value("inferred", share, INFERRED_SHARE_LIMITS, finding, fix)


def _check_coverage(entry: SceneObject) -> GradeCheck:
    if entry.unseen is None:
        return GradeCheck("unseen", READY, f"{entry.name} comes from a model, not from a scan.")
    share, side = entry.unseen.share, SIDE_NAMES.get(str(entry.unseen.side), f"the {entry.unseen.side} side")
    finding = f"{share:.0%} of {entry.name} was not seen."
    return _rate_value("unseen", share, UNSEEN_SHARE_LIMITS, finding, f"Scan {side} of {entry.name}.")


def _check_stability(folder: Path, manifest: Manifest) -> GradeCheck:
    moves = measure_drifts(folder, manifest, REST_TEST_S)
    if not moves:
        return GradeCheck("rest", READY, "Nothing can move.")
    name = manifest.objects[int(np.argmax(moves))].name
    finding = f"Left alone for {REST_TEST_S:.0f} s, {name} moves the most, by {1000 * max(moves):.2f} mm."
    fix = f"Scan the foot of {name} from lower down, or fix or merge it."
    return _rate_value("rest", max(moves), DRIFT_LIMITS_M, finding, fix)


def _check_reach(world: World) -> GradeCheck:
    if not world.objects:
        fix = "Scan objects that stand apart, or add one."
        return GradeCheck("reach", POOR, "There is no movable object.", fix)
    if not (names := find_unreachable_objects(world)):
        return GradeCheck("reach", READY, "The robot can reach above every object.")
    level = POOR if len(names) == len(world.objects) else USABLE
    finding = f"The robot cannot get above {_join_with_and(names)}."
    return GradeCheck("reach", level, finding, "Move the robot, or the objects.")


def _check_task(
    world: World, kind: type[Task], target: int | None
) -> tuple[list[SceneObject], list[GradeCheck]]:
    world.rebuild()
    try:
        setup = set_up_task(kind, world, target)
    except InputError as error:
        entries = [] if target is None else [world.manifest.objects[target]]
        finding = " ".join(str(error).split())
        return entries, [GradeCheck("reach", POOR, finding, "Move the robot, or choose another target.")]
    check = GradeCheck("reach", READY, "The arm has a free path to success from some initial states.")
    if setup.expert_failure:
        finding = f"The scripted expert cannot do this task, so it may be impossible: {setup.expert_failure}."
        check = GradeCheck("reach", USABLE, finding, "Move the robot, or choose another target.")
    return [entry for entry in world.manifest.objects if entry.name == setup.target], [check]


def _check_assumptions(manifest: Manifest, entries: Sequence[SceneObject]) -> Iterator[GradeCheck]:
    if names := [entry.name for entry in entries if entry.mass.source == "assumed"]:
        fix = f"Weigh {_join_with_and(names)}, and give `mass` to `simbridge edit`."
        yield GradeCheck("assumed", USABLE, "Mass is guessed from size and shape.", fix)
    surfaces: list[SceneObject | Support] = [*entries, *manifest.supports[:1]] if entries else []
    if names := [surface.name for surface in surfaces if surface.friction.source == "assumed"]:
        fix = f"Measure the friction of {_join_with_and(names)}, and give `friction` to `simbridge edit`."
        yield GradeCheck("assumed", USABLE, "Friction is a guess.", fix)
    if manifest.robot is not None and manifest.robot.source == "assumed":
        finding = "The robot's pose is assumed, not measured."
        if manifest.robot.stand_height_m is not None:
            finding = "The robot's pose is assumed. It is on an assumed stand beside the scanned table."
        yield GradeCheck("assumed", USABLE, finding, "Run `simbridge calibrate robot`.")
    real = [camera for camera in manifest.cameras if camera.calibrated]
    if not real:
        yield GradeCheck("assumed", USABLE, "No camera is calibrated.", "Run `simbridge calibrate camera`.")
    if names := [camera.name for camera in real if camera.color_map is None]:
        finding = f"The colors of {_join_with_and(names)} are the scanner's."
        yield GradeCheck("assumed", USABLE, finding, "Run `simbridge calibrate color`.")


def _join_with_and(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def grade_scenes(env_specs: Mapping["SceneTask", "EnvSpec"]) -> dict[str, Grade]:
    """Grade each scene as `simbridge grade` does, and warn about the poor ones."""
    configs = {scene_task.scene: spec.config for scene_task, spec in env_specs.items()}
    with report_if_slow("Grading scenes") as activity:
        grades = {
            name: grade_scene(config.folder, config.manifest)
            for name, config in activity.count(configs.items(), len(configs))
        }
    if poor := [name for name, grade in grades.items() if grade.level == POOR]:
        logger.warning("Graded poor: %s. `simbridge grade` says how to improve a scene.", ", ".join(poor))
    return grades


def find_worst_level(grades: Mapping[str, Grade]) -> str:
    return max((grade.level for grade in grades.values()), key=GRADE_LEVELS.index, default="")


def describe_grades(grades: Mapping[str, Grade]) -> str:
    """Return one line with the grades and each poor scene's worst finding, or "" if there are no grades."""
    if not grades:
        return ""
    counts = Counter(grade.level for grade in grades.values())
    poor = [
        (name, grade.list_worst_first()[0].finding) for name, grade in grades.items() if grade.level == POOR
    ]
    if len(grades) == 1:
        sentences = [f"Scene grade: {find_worst_level(grades)}.", *(finding for _, finding in poor)]
    else:
        tally = ", ".join(f"{counts[level]} {level}" for level in reversed(GRADE_LEVELS) if counts[level])
        named = [f"{name}: {finding}" for name, finding in poor[:MAX_SCENES_NAMED]]
        sentences = [f"Scene grades: {tally}.", *named]
    if poor:
        sentences.append("Scores in a poor scene may say little about the real one.")
    return " ".join(sentences)
