"""Simulate a scene until its objects are at rest, and measure how well they stay there.

Every scanned object was at rest. If the simulated one slides or topples, its assumed friction or center of
mass is wrong, so `stabilize_objects` changes those before `settle_objects` changes its pose.
"""

from collections.abc import Sequence
from contextlib import closing
from itertools import combinations, product
from pathlib import Path

import numpy as np

from reconstruct.core.transforms import invert, transform_points
from reconstruct.core.warnings import UNSTABLE_OBJECT, BuildWarning
from reconstruct.physics.bodies import add_objects, add_static_geometry, read_object_poses
from reconstruct.physics.bullet import Client
from reconstruct.scene.manifest import Manifest, SceneObject
from reconstruct.scene.urdf import write_urdf

GRAVITY_M_S2 = 9.81
SETTLING_RATE_HZ = 240  # This is PyBullet's default.

DEPENETRATION_S = 0.25  # Velocities are zeroed for this long, so that overlapping bodies separate gently.
SETTLING_ROUND_S = 0.5
MAX_SETTLING_ROUNDS = 12
MAX_RESTARTS = 3
MAX_TOUCH_DISTANCE_M = 0.003
MAX_REST_DRIFT_M = 2e-5  # Objects that move less in one round are at rest.
MAX_UNMOVED_DRIFT_M = 2.5e-4  # If no object moves farther, the scanned poses are kept.
MAX_STANDING_DRIFT_FRACTION = 0.25  # An object that moves by more than this part of its diagonal has fallen.

STABILITY_TEST_S = 1.0
MAX_STABLE_DRIFT_M = 0.004
HIGH_FRICTION = 1.0
CENTER_OF_MASS_SHIFTS = (0.0, 0.4, 0.8)  # Fractions of the way to the center of the contacts.


def settle_objects(folder: Path, manifest: Manifest, may_fall: frozenset[str] = frozenset()) -> Manifest:
    """Move each object to its resting pose. One that topples is made static, unless it is in `may_fall`."""
    if not manifest.objects:
        return manifest
    manifest = anchor_piles(folder, manifest)
    poses = scanned = [np.array(entry.scene_from_object) for entry in manifest.objects]
    # A stored scene starts without contacts, so an object at rest may move again after a restart.
    for _ in range(MAX_RESTARTS):
        starts, poses = poses, _simulate_until_rest(folder, _with_poses(manifest, poses))
        if not MAX_UNMOVED_DRIFT_M < max(map(measure_corner_shift, manifest.objects, starts, poses)) < 1.0:
            break
    moves = list(map(measure_corner_shift, manifest.objects, scanned, poses))
    fallen = []
    for entry, move in zip(manifest.objects, moves, strict=True):
        limit = 1.0 if entry.name in may_fall else MAX_STANDING_DRIFT_FRACTION * np.linalg.norm(entry.size)
        if not move < limit:
            fallen.append(entry)
    if fallen:  # The lowest may have brought down the others.
        lowest = min(fallen, key=lambda entry: entry.scene_from_object[2][3])
        return settle_objects(folder, _fix_in_place(manifest, lowest), may_fall)
    return manifest if max(moves) < MAX_UNMOVED_DRIFT_M else _with_poses(manifest, poses)


def stabilize_objects(folder: Path, manifest: Manifest, balance_points: Sequence[np.ndarray]) -> Manifest:
    """Raise friction and shift centers of mass by the least amount that leaves the fewest objects moving.

    `balance_points` holds the center of each object's supporting contacts, in the scene frame. The objects'
    URDFs in `folder` are rewritten.
    """
    manifest = anchor_piles(folder, manifest)
    moving = np.array(measure_drifts(folder, manifest, STABILITY_TEST_S)) > MAX_STABLE_DRIFT_M
    best, fewest = manifest, moving.sum()
    objects = list(manifest.objects)
    for shift in CENTER_OF_MASS_SHIFTS:
        if not moving.any():
            break
        for number in np.flatnonzero(moving).tolist():
            objects[number] = _stabilize_object(manifest.objects[number], balance_points[number], shift)
        trial = manifest.model_copy(update={"objects": list(objects)})
        moving = np.array(measure_drifts(folder, trial, STABILITY_TEST_S)) > MAX_STABLE_DRIFT_M
        if moving.sum() < fewest:
            best, fewest = trial, moving.sum()
    for entry in best.objects:
        write_urdf(folder / entry.urdf, entry)
    return best


def anchor_piles(folder: Path, manifest: Manifest) -> Manifest:
    """Enable PyBullet's friction anchors on rigid objects that touch another, and rewrite their URDFs."""
    with closing(_SettlingWorld(folder, manifest)) as world:
        pairs = [set(pair) for *pair, _ in world.find_penetrations(MAX_TOUCH_DISTANCE_M)]
    names = {entry.name for entry in manifest.objects}
    touching = {name for pair in pairs if pair <= names for name in pair}
    objects = []
    for entry in manifest.objects:
        if entry.kind == "rigid" and entry.name in touching:
            entry = entry.model_copy(update={"friction_anchor": True})
            write_urdf(folder / entry.urdf, entry)
        objects.append(entry)
    return manifest.model_copy(update={"objects": objects})


