"""What the calibrations of motors and contacts found, in words."""

from collections import defaultdict
from pathlib import Path

from simbridge.calibration.dynamics import REMEDIES, Figures
from simbridge.calibration.estimates import Estimate
from simbridge.gap.settings import parts_of


def of_actuators(figures: Figures) -> str:
    table: dict[str, dict[str, str]] = defaultdict(dict)
    for key, estimate in figures["values"].items():
        setting, joint = parts_of(key)
        unmet = estimate == {"value": 0, "uncertainty": None}
        table[setting.name][joint] = "not reached" if unmet else str(Estimate(**estimate))
    delay, joints = table.pop("delay_s")[""], list(table["lag_s"])
    rows = [["", *joints], *([name, *own.values()] for name, own in table.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    errors = figures["held_out_error_rad"]
    return "\n".join(
        [
            f"On held-out motion, open loop, the error goes from {errors['before']:.4f} to "
            f"{errors['after']:.4f} rad RMS.",
            f"delay_s is {delay}. Intervals are at 95%. The logs do not determine a value marked ?.",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
            f"No such log can determine: {figures['never_determined']}.",
            *["`simbridge calibrate explore` proposes a motion for what is open."]
            * bool(figures["undetermined"]),
        ]
    )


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


def of_exploration(figures: Figures, out: Path) -> str:
    posture = ", ".join(f"{angle:z.3f}" for angle in figures["first_posture"].values())
    return "\n".join(
        [
            f"{out} has {figures['seconds']:.1f} s of joint commands. Bring the arm to {posture} first.",
            "The arm's collisions with itself, its cables and whatever was not scanned are not checked.",
            "Log the commands and the angles, and give that to `simbridge calibrate actuators`.",
            "Expected share of the uncertainty that is left (after a random motion):",
            *(
                f"  {name:<22}{left['proposed']:>4.0%} ({left['random']:.0%})"
                for name, left in figures["uncertainty_left"].items()
            ),
        ]
    )
