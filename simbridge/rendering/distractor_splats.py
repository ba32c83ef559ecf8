"""Splats for what only a randomised episode moves: the fixtures and the distractors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh

from reconstruct.assets.mesh_splats import dots_on
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.splat_ply import read_ply
from simbridge.randomization.distractors import SHAPES
from simbridge.rendering.scene_splats import object_casters, scene_splats
from simbridge.rendering.splat_bodies import SplatBodies

SPLATS_PER_DISTRACTOR = 700
DISTRACTOR_COLOR = (0.85, 0.3, 0.25)  # Each episode turns it to other hues.


def unfixed(splats: SplatBodies, folder: Path, manifest: Manifest) -> SplatBodies:
    """A scene's `splats` without its fixtures, which are otherwise part of the background."""
    if not manifest.fixtures:
        return splats
    return scene_splats(folder, manifest.model_copy(update={"fixtures": []}), splats.gaussians.device)


def with_extras(splats: SplatBodies, folder: Path, manifest: Manifest) -> SplatBodies:
    first = splats.body_count
    parts = [read_ply(folder / entry.splats) for entry in manifest.fixtures]
    for corners in SHAPES:
        dots = dots_on([trimesh.convex.convex_hull(corners)], SPLATS_PER_DISTRACTOR)
        colors = np.broadcast_to(DISTRACTOR_COLOR, dots.colors.shape)
        parts.append(dots._replace(colors=colors).splats(np.eye(4), manifest.light))
    splats = splats.extended(parts)
    if splats.lighting is None:
        return splats
    casters = list(splats.casters)
    casters[first : first + len(manifest.fixtures)] = [object_casters(folder, e) for e in manifest.fixtures]
    return replace(splats, casters=casters)
