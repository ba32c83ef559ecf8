"""A scene's physical values, and its robot's place, as an episode's conditions have them."""

from typing import TypeVar

import numpy as np

from reconstruct.core.transforms import about_z, rigid
from reconstruct.scene.manifest import Manifest, Physical, SceneObject, Support
from simbridge.randomization.domain_params import Conditions
from simbridge.randomization.parameters import AXES

Surface = TypeVar("Surface", SceneObject, Support)


def with_materials(manifest: Manifest, conditions: Conditions) -> Manifest:
    if not conditions:
        return manifest
    return manifest.model_copy(
        update={
            "supports": [_surface(entry, conditions) for entry in manifest.supports],
            "fixtures": [_surface(entry, conditions) for entry in manifest.fixtures],
            "objects": [_body(_surface(entry, conditions), conditions) for entry in manifest.objects],
        }
    )


def base_offset(conditions: Conditions) -> np.ndarray:
    """Where the base really stands, in the frame in which it is thought to."""
    return rigid(about_z(conditions.get("base_yaw_rad")), conditions.get_vector("base_{}_m", AXES))


def _surface(entry: Surface, conditions: Conditions) -> Surface:
    values = {
        name: Physical(value=conditions.get(name, entry.name, getattr(entry, name).value))
        for name in ("friction", "restitution")
    }
    return entry.model_copy(update=values)


def _body(entry: SceneObject, conditions: Conditions) -> SceneObject:
    scale = conditions.get("scale", entry.name, 1.0)
    mass = conditions.get("mass_kg", entry.name, entry.mass.value)
    center = scale * np.array(entry.center_of_mass.value) + conditions.get_vector(
        "center_{}_m", AXES, entry.name
    )
    inertia = np.array(entry.inertia.value) * scale**2 * mass / entry.mass.value
    values = {"mass": mass, "center_of_mass": center.tolist(), "inertia": inertia.tolist()}
    return entry.model_copy(update={name: Physical(value=value) for name, value in values.items()})
