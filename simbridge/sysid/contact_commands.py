"""The commands `calibrate contact` and `calibrate explore --object`, and the text that they print."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from reconstruct.bodies.rigid_bodies import DEFAULT_OBJECT_FRICTION
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import transform_points
from reconstruct.runtime.hashing import hash_file
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest, PhysicalValue, SceneObject, Support
from simbridge.editing.draft import Draft, FitDependencies
from simbridge.randomization.ranges import find_object_support
from simbridge.sim.world import World
from simbridge.sysid import contact_exploration, validation
from simbridge.sysid.contact_fit import ContactFit, ContactTestbed, fit_contact
from simbridge.sysid.logs import ObjectRun, read_object_runs
from simbridge.sysid.validation import HELD_OUT_SHARE, CalibrationResult, Estimate, accept_fit
from simbridge.tables.writing import write_csv

MIN_RUNS = 4
RANDOM_PLANS = 20
UNOBSERVABLE_QUANTITIES = (
    "the mass, which does not change how a free object moves; "
    "the object's and the support's separate values, since only their product matters"
)
REQUIRED_RUNS = {
    "friction": "friction, which needs runs in which the object slides",
    "restitution": "restitution, which needs two or more runs in which it is dropped from 10 cm or more",
}


@report_if_slow("Calibrating the contact")
def calibrate_contact(
    scene: Path, logs: Sequence[Path], hold_out: Sequence[Path], name: str | None, origin: str
) -> CalibrationResult:
    """Fit an object's friction and restitution, and store them unless they do worse on held-out runs."""
    folder, manifest = validation.read_complete_manifest(scene)
    entry = _find_rigid_object(manifest, name)
    if origin not in ("center", "base"):
        raise unknown_name_error("origin", origin, ("center", "base"))
    validation.refuse_overlap(logs, hold_out)
    dependencies = FitDependencies.record(folder, manifest, partial(_select_pair, name=entry.name))
    fitted = [run for path in logs for run in read_object_runs(path)]
    held_out = [run for path in hold_out for run in read_object_runs(path)]
    if len(fitted) < MIN_RUNS:
        raise InputError(f"The logs hold {len(fitted)} runs. Give at least {MIN_RUNS}, with a `run` column.")
    if not held_out:
        count = max(1, round(HELD_OUT_SHARE * len(fitted)))
        fitted, held_out = fitted[:-count], fitted[-count:]
    support = find_object_support(manifest, entry)
    tracked = np.array(entry.center_of_mass.value) * (origin == "center")

    def validate(entry: SceneObject, support: Support) -> np.ndarray:
        with closing(ContactTestbed(folder, manifest, entry, support, tracked, fitted)) as testbed:
            return _measure_final_errors(testbed, held_out)

    with closing(ContactTestbed(folder, manifest, entry, support, tracked, fitted)) as testbed:
        fit = fit_contact(testbed, fitted)
    dependencies.check()
    values: dict[str, Estimate] = vars(fit)
    undetermined = [key for key, estimate in values.items() if estimate.uncertainty is None]
    if len(undetermined) == len(values):
        raise InputError(f"The logs determine neither {', nor '.join(REQUIRED_RUNS.values())}.")
    with report_if_slow("Replaying the held-out runs"):
        before, after = validate(entry, support), validate(*_apply_contact_fit(entry, support, fit))
    errors = {"before": float(before[0]), "after": float(after[0])}
    if stored := accept_fit(errors, "m"):
        with dependencies.revise() as draft:
            current = draft.require_entry(entry.name)
            _store_contact(draft, current, find_object_support(draft.manifest, current), fit)
    return {
        "object": entry.name,
        "support": support.name,
        "held_out_runs": len(held_out),
        "held_out_drops": sum(run.kind == "drop" for run in held_out),
        "held_out_miss_m": errors,
        "held_out_turn_rad": {"before": float(before[1]), "after": float(after[1])},
        "values": {key: asdict(estimate) for key, estimate in values.items()},
        "undetermined": undetermined,
        "never_determined": UNOBSERVABLE_QUANTITIES,
        "stored": stored,
    }


