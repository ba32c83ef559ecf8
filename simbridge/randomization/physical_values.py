"""A scene's physical values, and its robot's place, as an episode's conditions have them."""

from typing import TypeVar

import numpy as np

from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.manifest import Manifest, PhysicalValue, SceneObject, Support
from simbridge.randomization.domain_params import DomainParams
from simbridge.randomization.parameters import AXES

SurfaceEntry = TypeVar("Surface", SceneObject, Support)


def apply_physical_params(manifest: Manifest, conditions: DomainParams) -> Manifest:
    if not conditions:
        return manifest
    return manifest.model_copy(
        update={
            "supports": [_apply_contact_params(entry, conditions) for entry in manifest.supports],
            "fixtures": [_apply_contact_params(entry, conditions) for entry in manifest.fixtures],
            "objects": [
                _apply_inertial_params(_apply_contact_params(entry, conditions), conditions)
                for entry in manifest.objects
            ],
        }
    )


def compute_base_offset(conditions: DomainParams) -> np.ndarray:
    """Where the base really stands, in the frame in which it is thought to."""
    return make_pose(
        rotation_about_z(conditions.get("base_yaw_rad")), conditions.get_vector("base_{}_m", AXES)
    )


def _apply_contact_params(entry: SurfaceEntry, conditions: DomainParams) -> SurfaceEntry:
    values = {
        name: PhysicalValue(value=conditions.get(name, entry.name, getattr(entry, name).value))
        for name in ("friction", "restitution")
    }
    return entry.model_copy(update=values)


def _apply_inertial_params(entry: SceneObject, conditions: DomainParams) -> SceneObject:
    scale = conditions.get("scale", entry.name, 1.0)
    mass = conditions.get("mass_kg", entry.name, entry.mass.value)
    center = scale * np.array(entry.center_of_mass.value) + conditions.get_vector(
        "center_{}_m", AXES, entry.name
    )
    inertia = np.array(entry.inertia.value) * scale**2 * mass / entry.mass.value
    values = {"mass": mass, "center_of_mass": center.tolist(), "inertia": inertia.tolist()}
    return entry.model_copy(update={name: PhysicalValue(value=value) for name, value in values.items()})
