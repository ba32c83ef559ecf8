"""`calibrate actuators` and `calibrate explore` from end to end, and their findings in words."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest, Motors, PhysicalValue
from simbridge.editing.concurrent_update import FitDependencies, select_robot_model
from simbridge.randomization.parameters import DOMAIN_PARAMETERS, parse_parameter_key
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import load_robot_model
from simbridge.sysid.actuator_exploration import design_excitation
from simbridge.sysid.actuator_fit import MotorFit, fit_motors
from simbridge.sysid.actuator_model import LIMIT_INDICES, PARAMETER_NAMES, RobotTestbed
from simbridge.sysid.logs import JointLog, read_joint_logs
from simbridge.sysid.validation import (
    HELD_OUT_SHARE,
    CalibrationResult,
    Estimate,
    accept_fit,
    format_uncertainty_left,
    prepare_exploration,
    read_complete_manifest,
    refuse_overlap,
)
from simbridge.tables.writing import write_csv

logger = logging.getLogger(__name__)

MIN_TOTAL_LOG_S = 5.0  # Seconds, of all logs together.
UNOBSERVABLE_EFFECTS = (
    "backlash, sag and drift beyond the encoders, which do not see them; jitter; torque limits; the gripper"
)


@report_if_slow("Calibrating the motors")
def calibrate_actuators(
    scene: Path, logs: Sequence[Path], hold_out: Sequence[Path], degrees: bool
) -> CalibrationResult:
    folder, manifest = read_complete_manifest(scene)
    refuse_overlap(logs, hold_out)
    baseline, earlier = (
        FitDependencies.record(folder, manifest, _select_motors),
        manifest.require_robot().motors,
    )
    with closing(RobotTestbed(folder, manifest)) as rig:
        fitted, held = (
            [log for path in paths for log in read_joint_logs(path, rig.kinematics, degrees)]
            for paths in (logs, hold_out)
        )
        if (seconds := sum(len(log.angles) / log.rate for log in fitted)) < MIN_TOTAL_LOG_S:
            raise InputError(f"The logs last {seconds:.1f} s. Give at least {MIN_TOTAL_LOG_S:g} s of motion.")
        unscored = 0.0 if held else 1 - HELD_OUT_SHARE
        if not held:
            held, fitted = fitted, [log.crop(slice(round(unscored * len(log.angles)))) for log in fitted]
        with report_if_slow("Fitting the motors"):
            fit = fit_motors(rig, fitted, earlier)
        baseline.check()
        before = after = _measure_joint_errors(rig, held, unscored)
    moved = [joint for joint in fit.joints if joint not in fit.idle]
    if not moved:
        raise InputError(
            "The logs do not show how any joint follows its goal. Log the robot while it moves, for 20 s "
            "or more, such as through the motion that `simbridge calibrate explore` proposes."
        )
    # A joint's other values mean little beside a lag that is not known.
    usable = [joint for joint in moved if fit.joints[joint]["lag_s"].uncertainty is not None]
    if open_joints := [joint for joint in moved if joint not in usable]:
        logger.warning(
            "Nothing is stored for %s: the logs are too short or too smooth to determine the lag. "
            "Log 20 s or more of the motion that `simbridge calibrate explore` proposes.",
            ", ".join(open_joints),
        )
    stored = False
    if usable:
        motors = _make_motors(fit, usable, rig.kinematics.names, earlier, fitted)
        robot = manifest.require_robot().model_copy(update={"motors": motors})
        with closing(RobotTestbed(folder, manifest.model_copy(update={"robot": robot}))) as rig:
            after = _measure_joint_errors(rig, held, unscored)
        stored = accept_fit({"before": _combine_errors(before), "after": _combine_errors(after)}, "rad")
    if stored:
        with baseline.revise() as draft:
            draft.update_manifest(robot=draft.manifest.require_robot().model_copy(update={"motors": motors}))
    combined = [key for key in fit.combined if usable and parse_parameter_key(key)[1] in ("", *usable)]
    open_values = [key for key, estimate in fit.by_key().items() if estimate.uncertainty is None]
    return {
        "held_out_error_rad": {"before": _combine_errors(before), "after": _combine_errors(after)},
        "held_out_error_by_joint_rad": after,
        "values": {key: asdict(estimate) for key, estimate in fit.by_key().items()},
        "undetermined": [key for key in open_values if key not in combined],
        "determined_together": combined,
        "kept": fit.kept,
        "idle_joints": fit.idle,
        "never_determined": UNOBSERVABLE_EFFECTS,
        "stored": stored,
    }


def _select_motors(folder: Path, manifest: Manifest) -> dict[str, object]:
    return select_robot_model(folder, manifest) | {"the motors": manifest.require_robot().motors}


def _make_motors(
    fit: MotorFit,
    usable: Sequence[str],
    names: Sequence[str],
    earlier: Motors | None,
    logs: Sequence[JointLog],
) -> Motors:
    """The scene's motors, with what the logs determine of the `usable` joints."""
    unknown = PhysicalValue[float](value=0.0)

    def choose(key: str, estimate: Estimate, old: PhysicalValue[float] | None) -> PhysicalValue[float] | None:
        if estimate.uncertainty is not None or key in fit.combined:
            return estimate.to_physical()
        # The fit keeps an identified value unless the logs contradict it, so this one no longer holds.
        return unknown if old is not None and old.source != "assumed" else old

    joints = {name: dict(earlier.joints.get(name, {})) if earlier else {} for name in names}
    for joint in usable:
        for name, estimate in fit.joints[joint].items():
            if (
                value := choose(DOMAIN_PARAMETERS[name].key(joint), estimate, joints[joint].get(name))
            ) is not None:
                joints[joint][name] = value
    delay = choose(DOMAIN_PARAMETERS["delay_s"].key(""), fit.delay, earlier.delay_s if earlier else None)
    period = np.average([1 / log.rate for log in logs], weights=[len(log.angles) / log.rate for log in logs])
    return Motors(delay_s=delay or unknown, joints=joints, log_period_s=float(period))


