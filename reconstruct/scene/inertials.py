"""A body's mass and how it is spread."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reconstruct.core.transforms import transform_points
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.urdf import Urdf, read_float_attribute, read_origin


class Inertial(NamedTuple):
    mass: float
    center_of_mass: np.ndarray
    inertia: np.ndarray  # (3, 3), about that

    def transform(self, new_from_old: np.ndarray) -> "Inertial":
        turn = new_from_old[:3, :3]
        return Inertial(
            self.mass, transform_points(new_from_old, self.center_of_mass), turn @ self.inertia @ turn.T
        )


def get_object_inertial(entry: SceneObject) -> Inertial:
    return Inertial(entry.mass.value, np.array(entry.center_of_mass.value), np.array(entry.inertia.value))


def read_link_inertial(tree: Urdf, link: str) -> Inertial | None:
    """In the link's frame. None if the URDF gives it none."""
    if (element := tree.links[link].find("inertial")) is None:
        return None
    names = (f"i{min(a, b)}{max(a, b)}" for a in "xyz" for b in "xyz")
    inertia = np.reshape(
        [read_float_attribute(element, "inertia", name, "0", tree.path) for name in names], (3, 3)
    )
    mass = float(read_float_attribute(element, "mass", "value", "0", tree.path)[0])
    return Inertial(mass, np.zeros(3), inertia).transform(read_origin(element, tree.path))


def combine_inertials(parts: Sequence[Inertial]) -> Inertial:
    centre = np.average(
        [part.center_of_mass for part in parts], axis=0, weights=[part.mass for part in parts]
    )
    inertia = np.zeros((3, 3))
    for mass, own_centre, own_inertia in parts:
        arm = own_centre - centre
        inertia += own_inertia + mass * (arm @ arm * np.eye(3) - np.outer(arm, arm))
    return Inertial(sum(part.mass for part in parts), centre, inertia)
