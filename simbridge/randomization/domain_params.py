"""The values that the gap's settings have in one episode."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar
from zlib import crc32

import numpy as np

from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.manifest import Manifest, PhysicalValue, SceneObject, Support
from simbridge.randomization.parameters import AXES, DOMAIN_PARAMETERS, parse_parameter_key


@dataclass(frozen=True)
class DomainParams:
    """`values` holds, by key, only what differs from the scene as stored. With none, this is false."""

    values: Mapping[str, float] = field(default_factory=dict)
    seed: int = 0  # Of all noise.

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, name: str, subject: str = "", otherwise: float = 0.0) -> float:
        return self.values.get(DOMAIN_PARAMETERS[name].key(subject), otherwise)

    def get_vector(self, pattern: str, parts: Iterable[str], subject: str = "") -> np.ndarray:
        """The settings whose names are `pattern` filled with each of `parts`."""
        return np.array([self.get(pattern.format(part), subject) for part in parts])

    def changes(self, *names: str) -> bool:
        """Whether any subject has one of these settings changed."""
        return any(name in self._largest for name in names)

    def get_max(self, name: str) -> float:
        return self._largest.get(name, 0.0)

    def make_rng(self, purpose: str, step: int = 0) -> np.random.Generator:
        """A stream of its own for each use, so that looking at one thing changes no other."""
        return np.random.default_rng([self.seed, crc32(purpose.encode()), step])

    @cached_property
    def _largest(self) -> dict[str, float]:
        ascending = sorted(self.values.items(), key=lambda item: item[1])
        return {parse_parameter_key(key)[0].name: value for key, value in ascending}


NOMINAL_PARAMS = DomainParams()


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
