"""The values that domain randomization samples for one episode, and their effect on the scene's physics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar
from zlib import crc32

import numpy as np

from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.manifest import Manifest, PhysicalValue, SceneObject, Support
from simbridge.randomization.parameters import AXES, DOMAIN_PARAMETERS, parse_parameter_key

SurfaceEntry = TypeVar("SurfaceEntry", SceneObject, Support)


@dataclass(frozen=True)
class DomainParams:
    """One episode's parameter values. It holds only those that are not nominal, and is false if empty."""

    values: Mapping[str, float] = field(default_factory=dict)
    seed: int = 0  # The seed of all noise in the episode.

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, name: str, subject: str = "", default: float = 0.0) -> float:
        return self.values.get(DOMAIN_PARAMETERS[name].key(subject), default)

    def get_vector(self, pattern: str, parts: Iterable[str], subject: str = "") -> np.ndarray:
        """Return the parameter named by `pattern`, such as "base_{}_m", for each of `parts` ("xyz")."""
        return np.array([self.get(pattern.format(part), subject) for part in parts])

    def changes(self, *names: str) -> bool:
        """Return whether any named parameter is not nominal, for any camera, object or joint."""
        return any(name in self._maxima for name in names)

    def get_max(self, name: str) -> float:
        return self._maxima.get(name, 0.0)

    def make_rng(self, purpose: str, step: int = 0) -> np.random.Generator:
        """Return a random generator per `purpose` and step, so that observations' noises are independent."""
        return np.random.default_rng([self.seed, crc32(purpose.encode()), step])

    @cached_property
    def _maxima(self) -> dict[str, float]:
        ascending = sorted(self.values.items(), key=lambda item: item[1])
        return {parse_parameter_key(key)[0].name: value for key, value in ascending}


NOMINAL_PARAMS = DomainParams()


def apply_physical_params(manifest: Manifest, params: DomainParams) -> Manifest:
    """Return the manifest with the episode's frictions, restitutions and inertial properties."""
    if not params:
        return manifest
    supports = [_apply_contact_params(entry, params) for entry in manifest.supports]
    fixtures = [_apply_contact_params(entry, params) for entry in manifest.fixtures]
    objects = [_apply_inertia(_apply_contact_params(entry, params), params) for entry in manifest.objects]
    return manifest.model_copy(update={"supports": supports, "fixtures": fixtures, "objects": objects})


def compute_base_offset(params: DomainParams) -> np.ndarray:
    """Return the episode's 4x4 base pose error, which is the true pose relative to the stored one."""
    return make_pose(rotation_about_z(params.get("base_yaw_rad")), params.get_vector("base_{}_m", AXES))


def _apply_contact_params(entry: SurfaceEntry, params: DomainParams) -> SurfaceEntry:
    values = {
        name: PhysicalValue(value=params.get(name, entry.name, getattr(entry, name).value))
        for name in ("friction", "restitution")
    }
    return entry.model_copy(update=values)


def _apply_inertia(entry: SceneObject, params: DomainParams) -> SceneObject:
    scale = params.get("scale", entry.name, 1.0)
    mass = params.get("mass_kg", entry.name, entry.mass.value)
    center = scale * np.array(entry.center_of_mass.value) + params.get_vector("center_{}_m", AXES, entry.name)
    inertia = np.array(entry.inertia.value) * scale**2 * mass / entry.mass.value
    values = {"mass": mass, "center_of_mass": center.tolist(), "inertia": inertia.tolist()}
    return entry.model_copy(update={name: PhysicalValue(value=value) for name, value in values.items()})
