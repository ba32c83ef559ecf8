"""Add the splats of what only a randomized episode moves or recolors: the fixtures and the distractors."""

from collections.abc import Mapping

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians
from reconstruct.scene.entities import EntityTable
from simbridge.randomization.distractors import DISTRACTOR_SHAPES
from simbridge.rendering.robot_splats import paint_mesh
from simbridge.rendering.scene_splats import add_stored_splats, load_scene_splats
from simbridge.rendering.splat_bodies import SplatBodies

SPLATS_PER_DISTRACTOR = 700
DISTRACTOR_COLOR = (0.85, 0.3, 0.25)  # Each episode shifts it to other hues.


def make_randomizable_splats(
    scene: SplatBodies, links: Mapping[int, Gaussians], entities: EntityTable
) -> SplatBodies:
    """Return the splats of the scene and the robots' links, with each fixture and distractor as a body."""
    folder, manifest = entities.folder, entities.manifest
    if manifest.fixtures:  # `scene` has them merged into its background.
        scene = load_scene_splats(
            folder, manifest.model_copy(update={"fixtures": []}), scene.gaussians.device
        )
    splats = add_stored_splats(scene.add_entities(links), folder, entities.of_kind("fixture"))
    distractors = {}
    for index, corners in zip(entities.indices("distractor"), DISTRACTOR_SHAPES, strict=True):
        hull = trimesh.convex.convex_hull(corners)
        distractors[index] = paint_mesh(hull, DISTRACTOR_COLOR, SPLATS_PER_DISTRACTOR).to_splats(
            np.eye(4), manifest.light
        )
    return splats.add_entities(distractors)