def format_actuator_fit(figures: CalibrationResult) -> str:
    table: dict[str, dict[str, str]] = defaultdict(dict)
    for key, estimate in figures["values"].items():
        setting, joint = parse_parameter_key(key)
        unmet = estimate == {"value": 0, "uncertainty": None}
        if joint not in figures["idle_joints"]:
            words = "not reached" if unmet else str(Estimate(**estimate))
            if key in figures["determined_together"]:
                words = words.replace("?", "*")
            table[setting.name][joint] = words + " (kept)" * (key in figures["kept"])
    delay, joints = table.pop("delay_s")[""], list(table["lag_s"])
    rows = [["", *joints], *([name, *own.values()] for name, own in table.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    errors, idle = figures["held_out_error_rad"], figures["idle_joints"]
    outcome = (
        f"On held-out motion, open loop, the error goes from {errors['before']:.4f} to {errors['after']:.4f}"
    )
    outcome += " rad RMS." if figures["stored"] else " rad RMS. The scene is left as it was."
    together = ["Values marked * are determined only together. They are stored as assumed, with no range."]
    return "\n".join(
        [
            outcome,
            f"delay_s is {delay}. Intervals are at 95%. A value marked ? is undetermined, and is not stored.",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
            *(together if figures["determined_together"] else []),
            *["A value that is kept is the scene's, which these logs neither improve on nor contradict."]
            * any("(kept)" in cell for row in [[delay], *rows] for cell in row),
            *[f"The logs show too little motion of {', '.join(idle)}, which keep what the scene had."]
            * bool(idle),
            f"No such log can determine: {figures['never_determined']}.",
            *["`simbridge calibrate explore` proposes a motion for what is open."]
            * bool(figures["undetermined"]),
        ]
    )


@report_if_slow("Proposing a motion")
def explore_actuators(
    scene: Path, out: Path, seconds: float, rate: float, speed: float, seed: int
) -> CalibrationResult:
    folder, manifest = prepare_exploration(scene, out)
    proposal = design_excitation(folder, manifest, seconds, rate, speed, seed)
    joints = Kinematics(load_robot_model(folder, manifest.require_robot())).names
    columns = ["t", *(f"cmd_{joint}" for joint in joints)]
    rows = np.column_stack([np.arange(len(proposal.commands)) / rate, proposal.commands]).round(6)
    write_csv(out, [dict(zip(columns, row, strict=True)) for row in rows.tolist()])
    return {
        "seconds": rows[-1, 0],
        "first_posture": dict(zip(joints, rows[0, 1:].tolist(), strict=True)),
        "uncertainty_left": {
            name: {
                "proposed": float(proposal.uncertainty_ratios[:, column].mean()),
                "random": float(proposal.random_uncertainty_ratios[:, column].mean()),
            }
            for column, name in enumerate(PARAMETER_NAMES)
            if column not in LIMIT_INDICES
        },
    }


def format_actuator_exploration(figures: CalibrationResult, out: Path) -> str:
    posture = ", ".join(f"{angle:z.3f}" for angle in figures["first_posture"].values())
    return "\n".join(
        [
            f"{out} has {figures['seconds']:.1f} s of joint commands. Bring the arm to {posture} first.",
            "The arm's collisions with itself, its cables and whatever was not scanned are not checked.",
            "Log the commands and the angles, and give that to `simbridge calibrate actuators`.",
            *format_uncertainty_left(figures, "a random motion"),
        ]
    )


def _measure_joint_errors(rig: RobotTestbed, logs: Sequence[JointLog], unscored: float) -> dict[str, float]:
    """The root mean square, for each joint that is logged. The first share of each log only leads up."""
    with report_if_slow("Replaying the held-out motion"):
        each = [np.where(log.logged, (rig.replay(log) - log.angles) ** 2, np.nan) for log in logs]
    squares = np.concatenate([own[round(unscored * len(own)) :] for own in each])
    return {
        name: float(np.sqrt(np.nanmean(column)))
        for name, column in zip(rig.kinematics.names, squares.T, strict=True)
        if not np.isnan(column).all()
    }


def _combine_errors(errors: dict[str, float]) -> float:
    return float(np.sqrt(np.mean(np.square(list(errors.values())))))
