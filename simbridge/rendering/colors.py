"""Give renders the colours of a real camera."""

from typing import Any

import numpy as np

from reconstruct.scene.manifest import ColorMap
from simbridge.rendering.images import as_array_like, get_array_module

CURVE_TABLE_STEPS = 4095  # Of the table that raises to the power.


def apply_color_map(rgb: Any, color_map: ColorMap) -> Any:
    """(..., 3) uint8 images. The sums are of whole numbers, so no batch size or device changes them."""
    xp, levels = get_array_module(rgb), np.arange(256) / 255
    shares = np.array(color_map.matrix)[..., None] * levels + np.array(color_map.offset)[:, None, None] / 3
    tables = as_array_like(rgb, np.rint(CURVE_TABLE_STEPS * shares).astype(np.int32))
    curve = as_array_like(
        rgb, np.rint(255 * np.linspace(0, 1, CURVE_TABLE_STEPS + 1) ** color_map.power).astype(np.uint8)
    )
    red, green, blue = (xp.asarray(rgb[..., channel], dtype=xp.int64) for channel in range(3))
    return xp.stack(
        [curve[(row[0][red] + row[1][green] + row[2][blue]).clip(0, CURVE_TABLE_STEPS)] for row in tables],
        axis=-1,
    )
