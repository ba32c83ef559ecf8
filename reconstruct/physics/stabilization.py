"""Adjust the assumed physical values of objects that would not stay where they were scanned.

Every scanned object was at rest. If the simulated one slides or topples, its assumed friction or center of
mass is wrong, so those are changed before its pose is.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reconstruct.core.transforms import invert, transform_points
from reconstruct.physics.settling import anchor_piles, measure_drifts
from reconstruct.scene.manifest import Manifest, SceneObject
from reconstruct.scene.urdf import write_urdf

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
