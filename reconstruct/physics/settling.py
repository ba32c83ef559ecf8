"""Let a scene come to rest, and measure how well it stays there."""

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
SETTLING_RATE_HZ = 240  # PyBullet's own.

DEPENETRATION_S = 0.25  # For so long bodies keep no speed, so that those that overlap part gently.
SETTLING_ROUND_S, MAX_SETTLING_ROUNDS = 0.5, 12
MAX_RESTARTS = 3
MAX_TOUCH_DISTANCE_M = 0.003
MAX_REST_DRIFT_M = 2e-5  # In a round.
MAX_UNMOVED_DRIFT_M = 2.5e-4  # The scanned pose is kept.
MAX_STANDING_DRIFT_FRACTION = (
    0.25  # Of its diagonal: an object that moves farther was not standing as it was modelled.
)


def settle_objects(folder: Path, manifest: Manifest, may_fall: frozenset[str] = frozenset()) -> Manifest:
    """With each object where it comes to rest. One that topples becomes a fixture, unless it `may_fall`."""
    if not manifest.objects:
        return manifest
    manifest = anchor_piles(folder, manifest)
    poses = [np.array(entry.scene_from_object) for entry in manifest.objects]
    # A stored scene starts without contacts, so what rests in one simulation may still stir in the next.
    for _ in range(MAX_RESTARTS):
        starts, poses = poses, _simulate_until_rest(folder, _with_poses(manifest, poses))
        if not MAX_UNMOVED_DRIFT_M < max(map(measure_corner_shift, manifest.objects, starts, poses)) < 1.0:
            break
    moves = [
        measure_corner_shift(entry, np.array(entry.scene_from_object), pose)
        for entry, pose in zip(manifest.objects, poses, strict=True)
    ]
    fallen = [
        entry
        for entry, move in zip(manifest.objects, moves, strict=True)
        if not move
        < (1.0 if entry.name in may_fall else MAX_STANDING_DRIFT_FRACTION * np.linalg.norm(entry.size))
    ]
    if fallen:  # The lowest may have brought down the others.
        return settle_objects(
            folder,
            _fix_in_place(manifest, min(fallen, key=lambda entry: entry.scene_from_object[2][3])),
            may_fall,
        )
    if max(moves) < MAX_UNMOVED_DRIFT_M:
        return manifest
    return _with_poses(manifest, poses)


def _simulate_until_rest(folder: Path, manifest: Manifest) -> list[np.ndarray]:
    with closing(_SettlingWorld(folder, manifest)) as trial:
        trial.run(DEPENETRATION_S, eased=True)
        for _ in range(MAX_SETTLING_ROUNDS):
            before = trial.read_poses()
            trial.run(SETTLING_ROUND_S)
            if (
                max(map(measure_corner_shift, manifest.objects, before, trial.read_poses()))
                < MAX_REST_DRIFT_M
            ):
                break
        return trial.read_poses()


def _with_poses(manifest: Manifest, poses: list[np.ndarray]) -> Manifest:
    objects = [
        entry.model_copy(update={"scene_from_object": pose.tolist()})
        for entry, pose in zip(manifest.objects, poses, strict=True)
    ]
    return manifest.model_copy(update={"objects": objects})


def anchor_piles(folder: Path, manifest: Manifest) -> Manifest:
    """Give friction anchors to the rigid objects that touch another, and rewrite their URDFs."""
    with closing(_SettlingWorld(folder, manifest)) as trial:
        pairs = [set(pair) for *pair, _ in trial.find_penetrations(MAX_TOUCH_DISTANCE_M)]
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
    """How far any corner of each object gets from where it is stored, when it is left alone."""
    stored = [np.array(entry.scene_from_object) for entry in manifest.objects]
    farthest = np.zeros(len(stored))
    with closing(_SettlingWorld(folder, manifest)) as trial:
        for _ in range(round(seconds / SETTLING_ROUND_S) if stored else 0):
            trial.run(SETTLING_ROUND_S)
            farthest = np.maximum(
                farthest, list(map(measure_corner_shift, manifest.objects, stored, trial.read_poses()))
            )
    return farthest.tolist()


def find_penetrations(folder: Path, manifest: Manifest) -> list[tuple[str, str, float]]:
    """The names of each two solids that are in each other, and by how much."""
    with closing(_SettlingWorld(folder, manifest)) as trial:
        return trial.find_penetrations()


def measure_corner_shift(entry: SceneObject, before: np.ndarray, after: np.ndarray) -> float:
    corners = np.array(list(product((-0.5, 0.5), (-0.5, 0.5), (0, 1)))) * entry.size
    return float(
        np.linalg.norm(transform_points(after, corners) - transform_points(before, corners), axis=1).max()
    )


def _fix_in_place(manifest: Manifest, entry: SceneObject) -> Manifest:
    changes = {"objects": [other for other in manifest.objects if other is not entry]}
    if entry.kind == "rigid":
        changes["fixtures"] = [*manifest.fixtures, entry]
    else:
        changes["objects"].append(entry.model_copy(update={"anchored": True}))
    text = f"{entry.name} does not stay where it stands, so it is fixed. Scan it from all sides."
    return manifest.model_copy(update=changes).with_warnings(BuildWarning(UNSTABLE_OBJECT, text, entry.name))


class _SettlingWorld:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._client = client = Client.connect()
        client.reset(GRAVITY_M_S2, 1 / SETTLING_RATE_HZ)
        statics = add_static_geometry(client, folder, manifest, visible=False)
        self._bodies = add_objects(client, folder, manifest, visible=False)
        fixtures = statics[len(statics) - len(manifest.fixtures) :]
        solids = statics[: len(manifest.supports)] + fixtures + self._bodies
        names = [each.name for each in manifest.supports]
        names += [each.name for each in manifest.fixtures + manifest.objects]
        self._names = dict(zip(solids, names, strict=True))

    def run(self, seconds: float, eased: bool = False) -> None:
        for _ in range(round(seconds * SETTLING_RATE_HZ)):
            self._client.step()
            for body in self._bodies if eased else ():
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


STABILITY_TEST_S = 1.0
MAX_STABLE_DRIFT_M = 0.004
HIGH_FRICTION = 1.0
CENTER_OF_MASS_SHIFTS = (
    0.0,
    0.4,
    0.8,
)  # The shares of the way from the center of mass to the middle of the contacts.


def stabilize_objects(folder: Path, manifest: Manifest, balance_points: Sequence[np.ndarray]) -> Manifest:
    """Return the manifest with the smallest adjustment under which the fewest objects move.

    Args:
        folder: The scene folder, in which the URDFs of adjusted objects are rewritten.
        manifest: The scene as it was scanned.
        balance_points: For each object, the middle of the contacts that carry it, in the scene frame.
    """
    manifest = anchor_piles(folder, manifest)
    moving = np.array(measure_drifts(folder, manifest, STABILITY_TEST_S)) > MAX_STABLE_DRIFT_M
    best, fewest, objects = manifest, moving.sum(), list(manifest.objects)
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


def _stabilize_object(entry: SceneObject, balance_point: np.ndarray, shift: float) -> SceneObject:
    target = transform_points(invert(np.array(entry.scene_from_object)), balance_point)
    center = (1 - shift) * np.array(entry.center_of_mass.value) + shift * target
    return entry.model_copy(
        update={
            "friction": entry.friction.model_copy(update={"value": HIGH_FRICTION}),
            "center_of_mass": entry.center_of_mass.model_copy(update={"value": center.tolist()}),
        }
    )
