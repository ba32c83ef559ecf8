"""Splats for what only a randomised episode moves: the fixtures and the distractors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh

from reconstruct.assets.mesh_splats import dots_on
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Manifest
from simbridge.randomization.distractors import SHAPES
from simbridge.rendering.scene_splats import add_stored_splats, scene_splats
from simbridge.rendering.splat_bodies import SplatBodies

SPLATS_PER_DISTRACTOR = 700
DISTRACTOR_COLOR = (0.85, 0.3, 0.25)  # Each episode turns it to other hues.


def unfixed(splats: SplatBodies, folder: Path, manifest: Manifest) -> SplatBodies:
    """A scene's `splats` without its fixtures, which are otherwise part of the background."""
    if not manifest.fixtures:
        return splats
    return scene_splats(folder, manifest.model_copy(update={"fixtures": []}), splats.gaussians.device)


def with_extras(splats: SplatBodies, folder: Path, manifest: Manifest) -> SplatBodies:
    fixtures = EntityTable(folder, manifest).of_kind("fixture")
    fixtures = [replace(each, index=index) for index, each in enumerate(fixtures, start=splats.body_count)]
    parts = []
    for corners in SHAPES:
        dots = dots_on([trimesh.convex.convex_hull(corners)], SPLATS_PER_DISTRACTOR)
        colors = np.broadcast_to(DISTRACTOR_COLOR, dots.colors.shape)
        parts.append(dots._replace(colors=colors).splats(np.eye(4), manifest.light))
    return add_stored_splats(splats, folder, fixtures).extended(parts)
