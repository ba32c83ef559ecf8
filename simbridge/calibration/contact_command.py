"""`calibrate contact` from end to end, and its findings in words."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError, unknown_name
from reconstruct.scene.manifest import Manifest, SceneObject, Support
from simbridge.calibration.checking import HELD_SHARE, Figures, is_better, opened, refuse_overlap
from simbridge.calibration.contact import ContactFit, Table, fit_contact
from simbridge.calibration.estimates import Estimate
from simbridge.calibration.motion_logs import Run, read_runs
from simbridge.editing.draft import Draft, revised

FEWEST_RUNS = 4
OF_THE_PAIR = (
    "the mass, which does not change how a free object moves; "
    "the object's and the support's own shares, since only their product acts"
)
REMEDIES = {
    "friction": "friction, which needs runs in which the object slides",
    "restitution": "restitution, which needs runs in which it is dropped from 10 cm or more",
}


def calibrate_contact(
    scene: Path, logs: Sequence[Path], hold_out: Sequence[Path], name: str | None, origin: str
) -> Figures:
    folder, manifest = opened(scene)
    entry = _rigid_object(manifest, name)
    if origin not in ("center", "base"):
        raise unknown_name("origin", origin, ("center", "base"))
    refuse_overlap(logs, hold_out)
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
    if stored := is_better(errors, "m"):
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


def of_contact(figures: Figures) -> str:
    miss = {when: 1000 * metres for when, metres in figures["held_out_miss_m"].items()}
    known = [
        f"{name} is {Estimate(**estimate)}"
        for name, estimate in figures["values"].items()
        if name not in figures["undetermined"]
    ]
    return "\n".join(
        [
            f"On {figures['held_out_runs']} held-out runs, open loop, the median miss of the last position "
            f"goes from {miss['before']:.1f} to {miss['after']:.1f} mm.",
            f"Between {figures['object']} and {figures['support']}, {' and '.join(known)} (at 95%).",
            *(f"These logs do not determine {REMEDIES[name]}." for name in figures["undetermined"]),
            f"No such log can determine: {figures['never_determined']}.",
        ]
    )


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
