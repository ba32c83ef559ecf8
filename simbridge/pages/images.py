"""Encode images and plots as data URIs for a page, and give all plots one style."""

import warnings
from base64 import b64encode
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Self

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

JPEG_QUALITY = 88

DEPTH_COLORMAP = colormaps["viridis_r"]
MIN_DEPTH_SPAN_M = 0.02

MAX_LABEL_CHARS = 40


@dataclass(frozen=True)
class EmbeddedImage:
    uri: str
    width: int
    height: int

    @classmethod
    def from_rgb(cls, rgb: np.ndarray) -> Self:
        """Encode an (H, W, 3) uint8 image as JPEG."""
        file = BytesIO()
        Image.fromarray(rgb).save(file, "JPEG", quality=JPEG_QUALITY)
        return cls(f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}", *rgb.shape[1::-1])

    @classmethod
    def from_figure(cls, figure: Figure, copy: Path | None = None) -> Self:
        """Encode a Matplotlib figure as PNG, without a display. If `copy` is given, also save it there."""
        file = BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The page's tables have the name in full.
            figure.savefig(file, format="png", bbox_inches="tight")
        if copy is not None:
            copy.write_bytes(file.getvalue())
        return cls(f"data:image/png;base64,{b64encode(file.getvalue()).decode()}", *Image.open(file).size)


@dataclass(frozen=True)
class EmbeddedDepth:
    """A color-mapped depth image, with its legend's range in meters. Missing depth is black."""

    picture: EmbeddedImage
    near: float
    far: float

    legend = tuple(to_hex(DEPTH_COLORMAP(share)) for share in np.linspace(0, 1, 9))

    @classmethod
    def from_depth(cls, depth: np.ndarray) -> Self:
        known = depth > 0
        near, median, far = np.percentile(depth[known], (1, 50, 99)) if known.any() else (0.0, 0.0, 0.0)
        # Limit the range, so that the room behind the workspace does not take up most of the colors.
        far = max(min(far, near + 3 * (median - near)), near + MIN_DEPTH_SPAN_M)
        colors = DEPTH_COLORMAP((depth - near) / (far - near), bytes=True)[..., :3]
        return cls(EmbeddedImage.from_rgb(colors * known[..., None]), float(near), float(far))


def escape_label(name: str) -> str:
    """Shorten a label and escape its dollar signs, between which Matplotlib would expect a formula."""
    return (name if len(name) <= MAX_LABEL_CHARS else name[:MAX_LABEL_CHARS] + "...").replace("$", r"\$")


def style_axes(axes: Axes) -> None:
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
