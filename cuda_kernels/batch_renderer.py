"""Draw one set of Gaussians many times, as a simulator does: no gradients, and 8-bit colour."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cuda_kernels.backends.interface import MAX_ITEMS, get_backend
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.memory import guard_allocation
from cuda_kernels.morton import compute_morton_order
from cuda_kernels.views import CameraImages, Views, check_body_indices, make_projection

PIXEL_BYTES = 11  # Of `CameraImages`.


@dataclass(frozen=True, eq=False)
class StaticLayerCache:
    """Body 0 of a stage as a fixed camera sees it."""

    renderer: "BatchRenderer"
    view: Views
    prepared: Any  # The back end's own.


class BatchRenderer:
    """Gaussians in rigid bodies. `bodies`, (N,), says which of `body_count` poses moves each."""

    def __init__(
        self, gaussians: Gaussians, bodies: Tensor, body_count: int, background: Sequence[float]
    ) -> None:
        bodies = check_body_indices(bodies, len(gaussians), body_count, gaussians.device)
        # Neighbours are culled together, and body 0 comes first.
        order = compute_morton_order(gaussians.means)
        order = order[bodies[order].argsort(stable=True)]
        self.gaussians, self.bodies = gaussians[order].map(Tensor.contiguous), bodies[order]
        self.body_count, self.background = body_count, tuple(map(float, background))
        still = int((self.bodies == 0).sum())
        self._still = self.gaussians[:still], self.bodies[:still]
        self._moving = self.gaussians[still:], self.bodies[still:]

    def cache_static_layer(self, view: Views) -> StaticLayerCache:
        """For a camera that is fixed to body 0. Of `view`, the poses of the other bodies do not matter."""
        if len(view) != 1:
            raise ValueError(f"A backdrop is for one view, not {len(view)}.")
        self._check(view)
        backend = get_backend(self.gaussians.device)
        return StaticLayerCache(
            self, view, backend.backdrop(make_projection(*self._still, view), self.background)
        )

    def render(self, views: Views, backdrop: StaticLayerCache | None = None) -> CameraImages:
        """With a `backdrop` of these views' camera, the same pictures come from less work."""
        self._check(views)
        if backdrop is not None and not (
            backdrop.renderer is self and views.share_camera_with(backdrop.view)
        ):
            raise ValueError("The backdrop was made for another stage or another camera.")
        device, size = self.gaussians.device, (len(views), views.height, views.width)
        pixels = views.height * views.width
        with guard_allocation(len(views) * pixels * PIXEL_BYTES, device, f"{len(views)} pictures"):
            rgb = torch.empty(*size, 3, dtype=torch.uint8, device=device)
            depth = torch.empty(size, dtype=torch.float32, device=device)
            ids = torch.empty(size, dtype=torch.int32, device=device)
        gaussians, bodies = (self.gaussians, self.bodies) if backdrop is None else self._moving
        backend, prepared = get_backend(device), None if backdrop is None else backdrop.prepared
        at_once = max(min(backend.batch_splats // max(len(self.gaussians), 1), MAX_ITEMS // pixels), 1)
        for first in range(0, len(views), at_once):
            part = slice(first, first + at_once)
            projection = make_projection(gaussians, bodies, views[part])
            backend.draw(projection, self.background, (rgb[part], depth[part], ids[part]), prepared)
        return CameraImages(rgb, depth, ids)

    def _check(self, views: Views) -> None:
        if views.body_count != self.body_count:
            raise ValueError(
                f"The stage has {self.body_count} bodies, and the views pose {views.body_count}."
            )
