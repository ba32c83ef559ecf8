"""A stored scene's splats as bodies: the background, the objects, then the parts of those with joints."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.shadows import Caster
from reconstruct.scene.manifest import Manifest, SceneObject
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.shadow_casters import casters_of, lighting_of
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.splat_transforms import moved
from reconstruct.splats.shadow_removal import Shading
from simbridge.rendering.splat_bodies import SplatBodies


def scene_splats(folder: Path, manifest: Manifest, device: torch.device) -> SplatBodies:
    objects = [read_ply(folder / entry.splats) for entry in manifest.objects]
    parts = [read_ply(folder / part.splats) for entry in manifest.objects for part in entry.parts]
    bodies = SplatBodies.of(
        [background_splats(folder, manifest), *objects, *parts], manifest.background.color, device
    )
    if manifest.light is None:
        return bodies
    casters = [object_casters(folder, entry) for entry in manifest.objects]
    casters += [casters_of(part.means.numpy()) for part in parts]
    return replace(bodies, lighting=lighting_of(manifest.light), casters=[[], *casters])


def background_splats(folder: Path, manifest: Manifest) -> Gaussians:
    """With the fixtures, and their shadows."""
    splats, fixtures = read_ply(folder / manifest.background.splats), manifest.fixtures
    poses = np.array([np.eye(4), *(entry.scene_from_object for entry in fixtures)])
    if fixtures and manifest.light is not None:
        shading = Shading(manifest.light, [[], *(object_casters(folder, entry) for entry in fixtures)], poses)
        splats = shading.cast_on(splats, np.zeros(len(splats), np.int32))
    standing = (
        moved(read_ply(folder / entry.splats), pose) for entry, pose in zip(fixtures, poses[1:], strict=True)
    )
    return concatenate([splats, *standing])


def object_casters(folder: Path, entry: SceneObject) -> list[Caster]:
    if entry.kind == "articulated":  # Its mesh is that of all its parts together.
        return casters_of(read_ply(folder / entry.splats).means.numpy())
    return casters_of(read_triangles(folder / entry.mesh).vertices)


def with_parts(manifest: Manifest, scene_from_body: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (..., 1 + objects, 4, 4) poses, those of every body with its joints as stored, and its id."""
    parts = [(body, part) for body, entry in enumerate(manifest.objects, start=1) for part in entry.parts]
    ids = np.array([*range(len(manifest.objects) + 1), *(body for body, _ in parts)], np.int32)
    poses = scene_from_body[..., ids, :, :]
    for number, (_, part) in enumerate(parts, start=len(manifest.objects) + 1):
        poses[..., number, :, :] @= np.array(part.object_from_part)
    return poses, ids
