"""Compare proposed and random experiments on a simulated object with hidden friction and restitution."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.hidden_motors import SPEED_FRACTION
from benchmarks.learning import LIFT_BOX_OPTIONS, build_table_scene
from benchmarks.timing import Rows
from reconstruct.physics.settling import GRAVITY_M_S2
from reconstruct.scene.manifest import Manifest, SceneObject
from simbridge.randomization.ranges import find_object_support
from simbridge.sim.world import World
from simbridge.sysid import contact_exploration as planning
from simbridge.sysid.contact_fit import ContactTestbed, fit_contact
from simbridge.sysid.logs import ObjectRun, make_object_run
from simbridge.sysid.validation import Estimate, read_complete_manifest

SEEDS = range(10)
RUNS, TRACKER_RATE_HZ = 8, 120
CONTACT_BOUNDS = (0.15, 0.05), (0.6, 0.6)  # The minimum and maximum (friction, restitution).
CONTACT_VARIATION = 0.05  # The relative standard deviation of both from run to run.
TRACKER_NOISE_M, TRACKER_NOISE_RAD, DROP_TILT_RAD = 0.0002, 0.002, 0.02


def contact_exploration(data: Path, out: Path) -> Rows:
    """Compare the fit errors for each seed. Both plans choose from the same slides and drops."""
    yield ["Seed", "Error of the values: proposed", "Random"]
    scene, manifest = read_complete_manifest(build_table_scene(out, 0))
    errors = []
    for seed in SEEDS:
        errors.append(compare_contact_plans(scene, manifest, _find_box(manifest), seed))
        yield [str(seed), *(f"{error:.3f}" for error in errors[-1])]
    yield ["Mean", *(f"{error:.3f}" for error in np.mean(errors, axis=0))]


def compare_contact_plans(
    scene: Path, manifest: Manifest, entry: SceneObject, seed: int, runs: int = RUNS
) -> list[float]:
    """Return the normalized RMS error of friction and restitution after a proposed and a random plan.

    A value that the fit leaves undetermined keeps the scene's value.
    """
    rng, (prior, candidates) = (
        np.random.default_rng([seed, 3]),
        list_candidate_experiments(scene, manifest, entry),
    )
    hidden, errors = rng.uniform(*CONTACT_BOUNDS), []
    for plan in (
        planning.choose_experiments(candidates, prior, runs),
        planning.sample_experiments(candidates, runs, rng),
    ):
        fit = simulate_and_fit_contact(scene, manifest, entry, hidden, plan, rng)
        estimates = [
            getattr(entry, name).value * getattr(find_object_support(manifest, entry), name).value
            if estimate.uncertainty is None
            else estimate.value
            for name, estimate in fit.items()
        ]
        errors.append(float(np.sqrt(np.mean(((estimates - hidden) / planning.UNINFORMED_DEVIATIONS) ** 2))))
    return errors


def simulate_and_fit_contact(
    scene: Path,
    manifest: Manifest,
    entry: SceneObject,
    hidden: np.ndarray,
    plan: Sequence[planning.Experiment],
    rng: np.random.Generator,
) -> dict[str, Estimate]:
    """Simulate the plan with the `hidden` friction and restitution, and fit both from the noisy poses."""
    center, stored = np.array(entry.center_of_mass.value), np.array(entry.scene_from_object)[:3, :3]
    runs, still = [], np.zeros(3)
    resting = ObjectRun(np.zeros(1), (stored @ center)[None], stored[None], still, still, still)
    with closing(
        ContactTestbed(scene, manifest, entry, find_object_support(manifest, entry), center, [resting])
    ) as table:
        for experiment in plan:
            table.set_contact(*hidden * rng.normal(1, CONTACT_VARIATION, 2))
            turn = Rotation.from_rotvec(rng.normal(0, DROP_TILT_RAD * bool(experiment.height), 3)).as_matrix()
            velocity = experiment.speed * np.array(
                [np.cos(experiment.heading), np.sin(experiment.heading), 0]
            )
            first = ObjectRun(
                resting.times,
                np.add(resting.positions, (0, 0, experiment.height)),
                (turn @ stored)[None],
                velocity,
                still,
                still,
            )
            seconds = (
                0.1
                + experiment.speed / (hidden[0] * GRAVITY_M_S2)
                + 4 * np.sqrt(2 * experiment.height / GRAVITY_M_S2)
            )
            times = np.arange(0, seconds, 1 / TRACKER_RATE_HZ)
            positions, rotations = table.simulate_run(first, times)
            wobble = Rotation.from_rotvec(rng.normal(0, TRACKER_NOISE_RAD, positions.shape))
            positions += rng.normal(0, TRACKER_NOISE_M, positions.shape)
            runs.append(make_object_run(times, positions, wobble * Rotation.from_matrix(rotations)))
        return vars(fit_contact(table, runs))


def list_candidate_experiments(
    scene: Path, manifest: Manifest, entry: SceneObject
) -> tuple[np.ndarray, list[planning.Experiment]]:
    """Return samples from the object's prior, and the slides and drops that a plan can choose from."""
    with closing(World(scene, manifest)) as world:
        prior = planning.sample_prior(world, entry)
        return prior, planning.list_experiments(world, entry, prior[0, 0], SPEED_FRACTION)


def _find_box(manifest: Manifest) -> SceneObject:
    return next(entry for entry in manifest.objects if entry.name == LIFT_BOX_OPTIONS[-1])
