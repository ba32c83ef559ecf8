"""The calibrations of motors and contacts from end to end: read the logs, fit, check, and store."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.errors import InputError, unknown_name
from reconstruct.scene.manifest import Manifest, Motors, Physical, SceneObject, Support
from reconstruct.scene.reader import read_manifest
from simbridge.calibration.actuators import fit_motors
from simbridge.calibration.contact import ContactFit, Table, fit_contact
from simbridge.calibration.estimates import Estimate
from simbridge.calibration.exploration import propose
from simbridge.calibration.joint_logs import JointLog, read_joint_logs
from simbridge.calibration.motion_logs import Run, read_runs
from simbridge.calibration.responses import LIMITS, NAMES
from simbridge.calibration.rig import Rig
from simbridge.editing.draft import Draft, revised
from simbridge.placement import furnish
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import robot_model
from simbridge.scene import scene_folder
from simbridge.tables.writing import write_csv

logger = logging.getLogger(__name__)

Figures = dict[str, Any]

HELD_SHARE = 0.2
SHORTEST_LOG = 5.0  # Seconds, of all logs together.
FEWEST_RUNS = 4
UNSENSED = (
    "backlash, sag and drift beyond the encoders, which do not see them; jitter; torque limits; the gripper"
)
OF_THE_PAIR = (
    "the mass, which does not change how a free object moves; "
    "the object's and the support's own shares, since only their product acts"
)
REMEDIES = {
    "friction": "friction, which needs runs in which the object slides",
    "restitution": "restitution, which needs runs in which it is dropped from 10 cm or more",
}


def calibrate_actuators(
    scene: Path, logs: Sequence[Path], hold_out: Sequence[Path], degrees: bool
) -> Figures:
    folder, manifest = _opened(scene)
    assert manifest.robot is not None
    _refuse_overlap(logs, hold_out)
    with closing(Rig(folder, manifest)) as rig:
        fitted, held = (
            [log for path in paths for log in read_joint_logs(path, rig.kinematics, degrees)]
            for paths in (logs, hold_out)
        )
        if (seconds := sum(len(log.angles) / log.rate for log in fitted)) < SHORTEST_LOG:
            raise InputError(f"The logs last {seconds:.1f} s. Give at least {SHORTEST_LOG:g} s of motion.")
        unscored = 0.0 if held else 1 - HELD_SHARE
        if not held:
            held, fitted = fitted, [log.part(slice(round(unscored * len(log.angles)))) for log in fitted]
        fit, before = fit_motors(rig, fitted), _joint_errors(rig, held, unscored)
    if not any(
        estimate.uncertainty
        for own in fit.joints.values()
        for name, estimate in own.items()
        if name == "lag_s"
    ):
        raise InputError(
            "The logs do not show how any joint follows its goal. Log the robot while it moves, "
            "such as through the motion that `simbridge calibrate explore` proposes."
        )
    joints = {name: dict[str, Physical[float]]() for name in rig.kinematics.names}
    joints |= manifest.robot.motors.joints if manifest.robot.motors else {}
    joints |= {joint: {name: e.stored() for name, e in own.items()} for joint, own in fit.joints.items()}
    robot = manifest.robot.model_copy(update={"motors": Motors(delay_s=fit.delay.stored(), joints=joints)})
    with closing(Rig(folder, manifest.model_copy(update={"robot": robot}))) as rig:
        after = _joint_errors(rig, held, unscored)
    errors = {"before": _overall(before), "after": _overall(after)}
    if stored := _is_better(errors, "rad"):
        with revised(scene) as draft:
            draft.change(robot=robot, cameras=manifest.cameras)
    open_values = [key for key, estimate in fit.by_key().items() if estimate.uncertainty is None]
    return {
        "held_out_error_rad": errors,
        "held_out_error_by_joint_rad": after,
        "values": {key: asdict(estimate) for key, estimate in fit.by_key().items()},
        "undetermined": open_values,
        "never_determined": UNSENSED,
        "stored": stored,
    }


def calibrate_contact(
    scene: Path, logs: Sequence[Path], hold_out: Sequence[Path], name: str | None, origin: str
) -> Figures:
    folder, manifest = _opened(scene)
    entry = _rigid_object(manifest, name)
    if origin not in ("center", "base"):
        raise unknown_name("origin", origin, ("center", "base"))
    _refuse_overlap(logs, hold_out)
    fitted, held = ([run for path in paths for run in read_runs(path)] for paths in (logs, hold_out))
    if len(fitted) < FEWEST_RUNS:
        raise InputError(
            f"The logs hold {len(fitted)} runs. Give at least {FEWEST_RUNS}, named in a `run` column."
        )
    if not held:
        count = max(1, round(HELD_SHARE * len(fitted)))
        fitted, held = fitted[:-count], fitted[-count:]
    height = entry.scene_from_object[2][3]
    support = min(manifest.supports, key=lambda support: abs(support.scene_from_support[2][3] - height))
    tracked = np.array(entry.center_of_mass.value) * (origin == "center")

    def misses(entry: SceneObject, support: Support) -> np.ndarray:
        with closing(Table(folder, manifest, entry, support, tracked, fitted)) as table:
            return _final_misses(table, held)

    with closing(Table(folder, manifest, entry, support, tracked, fitted)) as table:
        fit = fit_contact(table, fitted)
    values: dict[str, Estimate] = vars(fit)
    undetermined = [key for key, estimate in values.items() if estimate.uncertainty is None]
    if len(undetermined) == len(values):
        raise InputError(f"The logs determine neither {', nor '.join(REMEDIES.values())}.")
    before, after = misses(entry, support), misses(*_with_values(entry, support, fit))
    errors = {"before": float(before[0]), "after": float(after[0])}
    if stored := _is_better(errors, "m"):
        with revised(scene) as draft:
            _store_contact(draft, entry, support, fit)
    return {
        "object": entry.name,
        "support": support.name,
        "held_out_runs": len(held),
        "held_out_miss_m": errors,
        "held_out_turn_rad": {"before": float(before[1]), "after": float(after[1])},
        "values": {key: asdict(estimate) for key, estimate in values.items()},
        "undetermined": undetermined,
        "never_determined": OF_THE_PAIR,
        "stored": stored,
    }


def explore(scene: Path, out: Path, seconds: float, rate: float, speed: float, seed: int) -> Figures:
    folder, manifest = _opened(scene)
    assert manifest.robot is not None
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"{out} exists already, or its folder does not. Give a new file for the motion.")
    if manifest.robot.source == "assumed":
        logger.warning("The robot's place in the scene is assumed, so check for yourself that it has room.")
    proposal = propose(folder, manifest, seconds, rate, speed, seed)
    joints = Kinematics(robot_model(folder, manifest.robot)).names
    columns = ["t", *(f"cmd_{joint}" for joint in joints)]
    rows = np.column_stack([np.arange(len(proposal.commands)) / rate, proposal.commands]).round(6)
    write_csv(out, [dict(zip(columns, row, strict=True)) for row in rows.tolist()])
    return {
        "seconds": rows[-1, 0],
        "first_posture": dict(zip(joints, rows[0, 1:].tolist(), strict=True)),
        "uncertainty_left": {
            name: {
                "proposed": float(proposal.left[:, column].mean()),
                "random": float(proposal.left_by_chance[:, column].mean()),
            }
            for column, name in enumerate(NAMES)
            if column not in LIMITS
        },
    }


def _opened(scene: Path) -> tuple[Path, Manifest]:
    folder = scene_folder(scene)
    return folder, furnish(folder, read_manifest(folder))


def _refuse_overlap(logs: Sequence[Path], hold_out: Sequence[Path]) -> None:
    for path in hold_out:
        if path.resolve() in [log.resolve() for log in logs]:
            raise InputError(f"{path} is both fitted and held out. Give it once.")


def _is_better(errors: dict[str, float], unit: str) -> bool:
    """Or no worse than chance would make it."""
    if errors["after"] <= 1.1 * errors["before"] + 1e-4:
        return True
    logger.warning(
        "The scene is left as it was: on the held-out data its own values are off by %.3g %s, these by %.3g.",
        errors["before"],
        unit,
        errors["after"],
    )
    return False


def _joint_errors(rig: Rig, logs: Sequence[JointLog], unscored: float) -> dict[str, float]:
    """The root mean square, for each joint that is logged. The first share of each log only leads up."""
    each = [np.where(log.logged, (rig.replay(log) - log.angles) ** 2, np.nan) for log in logs]
    squares = np.concatenate([own[round(unscored * len(own)) :] for own in each])
    return {
        name: float(np.sqrt(np.nanmean(column)))
        for name, column in zip(rig.kinematics.names, squares.T, strict=True)
        if not np.isnan(column).all()
    }


def _overall(errors: dict[str, float]) -> float:
    return float(np.sqrt(np.mean(np.square(list(errors.values())))))


def _final_misses(table: Table, runs: Sequence[Run]) -> np.ndarray:
    """The medians, of position and of rotation."""
    return np.asarray(np.median([table.misses(run)[-1] for run in runs], axis=0))


def _rigid_object(manifest: Manifest, name: str | None) -> SceneObject:
    entries = {entry.name: entry for entry in manifest.objects if entry.kind == "rigid"}
    if name is None and len(entries) != 1:
        raise InputError(
            f"Say with --object which of these was logged: {', '.join(entries) or 'there is none'}."
        )
    if name is not None and name not in entries:
        raise unknown_name("rigid object", name, entries)
    return entries[name or next(iter(entries))]


def _with_values(entry: SceneObject, support: Support, fit: ContactFit) -> tuple[SceneObject, Support]:
    """The support keeps its value, as the unit, unless that is too small for the product."""
    for name, pair in vars(fit).items():
        if pair.uncertainty is not None:
            held = getattr(support, name)
            too_small = held.value < (pair.value + pair.uncertainty if name == "restitution" else 0.1)
            if too_small or held.source == "assumed":
                held = Estimate(1.0 if too_small else held.value, 0.0).stored()
            own = Estimate(pair.value / held.value, pair.uncertainty / held.value).stored()
            entry, support = entry.model_copy(update={name: own}), support.model_copy(update={name: held})
    return entry, support


def _store_contact(draft: Draft, entry: SceneObject, old: Support, fit: ContactFit) -> None:
    """If the support's value changes, the other objects' follow, so that they behave on it as before."""
    entry, support = _with_values(entry, old, fit)
    draft.change(supports=[support if each.name == old.name else each for each in draft.manifest.supports])
    for other in draft.manifest.objects:
        for name in vars(fit):
            before, now = getattr(old, name).value, getattr(support, name).value
            if before != now:
                held = getattr(other, name)
                other = other.model_copy(
                    update={name: held.model_copy(update={"value": held.value * before / now})}
                )
        draft.put(entry if other.name == entry.name else other)
