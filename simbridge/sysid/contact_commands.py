"""`calibrate contact` and `calibrate explore --object` from end to end, and their findings in words."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from reconstruct.bodies.rigid_bodies import DEFAULT_OBJECT_FRICTION as DEFAULT_FRICTION
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import transform_points
from reconstruct.runtime.hashing import hash_file
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest, PhysicalValue, SceneObject, Support
from simbridge.editing.concurrent_update import FitDependencies
from simbridge.editing.draft import Draft
from simbridge.randomization.ranges import find_object_support
from simbridge.sim.world import World
from simbridge.sysid import contact_exploration as planning
from simbridge.sysid.contact_fit import ContactFit, ContactTestbed, fit_contact
from simbridge.sysid.logs import ObjectRun, read_object_runs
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

MIN_RUNS = 4
RANDOM_PLANS = 20
UNOBSERVABLE_QUANTITIES = (
    "the mass, which does not change how a free object moves; "
    "the object's and the support's own shares, since only their product acts"
)
REQUIRED_RUNS = {
    "friction": "friction, which needs runs in which the object slides",
    "restitution": "restitution, which needs two or more runs in which it is dropped from 10 cm or more",
}


@report_if_slow("Calibrating the contact")
def calibrate_contact(
    scene: Path, logs: Sequence[Path], hold_out: Sequence[Path], name: str | None, origin: str
) -> CalibrationResult:
    folder, manifest = read_complete_manifest(scene)
    entry = _find_rigid_object(manifest, name)
    if origin not in ("center", "base"):
        raise unknown_name_error("origin", origin, ("center", "base"))
    refuse_overlap(logs, hold_out)
    baseline = FitDependencies.record(folder, manifest, partial(_select_pair, name=entry.name))
    fitted, held = ([run for path in paths for run in read_object_runs(path)] for paths in (logs, hold_out))
    if len(fitted) < MIN_RUNS:
        raise InputError(
            f"The logs hold {len(fitted)} runs. Give at least {MIN_RUNS}, named in a `run` column."
        )
    if not held:
        count = max(1, round(HELD_OUT_SHARE * len(fitted)))
        fitted, held = fitted[:-count], fitted[-count:]
    support = find_object_support(manifest, entry)
    tracked = np.array(entry.center_of_mass.value) * (origin == "center")

    def misses(entry: SceneObject, support: Support) -> np.ndarray:
        with closing(ContactTestbed(folder, manifest, entry, support, tracked, fitted)) as table:
            return _measure_final_errors(table, held)

    with closing(ContactTestbed(folder, manifest, entry, support, tracked, fitted)) as table:
        fit = fit_contact(table, fitted)
    baseline.check()
    values: dict[str, Estimate] = vars(fit)
    undetermined = [key for key, estimate in values.items() if estimate.uncertainty is None]
    if len(undetermined) == len(values):
        raise InputError(f"The logs determine neither {', nor '.join(REQUIRED_RUNS.values())}.")
    with report_if_slow("Replaying the held-out runs"):
        before, after = misses(entry, support), misses(*_apply_contact_fit(entry, support, fit))
    errors = {"before": float(before[0]), "after": float(after[0])}
    if stored := accept_fit(errors, "m"):
        with baseline.revise() as draft:
            present = draft.require_entry(entry.name)
            _store_contact(draft, present, find_object_support(draft.manifest, present), fit)
    return {
        "object": entry.name,
        "support": support.name,
        "held_out_runs": len(held),
        "held_out_drops": sum(run.kind == "drop" for run in held),
        "held_out_miss_m": errors,
        "held_out_turn_rad": {"before": float(before[1]), "after": float(after[1])},
        "values": {key: asdict(estimate) for key, estimate in values.items()},
        "undetermined": undetermined,
        "never_determined": UNOBSERVABLE_QUANTITIES,
        "stored": stored,
    }


def _select_pair(folder: Path, manifest: Manifest, name: str) -> dict[str, object]:
    """The mass plays no part in free motion, so the object may be weighed during the fit."""
    entry = next((entry for entry in manifest.objects if entry.name == name), None)
    if entry is None:
        return {}
    support = find_object_support(manifest, entry)
    return {
        f"the shape of {name}": (hash_file(folder / entry.collision), entry.center_of_mass.value),
        f"the contact of {name}": (entry.friction, entry.restitution),
        f"the support of {name}": (support.name, support.friction, support.restitution),
    }


def format_contact_fit(figures: CalibrationResult) -> str:
    miss = {when: 1000 * metres for when, metres in figures["held_out_miss_m"].items()}
    known = [
        f"{name} is {Estimate(**estimate)}"
        for name, estimate in figures["values"].items()
        if name not in figures["undetermined"]
    ]
    return "\n".join(
        [
            f"On {figures['held_out_runs']} held-out runs, open loop, the median miss of the last position "
            + "(for a drop, of its bounce's height) " * bool(figures["held_out_drops"])
            + f"goes from {miss['before']:.1f} to {miss['after']:.1f} mm.",
            f"Between {figures['object']} and {figures['support']}, {' and '.join(known)} (at 95%).",
            *(f"These logs do not determine {REQUIRED_RUNS[name]}." for name in figures["undetermined"]),
            f"No such log can determine: {figures['never_determined']}.",
        ]
    )


@report_if_slow("Proposing runs")
def explore_contact(
    scene: Path, out: Path | None, name: str, runs: int, speed: float, seed: int
) -> CalibrationResult:
    folder, manifest = prepare_exploration(scene, out)
    entry, rng = _find_rigid_object(manifest, name), np.random.default_rng(seed)
    with closing(World(folder, manifest)) as world:
        possible = planning.sample_prior(world, entry)
        offered, run_up = (
            planning.list_experiments(world, entry, possible[0, 0], speed),
            planning.scale_run_up(world),
        )
        start = transform_points(world.robot.base_from_scene, np.array(entry.scene_from_object)[:3, 3])
    chosen = planning.choose_experiments(offered, possible, runs)
    rows = [_experiment_to_row(number, each) for number, each in enumerate(chosen, start=1)]
    if out is not None:
        write_csv(out, rows)
    by_chance = [
        planning.predict_uncertainty_ratios(planning.sample_experiments(offered, runs, rng), possible)
        for _ in range(RANDOM_PLANS)
    ]
    left = zip(
        REQUIRED_RUNS,
        planning.predict_uncertainty_ratios(chosen, possible),
        np.mean(by_chance, axis=0),
        strict=True,
    )
    return {
        "object": entry.name,
        "support": find_object_support(manifest, entry).name,
        "start_xyz_m": start.round(3).tolist(),
        "run_up_m": run_up,
        "runs": rows,
        "uncertainty_left": {
            key: {"proposed": float(own), "random": float(other)} for key, own, other in left
        },
    }


def format_contact_exploration(figures: CalibrationResult) -> str:
    orders = {
        "slide": "Push it low down, at {heading_rad:z.2f} rad from the base's x, to {speed_m_s:.2f} m/s "
        "within {run_up:.2f} m. Stop the tool at once. It has {room_m:.2f} m to slide.",
        "drop": "Lift it level by {height_m:.3f} m, hold it still, and let go.",
    }
    counts = Counter(orders[row["kind"]].format(**row, run_up=figures["run_up_m"]) for row in figures["runs"])
    name, start = figures["object"], ", ".join(f"{x:z.3f}" for x in figures["start_xyz_m"])
    return "\n".join(
        [
            f"Before each run, put {name} on {figures['support']} at {start} m, in the base's frame.",
            *(f"  {count} x  {words}" for words, count in counts.most_common()),
            "Take the kinds in turn, since the last fifth of a log is held out. Drop nothing that may break.",
            "The arm's way there, its grip and its acceleration are not checked. A hand will do as well.",
            "Log run, t, x, y, z, qw, qx, qy and qz, at 100 Hz if you can, from its release until it rests.",
            f"Give that to `simbridge calibrate contact SCENE LOG --object {name}`.",
            *format_uncertainty_left(figures, "random runs"),
        ]
    )


def _experiment_to_row(number: int, experiment: planning.Experiment) -> CalibrationResult:
    slide = {"speed_m_s": experiment.speed, "heading_rad": experiment.heading, "room_m": experiment.room}
    return (
        {"run": number, "kind": "slide" if experiment.speed else "drop"}
        | {key: round(value, 3) if experiment.speed else None for key, value in slide.items()}
        | {"height_m": experiment.height or None}
    )


def _measure_final_errors(table: ContactTestbed, runs: Sequence[ObjectRun]) -> np.ndarray:
    """The medians, of position and of rotation. Where a drop ends is chance, so its bounce stands in."""
    each = [
        table.measure_pose_errors(run).mean(0) if run.kind == "drop" else table.measure_pose_errors(run)[-1]
        for run in runs
    ]
    return np.asarray(np.median(each, axis=0))


def _find_rigid_object(manifest: Manifest, name: str | None) -> SceneObject:
    entries = {entry.name: entry for entry in manifest.objects if entry.kind == "rigid"}
    if name is None and len(entries) != 1:
        raise InputError(
            f"Say with --object which of these was logged: {', '.join(entries) or 'there is none'}."
        )
    if name is not None and name not in entries:
        raise unknown_name_error("rigid object", name, entries)
    return entries[name or next(iter(entries))]


def _apply_contact_fit(entry: SceneObject, support: Support, fit: ContactFit) -> tuple[SceneObject, Support]:
    """The support keeps its value, as the unit, unless that is too small for the product."""
    for name, pair in vars(fit).items():
        if pair.uncertainty is not None:
            held = getattr(support, name)
            too_small = held.value < (pair.value + pair.uncertainty if name == "restitution" else 0.1)
            if too_small:
                held = PhysicalValue[float](value=1.0)
            own = Estimate(pair.value / held.value, pair.uncertainty / held.value).to_physical()
            if name == "friction":
                own = own.model_copy(update={"grip": _choose_grip(entry)})
            entry, support = entry.model_copy(update={name: own}), support.model_copy(update={name: held})
    return entry, support


def _choose_grip(entry: SceneObject) -> float:
    """The friction that fingers meet. Sliding on a table says nothing of it, so a fit leaves it as it was."""
    if entry.friction.grip is not None:
        return entry.friction.grip
    return DEFAULT_FRICTION if entry.friction.source == "identified" else entry.friction.value


def _store_contact(draft: Draft, entry: SceneObject, old: Support, fit: ContactFit) -> None:
    """If the support's value changes, the other objects' follow, so that they behave on it as before."""
    entry, support = _apply_contact_fit(entry, old, fit)
    draft.update_manifest(
        supports=[support if each.name == old.name else each for each in draft.manifest.supports]
    )
    for other in draft.manifest.objects:
        for name in vars(fit):
            before, now = getattr(old, name).value, getattr(support, name).value
            if before != now:
                held, ratio = getattr(other, name), before / now
                scaled = {
                    "value": held.value * ratio,
                    "uncertainty": held.uncertainty and held.uncertainty * ratio,
                    "grip": _choose_grip(other) if name == "friction" else None,
                }
                other = other.model_copy(update={name: held.model_copy(update=scaled)})
        draft.put(entry if other.name == entry.name else other)
