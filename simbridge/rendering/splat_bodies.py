"""Splats grouped into rigid bodies, which the rasteriser moves as it draws them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.shadows import Lighting, ShadowCaster, Shadows
from cuda_kernels.stage import BatchRenderer, StaticLayerCache
from cuda_kernels.views import Views
from reconstruct.scene.shadow_casters import fit_shadow_casters
from simbridge.rendering.images import View
from simbridge.rendering.supersampling import Supersampler

# More than a robot has fixed cameras. The limit is for a caller whose camera is fixed only within each call.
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
    _backdrops: dict[Hashable, StaticLayerCache] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_parts(
        cls, parts: Sequence[Gaussians], background: Sequence[float], device: torch.device
    ) -> Self:
        """One body for each of `parts`, which are in their bodies' frames."""
        return cls(
            concatenate(parts).to(device), _make_body_indices(parts).to(device), len(parts), background
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy leaves behind what the back end has prepared, which belongs to this process."""
        return type(self), (
            self.gaussians,
            self.bodies,
            self.body_count,
            self.background,
            self.lighting,
            self.casters,
        )

    def add_entities(
        self, splats: Mapping[int, Gaussians], casters: Mapping[int, Sequence[ShadowCaster]] | None = None
    ) -> Self:
        """Return a copy that also holds the next entities of the table.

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
        grid = Supersampler.for_image(width, height)
        poses = scene_from_body[..., : self.body_count, :, :]
        views = Views.from_poses(
            grid.intrinsics(intrinsics), scene_from_camera, *grid.size(width, height), poses
        )
        resized = views if scales is None else views.scale_bodies(scales[: self.body_count])
        drawn = self._stage.render(resized, self._backdrop(views[:1]) if fixed else None)
        if self._shadows is not None:
            (self._shadows if lighting is None else self._shadows.with_lighting(lighting)).cast_on(
                drawn, views
            )
        images = View(drawn.rgb, drawn.depth, drawn.ids)
        return grid.downsample(images.to_numpy() if drawn.rgb.is_cpu else images)

    @cached_property
    def _stage(self) -> BatchRenderer:
        return BatchRenderer(self.gaussians, self.bodies, self.body_count, self.background)

    @cached_property
    def _shadows(self) -> Shadows | None:
        return (
            None
            if self.lighting is None
            else Shadows.from_casters(self.casters, self.lighting, self.gaussians.device)
        )

    def _backdrop(self, view: Views) -> StaticLayerCache:
        pinhole, pose = view.pinholes.numpy(), view.camera_from_body.numpy()[0, 0]
        key = (view.width, view.height, pinhole.tobytes(), pose.tobytes())
        kept = self._backdrops  # The last used is the last in order.
        kept[key] = backdrop = kept.pop(key, None) or self._stage.cache_static_layer(view)
        if len(kept) > MAX_STATIC_LAYERS:
            del kept[next(iter(kept))]
        return backdrop


def _make_body_indices(parts: Sequence[Gaussians]) -> torch.Tensor:
    return torch.cat([torch.full((len(part),), i, dtype=torch.int32) for i, part in enumerate(parts)])