def measure_drifts(folder: Path, manifest: Manifest, seconds: float) -> list[float]:
    """Simulate the untouched scene, and return each object's largest corner displacement in meters."""
    stored = [np.array(entry.scene_from_object) for entry in manifest.objects]
    farthest = np.zeros(len(stored))
    with closing(_SettlingWorld(folder, manifest)) as world:
        for _ in range(round(seconds / SETTLING_ROUND_S) if stored else 0):
            world.run(SETTLING_ROUND_S)
            shifts = list(map(measure_corner_shift, manifest.objects, stored, world.read_poses()))
            farthest = np.maximum(farthest, shifts)
    return farthest.tolist()


def find_penetrations(folder: Path, manifest: Manifest) -> list[tuple[str, str, float]]:
    """Return the two names and the penetration depth in meters for each pair of overlapping bodies."""
    with closing(_SettlingWorld(folder, manifest)) as world:
        return world.find_penetrations()


def measure_corner_shift(entry: SceneObject, before: np.ndarray, after: np.ndarray) -> float:
    """Return the farthest that a corner of an object's bounding box moves between two poses, in meters."""
    corners = np.array(list(product((-0.5, 0.5), (-0.5, 0.5), (0, 1)))) * entry.size
    shifts = transform_points(after, corners) - transform_points(before, corners)
    return float(np.linalg.norm(shifts, axis=1).max())


def _stabilize_object(entry: SceneObject, balance_point: np.ndarray, shift: float) -> SceneObject:
    target = transform_points(invert(np.array(entry.scene_from_object)), balance_point)
    center = (1 - shift) * np.array(entry.center_of_mass.value) + shift * target
    friction = entry.friction.model_copy(update={"value": HIGH_FRICTION})
    center_of_mass = entry.center_of_mass.model_copy(update={"value": center.tolist()})
    return entry.model_copy(update={"friction": friction, "center_of_mass": center_of_mass})


def _simulate_until_rest(folder: Path, manifest: Manifest) -> list[np.ndarray]:
    with closing(_SettlingWorld(folder, manifest)) as world:
        world.run(DEPENETRATION_S, zero_velocities=True)
        for _ in range(MAX_SETTLING_ROUNDS):
            before = world.read_poses()
            world.run(SETTLING_ROUND_S)
            shifts = map(measure_corner_shift, manifest.objects, before, world.read_poses())
            if max(shifts) < MAX_REST_DRIFT_M:
                break
        return world.read_poses()


def _with_poses(manifest: Manifest, poses: list[np.ndarray]) -> Manifest:
    objects = [
        entry.model_copy(update={"scene_from_object": pose.tolist()})
        for entry, pose in zip(manifest.objects, poses, strict=True)
    ]
    return manifest.model_copy(update={"objects": objects})


def _fix_in_place(manifest: Manifest, entry: SceneObject) -> Manifest:
    """Turn a rigid object into a fixture, or anchor the base of an articulated one, and add a warning."""
    changes = {"objects": [other for other in manifest.objects if other is not entry]}
    if entry.kind == "rigid":
        changes["fixtures"] = [*manifest.fixtures, entry]
    else:
        changes["objects"].append(entry.model_copy(update={"anchored": True}))
    text = f"{entry.name} does not stay where it stands, so it is fixed. Scan it from all sides."
    return manifest.model_copy(update=changes).with_warnings(BuildWarning(UNSTABLE_OBJECT, text, entry.name))


class _SettlingWorld:
    """A PyBullet simulation of a scene without a robot."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._client = client = Client.connect()
        client.reset(GRAVITY_M_S2, 1 / SETTLING_RATE_HZ)
        statics = add_static_geometry(client, folder, manifest, visible=False)
        self._bodies = add_objects(client, folder, manifest, visible=False)
        fixtures = statics[len(statics) - len(manifest.fixtures) :]
        solids = statics[: len(manifest.supports)] + fixtures + self._bodies
        names = [entry.name for entry in manifest.supports]
        names += [entry.name for entry in manifest.fixtures + manifest.objects]
        self._names = dict(zip(solids, names, strict=True))

    def run(self, seconds: float, zero_velocities: bool = False) -> None:
        for _ in range(round(seconds * SETTLING_RATE_HZ)):
            self._client.step()
            for body in self._bodies if zero_velocities else ():
                self._client.set_velocity(body, (0, 0, 0), (0, 0, 0))

    def read_poses(self) -> list[np.ndarray]:
        bodies = {self._names[body]: body for body in self._bodies}
        return list(read_object_poses(self._client, bodies).values())

    def find_penetrations(self, reach: float = 0.0) -> list[tuple[str, str, float]]:
        return [
            (self._names[b], self._names[a], -min(point.distance for point in points))
            for a, b in combinations(self._names, 2)
            if (points := self._client.find_closest_points(a, b, reach))
        ]

    def close(self) -> None:
        self._client.close()
