"""Fit the friction and restitution between an object and its support to logs of its motion.

A tumbling object's path jumps as the values change, so there is no slope to follow. A grid of values is tried
on every run, the mean error is smoothed, and drawing the runs again at random gives the uncertainty.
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

COARSE_FRICTIONS, COARSE_RESTITUTIONS = np.geomspace(0.04, 1.6, 13), np.linspace(0, 0.9, 6)
FINE_FRICTION_FACTORS, FINE_RESTITUTION_OFFSETS = np.geomspace(1 / 1.4, 1.4, 9), np.linspace(-0.18, 0.18, 7)
MAX_COARSE_RUNS, MAX_FINE_RUNS = 20, 150
SAMPLES_PER_RUN = 12  # Of each run, at which it is compared.
BOOTSTRAP_SAMPLES, GRID_UPSAMPLING = 200, 10
ERROR_RESOLUTION_M = 1e-4  # Metres of mean error that the data cannot tell apart.
MAX_INTERVAL_GRID_SHARE = 0.75  # The share of the fine grid that an interval may span.

# Which way a dropped object topples is chance, so it is compared for only this many of its fall's times after
# it lands, and only in height. Whole poses gave a restitution of 0.45 as anything from 0.25 to 0.6.
BOUNCE_FALL_TIMES = 1.5
MAX_RUN_S = 10.0
MAX_REST_HEIGHT_SPREAD_M = 0.01  # How far the runs may disagree about the height of the surface.


@dataclass(frozen=True)
class ContactFit:
    """Of the pair. PyBullet multiplies the object's value by the support's."""

    friction: Estimate
    restitution: Estimate


class ContactTestbed:
    """The object alone on an endless support, in the simulator that `eval` uses.

    The log's positions are those of the point `tracked`, in the object's frame. Its heights may be from any
    level: the surface is where the `runs` come to rest.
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
        self._tracked, self._center = tracked, np.array(entry.center_of_mass.value)
        self.friction = entry.friction.value * support.friction.value  # As the scene has it.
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
        """For the pair, in place of the scene's values."""
        world = self._world
        for body, values in ((world.statics[0], (1, 1)), (world.objects[0], (friction, restitution))):
            world.client.set_dynamics(body, friction=values[0], restitution=values[1])

    def simulate_run(self, run: ObjectRun, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its positions and rotations at these rising times, open loop from the run's first state."""
        world, step = self._world, self._world.client.step
        origin = np.append(run.positions[0, :2], self._floor)
        rotation = run.rotations[0]
        world.place_object(0, make_pose(rotation, run.positions[0] - origin - rotation @ self._tracked))
        velocity = run.velocity + np.cross(run.angular_velocity, rotation @ (self._center - self._tracked))
        # The engine's velocities are half a step old. Or a slide at 0.5 m/s gives 4% too little friction.
        velocity -= run.acceleration / (2 * MIN_PHYSICS_RATE_HZ)
        world.client.set_velocity(world.objects[0], velocity.tolist(), run.angular_velocity.tolist())
        world.wake_objects()
        poses = []
        for count in np.diff(np.round(times * MIN_PHYSICS_RATE_HZ), prepend=0).astype(int):
            for _ in range(count):
                step()
            poses.append(world.client.get_base_pose(world.objects[0]))
        scene_from_object = pose_from_xyzw(*zip(*poses, strict=True)) @ self._principal_from_object
        turned, places = scene_from_object[:, :3, :3], scene_from_object[:, :3, 3]
        return places + turned @ self._tracked + origin, turned

    def measure_pose_errors(self, run: ObjectRun) -> np.ndarray:
        """(moments, 2): how far off its position and its rotation are. Of a drop, only the height counts."""
        first, last = 0.0, MAX_RUN_S
        if run.kind == "drop":
            rising = run.velocity[2] / GRAVITY_M_S2
            falling = np.sqrt(2 * run.fall_height / GRAVITY_M_S2 + min(rising, 0) ** 2)
            first, last = rising + falling, rising + (1 + BOUNCE_FALL_TIMES) * falling
        start, end = np.searchsorted(run.times, (first, last), side="right") - 1
        rows = np.linspace(start, end, SAMPLES_PER_RUN + 1).round().astype(int)[1:]
        positions, turned = self.simulate_run(run, run.times[rows])
        apart = positions - run.positions[rows]
        if run.kind == "drop":
            return np.outer(np.abs(apart[:, 2]), (1, 0))
        cosines = (np.einsum("nij,nij->n", turned, run.rotations[rows]) - 1) / 2
        return np.column_stack([np.linalg.norm(apart, axis=1), np.arccos(cosines.clip(-1, 1))])

    def evaluate_grid(
        self,
        runs: Sequence[ObjectRun],
        frictions: np.ndarray,
        restitutions: np.ndarray,
        usual_friction: float,
    ) -> np.ndarray:
        """(runs, frictions, restitutions), in metres. A turn counts for half of what it moves a corner.

        A slide says nothing of the restitution: a large one makes it chatter, but that is the engine's doing.
        Nor does a drop say anything of the friction.
        """
        found = np.empty((len(runs), len(frictions), len(restitutions)))
        for index, run in enumerate(track(runs, "Trying values")):
            rows = [usual_friction] if run.kind == "drop" else frictions
            own = []
            for pair in product(rows, [0.0] if run.kind == "slide" else restitutions):
                self.set_contact(*pair)
                own.append((self.measure_pose_errors(run) @ (1, self._radius / 2)).mean())
            found[index] = np.reshape(own, (len(rows), -1))
        return found

    def close(self) -> None:
        self._world.close()


def fit_contact(table: ContactTestbed, runs: Sequence[ObjectRun]) -> ContactFit:
    few, runs = _subsample_runs(runs, MAX_COARSE_RUNS), _subsample_runs(runs, MAX_FINE_RUNS)
    kinds = np.array([run.kind for run in runs])
    counts = int((kinds != "drop").sum()), int((kinds != "slide").sum())  # Of those that show each value.
    coarse = _smooth_grid(
        table.evaluate_grid(few, COARSE_FRICTIONS, COARSE_RESTITUTIONS, table.friction).mean(0)
    )
    row, column = np.unravel_index(coarse.argmin(), coarse.shape)
    friction, restitution = (
        _upsample(COARSE_FRICTIONS)[row] if counts[0] else table.friction,
        _upsample(COARSE_RESTITUTIONS)[column],
    )
    reach = FINE_RESTITUTION_OFFSETS[-1]
    axes = friction * FINE_FRICTION_FACTORS, np.clip(restitution, reach, 1 - reach) + FINE_RESTITUTION_OFFSETS
    errors, rng = table.evaluate_grid(runs, *axes, friction), np.random.default_rng(0)
    alike = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    redrawn = np.hstack([rng.choice(own, (BOOTSTRAP_SAMPLES, len(own))) for own in alike])
    surface, others = _smooth_grid(errors.mean(0)), _smooth_grid(errors[redrawn].mean(1))
    return ContactFit(
        *(
            _estimate_from_profile(
                _upsample(values), surface.min(across), others.min(across + 1), count, len(runs)
            )
            for across, values, count in zip((1, 0), axes, counts, strict=True)
        )
    )


def _estimate_from_profile(
    values: np.ndarray, profile: np.ndarray, redrawn: np.ndarray, count: int, runs: int
) -> Estimate:
    """From the mean error of all `runs` at each of the values, of which `count` show this value at all."""
    if count < 2:
        return Estimate(0.0, None)
    value, best = float(values[profile.argmin()]), values[redrawn.argmin(1)]
    level = values[profile <= profile.min() + ERROR_RESOLUTION_M * count / runs]
    if np.ptp(
        [*level, *np.quantile(best, (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY))]
    ) >= MAX_INTERVAL_GRID_SHARE * np.ptp(values):
        return Estimate(max(value, 0.0), None)
    # Redrawing a few runs makes them look more alike than they are, which Student's factor makes up for.
    scatter = stdtrit(count - 1, 1 - TAIL_PROBABILITY) * np.sqrt(
        np.mean((best - value) ** 2) * count / (count - 1)
    )
    resolution = max(np.abs(level - value).max(), np.ptp(values) / len(values) * GRID_UPSAMPLING / 2)
    return Estimate(max(value, 0.0), float(np.hypot(scatter, resolution)))


def _subsample_runs(runs: Sequence[ObjectRun], most: int) -> list[ObjectRun]:
    return [runs[index] for index in np.unique(np.linspace(0, len(runs) - 1, most).round().astype(int))]


def _upsample(values: np.ndarray) -> np.ndarray:
    return np.asarray(zoom(values, GRID_UPSAMPLING, order=1, mode="nearest"))


def _smooth_grid(errors: np.ndarray) -> np.ndarray:
    """Zoomed and blurred along the last two axes."""
    rows, columns = (
        gaussian_filter1d([_upsample(unit) for unit in np.eye(size)], 0.6 * GRID_UPSAMPLING, mode="nearest")
        for size in errors.shape[-2:]
    )
    return np.asarray(rows.T @ errors @ columns)
