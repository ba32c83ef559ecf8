"""Fit the friction and restitution between an object and its support to logs of its motion.

A tumbling object's path jumps as the values change, so there is no slope to follow. A grid of values is tried
on every run, the mean error is smoothed, and drawing the runs again at random gives the uncertainty.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter, zoom

from reconstruct.errors import InputError
from reconstruct.physics.bullet import BASE_LINK
from reconstruct.progress import track
from reconstruct.scene.manifest import Manifest, SceneObject, Support
from reconstruct.scene.reader import read_convex_pieces
from reconstruct.transforms import rigid
from simbridge.calibration.estimates import Estimate
from simbridge.calibration.motion_logs import Run
from simbridge.physics.world import PHYSICS_RATE, World, bare
from simbridge.proportions import TAIL

FRICTIONS, RESTITUTIONS = np.geomspace(0.04, 1.6, 13), np.linspace(0, 0.9, 6)
FINE_FRICTIONS, FINE_RESTITUTIONS = np.geomspace(1 / 1.4, 1.4, 9), np.linspace(-0.18, 0.18, 7)
COARSE_RUNS, MOST_RUNS = 20, 150
MOMENTS = 12  # Of each run, at which it is compared.
REDRAWS, ZOOM = 200, 10
AS_GOOD = 1e-4  # Metres of mean error that the data cannot tell apart.
UNDETERMINED = 0.75  # The share of the fine grid that an interval may span.

LEAST_FALL = 0.02
LONGEST_RUN = 10.0
RESTING_GAP = 0.01  # How far the runs may disagree about the height of the surface.


@dataclass(frozen=True)
class ContactFit:
    """Of the pair. PyBullet multiplies the object's value by the support's."""

    friction: Estimate
    restitution: Estimate


class Table:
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
        runs: Sequence[Run],
    ) -> None:
        assert manifest.robot is not None
        self._tracked, self._center = tracked, np.array(entry.center_of_mass.value)
        self._radius = float(np.linalg.norm(entry.size)) / 2
        corners = np.vstack(read_convex_pieces(folder / entry.collision)) - tracked
        lowest = np.array([(corners @ run.rotations[-1, 2]).min() + run.positions[-1, 2] for run in runs])
        self._floor = float(np.median(lowest))
        if np.median(np.abs(lowest - self._floor)) > RESTING_GAP:
            raise InputError(
                f"With the shape of {entry.name}, the runs end at heights {np.ptp(lowest):.2f} m apart. "
                "Check --object and --origin, that z is up, and that each run ends at rest."
            )
        endless = support.model_copy(update={"scene_from_support": np.eye(4).tolist(), "size": [20, 20, 1]})
        self._world = World(folder, bare(manifest, supports=[endless], objects=[entry]), manifest.robot)
        self._world.client.removeBody(self._world.arm.body)

    def use(self, friction: float, restitution: float) -> None:
        """For the pair, in place of the scene's values."""
        world = self._world
        for body, values in ((world.statics[0], (1, 1)), (world.objects[0], (friction, restitution))):
            world.client.changeDynamics(body, BASE_LINK, lateralFriction=values[0], restitution=values[1])

    def misses(self, run: Run) -> np.ndarray:
        """(moments, 2): how far off its position and its rotation are, open loop from the first state."""
        world, step = self._world, self._world.client.stepSimulation
        origin = np.append(run.positions[0, :2], self._floor)
        rotation = run.rotations[0]
        world.place_object(0, rigid(rotation, run.positions[0] - origin - rotation @ self._tracked))
        velocity = run.velocity + np.cross(run.spin, rotation @ (self._center - self._tracked))
        world.client.resetBaseVelocity(world.objects[0], velocity.tolist(), run.spin.tolist())
        world.wake()
        last = np.searchsorted(run.times, LONGEST_RUN, side="right") - 1
        rows, poses = np.linspace(0, last, MOMENTS + 1).round().astype(int), []
        for count in np.diff(np.round(run.times[rows] * PHYSICS_RATE)).astype(int):
            for _ in range(count):
                step()
            poses.append(world.scene_from_object(0))
        turned, places = np.array(poses)[:, :3, :3], np.array(poses)[:, :3, 3]
        apart = np.linalg.norm(places + turned @ self._tracked + origin - run.positions[rows[1:]], axis=1)
        cosines = (np.einsum("nij,nij->n", turned, run.rotations[rows[1:]]) - 1) / 2
        return np.column_stack([apart, np.arccos(cosines.clip(-1, 1))])

    def errors(self, runs: Sequence[Run], frictions: np.ndarray, restitutions: np.ndarray) -> np.ndarray:
        """(runs, frictions, restitutions), in metres. A turn counts for half of what it moves a corner."""
        found = []
        for pair in track(list(product(frictions, restitutions)), "Trying values"):
            self.use(*pair)
            found.append([(self.misses(run) @ (1, self._radius / 2)).mean() for run in runs])
        return np.transpose(found).reshape(len(runs), len(frictions), len(restitutions))

    def close(self) -> None:
        self._world.close()


def fit_contact(table: Table, runs: Sequence[Run]) -> ContactFit:
    coarse = _smoothed(table.errors(_some(runs, COARSE_RUNS), FRICTIONS, RESTITUTIONS).mean(0))
    row, column = np.unravel_index(coarse.argmin(), coarse.shape)
    friction, restitution = _zoomed(FRICTIONS)[row], _zoomed(RESTITUTIONS)[column]
    reach = FINE_RESTITUTIONS[-1]
    axes = friction * FINE_FRICTIONS, np.clip(restitution, reach, 1 - reach) + FINE_RESTITUTIONS
    errors = table.errors(_some(runs, MOST_RUNS), *axes)
    redrawn = np.random.default_rng(0).integers(len(errors), size=(REDRAWS, len(errors)))
    surface, others = (
        _smoothed(errors.mean(0)),
        np.array([_smoothed(errors[each].mean(0)) for each in redrawn]),
    )
    estimates = []
    for across, values in zip((1, 0), map(_zoomed, axes), strict=True):
        profile, best = surface.min(across), values[others.min(across + 1).argmin(1)]
        alike = [*values[profile <= profile.min() + AS_GOOD], *np.quantile(best, (TAIL, 1 - TAIL))]
        value = float(values[profile.argmin()])
        half = max(
            float(np.abs(np.subtract(alike, value)).max()), float(np.ptp(values)) / len(values) * ZOOM / 2
        )
        estimates.append(
            Estimate(max(value, 0.0), half if np.ptp(alike) < UNDETERMINED * np.ptp(values) else None)
        )
    # A large restitution makes even a sliding object chatter, which is the engine's doing and no evidence.
    return ContactFit(estimates[0], estimates[1] if any(map(_falls, runs)) else Estimate(0.0, None))


def _falls(run: Run) -> bool:
    return bool((np.maximum.accumulate(run.positions[:, 2]) - run.positions[:, 2]).max() > LEAST_FALL)


def _some(runs: Sequence[Run], most: int) -> list[Run]:
    return [runs[index] for index in np.unique(np.linspace(0, len(runs) - 1, most).round().astype(int))]


def _zoomed(values: np.ndarray) -> np.ndarray:
    return np.asarray(zoom(values, ZOOM, order=1, mode="nearest"))


def _smoothed(errors: np.ndarray) -> np.ndarray:
    return np.asarray(gaussian_filter(_zoomed(errors), 0.6 * ZOOM, mode="nearest"))
