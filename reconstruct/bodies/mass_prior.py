"""A prior on the mass of a household object, given only its closed surface.

The prior is a linear regression of log mass on the size and shape of the convex hull. The solid's own volume
is not a regressor, because a scan makes thin walls several times too thick and cannot see inside a closed
box. `benchmarks/masses.py` fits the coefficients to published masses, and measures them on other objects.
"""

from typing import NamedTuple

import numpy as np
import shapely
import trimesh

LITER_M3 = 1e-3
STEEL_DENSITY_KG_M3 = 7900.0

# A solid counts as full above the first share of its hull's volume, and as mostly empty below the second.
SOLIDITY_RAMP = (0.85, 0.6)
# A container has an inside as well as an outside, so its area exceeds that of its hull by up to this ratio.
AREA_RATIO_RAMP = (1.0, 1.25)
# The share of its bounding rectangle that a cross-section fills: 0.5 for a wedge, 0.79 for an ellipse,
# and 1 for a box. These are four such shares, and how round each counts as.
ROUNDNESS_BY_FILL = ((0.68, 0.75, 0.83, 0.9), (0, 1, 1, 0))
# The longest side over the second longest, which tells a can or a bottle from a ball.
ELONGATION_RAMP = (1.1, 1.5)


class ShapeFeatures(NamedTuple):
    """The inputs of the mass regression, chosen to change little with the thickness of walls."""

    constant: float
    log_volume: float  # The natural log of the convex hull's volume in liters.
    container: float  # 1 for a cup or an open carton, 0 for a full solid.
    cylindrical: float  # 1 for a closed can or bottle, which is usually full.


class MassPrior(NamedTuple):
    weights: ShapeFeatures  # The coefficients that predict the natural log of the mass in kilograms.
    range_factors: tuple[float, float]  # The 10th and 90th percentiles of true over estimated mass.


class MassEstimate(NamedTuple):
    mass: float
    range: tuple[float, float] | None = None  # None for a mass that does not come from a prior.


HOUSEHOLD_PRIOR = MassPrior(
    weights=ShapeFeatures(constant=-1.517, log_volume=0.693, container=-1.334, cylindrical=0.947),
    range_factors=(0.38, 2.75),
)


def measure_shape(mesh: trimesh.Trimesh) -> ShapeFeatures:
    """Return the mass regression's features for a closed mesh in meters. They do not depend on its pose."""
    hull = mesh.convex_hull
    emptiness = _ramp(abs(mesh.volume) / hull.volume, *SOLIDITY_RAMP)
    enclosure = _ramp(mesh.area / hull.area, *AREA_RATIO_RAMP)
    box_from_mesh, sides = trimesh.bounds.oriented_bounds(hull, ordered=True)  # The shortest side is first.
    section = shapely.multipoints(trimesh.transform_points(hull.vertices, box_from_mesh)[:, :2]).convex_hull
    roundness = float(np.interp(section.area / (sides[0] * sides[1]), *ROUNDNESS_BY_FILL))
    return ShapeFeatures(
        constant=1.0,
        log_volume=float(np.log(hull.volume / LITER_M3)),
        container=emptiness * enclosure,
        cylindrical=(1 - emptiness) * roundness * _ramp(sides[2] / sides[1], *ELONGATION_RAMP),
    )


def estimate_mass(mesh: trimesh.Trimesh, prior: MassPrior = HOUSEHOLD_PRIOR) -> MassEstimate:
    """Estimate an object's mass in kilograms from its closed surface in meters.

    The range is an 80% interval for household objects of that shape. The mass and the range are capped at the
    mass of the same solid in steel.
    """
    likely = float(np.exp(np.dot(prior.weights, measure_shape(mesh))))
    in_steel = STEEL_DENSITY_KG_M3 * abs(float(mesh.volume))
    mass = min(likely, in_steel)
    low, high = prior.range_factors
    return MassEstimate(mass, (low * mass, min(high * mass, in_steel)))


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    return float(np.clip((value - zero_at) / (one_at - zero_at), 0, 1))
