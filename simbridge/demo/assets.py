"""The textures and objects of the generated tabletop.

Textures are (H, W, 3) sRGB arrays in [0, 1]. Each object stands on z = 0, centered on the z axis.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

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

WALL_THICKNESS_M = 0.007  # The cup and the bowl have walls this thick.


class _Canvas:
    """A drawing surface with coordinates in millimeters, whose texture has 1.5 pixels per millimeter."""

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

    def to_texture(self) -> np.ndarray:
        return np.asarray(self._image.reduce(SUPERSAMPLING)) / 255


def paint_solid(color: Color) -> np.ndarray:
    return np.full((2, 2, 3), color) / 255


def _make_noise(rng: np.random.Generator, shape: tuple[int, int], grain: tuple[float, float]) -> np.ndarray:
    """Return smooth noise with unit standard deviation, whose features are `grain` pixels tall and wide."""
    coarse = rng.standard_normal([int(size / step) + 2 for size, step in zip(shape, grain, strict=True)])
    noise = ndimage.zoom(coarse, np.divide(shape, coarse.shape), order=2, mode="nearest")
    return noise / noise.std()


def paint_wood(rng: np.random.Generator, height: int, width: int, planks: int = 1) -> np.ndarray:
    """Paint oak planks, with the grain along the width."""
    shape = (height // planks, width)
    shades = []
    for _ in range(planks):
        rings = np.arange(shape[0])[:, None] / 13 + 1.1 * _make_noise(rng, shape, (60, 380))
        late_wood = (0.5 + 0.5 * np.sin(2 * np.pi * rings)) ** 3
        shade = 0.22 * late_wood + 0.07 * (
            _make_noise(rng, shape, (2, 40)) + _make_noise(rng, shape, (35, 300))
        )
        shade[0] += 0.3
        shades.append(shade + rng.uniform(0.1, 0.3))
    light, dark = np.array([[222, 184, 136], [142, 94, 54]]) / 255
    return light + np.concatenate(shades)[..., None] * (dark - light)


def paint_tiles(rng: np.random.Generator) -> np.ndarray:
    count, side = 9, 50
    shade = np.kron(rng.normal(1, 0.035, (count, count)), np.ones((side, side)))
    shade += 0.015 * _make_noise(rng, (count * side, count * side), (8, 8))
    shade[::side] = shade[:, ::side] = 0.8
    return ndimage.gaussian_filter(shade, 0.7)[..., None] * np.array([150, 158, 166]) / 255


def paint_wall(rng: np.random.Generator) -> np.ndarray:
    """Paint plaster above a white baseboard."""
    texture = (1 + 0.01 * _make_noise(rng, (120, 120), (6, 6)))[..., None] * np.array([206, 216, 212]) / 255
    texture[-5:] = 0.97
    return texture


def paint_carton_front() -> np.ndarray:
    canvas = _Canvas(80, 110, YELLOW)
    canvas.band(0, 32, RED)
    canvas.text(40, 17, "OATS", 23, CREAM)
    canvas.dot(40, 64, 23, CREAM)
    for angle in np.arange(8) * np.pi / 4:
        canvas.dot(40 + 13 * np.cos(angle), 64 + 13 * np.sin(angle), 4.5, ORANGE)
    canvas.dot(40, 64, 6, RED)
    canvas.text(40, 98, "whole grain", 11, (110, 50, 24))
    return canvas.to_texture()


def paint_carton_side() -> np.ndarray:
    canvas = _Canvas(50, 110, YELLOW)
    canvas.band(0, 32, RED)
    canvas.text(25, 17, "250 g", 13, CREAM)
    for top in range(44, 100, 12):
        canvas.band(top, top + 4, CREAM)
    return canvas.to_texture()


def paint_carton_top() -> np.ndarray:
    canvas = _Canvas(80, 50, RED)
    canvas.band(36, 40, YELLOW)
    canvas.text(40, 19, "OATS", 19, CREAM)
    return canvas.to_texture()


def paint_can_label() -> np.ndarray:
    canvas = _Canvas(173, 85, GREEN)
    canvas.band(18, 46, CREAM)
    for middle in (43, 130):
        canvas.text(middle, 32, "PEAS", 20, (24, 92, 60))
    for x in np.arange(0.5, 12) * 173 / 12:
        canvas.dot(x, 62, 5, (168, 214, 96))
    canvas.band(0, 4, STEEL)
    canvas.band(81, 85, STEEL)
    return canvas.to_texture()


def paint_can_lid() -> np.ndarray:
    """Paint a lid. Its rows run from the center to the rim, so bands become rings."""
    canvas = _Canvas(40, 28, STEEL)
    for top in (9, 16, 23):
        canvas.band(top, top + 1.5, (136, 140, 148))
    return canvas.to_texture()


def paint_cup_outside() -> np.ndarray:
    canvas = _Canvas(204, 90, BLUE)
    for row, y in enumerate((20, 38, 56, 74)):
        for x in np.arange(row % 2 / 2, 10.5) * 20.4:
            canvas.dot(x, y, 4.2, CREAM)
    return canvas.to_texture()


def paint_bowl_side(ground: Color, ink: Color, rim_first: bool) -> np.ndarray:
    canvas = _Canvas(400, 80, ground)
    canvas.band(7, 11, ink)
    canvas.band(35, 37, ink)
    for x in np.arange(0.5, 20) * 20:
        canvas.dot(x, 23, 5, ink)
    return canvas.to_texture()[:: 1 if rim_first else -1]


def make_box(length: float = 0.08, width: float = 0.05, height: float = 0.11) -> list[TexturedSurface]:
    front, side, top = paint_carton_front(), paint_carton_side(), paint_carton_top()
    return make_cuboid(
        (-length / 2, -width / 2, 0), (length / 2, width / 2, height), [front, side, front, side, top, top]
    )


def make_can(radius: float = 0.0275, height: float = 0.085) -> list[TexturedSurface]:
    return [
        revolve_profile([(0, height), (radius, height)], paint_can_lid()),
        revolve_profile([(radius, height), (radius, 0)], paint_can_label()),
        revolve_profile([(radius, 0), (0, 0)], paint_solid(STEEL)),
    ]


def make_cup(radius: float = 0.034, height: float = 0.09) -> list[TexturedSurface]:
    outside = [(radius, height), (radius - 0.003, 0.0)]
    inside = [(radius - 0.003 - WALL_THICKNESS_M, WALL_THICKNESS_M), (radius - WALL_THICKNESS_M, height)]
    return _make_vessel(inside, outside, paint_solid((206, 224, 240)), paint_cup_outside(), BLUE)


def make_bowl(radius: float = 0.07) -> list[TexturedSurface]:
    """Make a bowl from two concentric spheres, cut off at the rim and the foot."""
    height, center = radius - 0.012, radius - 0.008

    def arc(sphere: float, start: float, end: float) -> list[tuple[float, float]]:
        first, last = np.arcsin((np.array([start, end]) - center) / sphere)
        angles = np.linspace(first, last, 13)
        return list(zip(sphere * np.cos(angles), center + sphere * np.sin(angles), strict=True))

    lining = paint_bowl_side(CREAM, ORANGE, rim_first=False)
    glaze = paint_bowl_side(ORANGE, CREAM, rim_first=True)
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
    rim: Color,
) -> list[TexturedSurface]:
    """Make an open vessel from (radius, height) profiles that run up its inside and down its outside."""
    return [
        revolve_profile([(0, inside[0][1]), inside[0]], lining[:2, :2]),
        revolve_profile(inside, lining),
        revolve_profile([inside[-1], outside[0]], paint_solid(rim)),
        revolve_profile(outside, glaze),
        revolve_profile([outside[-1], (0, outside[-1][1])], paint_solid(rim)),
    ]
