"""Mass, center of mass and inertia of rigid bodies, and the range in which an assumed mass may lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reconstruct.core.transforms import transform_points
from reconstruct.scene.manifest import PhysicalValue, SceneObject
from reconstruct.scene.urdf import Urdf, read_float_attribute, read_origin

DEFAULT_MASS_UNCERTAINTY = 0.5  # An assumed mass without a stored range may be off by this fraction.


class Inertial(NamedTuple):
    mass: float
    center_of_mass: np.ndarray
    inertia: np.ndarray  # (3, 3), about the center of mass

    def transform(self, new_from_old: np.ndarray) -> "Inertial":
        rotation = new_from_old[:3, :3]
        center = transform_points(new_from_old, self.center_of_mass)
        return Inertial(self.mass, center, rotation @ self.inertia @ rotation.T)


def get_object_inertial(entry: SceneObject) -> Inertial:
    return Inertial(entry.mass.value, np.array(entry.center_of_mass.value), np.array(entry.inertia.value))


def read_link_inertial(tree: Urdf, link: str) -> Inertial | None:
    """Return a URDF link's mass properties in the link's frame, or None if it has no `<inertial>`."""
    if (element := tree.links[link].find("inertial")) is None:
        return None
    names = (f"i{min(a, b)}{max(a, b)}" for a in "xyz" for b in "xyz")
    moments = [read_float_attribute(element, "inertia", name, "0", tree.path) for name in names]
    mass = float(read_float_attribute(element, "mass", "value", "0", tree.path)[0])
    return Inertial(mass, np.zeros(3), np.reshape(moments, (3, 3))).transform(read_origin(element, tree.path))


def combine_inertials(parts: Sequence[Inertial]) -> Inertial:
    """Return the mass properties of rigidly joined parts, by the parallel axis theorem."""
    masses = [part.mass for part in parts]
    center = np.average([part.center_of_mass for part in parts], axis=0, weights=masses)
    inertia = np.zeros((3, 3))
    for mass, part_center, part_inertia in parts:
        offset = part_center - center
        inertia += part_inertia + mass * (offset @ offset * np.eye(3) - np.outer(offset, offset))
    return Inertial(sum(masses), center, inertia)


def get_mass_range(mass: PhysicalValue[float]) -> tuple[float, float]:
    """Return the lowest and highest plausible mass in kg. They are equal unless the mass is assumed."""
    if mass.source != "assumed":
        return mass.value, mass.value
    if mass.range is None:
        return (1 - DEFAULT_MASS_UNCERTAINTY) * mass.value, (1 + DEFAULT_MASS_UNCERTAINTY) * mass.value
    return min(mass.range[0], mass.value), max(mass.range[1], mass.value)


def scale_mass_range(ends: Sequence[float] | None, factor: float) -> tuple[float, float] | None:
    return None if ends is None else (factor * ends[0], factor * ends[1])


def sum_mass_ranges(masses: Sequence[PhysicalValue[float]]) -> tuple[float, float] | None:
    """Return the range of the total of some masses, or None if none of them has a range."""
    if all(mass.range is None for mass in masses):
        return None
    low, high = np.sum([get_mass_range(mass) for mass in masses], axis=0).tolist()
    return low, high


def with_mass(entry: SceneObject, mass: PhysicalValue[float]) -> SceneObject:
    """Return an object with another mass, and with its inertia scaled to match."""
    moments = np.multiply(entry.inertia.value, mass.value / entry.mass.value).tolist()
    inertia = entry.inertia.model_copy(update={"value": moments})
    return entry.model_copy(update={"mass": mass, "inertia": inertia})


def describe_mass(mass: PhysicalValue[float]) -> str:
    """Format a mass for display, as in "210 g (assumed, 70 to 500 g)"."""
    unit, per_kilogram = ("g", 1000) if mass.value < 1 else ("kg", 1)

    def to_text(kilograms: float, digits: int) -> str:
        return np.format_float_positional(per_kilogram * kilograms, digits, fractional=False, trim="-")

    if mass.source != "assumed" or mass.range is None:
        return f"{to_text(mass.value, 3)} {unit} ({mass.source})"
    low, high = get_mass_range(mass)
    return f"{to_text(mass.value, 2)} {unit} (assumed, {to_text(low, 2)} to {to_text(high, 2)} {unit})"
