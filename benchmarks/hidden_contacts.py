"""Proposed runs against random ones, of a simulated object whose friction and restitution are hidden."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.hidden_motors import SPEED
from benchmarks.learning import BOX, table_scene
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
RUNS, TRACKER_RATE = 8, 120
HIDDEN_CONTACT = (0.15, 0.05), (0.6, 0.6)  # The least and the most friction and restitution.
PATCHINESS = 0.05  # The deviation of both from run to run, as a share.
TRACKER_NOISE_M, TRACKER_NOISE_RAD, TILT = 0.0002, 0.002, 0.02  # The last is of a dropped object.


def contact_exploration(data: Path, out: Path) -> Rows:
    """Random runs are drawn from the same slides and drops as the proposed ones are chosen from."""
    yield ["Seed", "Error of the values: proposed", "Random"]
    scene, manifest = read_complete_manifest(table_scene(out, 0))
    errors = []
    for seed in SEEDS:
        errors.append(contact_errors_after_each(scene, manifest, _box(manifest), seed))
        yield [str(seed), *(f"{error:.3f}" for error in errors[-1])]
    yield ["Mean", *(f"{error:.3f}" for error in np.mean(errors, axis=0))]


def contact_errors_after_each(
    scene: Path, manifest: Manifest, entry: SceneObject, seed: int, runs: int = RUNS
) -> list[float]:
    """The RMS error of friction and restitution, in their typical sizes. An open one stays as it was."""
    rng, (possible, offered) = np.random.default_rng([seed, 3]), on_offer(scene, manifest, entry)
    hidden, errors = rng.uniform(*HIDDEN_CONTACT), []
    for plan in (
        planning.choose_experiments(offered, possible, runs),
        planning.sample_experiments(offered, runs, rng),
    ):
        fit = contact_fitted(scene, manifest, entry, hidden, plan, rng)
        found = [
            getattr(entry, name).value * getattr(find_object_support(manifest, entry), name).value
            if estimate.uncertainty is None
            else estimate.value
            for name, estimate in fit.items()
        ]
        errors.append(float(np.sqrt(np.mean(((found - hidden) / planning.UNINFORMED_DEVIATIONS) ** 2))))
    return errors


def contact_fitted(
    scene: Path,
    manifest: Manifest,
    entry: SceneObject,
    hidden: np.ndarray,
    plan: Sequence[planning.Experiment],
    rng: np.random.Generator,
) -> dict[str, Estimate]:
    """From the noisy poses alone of a simulated object whose friction and restitution are `hidden`."""
    center, stored = np.array(entry.center_of_mass.value), np.array(entry.scene_from_object)[:3, :3]
    runs, still = [], np.zeros(3)
    resting = ObjectRun(np.zeros(1), (stored @ center)[None], stored[None], still, still, still)
    with closing(
        ContactTestbed(scene, manifest, entry, find_object_support(manifest, entry), center, [resting])
    ) as table:
        for each in plan:
            table.set_contact(*hidden * rng.normal(1, PATCHINESS, 2))
            turn = Rotation.from_rotvec(rng.normal(0, TILT * bool(each.height), 3)).as_matrix()
            velocity = each.speed * np.array([np.cos(each.heading), np.sin(each.heading), 0])
            first = ObjectRun(
                resting.times,
                np.add(resting.positions, (0, 0, each.height)),
                (turn @ stored)[None],
                velocity,
                still,
                still,
            )
            seconds = (
                0.1 + each.speed / (hidden[0] * GRAVITY_M_S2) + 4 * np.sqrt(2 * each.height / GRAVITY_M_S2)
            )
            times = np.arange(0, seconds, 1 / TRACKER_RATE)
            positions, rotations = table.simulate_run(first, times)
            wobble = Rotation.from_rotvec(rng.normal(0, TRACKER_NOISE_RAD, positions.shape))
            positions += rng.normal(0, TRACKER_NOISE_M, positions.shape)
            runs.append(make_object_run(times, positions, wobble * Rotation.from_matrix(rotations)))
        return vars(fit_contact(table, runs))


def on_offer(
    scene: Path, manifest: Manifest, entry: SceneObject
) -> tuple[np.ndarray, list[planning.Experiment]]:
    with closing(World(scene, manifest)) as world:
        possible = planning.sample_prior(world, entry)
        return possible, planning.list_experiments(world, entry, possible[0, 0], SPEED)


def _box(manifest: Manifest) -> SceneObject:
    return next(entry for entry in manifest.objects if entry.name == BOX[-1])
