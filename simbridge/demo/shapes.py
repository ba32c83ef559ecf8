"""The things on a generated tabletop. Each stands on z = 0, about the z axis."""

import numpy as np

from simbridge.demo import textures as pictures
from simbridge.demo.surfaces import Surface, block, turned
from simbridge.demo.textures import BLUE, CREAM, ORANGE, STEEL, plain

WALL_M = 0.007  # Of the cup and the bowl.


def box(length: float = 0.08, width: float = 0.05, height: float = 0.11) -> list[Surface]:
    front, side, top = pictures.carton_front(), pictures.carton_side(), pictures.carton_top()
    return block(
        (-length / 2, -width / 2, 0), (length / 2, width / 2, height), [front, side, front, side, top, top]
    )


def can(radius: float = 0.0275, height: float = 0.085) -> list[Surface]:
    return [
        turned([(0, height), (radius, height)], pictures.can_lid()),
        turned([(radius, height), (radius, 0)], pictures.can_label()),
        turned([(radius, 0), (0, 0)], plain(STEEL)),
    ]


def cup(radius: float = 0.034, height: float = 0.09) -> list[Surface]:
    outside = [(radius, height), (radius - 0.003, 0.0)]
    inside = [(radius - 0.003 - WALL_M, WALL_M), (radius - WALL_M, height)]
    return _vessel(inside, outside, plain((206, 224, 240)), pictures.cup_outside(), BLUE)


def bowl(radius: float = 0.07) -> list[Surface]:
    """Two spheres about one centre, cut off at the rim and the foot."""
    height, centre = radius - 0.012, radius - 0.008

    def arc(sphere: float, start: float, end: float) -> list[tuple[float, float]]:
        first, last = np.arcsin((np.array([start, end]) - centre) / sphere)
        angles = np.linspace(first, last, 13)
        return list(zip(sphere * np.cos(angles), centre + sphere * np.sin(angles), strict=True))

    lining = pictures.bowl_side(CREAM, ORANGE, rim_first=False)
    glaze = pictures.bowl_side(ORANGE, CREAM, rim_first=True)
    return _vessel(arc(radius - WALL_M, WALL_M, height), arc(radius, height, 0), lining, glaze, ORANGE)


def _vessel(
    inside: list[tuple[float, float]],
    outside: list[tuple[float, float]],
    lining: np.ndarray,
    glaze: np.ndarray,
    rim: pictures.Color,
) -> list[Surface]:
    """An open vessel, from profiles that run up its inside and down its outside."""
    return [
        turned([(0, inside[0][1]), inside[0]], lining[:2, :2]),
        turned(inside, lining),
        turned([inside[-1], outside[0]], plain(rim)),
        turned(outside, glaze),
        turned([outside[-1], (0, outside[-1][1])], plain(rim)),
    ]
