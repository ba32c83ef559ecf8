"""Whether a scene, or a task in it, is ready to be trusted, and what would make it so."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.physics.settling import drifts
from reconstruct.scene.manifest import Manifest, SceneObject, Support
from simbridge.placement import furnish, out_of_reach
from simbridge.sim.world import World
from simbridge.tasks.setup import set_up_task
from simbridge.tasks.task import Task

LEVELS = READY, USABLE, POOR = ("ready", "usable", "poor")

# The worst that is ready, and the worst that is usable. They are judgements, not fitted to robots.
PSNR_DB = (25.0, 20.0)
DEPTH_ERROR_M = (0.004, 0.01)
UNSEEN_SHARE = (0.15, 0.4)
DRIFT_M = (0.001, 0.005)
VIEW_SPREAD_DEGREES = (45.0, 20.0)
REST_S = 10.0

SIDES = {"inside": "the inside", "lower": "the lower sides", "top": "the top"}


@dataclass(frozen=True)
class Check:
    topic: str
    level: str
    finding: str
    fix: str | None = None  # None where it is ready.


@dataclass(frozen=True)
class Grade:
    subject: str
    checks: list[Check]

    @property
    def level(self) -> str:
        """That of its worst check."""
        return max((check.level for check in self.checks), key=LEVELS.index)

    def list_worst_first(self) -> list[Check]:
        return sorted(self.checks, key=lambda check: -LEVELS.index(check.level))


def grade(
    folder: Path, manifest: Manifest, kind: type[Task] | None = None, target: int | None = None
) -> Grade:
    """For a task, only its target is judged among the objects, though all must stay at rest."""
    manifest, subject = furnish(folder, manifest), "scene"
    with closing(World(folder, manifest)) as world:
        entries, reach = manifest.objects, [_reach(world)]
        if kind is not None:
            entries, reach = _for_task(world, kind, target)
            subject = " ".join([kind.name, *(entry.name for entry in entries)])
    checks = [
        *_fidelity(manifest),
        _views(manifest),
        *map(_unseen, entries),
        _rest(folder, manifest),
        *reach,
        *_assumed(manifest, entries),
    ]
    checks += [
        Check("build", USABLE, "The build had a doubt.", warning) for warning in manifest.quality.warnings
    ]
    return Grade(subject, checks)


def _rated(topic: str, value: float, bounds: tuple[float, float], finding: str, fix: str) -> Check:
    way = np.sign(bounds[1] - bounds[0])
    level = LEVELS[sum(not way * value <= way * bound for bound in bounds)]
    return Check(topic, level, finding, None if level == READY else fix)


def _fidelity(manifest: Manifest) -> Iterator[Check]:
    psnr, error = manifest.quality.workspace_psnr_db, manifest.quality.workspace_depth_error_m
    if psnr is None or error is None:
        yield Check(
            "images", POOR, "No held-out frame shows the workspace.", "Scan it again, with 40 frames or more."
        )
    else:
        longer = ", or build with --quality standard" if manifest.built_from.quality == "draft" else ""
        fix = f"Scan again more slowly, in steady light and with the exposure locked{longer}."
        yield _rated(
            "images", psnr, PSNR_DB, f"Held-out frames match at {psnr:.1f} dB in the workspace.", fix
        )
        fix = "Scan from nearer. If the poses came with the scan, try --poses track."
        yield _rated(
            "depth", error, DEPTH_ERROR_M, f"Their median depth error there is {1000 * error:.1f} mm.", fix
        )


def _views(manifest: Manifest) -> Check:
    middle = manifest.workspace.center()
    poses = np.reshape([camera.mount_from_camera for camera in manifest.scan_cameras], (-1, 4, 4))
    ways = poses[:, :3, 3] - middle
    ways /= np.linalg.norm(ways, axis=1, keepdims=True) + 1e-12
    spread = float(np.degrees(np.arccos(np.clip((ways @ ways.T).min(initial=1), -1, 1))))
    finding = f"The scan's views span {spread:.0f}°."
    return _rated("views", spread, VIEW_SPREAD_DEGREES, finding, "Walk around the workspace as you scan.")


def _unseen(entry: SceneObject) -> Check:
    if entry.unseen is None:
        return Check("unseen", READY, f"{entry.name} comes from a model, not from a scan.")
    share, side = entry.unseen.share, SIDES.get(str(entry.unseen.side), f"the {entry.unseen.side} side")
    return _rated(
        "unseen",
        share,
        UNSEEN_SHARE,
        f"{share:.0%} of {entry.name} was not seen.",
        f"Scan {side} of {entry.name}.",
    )


def _rest(folder: Path, manifest: Manifest) -> Check:
    moves = drifts(folder, manifest, REST_S)
    if not moves:
        return Check("rest", READY, "Nothing can move.")
    name = manifest.objects[int(np.argmax(moves))].name
    finding = f"Left alone for {REST_S:.0f} s, {name} moves the most, by {1000 * max(moves):.2f} mm."
    return _rated(
        "rest", max(moves), DRIFT_M, finding, f"Scan the foot of {name} from lower down, or fix or merge it."
    )


def _reach(world: World) -> Check:
    if not world.objects:
        return Check(
            "reach", POOR, "There is no movable object.", "Scan objects that stand clear, or add one."
        )
    if not (names := out_of_reach(world)):
        return Check("reach", READY, "The robot gets above every object.")
    level = POOR if len(names) == len(world.objects) else USABLE
    return Check(
        "reach", level, f"The robot cannot get above {_listed(names)}.", "Move the robot, or the objects."
    )


def _for_task(world: World, kind: type[Task], target: int | None) -> tuple[list[SceneObject], list[Check]]:
    world.rebuild()
    try:
        setup = set_up_task(kind, world, target)
    except InputError as error:
        entries = [] if target is None else [world.manifest.objects[target]]
        return entries, [
            Check("reach", POOR, " ".join(str(error).split()), "Move the robot, or choose another target.")
        ]
    found = Check("reach", READY, "There are starts from which the arm has a free path to success.")
    return [entry for entry in world.manifest.objects if entry.name == setup.target], [found]


def _assumed(manifest: Manifest, entries: Sequence[SceneObject]) -> Iterator[Check]:
    if names := [entry.name for entry in entries if entry.mass.source == "assumed"]:
        yield Check(
            "assumed",
            USABLE,
            "Mass is guessed from size and shape.",
            f"Weigh {_listed(names)}, and give `mass` to `simbridge edit`.",
        )
    surfaces: list[SceneObject | Support] = [*entries, *manifest.supports[: bool(entries)]]
    if names := [each.name for each in surfaces if each.friction.source == "assumed"]:
        fix = f"Measure that of {_listed(names)}, and give `friction` to `simbridge edit`."
        yield Check("assumed", USABLE, "Friction is a guess.", fix)
    if manifest.robot is not None and manifest.robot.source == "assumed":
        finding = "The robot stands where there was room."
        if manifest.robot.stand_height_m is not None:
            finding = "The robot stands where there was room, on an assumed stand beside the scanned table."
        yield Check("assumed", USABLE, finding, "Run `simbridge calibrate robot`.")
    real = [camera for camera in manifest.cameras if camera.calibrated]
    if not real:
        yield Check("assumed", USABLE, "No camera is a real one.", "Run `simbridge calibrate camera`.")
    if names := [camera.name for camera in real if camera.color_map is None]:
        yield Check(
            "assumed",
            USABLE,
            f"The colours of {_listed(names)} are the scanner's.",
            "Run `simbridge calibrate color`.",
        )


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
