"""Measure in simulation how often the intervals of identified parameters contain the true values."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from benchmarks.hidden_contacts import (
    CONTACT_BOUNDS,
    RUNS,
    list_candidate_experiments,
    simulate_and_fit_contact,
)
from benchmarks.hidden_motors import RATE_HZ, SPEED_FRACTION, sample_hidden_motors, simulate_joint_log
from benchmarks.learning import build_table_scene
from benchmarks.timing import Rows
from reconstruct.scene.manifest import Manifest
from simbridge.sim.world import World, count_substeps
from simbridge.sysid import contact_exploration as planning
from simbridge.sysid.actuator_exploration import find_free_joint_box, sample_segments, segments_to_commands
from simbridge.sysid.actuator_fit import fit_motors
from simbridge.sysid.actuator_model import DELAY_INDEX, PARAMETER_NAMES, RobotTestbed
from simbridge.sysid.validation import Estimate, read_complete_manifest

MOTOR_STUDIES, CONTACT_STUDIES, STUDY_SECONDS = range(30), range(100), 16.0
DRIFT_RAD, DRIFT_CORRELATION_S = 0.001, 0.1
Finding = tuple[str, Estimate, float]  # A value's name, its estimate and the truth.


def identified_coverage(data: Path, out: Path) -> Rows:
    """Tabulate the coverage of the 95% intervals. Each study samples new hidden values and new noise."""
    yield ["Value", "Noise", "Studies", "Determined", "Covered", "Median half-width"]
    scene, manifest = read_complete_manifest(build_table_scene(out, 0))
    for noise, drift in (("Encoders", 0.0), ("Encoders, and a slow error", DRIFT_RAD)):
        estimates = [row for seed in MOTOR_STUDIES for row in run_motor_study(scene, manifest, seed, drift)]
        yield from _tabulate_coverage(estimates, noise, len(MOTOR_STUDIES))
    estimates = [row for seed in CONTACT_STUDIES for row in run_contact_study(scene, manifest, seed)]
    yield from _tabulate_coverage(estimates, "Tracker, and a patchy surface", len(CONTACT_STUDIES))


def run_motor_study(scene: Path, manifest: Manifest, seed: int, drift: float) -> list[Finding]:
    """Fit motors to a random motion. `drift` is the standard deviation of a slow, unmodeled error."""
    rng = np.random.default_rng([seed, 2])
    with closing(RobotTestbed(scene, manifest)) as testbed, closing(World(scene, manifest)) as world:
        joint_box, names = (
            find_free_joint_box(world, SPEED_FRACTION * testbed.max_speeds, rng),
            testbed.kinematics.names,
        )
        hidden, _, is_scored = sample_hidden_motors(testbed, joint_box, rng)
        ticks = RATE_HZ * count_substeps(RATE_HZ)  # The simulated robot's delay is a whole number of these.
        hidden[:, DELAY_INDEX], is_scored[1:, DELAY_INDEX] = (
            round(hidden[0, DELAY_INDEX] * ticks) / ticks,
            False,
        )
        commands = segments_to_commands(
            sample_segments(rng, 1, STUDY_SECONDS, len(names)), joint_box, RATE_HZ
        )[:, 0]
        log, decay = (
            simulate_joint_log(scene, manifest, names, hidden, commands, rng),
            np.exp(-1 / (RATE_HZ * DRIFT_CORRELATION_S)),
        )
        slow = lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(0, drift, commands.shape), axis=0)
        fit = fit_motors(testbed, [replace(log, angles=log.angles + slow)])
    estimates = [[fit.delay, *fit.joints[name].values()] for name in names]
    return [
        (PARAMETER_NAMES[column], estimates[row][column], hidden[row, column])
        for row, column in np.argwhere(is_scored)
    ]


def run_contact_study(scene: Path, manifest: Manifest, seed: int) -> list[Finding]:
    """Fit one object's contact parameters to the proposed experiments. The seed selects the object."""
    rng, entry = np.random.default_rng([seed, 4]), manifest.objects[seed % len(manifest.objects)]
    (prior, candidates), hidden = (
        list_candidate_experiments(scene, manifest, entry),
        rng.uniform(*CONTACT_BOUNDS),
    )
    fit = simulate_and_fit_contact(
        scene, manifest, entry, hidden, planning.choose_experiments(candidates, prior, RUNS), rng
    )
    return list(zip(fit, fit.values(), hidden, strict=True))


def _tabulate_coverage(estimates: Sequence[Finding], noise: str, studies: int) -> Rows:
    names = list(dict.fromkeys(name for name, _, _ in estimates))
    for label, wanted in [*((f"`{name}`", [name]) for name in names), ("All of these", names)]:
        own = [
            (abs(each.value - truth), each.uncertainty) for name, each, truth in estimates if name in wanted
        ]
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