def _select_pair(folder: Path, manifest: Manifest, name: str) -> dict[str, object]:
    """Return what a contact fit depends on: the object's shape, and the two bodies' contact coefficients."""
    entry = next((entry for entry in manifest.objects if entry.name == name), None)
    if entry is None:
        return {}
    support = find_object_support(manifest, entry)
    return {
        f"the shape of {name}": (hash_file(folder / entry.collision), entry.center_of_mass.value),
        f"the contact of {name}": (entry.friction, entry.restitution),
        f"the support of {name}": (support.name, support.friction, support.restitution),
    }


def format_contact_fit(result: CalibrationResult) -> str:
    before, after = (1000 * result["held_out_miss_m"][when] for when in ("before", "after"))
    determined = [name for name in result["values"] if name not in result["undetermined"]]
    values = " and ".join(f"{name} is {Estimate(**result['values'][name])}" for name in determined)
    note = " (for a drop, of its bounce's height)" if result["held_out_drops"] else ""
    lines = [
        f"On {result['held_out_runs']} held-out runs, open loop, the median error of the last position{note} "
        f"goes from {before:.1f} to {after:.1f} mm.",
        f"Between {result['object']} and {result['support']}, {values} (at 95%).",
        *(f"These logs do not determine {REQUIRED_RUNS[name]}." for name in result["undetermined"]),
        f"No such log can determine: {result['never_determined']}.",
    ]
    return "\n".join(lines)


@report_if_slow("Proposing runs")
def explore_contact(
    scene: Path, out: Path | None, name: str, runs: int, speed: float, seed: int
) -> CalibrationResult:
    """Plan the most informative slides and drops of an object, and write them to `out` if it is given."""
    folder, manifest = validation.prepare_exploration(scene, out)
    entry = _find_rigid_object(manifest, name)
    rng = np.random.default_rng(seed)
    with closing(World(folder, manifest)) as world:
        prior = contact_exploration.sample_prior(world, entry)
        candidates = contact_exploration.list_experiments(world, entry, prior[0, 0], speed)
        run_up = contact_exploration.scale_run_up(world)
        start = transform_points(world.robot.base_from_scene, np.array(entry.scene_from_object)[:3, 3])
    chosen = contact_exploration.choose_experiments(candidates, prior, runs)
    rows = [_experiment_to_row(number, experiment) for number, experiment in enumerate(chosen, start=1)]
    if out is not None:
        write_csv(out, rows)
    random_plans = [
        contact_exploration.sample_experiments(candidates, runs, rng) for _ in range(RANDOM_PLANS)
    ]
    random = np.mean(
        [contact_exploration.predict_uncertainty_ratios(plan, prior) for plan in random_plans], axis=0
    )
    ratios = zip(
        REQUIRED_RUNS, contact_exploration.predict_uncertainty_ratios(chosen, prior), random, strict=True
    )
    return {
        "object": entry.name,
        "support": find_object_support(manifest, entry).name,
        "start_xyz_m": start.round(3).tolist(),
        "run_up_m": run_up,
        "runs": rows,
        "uncertainty_left": {key: {"proposed": float(a), "random": float(b)} for key, a, b in ratios},
    }


