"""What a task does about a target that may be too heavy. A mass that is only assumed never refuses it."""

import logging

import numpy as np

from reconstruct.scene.manifest import PhysicalValue
from reconstruct.scene.masses import get_mass_range, with_mass
from simbridge.sim.world import World
from simbridge.tasks.target import Target

logger = logging.getLogger(__name__)

TRIAL_MASS_COUNT = 3
# As shares of the robot's limit: the mass of a target that was assumed to exceed it, and a mass so light
# that a grasp which still slips does so because of the shape.
LIGHTENED_SHARE = 0.5
LIGHT_SHARE = 0.1


def list_trial_masses(target: Target, limit: float) -> list[float]:
    """List the masses at which to try a task, heaviest first.

    Args:
        target: The object to be moved.
        limit: The most that the robot can move, in kilograms.

    Returns:
        A known mass alone, or nothing if it exceeds the limit. An assumed mass is followed by lighter ones.
    """
    mass = target.entry.mass
    if mass.source != "assumed":
        return [mass.value] if mass.value <= limit else []
    low = get_mass_range(mass)[0]
    heaviest = mass.value if mass.value <= limit else min(max(LIGHTENED_SHARE * limit, low), limit)
    lightest = min(low, LIGHT_SHARE * limit)
    masses = {heaviest, min(low, heaviest), *np.geomspace(heaviest, lightest, TRIAL_MASS_COUNT)[1:].tolist()}
    return sorted(masses, reverse=True)


def limit_assumed_mass(world: World, target: Target, feasible: float, limit: float) -> None:
    """Keep an assumed mass to what the robot can move, as far as its range allows. The scene's files stay.

    Args:
        world: The world whose manifest is changed.
        target: The object to be moved. One whose mass is known is left alone.
        feasible: A mass at which the task can be done. The target becomes no heavier than this.
        limit: The most that randomization may then draw.
    """
    entry = target.entry
    low, high = get_mass_range(entry.mass)
    if entry.mass.source != "assumed" or (high <= limit and entry.mass.value <= feasible):
        return
    value = max(min(entry.mass.value, feasible), low)
    mass = PhysicalValue[float](value=value, range=[low, max(min(high, limit), value)])
    objects = [with_mass(each, mass) if each is entry else each for each in world.manifest.objects]
    world.manifest = world.manifest.model_copy(update={"objects": objects})
    if value < entry.mass.value or value > feasible:
        world.rebuild()
        outlook = "which is probably still too heavy" if value > feasible else "which is within its range"
        logger.warning(
            "The robot cannot move %s at its assumed %.2g kg, so it is simulated at %.2g kg, %s. "
            "Weigh it, and give `mass` to `simbridge edit`.",
            entry.name,
            entry.mass.value,
            value,
            outlook,
        )
