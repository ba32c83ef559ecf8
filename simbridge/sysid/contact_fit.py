"""Identify the friction and restitution between an object and its support from logs of its motion.

A tumbling object's path is discontinuous in these values, so the fit is a coarse-to-fine grid search on the
smoothed mean error. A bootstrap over the runs gives the uncertainty.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d, zoom
from scipy.special import stdtrit

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, pose_from_xyzw
from reconstruct.physics.settling import GRAVITY_M_S2
from reconstruct.runtime.progress import track
from reconstruct.scene.manifest import Manifest, SceneObject, Support
from reconstruct.scene.reader import read_convex_pieces
from reconstruct.scene.supports import make_test_table
from simbridge.core.proportions import TAIL_PROBABILITY
from simbridge.sim.world import MIN_PHYSICS_RATE_HZ, World, strip_geometry
from simbridge.sysid.logs import ObjectRun
from simbridge.sysid.validation import Estimate

COARSE_FRICTIONS = np.geomspace(0.04, 1.6, 13)
COARSE_RESTITUTIONS = np.linspace(0, 0.9, 6)
FINE_FRICTION_FACTORS = np.geomspace(1 / 1.4, 1.4, 9)
FINE_RESTITUTION_OFFSETS = np.linspace(-0.18, 0.18, 7)
MAX_COARSE_RUNS = 20
MAX_FINE_RUNS = 150
SAMPLES_PER_RUN = 12
BOOTSTRAP_SAMPLES = 200
GRID_UPSAMPLING = 10
ERROR_RESOLUTION_M = 1e-4  # Mean errors that differ by less than this count as equal.
MAX_INTERVAL_GRID_SHARE = 0.75  # A value whose interval spans more of the fine grid is undetermined.
# A dropped object topples at random, so only its height is compared, for this many fall times after it lands.
# Comparing whole poses estimated a restitution of 0.45 as anything from 0.25 to 0.6.
BOUNCE_FALL_TIMES = 1.5
MAX_RUN_S = 10.0
MAX_REST_HEIGHT_SPREAD_M = 0.01


@dataclass(frozen=True)
class ContactFit:
    """The coefficients of the contact pair. In PyBullet each is the object's value times the support's."""

    friction: Estimate
    restitution: Estimate


class ContactTestbed:
    """One object alone on a large support, in the simulator that `eval` uses.

    Logged positions refer to the point `tracked`, which is given in the object's frame. Logged heights may
    have any origin: the support's height is inferred from where the `runs` come to rest.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        entry: SceneObject,
        support: Support,
        tracked: np.ndarray,
        runs: Sequence[ObjectRun],
    ) -> None:
        self._tracked = tracked
        self._center = np.array(entry.center_of_mass.value)
        self.friction = entry.friction.value * support.friction.value  # The pair's value before the fit.
        self._radius = float(np.linalg.norm(entry.size)) / 2
        corners = np.vstack(read_convex_pieces(folder / entry.collision)) - tracked
        lowest = np.array([(corners @ run.rotations[-1, 2]).min() + run.positions[-1, 2] for run in runs])
        self._floor = float(np.median(lowest))
        if np.median(np.abs(lowest - self._floor)) > MAX_REST_HEIGHT_SPREAD_M:
            raise InputError(
                f"With the shape of {entry.name}, the runs end at heights {np.ptp(lowest):.2f} m apart. "
                "Check --object and --origin, that z is up, and that each run ends at rest."
            )
        endless = make_test_table(support, side=20.0, thickness=1.0)
        self._world = World(folder, strip_geometry(manifest, supports=[endless], objects=[entry]), robots={})
        self._principal_from_object = invert(self._world.client.get_inertial_frame(self._world.objects[0]))

    def set_contact(self, friction: float, restitution: float) -> None:
        """Override the contact pair's coefficients."""
        self._world.client.set_dynamics(self._world.statics[0], friction=1, restitution=1)
        self._world.client.set_dynamics(self._world.objects[0], friction=friction, restitution=restitution)

    def simulate_run(self, run: ObjectRun, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Simulate open loop from a run's initial state. Return the positions and rotations at `times`."""
        world, step = self._world, self._world.client.step
        origin = np.append(run.positions[0, :2], self._floor)
        rotation = run.rotations[0]
        world.place_object(0, make_pose(rotation, run.positions[0] - origin - rotation @ self._tracked))
        velocity = run.velocity + np.cross(run.angular_velocity, rotation @ (self._center - self._tracked))
        # PyBullet's velocities lag by half a step. Ignoring this loses 4% of the friction at 0.5 m/s.
        velocity -= run.acceleration / (2 * MIN_PHYSICS_RATE_HZ)
        world.client.set_velocity(world.objects[0], velocity.tolist(), run.angular_velocity.tolist())
        world.wake_objects()
        poses = []
        for count in np.diff(np.round(times * MIN_PHYSICS_RATE_HZ), prepend=0).astype(int):
            for _ in range(count):
                step()
            poses.append(world.client.get_base_pose(world.objects[0]))
        scene_from_object = pose_from_xyzw(*zip(*poses, strict=True)) @ self._principal_from_object
        rotations, positions = scene_from_object[:, :3, :3], scene_from_object[:, :3, 3]
        return positions + rotations @ self._tracked + origin, rotations

    def measure_pose_errors(self, run: ObjectRun) -> np.ndarray:
        """Return (samples, 2) position and rotation errors, in m and rad. For a drop, only height counts."""
        first, last = 0.0, MAX_RUN_S
        if run.kind == "drop":
            rising = run.velocity[2] / GRAVITY_M_S2
            falling = np.sqrt(2 * run.fall_height / GRAVITY_M_S2 + min(rising, 0) ** 2)
            first, last = rising + falling, rising + (1 + BOUNCE_FALL_TIMES) * falling
        start, end = np.searchsorted(run.times, (first, last), side="right") - 1
        rows = np.linspace(start, end, SAMPLES_PER_RUN + 1).round().astype(int)[1:]
        positions, rotations = self.simulate_run(run, run.times[rows])
        offsets = positions - run.positions[rows]
        if run.kind == "drop":
            return np.outer(np.abs(offsets[:, 2]), (1, 0))
        cosines = (np.einsum("nij,nij->n", rotations, run.rotations[rows]) - 1) / 2
        return np.column_stack([np.linalg.norm(offsets, axis=1), np.arccos(cosines.clip(-1, 1))])

    def evaluate_grid(
        self, runs: list[ObjectRun], frictions: np.ndarray, restitutions: np.ndarray, drop_friction: float
    ) -> np.ndarray:
        """Return (runs, frictions, restitutions) mean errors in meters.

        A rotation error counts as half the distance that it moves a corner. Drops do not inform the friction.
        Slides do not inform the restitution: a large one makes them chatter, but that is PyBullet's artifact.
        """
        grid = np.empty((len(runs), len(frictions), len(restitutions)))
        for index, run in enumerate(track(runs, "Trying values")):
            rows = [drop_friction] if run.kind == "drop" else frictions
            errors = []
            for pair in product(rows, [0.0] if run.kind == "slide" else restitutions):
                self.set_contact(*pair)
                errors.append((self.measure_pose_errors(run) @ (1, self._radius / 2)).mean())
            grid[index] = np.reshape(errors, (len(rows), -1))
        return grid

    def close(self) -> None:
        self._world.close()


def fit_contact(testbed: ContactTestbed, runs: Sequence[ObjectRun]) -> ContactFit:
    coarse_runs, runs = _subsample_runs(runs, MAX_COARSE_RUNS), _subsample_runs(runs, MAX_FINE_RUNS)
    kinds = np.array([run.kind for run in runs])
    counts = int((kinds != "drop").sum()), int((kinds != "slide").sum())  # Runs that inform each value.
    errors = testbed.evaluate_grid(coarse_runs, COARSE_FRICTIONS, COARSE_RESTITUTIONS, testbed.friction)
    coarse = _smooth_grid(errors.mean(0))
    row, column = np.unravel_index(coarse.argmin(), coarse.shape)
    friction = _upsample(COARSE_FRICTIONS)[row] if counts[0] else testbed.friction
    restitution = _upsample(COARSE_RESTITUTIONS)[column]
    reach = FINE_RESTITUTION_OFFSETS[-1]
    axes = friction * FINE_FRICTION_FACTORS, np.clip(restitution, reach, 1 - reach) + FINE_RESTITUTION_OFFSETS
    errors = testbed.evaluate_grid(runs, *axes, friction)
    rng = np.random.default_rng(0)
    strata = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    resamples = np.hstack([rng.choice(stratum, (BOOTSTRAP_SAMPLES, len(stratum))) for stratum in strata])
    surface, resampled = _smooth_grid(errors.mean(0)), _smooth_grid(errors[resamples].mean(1))
    return ContactFit(
        _estimate_from_profile(_upsample(axes[0]), surface.min(1), resampled.min(2), counts[0], len(runs)),
        _estimate_from_profile(_upsample(axes[1]), surface.min(0), resampled.min(1), counts[1], len(runs)),
    )


def _estimate_from_profile(
    values: np.ndarray, profile: np.ndarray, resampled: np.ndarray, count: int, runs: int
) -> Estimate:
    """Estimate a coefficient and its uncertainty from `profile`, the mean error at each of `values`.

    `resampled` holds bootstrap profiles. The mean is over `runs` runs, of which `count` inform the estimate.
    """
    if count < 2:
        return Estimate(0.0, None)
    value = float(values[profile.argmin()])
    best = values[resampled.argmin(1)]
    plateau = values[profile <= profile.min() + ERROR_RESOLUTION_M * count / runs]
    interval = np.quantile(best, (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY))
    if np.ptp([*plateau, *interval]) >= MAX_INTERVAL_GRID_SHARE * np.ptp(values):
        return Estimate(max(value, 0.0), None)
    # A bootstrap over a few runs underestimates the spread, which Student's t factor corrects.
    deviation = np.sqrt(np.mean((best - value) ** 2) * count / (count - 1))
    scatter = stdtrit(count - 1, 1 - TAIL_PROBABILITY) * deviation
    resolution = max(np.abs(plateau - value).max(), np.ptp(values) / len(values) * GRID_UPSAMPLING / 2)
    return Estimate(max(value, 0.0), float(np.hypot(scatter, resolution)))


def _subsample_runs(runs: Sequence[ObjectRun], limit: int) -> list[ObjectRun]:
    return [runs[index] for index in np.unique(np.linspace(0, len(runs) - 1, limit).round().astype(int))]


def _upsample(values: np.ndarray) -> np.ndarray:
    return np.asarray(zoom(values, GRID_UPSAMPLING, order=1, mode="nearest"))


def _smooth_grid(errors: np.ndarray) -> np.ndarray:
    """Upsample and blur a grid of errors along its last two axes."""
    rows, columns = (
        gaussian_filter1d([_upsample(unit) for unit in np.eye(size)], 0.6 * GRID_UPSAMPLING, mode="nearest")
        for size in errors.shape[-2:]
    )
    return np.asarray(rows.T @ errors @ columns)
