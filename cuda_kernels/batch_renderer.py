"""Render batches of 8-bit images of rigidly moving Gaussians, without gradients, for the simulator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cuda_kernels.backends.interface import MAX_ITEMS, Relighting, get_backend
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.illumination import Illumination
from cuda_kernels.memory import guard_allocation
from cuda_kernels.morton import compute_morton_order
from cuda_kernels.views import CameraImages, Views, check_body_indices, make_projection

PIXEL_BYTES = 11  # The bytes of one pixel in `CameraImages`.


@dataclass(frozen=True, eq=False)
class StaticLayerCache:
    """The sorted splats and the image of the static body 0, as one fixed camera sees it."""

    renderer: "BatchRenderer"
    view: Views
    prepared: Any  # Its form depends on the backend.


class BatchRenderer:
    """A renderer for Gaussians in rigid bodies. `bodies` holds the body index of each Gaussian.

    With (N, 4) `surfaces` from `Illumination.describe_surfaces`, all but body 0 can be shaded as they turn.
    """

    def __init__(
        self,
        gaussians: Gaussians,
        bodies: Tensor,
        body_count: int,
        background: Sequence[float],
        surfaces: Tensor | None = None,
    ) -> None:
        if surfaces is not None and surfaces.shape != (len(gaussians), 4):
            raise ValueError(f"{len(gaussians)} Gaussians need as many surfaces of 4 numbers.")
        bodies = check_body_indices(bodies, len(gaussians), body_count, gaussians.device)
        # Morton order lets neighbors be culled together. The stable sort then puts body 0 first.
        order = compute_morton_order(gaussians.means)
        order = order[bodies[order].argsort(stable=True)]
        self.gaussians, self.bodies = gaussians[order].map(Tensor.contiguous), bodies[order]
        self.body_count, self.background = body_count, tuple(map(float, background))
        self._surfaces = None if surfaces is None else surfaces.to(gaussians.means)[order]
        static_count = int((self.bodies == 0).sum())
        self._static = self.gaussians[:static_count], self.bodies[:static_count]
        self._moving = self.gaussians[static_count:], self.bodies[static_count:]

    def cache_static_layer(self, view: Views) -> StaticLayerCache:
        """Prerender the static body 0 for one fixed camera. The other bodies' poses are ignored."""
        if len(view) != 1:
            raise ValueError(f"A static layer is for one view, not {len(view)}.")
        self._check_body_count(view)
        backend = get_backend(self.gaussians.device)
        projection = make_projection(*self._static, view)
        return StaticLayerCache(self, view, backend.prepare_static_layer(projection, self.background))

    def render(
        self, views: Views, cache: StaticLayerCache | None = None, illumination: Illumination | None = None
    ) -> CameraImages:
        """Render every view. A `cache` for the views' camera saves work, and gives identical images."""
        self._check_body_count(views)
        if cache is not None and not (cache.renderer is self and views.share_camera_with(cache.view)):
            raise ValueError("The static layer was made for another renderer or another camera.")
        device, size = self.gaussians.device, (len(views), views.height, views.width)
        pixels = views.height * views.width
        with guard_allocation(len(views) * pixels * PIXEL_BYTES, device, f"{len(views)} images"):
            rgb = torch.empty(*size, 3, dtype=torch.uint8, device=device)
            depth = torch.empty(size, dtype=torch.float32, device=device)
            ids = torch.empty(size, dtype=torch.int32, device=device)
        gaussians, bodies = (self.gaussians, self.bodies) if cache is None else self._moving
        backend = get_backend(device)
        prepared = None if cache is None else cache.prepared
        relighting = None
        if self._surfaces is not None and illumination is not None:
            surfaces = self._surfaces[len(self._surfaces) - len(gaussians) :]
            relighting = Relighting(surfaces, illumination.pack(device))
        batch_size = max(min(backend.batch_splats // max(len(self.gaussians), 1), MAX_ITEMS // pixels), 1)
        for first in range(0, len(views), batch_size):
            part = slice(first, first + batch_size)
            projection = make_projection(gaussians, bodies, views[part])
            images = (rgb[part], depth[part], ids[part])
            backend.draw(projection, self.background, images, prepared, relighting)
        return CameraImages(rgb, depth, ids)

    def _check_body_count(self, views: Views) -> None:
        if views.body_count != self.body_count:
            raise ValueError(f"The renderer has {self.body_count} bodies, but got {views.body_count} poses.")
