"""The materials of a robot's model, and the colors that a scene gives them.

A material is one of the main colors of the model, and is named by that color, as in "#ffd11f".
"""

from collections.abc import Mapping, Sequence

import numpy as np

from reconstruct.assets.mesh_baking import MATERIAL_RADIUS
from reconstruct.assets.mesh_levels import compute_face_normals
from reconstruct.scene.manifest import Robot
from simbridge.rendering.mesh_cache import BakedModel

MAX_DARK_LEVEL = 0.35  # A material with no brighter channel is a motor, a pad or a seal.
MIN_SHELL_SHARE = 0.05  # A bright material with less of the surface is a label or a lamp.


def format_color(color: np.ndarray) -> str:
    return "#" + np.rint(255 * color).astype(np.uint8).tobytes().hex()


def parse_color(text: str) -> np.ndarray:
    return np.array(list(bytes.fromhex(text[1:]))) / 255


def find_material(palette: np.ndarray, color: np.ndarray) -> int | None:
    """Return the index of the material that has about this color, if there is one."""
    distances = np.abs(palette - color).max(axis=1)
    return int(distances.argmin()) if distances.min(initial=1.0) <= MATERIAL_RADIUS else None


def apply_paints(palette: np.ndarray, paints: Mapping[str, Sequence[float]]) -> np.ndarray:
    """Return a link's (M, 3) colors, given its entry in `Robot.colors`."""
    colors = palette.copy()
    for name, color in paints.items():
        if (material := find_material(palette, parse_color(name))) is not None:
            colors[material] = color
    return colors


def store_colors(
    robot: Robot,
    baked: BakedModel,
    by_material: Mapping[int, Sequence[float]],
    by_link: Mapping[tuple[str, int], Sequence[float]],
) -> Robot:
    """Return the robot with new colors for materials on all its links, and then for some on one link."""
    colors = {link: dict(paints) for link, paints in robot.colors.items()}
    for link, areas in measure_material_areas(baked).items():
        for material in np.flatnonzero(areas).tolist():
            if (color := by_link.get((link, material), by_material.get(material))) is not None:
                colors.setdefault(link, {})[format_color(baked.palette[material])] = list(color)
    return robot.model_copy(update={"colors": colors})


def measure_material_areas(baked: BakedModel) -> dict[str, np.ndarray]:
    """Return the (M,) area of each material on each link. Faces count less the more they are enclosed."""
    areas = {}
    for link, mesh in baked.meshes.items():
        corners = mesh.get_corners()
        weights = compute_face_normals(corners.positions)[1][:, None] * corners.openness**2
        areas[link] = np.bincount(corners.materials.ravel(), weights.ravel(), len(baked.palette))
    return areas


def find_shell_material(palette: np.ndarray, areas: np.ndarray) -> int:
    """Return the largest material that is not dark, or the largest of all on a dark part."""
    is_shell = (palette.max(axis=1) > MAX_DARK_LEVEL) & (areas > MIN_SHELL_SHARE * areas.sum())
    return int((areas * is_shell if is_shell.any() else areas).argmax())
