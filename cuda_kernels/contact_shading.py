"""Gain maps that bodies cast on the surface under them. csrc/common/contact_shading.h applies them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from cuda_kernels.backends.interface import MAX_ITEMS, get_backend
from cuda_kernels.views import CameraImages, Views

# These constants must match those in csrc/common/contact_shading.h.
UNIT_GAIN = 128
RUN_PX = 64
FULL_CONTACT_M = 0.012

UPSAMPLING = 2  # The kernel reads the nearest texel, so the maps are interpolated beforehand.


class ContactMap(NamedTuple):
    """RGB gains in a plane. The map's frame has its origin at the image's center, x right and y up."""

    gains: np.ndarray  # (H, W, 3) uint8, in which UNIT_GAIN changes nothing.
    spacing: float  # The side of a pixel in meters.
    body_from_map: np.ndarray


class ContactShading:
    """The maps of some bodies, packed for the kernel.

    A map shades the background (body 0), and any body under it that `carriers` flags. The map fades out as
    its plane leaves that surface, or tilts away from the background's z axis.
    """

    def __init__(
        self, maps: Mapping[int, ContactMap], carriers: Sequence[bool], device: torch.device
    ) -> None:
        rows, texels = [], []
        for body, (gains, spacing, body_from_map) in maps.items():
            fine = _upsample(gains)
            height, width, scale = *fine.shape[:2], UPSAMPLING / spacing
            texel_from_map = np.array([[scale, 0, 0, width / 2], [0, -scale, 0, height / 2], [0, 0, 1, 0]])
            rows.append([body, width, height, *(texel_from_map @ np.linalg.inv(body_from_map)).flat])
            texels.append(np.dstack([fine, (fine != UNIT_GAIN).any(axis=2)]).reshape(-1, 4))
        starts = np.cumsum([0, *map(len, texels)], dtype=np.int32)
        arrays = np.array(rows, np.float32), starts, np.vstack([np.zeros((0, 4), np.uint8), *texels])
        self._maps, self._starts, self._texels = (torch.from_numpy(array).to(device) for array in arrays)
        self._carriers = torch.from_numpy(np.array(carriers, np.uint8)).to(device)
        if not all(0 < body < len(carriers) for body in maps):
            raise ValueError(f"Only the bodies from 1 to {len(carriers) - 1} can have a map.")

    def cast_on(self, images: CameraImages, views: Views) -> None:
        """Multiply images that were rendered from `views` by the maps, in place."""
        if images.depth.shape != (len(views), views.height, views.width):
            raise ValueError("The images were not rendered from these views.")
        if len(self._carriers) != views.body_count:
            raise ValueError(f"There are {len(self._carriers)} bodies, and {views.body_count} are posed.")
        if not len(self._maps):
            return
        backend, views = get_backend(self._maps.device), views.to(self._maps.device)
        maps = (self._maps, len(self._maps), self._starts, self._texels)
        runs = ((views.width - 1) // RUN_PX + 1) * views.height
        batch_size = max(MAX_ITEMS // runs, 1)
        for part in (slice(first, first + batch_size) for first in range(0, len(views), batch_size)):
            poses, pinholes = views.camera_from_body[part].contiguous(), views.pinholes[part].contiguous()
            cameras = (poses, views.body_count, self._carriers, pinholes)
            pixels = (images.depth[part], images.ids[part], views.width, views.height, images.rgb[part])
            backend.each("shade_contacts", len(poses) * runs, *maps, *cameras, *pixels)


def _upsample(image: np.ndarray) -> np.ndarray:
    """Enlarge a uint8 image bilinearly. NumPy does it, which leaves PyTorch's threads asleep."""
    values = image.astype(np.float32)
    for _ in range(2):
        places = ((np.arange(UPSAMPLING * len(values)) + 0.5) / UPSAMPLING - 0.5).clip(0, len(values) - 1)
        shares, rows = (places % 1).astype(np.float32)[:, None, None], places.astype(int)
        values = (values[rows] * (1 - shares) + values[np.ceil(places).astype(int)] * shares).swapaxes(0, 1)
    return np.rint(values).astype(np.uint8)
