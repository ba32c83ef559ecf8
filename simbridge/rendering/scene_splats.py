"""Load the splats of a stored scene: its background, its objects and their parts."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.shadows import ShadowCaster
from reconstruct.scene.entities import BACKGROUND_INDEX, Entity, EntityTable
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.shadow_casters import fit_shadow_casters, make_lighting
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.splat_transforms import transform_splats
from reconstruct.splats.shadow_removal import StaticShadows
from simbridge.rendering.splat_bodies import SplatBodies


def load_scene_splats(folder: Path, manifest: Manifest, device: torch.device) -> SplatBodies:
    """Load the splats of the background, the objects and their parts. Fixtures join the background."""
    entities = EntityTable(folder, manifest)
    background = SplatBodies.from_parts([_load_background(entities)], manifest.background.color, device)
    if manifest.light is not None:
        background = replace(background, lighting=make_lighting(manifest.light), casters=[[]])
    return add_stored_splats(background, folder, entities.of_kind("object", "part"))


def add_stored_splats(bodies: SplatBodies, folder: Path, entities: list[Entity]) -> SplatBodies:
    """Return `bodies` with the splats and shadow casters of these objects, parts or fixtures added."""
    splats = {entity.index: read_ply(folder / entity.splats) for entity in entities}
    casters = {entity.index: _load_casters(folder, entity) for entity in entities if bodies.lighting}
    return bodies.add_entities(splats, casters)


def _load_background(entities: EntityTable) -> Gaussians:
    """Load the background's splats, with the fixtures and their shadows merged in."""
    folder, light = entities.folder, entities.manifest.light
    splats = read_ply(folder / entities[BACKGROUND_INDEX].splats)
    fixtures = entities.of_kind("fixture")
    if fixtures and light is not None:
        casters = [[], *(_load_casters(folder, fixture) for fixture in fixtures)]
        poses = entities.poses()[entities.indices("background", "fixture")]
        splats = StaticShadows(light, casters, poses).cast_on(splats, np.zeros(len(splats), np.int32))
    placed = [
        transform_splats(read_ply(folder / fixture.splats), fixture.stored_pose) for fixture in fixtures
    ]
    return concatenate([splats, *placed])


def _load_casters(folder: Path, entity: Entity) -> list[ShadowCaster]:
    """Fit shadow casters to a rigid object's mesh. A link has no mesh of its own, so its splats are used."""
    if entity.entry is not None and entity.entry.kind == "rigid":
        return fit_shadow_casters(read_triangles(folder / entity.entry.mesh).vertices)
    return fit_shadow_casters(read_ply(folder / entity.splats).means.numpy())
