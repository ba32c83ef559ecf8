"""Load a scene's splats as rigid bodies, and render them at given poses with shadows."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from cuda_kernels.batch_renderer import BatchRenderer, StaticLayerCache
from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.shadows import Lighting, ShadowCaster, Shadows
from cuda_kernels.views import Views
from reconstruct.scene.entities import BACKGROUND_INDEX, Entity, EntityTable
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.shadow_casters import fit_shadow_casters, make_lighting
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.splats.lighting import StaticShadows
from simbridge.rendering.images import Supersampler, View

# The limit exceeds any robot's fixed cameras, and bounds memory when a camera is fixed only within a call.
MAX_STATIC_LAYERS = 12


@dataclass(frozen=True)
class SplatBodies:
    """The splats of the first `body_count` entities of an entity table, each in its own frame."""

    gaussians: Gaussians
    bodies: torch.Tensor  # (N,) int32, the body of each Gaussian
    body_count: int
    background: Sequence[float]
    lighting: Lighting | None = None  # Without it nothing casts a shadow.
    casters: Sequence[Sequence[ShadowCaster]] = ()  # For each body.
    _static_layers: dict[Hashable, StaticLayerCache] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_parts(
        cls, parts: Sequence[Gaussians], background: Sequence[float], device: torch.device
    ) -> Self:
        """Make one body from each of `parts`, whose splats are in that body's frame."""
        bodies = _make_body_indices(parts).to(device)
        return cls(concatenate(parts).to(device), bodies, len(parts), background)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the splats without the renderer and its caches, which belong to this process."""
        return type(self), tuple(getattr(self, item.name) for item in fields(self) if item.init)

    def add_entities(
        self, splats: Mapping[int, Gaussians], casters: Mapping[int, Sequence[ShadowCaster]] | None = None
    ) -> Self:
        """Return a copy with more bodies, whose entity indices must continue from `body_count`.

        Args:
            splats: Each entity's splats in its own frame, by its index.
            casters: Their shadow casters. By default, one is fitted to each entity's splats.
        """
        if not splats:
            return self
        indices = range(self.body_count, self.body_count + len(splats))
        added = [splats[index] for index in indices]
        if casters is None and self.lighting:
            casters = {index: fit_shadow_casters(splats[index].means.numpy(), cuts=0) for index in indices}
        device = self.gaussians.device
        return replace(
            self,
            gaussians=concatenate([self.gaussians, *(each.to(device) for each in added)]),
            bodies=torch.cat([self.bodies, _make_body_indices(added).to(device) + self.body_count]),
            body_count=indices.stop,
            casters=[*self.casters, *(casters[index] for index in indices if casters)],
        )

    def render(
        self,
        intrinsics: np.ndarray,
        scene_from_camera: np.ndarray,
        width: int,
        height: int,
        scene_from_body: np.ndarray,
        fixed: bool = False,
        scales: np.ndarray | None = None,
        lighting: Lighting | None = None,
    ) -> View[Any]:
        """Render V views from (V, entities, 4, 4) poses and either one camera or V.

        Entities that have no splats here are ignored. A `fixed` camera sees the same background in all views
        and in later calls, so the background is rendered only once. `scales` has a factor for each entity,
        which resizes it but not its shadow. `lighting` replaces the scene's for the shadows.
        """
        sampler = Supersampler.for_image(width, height)
        poses = scene_from_body[..., : self.body_count, :, :]
        size = sampler.size(width, height)
        views = Views.from_poses(sampler.intrinsics(intrinsics), scene_from_camera, *size, poses)
        resized = views if scales is None else views.scale_bodies(scales[: self.body_count])
        rendered = self._renderer.render(resized, self._get_static_layer(views[:1]) if fixed else None)
        if self._shadows is not None:
            shadows = self._shadows if lighting is None else self._shadows.with_lighting(lighting)
            shadows.cast_on(rendered, views)
        images = View(rendered.rgb, rendered.depth, rendered.ids)
        return sampler.downsample(images.to_numpy() if rendered.rgb.is_cpu else images)

    @cached_property
    def _renderer(self) -> BatchRenderer:
        return BatchRenderer(self.gaussians, self.bodies, self.body_count, self.background)

    @cached_property
    def _shadows(self) -> Shadows | None:
        if self.lighting is None:
            return None
        return Shadows.from_casters(self.casters, self.lighting, self.gaussians.device)

    def _get_static_layer(self, view: Views) -> StaticLayerCache:
        pinhole, pose = view.pinholes.numpy(), view.camera_from_body.numpy()[0, 0]
        key = (view.width, view.height, pinhole.tobytes(), pose.tobytes())
        layers = self._static_layers  # An LRU cache: the most recently used layer is last.
        layers[key] = layer = layers.pop(key, None) or self._renderer.cache_static_layer(view)
        if len(layers) > MAX_STATIC_LAYERS:
            del layers[next(iter(layers))]
        return layer


def _make_body_indices(parts: Sequence[Gaussians]) -> torch.Tensor:
    return torch.cat([torch.full((len(part),), i, dtype=torch.int32) for i, part in enumerate(parts)])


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
    """Load the background's splats, with the fill, the fixtures and their shadows merged in."""
    folder, light = entities.folder, entities.manifest.light
    splats = read_ply(folder / entities[BACKGROUND_INDEX].splats)
    if (fill := entities.manifest.background.fill) is not None:
        splats = concatenate([splats, read_ply(folder / fill)])
    fixtures = entities.of_kind("fixture")
    if fixtures and light is not None:
        casters = [[], *(_load_casters(folder, fixture) for fixture in fixtures)]
        poses = entities.poses()[entities.indices("background", "fixture")]
        splats = StaticShadows(light, casters, poses).cast_on(splats, np.zeros(len(splats), np.int32))
    placed = [transform_splats(read_ply(folder / entity.splats), entity.stored_pose) for entity in fixtures]
    return concatenate([splats, *placed])


def _load_casters(folder: Path, entity: Entity) -> list[ShadowCaster]:
    """Fit shadow casters to a rigid object's mesh. A link has no mesh of its own, so its splats are used."""
    if entity.entry is not None and entity.entry.kind == "rigid":
        return fit_shadow_casters(read_triangles(folder / entity.entry.mesh).vertices)
    return fit_shadow_casters(read_ply(folder / entity.splats).means.numpy())
