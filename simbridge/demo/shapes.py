"""The things on a generated tabletop. Each stands on z = 0, about the z axis."""

import numpy as np

from simbridge.demo import textures as pictures
from simbridge.demo.surfaces import TexturedSurface, make_cuboid, revolve_profile
from simbridge.demo.textures import BLUE, CREAM, ORANGE, STEEL, paint_solid

WALL_THICKNESS_M = 0.007  # Of the cup and the bowl.


def make_box(length: float = 0.08, width: float = 0.05, height: float = 0.11) -> list[TexturedSurface]:
    front, side, top = (
        pictures.paint_carton_front(),
        pictures.paint_carton_side(),
        pictures.paint_carton_top(),
    )
    return make_cuboid(
        (-length / 2, -width / 2, 0), (length / 2, width / 2, height), [front, side, front, side, top, top]
    )


def make_can(radius: float = 0.0275, height: float = 0.085) -> list[TexturedSurface]:
    return [
        revolve_profile([(0, height), (radius, height)], pictures.paint_can_lid()),
        revolve_profile([(radius, height), (radius, 0)], pictures.paint_can_label()),
        revolve_profile([(radius, 0), (0, 0)], paint_solid(STEEL)),
    ]


def make_cup(radius: float = 0.034, height: float = 0.09) -> list[TexturedSurface]:
    outside = [(radius, height), (radius - 0.003, 0.0)]
    inside = [(radius - 0.003 - WALL_THICKNESS_M, WALL_THICKNESS_M), (radius - WALL_THICKNESS_M, height)]
    return _make_vessel(inside, outside, paint_solid((206, 224, 240)), pictures.paint_cup_outside(), BLUE)


def make_bowl(radius: float = 0.07) -> list[TexturedSurface]:
    """Two spheres about one centre, cut off at the rim and the foot."""
    height, centre = radius - 0.012, radius - 0.008

    def arc(sphere: float, start: float, end: float) -> list[tuple[float, float]]:
        first, last = np.arcsin((np.array([start, end]) - centre) / sphere)
        angles = np.linspace(first, last, 13)
        return list(zip(sphere * np.cos(angles), centre + sphere * np.sin(angles), strict=True))

    lining = pictures.paint_bowl_side(CREAM, ORANGE, rim_first=False)
    glaze = pictures.paint_bowl_side(ORANGE, CREAM, rim_first=True)
    return _make_vessel(
        arc(radius - WALL_THICKNESS_M, WALL_THICKNESS_M, height),
        arc(radius, height, 0),
        lining,
        glaze,
        ORANGE,
    )


def _make_vessel(
    inside: list[tuple[float, float]],
    outside: list[tuple[float, float]],
    lining: np.ndarray,
    glaze: np.ndarray,
    rim: pictures.Color,
) -> list[TexturedSurface]:
    """An open vessel, from profiles that run up its inside and down its outside."""
    return [
        revolve_profile([(0, inside[0][1]), inside[0]], lining[:2, :2]),
        revolve_profile(inside, lining),
        revolve_profile([inside[-1], outside[0]], paint_solid(rim)),
        revolve_profile(outside, glaze),
        revolve_profile([outside[-1], (0, outside[-1][1])], paint_solid(rim)),
    ]
