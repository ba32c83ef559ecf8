"""Color scanned meshes with their own vertex colors, or else with generated labels and paint."""

import colorsys
from collections.abc import Callable

import numpy as np
import trimesh
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial import KDTree

# A texture maps (N, 3) points and normals in the object's frame to (N, 3) sRGB in [0, 1].
Texture = Callable[[np.ndarray, np.ndarray], np.ndarray]

WORDS = ("FRESH", "Classic", "SOUP", "Crisp", "GOLD", "Original", "Farm", "EXTRA", "Sweet", "Choice")
SMALL_PRINT = ("net wt 250 g", "keep cool and dry", "energy 410 kJ", "salt 0.8 g", "best before: see lid")
PAPER, INK, STEEL = (238, 234, 222), (34, 32, 36), (176, 180, 186)
LABEL_PIXELS_PER_M = 1200
OVERSAMPLING = 3

# A mesh is taken for a package, and is given a label, if it is nearly convex and is not a ball.
MIN_PACKAGE_CONVEXITY = 0.85
MIN_PACKAGE_ASPECT = 1.3
MAX_ROUND_ASPECT = 1.2  # A package with a more elongated cross section is not round.
MIN_BOX_FILL = 0.7  # The share of its bounding box that a carton fills, and a bottle does not.
MAX_ONE_COLOR_CONCAVITY = 0.3  # A more concave mesh is taken for a tool, whose parts differ in color.


def make_texture(mesh: trimesh.Trimesh, random: np.random.Generator) -> Texture:
    """Return the mesh's own colors, or generate some for its shape. The mesh must be axis-aligned."""
    if mesh.visual is not None and mesh.visual.kind is not None:
        return _sample_own_colors(mesh)
    convexity = mesh.volume / mesh.convex_hull.volume
    thinnest, middle, longest = np.sort(mesh.extents)
    if convexity < MIN_PACKAGE_CONVEXITY or longest < MIN_PACKAGE_ASPECT * thinnest:
        return _paint_mottled(mesh, random, two_tone=1 - convexity > MAX_ONE_COLOR_CONCAVITY)
    is_box = mesh.volume > MIN_BOX_FILL * mesh.extents.prod() and middle > MAX_ROUND_ASPECT * thinnest
    return _label_box(mesh, random) if is_box else _wrap_label(mesh, random)


def _sample_own_colors(mesh: trimesh.Trimesh) -> Texture:
    visual = mesh.visual.to_color() if isinstance(mesh.visual, trimesh.visual.TextureVisuals) else mesh.visual
    assert visual is not None
    colors = np.broadcast_to(visual.vertex_colors, (len(mesh.vertices), 4))[:, :3] / 255
    tree = KDTree(mesh.vertices)
    return lambda points, normals: colors[tree.query(points, 3)[1]].mean(axis=1)


def _paint_mottled(mesh: trimesh.Trimesh, random: np.random.Generator, two_tone: bool) -> Texture:
    color = np.divide(sample_color(random), 255)
    waves = random.normal(0, 250, (3, 24))  # In radians per meter.
    axis = np.argmax(mesh.extents)
    border = random.uniform(-0.2, 0.2) * mesh.extents[axis] if two_tone else np.inf

    def texture(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        base = np.where(points[:, [axis]] > border, (0.24, 0.24, 0.26), color)
        return base * (1 + 0.2 * np.sin(points @ waves + waves[0]).mean(axis=1, keepdims=True))

    return texture


def _wrap_label(mesh: trimesh.Trimesh, random: np.random.Generator) -> Texture:
    across, along, up = np.argsort(mesh.extents)
    label = draw_label(
        np.pi * mesh.extents[[across, along]].mean() / 2, mesh.extents[up], sample_color(random), random
    )

    def texture(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        half_turns = np.arctan2(points[:, along], points[:, across]) / np.pi
        height = (points[:, up] - mesh.bounds[0, up]) / mesh.extents[up]
        rings = 1 + 0.06 * np.sin(700 * np.hypot(points[:, [across]], points[:, [along]]))
        is_lid = np.abs(height - 0.5) > np.where(np.abs(normals[:, up]) > 0.7, 0.4, 0.465)
        side = _sample_label(label, half_turns % 1, 1 - height)
        return np.where(is_lid[:, None], rings * np.divide(STEEL, 255), side)

    return texture


def _label_box(mesh: trimesh.Trimesh, random: np.random.Generator) -> Texture:
    color = sample_color(random)
    planes = [(1, 2), (0, 2), (0, 1)]
    labels = [draw_label(mesh.extents[right], mesh.extents[up], color, random) for right, up in planes]

    def texture(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        shares = (points - mesh.bounds[0]) / mesh.extents
        sides = [
            _sample_label(label, shares[:, right], 1 - shares[:, up])
            for label, (right, up) in zip(labels, planes, strict=True)
        ]
        weights = np.abs(normals) ** 16
        return np.einsum("nk,knc->nc", weights / weights.sum(axis=1, keepdims=True), sides)

    return texture


def sample_color(random: np.random.Generator) -> tuple[int, ...]:
    hue = random.choice([0.0, 0.06, 0.14, 0.3, 0.58, 0.63]) + random.normal(0, 0.015)
    color = colorsys.hsv_to_rgb(hue % 1, random.uniform(0.55, 0.9), random.uniform(0.5, 0.92))
    return tuple(round(255 * channel) for channel in color)


def draw_label(
    width_m: float, height_m: float, color: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """Draw a band with a brand name, an oval picture, a panel of small print and a bar code."""
    width, height = (OVERSAMPLING * round(LABEL_PIXELS_PER_M * side) for side in (width_m, height_m))
    image = Image.new("RGB", (width, height), color)
    draw = ImageDraw.Draw(image)

    def box(left: float, top: float, right: float, bottom: float) -> tuple[float, ...]:
        return left * width, top * height, right * width, bottom * height

    band, lettering = (PAPER, color) if random.random() < 0.5 else (sample_color(random), PAPER)
    draw.rectangle(box(0, random.choice([0, 0.1]), 1, 0.36), band)
    font = ImageFont.load_default(min(0.2 * width, 0.2 * height))
    draw.text((width / 2, 0.23 * height), random.choice(WORDS), lettering, font, "mm", stroke_width=2)
    draw.ellipse(box(0.08, 0.42, 0.56, 0.74), sample_color(random), PAPER, 2 * OVERSAMPLING)
    for x, y in random.uniform((0.16, 0.48), (0.38, 0.62), (5, 2)):
        draw.ellipse(box(x, y, x + 0.1, y + 0.06), sample_color(random))
    draw.rectangle(box(0.62, 0.44, 0.95, 0.9), PAPER)
    font = ImageFont.load_default(min(0.036 * width, 0.04 * height))
    for top in np.arange(0.46, 0.72, 0.045):
        draw.text((0.64 * width, top * height), random.choice(SMALL_PRINT), INK, font)
    for left in np.arange(0.65, 0.91, 0.022):
        draw.rectangle(box(left, 0.77, left + random.uniform(0.004, 0.016), 0.88), INK)
    font = ImageFont.load_default(min(0.1 * width, 0.1 * height))
    draw.text((0.32 * width, 0.84 * height), random.choice(WORDS), PAPER, font, "mm")
    return np.asarray(image.reduce(OVERSAMPLING)) / 255


def _sample_label(label: np.ndarray, across: np.ndarray, down: np.ndarray) -> np.ndarray:
    rows = (down.clip(0, 1) * (label.shape[0] - 1)).round().astype(int)
    columns = (across.clip(0, 1) * (label.shape[1] - 1)).round().astype(int)
    return label[rows, columns]