def format_contact_exploration(result: CalibrationResult) -> str:
    templates = {
        "slide": "Push it low down, at {heading_rad:z.2f} rad from the base's x, to {speed_m_s:.2f} m/s "
        "within {run_up:.2f} m. Stop the tool at once. It has {room_m:.2f} m to slide.",
        "drop": "Lift it level by {height_m:.3f} m, hold it still, and let go.",
    }
    run_up = result["run_up_m"]
    counts = Counter(templates[row["kind"]].format(**row, run_up=run_up) for row in result["runs"])
    name = result["object"]
    start = ", ".join(f"{x:z.3f}" for x in result["start_xyz_m"])
    instructions = "".join(f"  {count} x  {text}\n" for text, count in counts.most_common())
    return (
        f"Before each run, put {name} on {result['support']} at {start} m, in the base's frame.\n"
        f"{instructions}"
        "Alternate the kinds, since the last fifth of a log is held out. Drop nothing that may break.\n"
        "The arm's path, grasp and acceleration are not checked. You may also do the runs by hand.\n"
        "Log run, t, x, y, z, qw, qx, qy and qz, at 100 Hz if you can, from its release until it rests.\n"
        f"Give the log to `simbridge calibrate contact SCENE LOG --object {name}`.\n"
    ) + validation.format_uncertainty_left(result, "random runs")


def _experiment_to_row(number: int, experiment: contact_exploration.Experiment) -> CalibrationResult:
    slide = {"speed_m_s": experiment.speed, "heading_rad": experiment.heading, "room_m": experiment.room}
    return (
        {"run": number, "kind": "slide" if experiment.speed else "drop"}
        | {key: round(value, 3) if experiment.speed else None for key, value in slide.items()}
        | {"height_m": experiment.height or None}
    )


def _measure_final_errors(testbed: ContactTestbed, runs: Sequence[ObjectRun]) -> np.ndarray:
    """Return the median over runs of the final position and rotation errors. Drops use their mean error."""
    errors = []
    for run in runs:
        samples = testbed.measure_pose_errors(run)
        errors.append(samples.mean(0) if run.kind == "drop" else samples[-1])
    return np.asarray(np.median(errors, axis=0))


def _find_rigid_object(manifest: Manifest, name: str | None) -> SceneObject:
    entries = {entry.name: entry for entry in manifest.objects if entry.kind == "rigid"}
    if name is None and len(entries) != 1:
        raise InputError(f"Specify with --object which was logged: {', '.join(entries) or 'there is none'}.")
    if name is not None and name not in entries:
        raise unknown_name_error("rigid object", name, entries)
    return entries[name or next(iter(entries))]


def _apply_contact_fit(entry: SceneObject, support: Support, fit: ContactFit) -> tuple[SceneObject, Support]:
    """Return the object and support, updated so that their coefficients multiply to the fitted values."""
    for name, pair in vars(fit).items():
        if pair.uncertainty is not None:
            minimum = pair.value + pair.uncertainty if name == "restitution" else 0.1
            if getattr(support, name).value < minimum:
                support = support.model_copy(update={name: PhysicalValue[float](value=1.0)})
            factor = getattr(support, name).value
            value = Estimate(pair.value / factor, pair.uncertainty / factor).to_physical()
            if name == "friction":
                value = value.model_copy(update={"grip": _choose_grip(entry)})
            entry = entry.model_copy(update={name: value})
    return entry, support


def _choose_grip(entry: SceneObject) -> float:
    """Return the friction between an object and the fingers, which a fit on the support must not change."""
    if entry.friction.grip is not None:
        return entry.friction.grip
    return DEFAULT_OBJECT_FRICTION if entry.friction.source == "identified" else entry.friction.value


def _store_contact(draft: Draft, entry: SceneObject, old: Support, fit: ContactFit) -> None:
    """Store a contact fit. If the support's coefficient changes, rescale the other objects' to compensate."""
    entry, support = _apply_contact_fit(entry, old, fit)
    supports = [support if other.name == old.name else other for other in draft.manifest.supports]
    draft.update_manifest(supports=supports)
    for other in draft.manifest.objects:
        for name in vars(fit):
            before, now = getattr(old, name).value, getattr(support, name).value
            if before != now:
                stored = getattr(other, name)
                ratio = before / now
                scaled = {
                    "value": stored.value * ratio,
                    "uncertainty": stored.uncertainty and stored.uncertainty * ratio,
                    "grip": _choose_grip(other) if name == "friction" else None,
                }
                other = other.model_copy(update={name: stored.model_copy(update=scaled)})
        draft.put(entry if other.name == entry.name else other)
