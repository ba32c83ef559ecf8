"""The things on a generated tabletop. Each stands on z = 0, about the z axis."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from simbridge.demo import assets as pictures
from simbridge.demo.ray_casting import TexturedSurface, make_cuboid, revolve_profile

Color = tuple[int, int, int]

CREAM = (244, 238, 222)
YELLOW = (246, 190, 52)
RED = (204, 52, 46)
BLUE = (38, 96, 176)
GREEN = (44, 140, 92)
ORANGE = (236, 128, 48)
STEEL = (190, 194, 200)

# Labels are drawn this many times too large and then shrunk, which smooths their edges.
SUPERSAMPLING = 4


class _Canvas:
    """A drawing measured in millimetres, kept at 1.5 pixels to the millimetre."""

    SCALE = 1.5 * SUPERSAMPLING

    def __init__(self, width: float, height: float, color: Color) -> None:
        self._image = Image.new("RGB", (round(width * self.SCALE), round(height * self.SCALE)), color)
        self._draw = ImageDraw.Draw(self._image)

    def band(self, top: float, bottom: float, color: Color) -> None:
        self._draw.rectangle((0, top * self.SCALE, self._image.width, bottom * self.SCALE), color)

    def dot(self, x: float, y: float, radius: float, color: Color) -> None:
        self._draw.ellipse([self.SCALE * v for v in (x - radius, y - radius, x + radius, y + radius)], color)

    def text(self, x: float, y: float, words: str, size: float, color: Color) -> None:
        font = ImageFont.load_default(size * self.SCALE)
        place = (x * self.SCALE, y * self.SCALE)
        self._draw.text(place, words, color, font, "mm", stroke_width=round(size * self.SCALE / 36))

    def picture(self) -> np.ndarray:
        return np.asarray(self._image.reduce(SUPERSAMPLING)) / 255


def paint_solid(color: Color) -> np.ndarray:
    return np.full((2, 2, 3), color) / 255


def _make_noise(
    random: np.random.Generator, shape: tuple[int, int], grain: tuple[float, float]
) -> np.ndarray:
    """Smooth noise of unit spread, with features `grain` pixels tall and wide."""
    coarse = random.standard_normal([int(size / step) + 2 for size, step in zip(shape, grain, strict=True)])
    noise = ndimage.zoom(coarse, np.divide(shape, coarse.shape), order=2, mode="nearest")
    return noise / noise.std()


def paint_wood(random: np.random.Generator, height: int, width: int, planks: int = 1) -> np.ndarray:
    """Oak planks, with the grain along the width."""
    shape = (height // planks, width)
    shades = []
    for _ in range(planks):
        rings = np.arange(shape[0])[:, None] / 13 + 1.1 * _make_noise(random, shape, (60, 380))
        late_wood = (0.5 + 0.5 * np.sin(2 * np.pi * rings)) ** 3
        shade = 0.22 * late_wood + 0.07 * (
            _make_noise(random, shape, (2, 40)) + _make_noise(random, shape, (35, 300))
        )
        shade[0] += 0.3
        shades.append(shade + random.uniform(0.1, 0.3))
    light, dark = np.array([[222, 184, 136], [142, 94, 54]]) / 255
    return light + np.concatenate(shades)[..., None] * (dark - light)


def paint_tiles(random: np.random.Generator) -> np.ndarray:
    count, side = 9, 50
    shade = np.kron(random.normal(1, 0.035, (count, count)), np.ones((side, side)))
    shade += 0.015 * _make_noise(random, (count * side, count * side), (8, 8))
    shade[::side] = shade[:, ::side] = 0.8
    return ndimage.gaussian_filter(shade, 0.7)[..., None] * np.array([150, 158, 166]) / 255


def paint_wall(random: np.random.Generator) -> np.ndarray:
    """Plaster over a white skirting board."""
    picture = (
        (1 + 0.01 * _make_noise(random, (120, 120), (6, 6)))[..., None] * np.array([206, 216, 212]) / 255
    )
    picture[-5:] = 0.97
    return picture


def paint_carton_front() -> np.ndarray:
    label = _Canvas(80, 110, YELLOW)
    label.band(0, 32, RED)
    label.text(40, 17, "OATS", 23, CREAM)
    label.dot(40, 64, 23, CREAM)
    for angle in np.arange(8) * np.pi / 4:
        label.dot(40 + 13 * np.cos(angle), 64 + 13 * np.sin(angle), 4.5, ORANGE)
    label.dot(40, 64, 6, RED)
    label.text(40, 98, "whole grain", 11, (110, 50, 24))
    return label.picture()


def paint_carton_side() -> np.ndarray:
    label = _Canvas(50, 110, YELLOW)
    label.band(0, 32, RED)
    label.text(25, 17, "250 g", 13, CREAM)
    for top in range(44, 100, 12):
        label.band(top, top + 4, CREAM)
    return label.picture()


def paint_carton_top() -> np.ndarray:
    label = _Canvas(80, 50, RED)
    label.band(36, 40, YELLOW)
    label.text(40, 19, "OATS", 19, CREAM)
    return label.picture()


def paint_can_label() -> np.ndarray:
    label = _Canvas(173, 85, GREEN)
    label.band(18, 46, CREAM)
    for middle in (43, 130):
        label.text(middle, 32, "PEAS", 20, (24, 92, 60))
    for x in np.arange(0.5, 12) * 173 / 12:
        label.dot(x, 62, 5, (168, 214, 96))
    label.band(0, 4, STEEL)
    label.band(81, 85, STEEL)
    return label.picture()


def paint_can_lid() -> np.ndarray:
    """Rows run from the middle to the rim, so bands become rings."""
    label = _Canvas(40, 28, STEEL)
    for top in (9, 16, 23):
        label.band(top, top + 1.5, (136, 140, 148))
    return label.picture()


def paint_cup_outside() -> np.ndarray:
    label = _Canvas(204, 90, BLUE)
    for row, y in enumerate((20, 38, 56, 74)):
        for x in np.arange(row % 2 / 2, 10.5) * 20.4:
            label.dot(x, y, 4.2, CREAM)
    return label.picture()


def paint_bowl_side(ground: Color, ink: Color, rim_first: bool) -> np.ndarray:
    label = _Canvas(400, 80, ground)
    label.band(7, 11, ink)
    label.band(35, 37, ink)
    for x in np.arange(0.5, 20) * 20:
        label.dot(x, 23, 5, ink)
    return label.picture()[:: 1 if rim_first else -1]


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
