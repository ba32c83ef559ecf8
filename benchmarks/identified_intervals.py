"""How often the intervals of identified values hold the truth, in simulation."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from benchmarks.hidden_contacts import HIDDEN_CONTACT, RUNS, contact_fitted, on_offer
from benchmarks.hidden_motors import RATE, SPEED, hidden_motors, logged
from benchmarks.learning import table_scene
from benchmarks.timing import Rows
from reconstruct.scene.manifest import Manifest
from simbridge.sim.world import World, count_substeps
from simbridge.sysid import contact_exploration as planning
from simbridge.sysid.actuator_exploration import find_free_joint_box, sample_segments, segments_to_commands
from simbridge.sysid.actuator_fit import fit_motors
from simbridge.sysid.actuator_model import DELAY_INDEX, PARAMETER_NAMES, RobotTestbed
from simbridge.sysid.validation import Estimate, read_complete_manifest

MOTOR_STUDIES, CONTACT_STUDIES, STUDY_SECONDS = range(30), range(100), 16.0
WANDER, WANDER_SECONDS = 0.001, 0.1
Finding = tuple[str, Estimate, float]  # A value's name, its estimate and the truth.


def identified_coverage(data: Path, out: Path) -> Rows:
    """How often the 95% intervals hold the hidden values. Each study draws those, and the noise, anew."""
    yield ["Value", "Noise", "Studies", "Determined", "Covered", "Median half-width"]
    scene, manifest = read_complete_manifest(table_scene(out, 0))
    for noise, wander in (("Encoders", 0.0), ("Encoders, and a slow error", WANDER)):
        found = [row for seed in MOTOR_STUDIES for row in motor_study(scene, manifest, seed, wander)]
        yield from _covered(found, noise, len(MOTOR_STUDIES))
    found = [row for seed in CONTACT_STUDIES for row in contact_study(scene, manifest, seed)]
    yield from _covered(found, "Tracker, and a patchy surface", len(CONTACT_STUDIES))


def motor_study(scene: Path, manifest: Manifest, seed: int, wander: float) -> list[Finding]:
    """A random motion. `wander` is the deviation of an error that lasts, as what a model lacks does."""
    rng = np.random.default_rng([seed, 2])
    with closing(RobotTestbed(scene, manifest)) as rig, closing(World(scene, manifest)) as world:
        room, names = find_free_joint_box(world, SPEED * rig.max_speeds, rng), rig.kinematics.names
        hidden, _, counted = hidden_motors(rig, room, rng)
        ticks = RATE * count_substeps(RATE)  # The simulated robot's delay is a whole number of these.
        hidden[:, DELAY_INDEX], counted[1:, DELAY_INDEX] = (
            round(hidden[0, DELAY_INDEX] * ticks) / ticks,
            False,
        )
        commands = segments_to_commands(sample_segments(rng, 1, STUDY_SECONDS, len(names)), room, RATE)[:, 0]
        log, kept = (
            logged(scene, manifest, names, hidden, commands, rng),
            np.exp(-1 / (RATE * WANDER_SECONDS)),
        )
        slow = lfilter([np.sqrt(1 - kept**2)], [1, -kept], rng.normal(0, wander, commands.shape), axis=0)
        fit = fit_motors(rig, [replace(log, angles=log.angles + slow)])
    found = [[fit.delay, *fit.joints[name].values()] for name in names]
    return [
        (PARAMETER_NAMES[column], found[row][column], hidden[row, column])
        for row, column in np.argwhere(counted)
    ]


def contact_study(scene: Path, manifest: Manifest, seed: int) -> list[Finding]:
    """The proposed runs, of each object in turn."""
    rng, entry = np.random.default_rng([seed, 4]), manifest.objects[seed % len(manifest.objects)]
    (possible, offered), hidden = on_offer(scene, manifest, entry), rng.uniform(*HIDDEN_CONTACT)
    fit = contact_fitted(
        scene, manifest, entry, hidden, planning.choose_experiments(offered, possible, RUNS), rng
    )
    return list(zip(fit, fit.values(), hidden, strict=True))


def _covered(found: Sequence[Finding], noise: str, studies: int) -> Rows:
    names = list(dict.fromkeys(name for name, _, _ in found))
    for label, wanted in [*((f"`{name}`", [name]) for name in names), ("All of these", names)]:
        own = [(abs(each.value - truth), each.uncertainty) for name, each, truth in found if name in wanted]
        misses, widths = np.array([pair for pair in own if pair[1] is not None]).T
        width = f"{np.median(widths):.2g}" if len(wanted) == 1 else ""
        yield [
            label,
            noise,
            str(studies),
            f"{len(widths)}/{len(own)}",
            f"{np.mean(misses <= widths):.1%}",
            width,
        ]
