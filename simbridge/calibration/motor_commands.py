"""`calibrate actuators` and `calibrate explore` from end to end, and their findings in words."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scene.manifest import Motors, Physical
from simbridge.calibration.actuators import fit_motors
from simbridge.calibration.checking import (
    HELD_SHARE,
    Figures,
    is_better,
    of_uncertainty_left,
    opened,
    planning_in,
    refuse_overlap,
)
from simbridge.calibration.estimates import Estimate
from simbridge.calibration.exploration import propose
from simbridge.calibration.joint_logs import JointLog, read_joint_logs
from simbridge.calibration.responses import LIMITS, NAMES
from simbridge.calibration.rig import Rig
from simbridge.editing.draft import revised
from simbridge.gap.settings import parts_of
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import robot_model
from simbridge.tables.writing import write_csv

SHORTEST_LOG = 5.0  # Seconds, of all logs together.
UNSENSED = (
    "backlash, sag and drift beyond the encoders, which do not see them; jitter; torque limits; the gripper"
)


def calibrate_actuators(
    scene: Path, logs: Sequence[Path], hold_out: Sequence[Path], degrees: bool
) -> Figures:
    folder, manifest = opened(scene)
    assert manifest.robot is not None
    refuse_overlap(logs, hold_out)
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
        fit, before = fit_motors(rig, fitted, manifest.robot.motors), _joint_errors(rig, held, unscored)
    moved = {joint: own for joint, own in fit.joints.items() if joint not in fit.idle}
    if all(own["lag_s"].uncertainty is None for own in moved.values()):
        raise InputError(
            "The logs do not show how any joint follows its goal. Log the robot while it moves, "
            "such as through the motion that `simbridge calibrate explore` proposes."
        )
    joints = {name: dict[str, Physical[float]]() for name in rig.kinematics.names}
    joints |= manifest.robot.motors.joints if manifest.robot.motors else {}
    joints |= {joint: {name: e.stored() for name, e in own.items()} for joint, own in moved.items()}
    period = np.average(
        [1 / log.rate for log in fitted], weights=[len(log.angles) / log.rate for log in fitted]
    )
    motors = Motors(delay_s=fit.delay.stored(), joints=joints, log_period_s=float(period))
    robot = manifest.robot.model_copy(update={"motors": motors})
    with closing(Rig(folder, manifest.model_copy(update={"robot": robot}))) as rig:
        after = _joint_errors(rig, held, unscored)
    errors = {"before": _overall(before), "after": _overall(after)}
    if stored := is_better(errors, "rad"):
        with revised(scene) as draft:
            draft.change(robot=robot, cameras=manifest.cameras)
    open_values = [key for key, estimate in fit.by_key().items() if estimate.uncertainty is None]
    return {
        "held_out_error_rad": errors,
        "held_out_error_by_joint_rad": after,
        "values": {key: asdict(estimate) for key, estimate in fit.by_key().items()},
        "undetermined": open_values,
        "kept": fit.kept,
        "idle_joints": fit.idle,
        "never_determined": UNSENSED,
        "stored": stored,
    }


def of_actuators(figures: Figures) -> str:
    table: dict[str, dict[str, str]] = defaultdict(dict)
    for key, estimate in figures["values"].items():
        setting, joint = parts_of(key)
        unmet = estimate == {"value": 0, "uncertainty": None}
        if joint not in figures["idle_joints"]:
            words = "not reached" if unmet else str(Estimate(**estimate))
            table[setting.name][joint] = words + " (kept)" * (key in figures["kept"])
    delay, joints = table.pop("delay_s")[""], list(table["lag_s"])
    rows = [["", *joints], *([name, *own.values()] for name, own in table.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    errors, idle = figures["held_out_error_rad"], figures["idle_joints"]
    return "\n".join(
        [
            f"On held-out motion, open loop, the error goes from {errors['before']:.4f} to "
            f"{errors['after']:.4f} rad RMS.",
            f"delay_s is {delay}. Intervals are at 95%. The logs do not determine a value marked ?.",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
            *["A value that is kept is the scene's, which these logs neither improve on nor contradict."]
            * any("(kept)" in cell for row in [[delay], *rows] for cell in row),
            *[f"The logs show too little motion of {', '.join(idle)}, which keep what the scene had."]
            * bool(idle),
            f"No such log can determine: {figures['never_determined']}.",
            *["`simbridge calibrate explore` proposes a motion for what is open."]
            * bool(figures["undetermined"]),
        ]
    )


def explore(scene: Path, out: Path, seconds: float, rate: float, speed: float, seed: int) -> Figures:
    folder, manifest = planning_in(scene, out)
    assert manifest.robot is not None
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


def of_exploration(figures: Figures, out: Path) -> str:
    posture = ", ".join(f"{angle:z.3f}" for angle in figures["first_posture"].values())
    return "\n".join(
        [
            f"{out} has {figures['seconds']:.1f} s of joint commands. Bring the arm to {posture} first.",
            "The arm's collisions with itself, its cables and whatever was not scanned are not checked.",
            "Log the commands and the angles, and give that to `simbridge calibrate actuators`.",
            *of_uncertainty_left(figures, "a random motion"),
        ]
    )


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
