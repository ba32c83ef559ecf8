"""Set the colors and the gloss of a scene's robot."""

import re

import numpy as np

from reconstruct.core.errors import unknown_name_error
from reconstruct.scene.urdf import Urdf, read_float_attribute
from simbridge.editing.draft import Draft
from simbridge.editing.schema import RobotChange
from simbridge.rendering import robot_paint
from simbridge.rendering.robot_meshes import load_link_meshes
from simbridge.robots.model import load_robot_model


def change_appearance(draft: Draft, change: RobotChange) -> None:
    """Apply the keys of `[robot]` that concern its look: the whole robot, then materials, then links."""
    robot = draft.manifest.require_robot()
    if change.reset_appearance:
        robot = robot.model_copy(update={"colors": {}, "gloss": None})
        draft.update_manifest(illumination=None)
    if change.gloss is not None:
        robot = robot.model_copy(update={"gloss": change.gloss})
    if change.color is not None or change.colors:
        model = load_robot_model(draft.folder, robot)
        baked = load_link_meshes(model)
        palette, areas = baked.palette, robot_paint.measure_material_areas(baked)
        materials = _name_materials(model.tree, palette)
        by_material, by_link = {}, {}
        if change.color is not None and areas:
            by_material[robot_paint.find_shell_material(palette, np.sum([*areas.values()], 0))] = change.color
        for name, color in change.colors.items():
            if name in areas:
                by_link[name, robot_paint.find_shell_material(palette, areas[name])] = color
                continue
            material = materials.get(name)
            if re.fullmatch("#[0-9a-fA-F]{6}", name):
                material = robot_paint.find_material(palette, robot_paint.parse_color(name))
            if material is None:
                raise unknown_name_error(f"link or material of {robot.model}", name, [*areas, *materials])
            by_material[material] = color
        robot = robot_paint.store_colors(robot, baked, by_material, by_link)
    draft.update_manifest(robot=robot)


def _name_materials(tree: Urdf, palette: np.ndarray) -> dict[str, int]:
    """Return the index of each material, by its color and by any name that the URDF gives that color."""
    names = {robot_paint.format_color(color): index for index, color in enumerate(palette)}
    for element in tree.document.iterfind("material[color]"):
        color = read_float_attribute(element, "color", "rgba", "1 1 1 1", tree.path)[:3]
        if (index := robot_paint.find_material(palette, color)) is not None:
            names[element.get("name", "")] = index
    return names
