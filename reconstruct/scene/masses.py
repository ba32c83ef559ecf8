"""An object's mass and the range in which an assumed one may lie."""

from collections.abc import Sequence

import numpy as np

from reconstruct.scene.manifest import PhysicalValue, SceneObject

# An assumed mass that was stored without a range may be off by this share.
DEFAULT_MASS_UNCERTAINTY = 0.5


def get_mass_range(mass: PhysicalValue[float]) -> tuple[float, float]:
    """Return the least and the most that an object may weigh. Only an assumed mass leaves any room."""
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
    inertia = np.multiply(entry.inertia.value, mass.value / entry.mass.value).tolist()
    return entry.model_copy(
        update={"mass": mass, "inertia": entry.inertia.model_copy(update={"value": inertia})}
    )


def describe_mass(mass: PhysicalValue[float]) -> str:
    """Write a mass for a reader, as in "210 g (assumed, 70 to 500 g)"."""
    unit, per_kilogram = ("g", 1000) if mass.value < 1 else ("kg", 1)

    def rounded(kilograms: float, digits: int) -> str:
        return np.format_float_positional(per_kilogram * kilograms, digits, fractional=False, trim="-")

    if mass.source != "assumed" or mass.range is None:
        return f"{rounded(mass.value, 3)} {unit} ({mass.source})"
    low, high = get_mass_range(mass)
    return f"{rounded(mass.value, 2)} {unit} (assumed, {rounded(low, 2)} to {rounded(high, 2)} {unit})"
