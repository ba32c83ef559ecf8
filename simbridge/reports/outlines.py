"""Outline and label the objects in a render. The page draws them as SVG, so names can use any script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from unicodedata import east_asian_width

import cv2
import numpy as np

from reconstruct.scene.entities import BACKGROUND_INDEX

# These colors are light enough for black text.
OBJECT_COLORS = ("#ffd23f", "#4cd7f6", "#ff8fb1", "#8be66b", "#ffa45c", "#c3a6ff", "#5ff0c8", "#f4f4f4")

MIN_CONTOUR_AREA_PX = 24
BLUR_SIGMA_PX = 1.2
LABEL_HEIGHT_PX = 20
CHARACTER_WIDTH_PX = 7.9  # The page's labels use a 13-pixel monospace font.
LABEL_PADDING_PX = 10

MAX_NAME_CHARS = 24


@dataclass(frozen=True)
class Label:
    text: str
    left: float
    top: float
    width: float
    height: float = LABEL_HEIGHT_PX

    def overlaps(self, other: "Label") -> bool:
        return (
            -self.width < self.left - other.left < other.width
            and -self.height < self.top - other.top < other.height
        )


@dataclass(frozen=True)
class Outline:
    color: str
    path: str  # SVG path data
    label: Label


def get_object_color(index: int) -> str:
    return OBJECT_COLORS[index % len(OBJECT_COLORS)]


def outline_objects(ids: np.ndarray, names: Mapping[int, str]) -> list[Outline]:
    """Outline each object that shows in `ids`. `names` has the objects' names by their ids."""
    outlines: list[Outline] = []
    for index, (own_id, name) in enumerate(names.items()):
        contours = _find_contours(ids == own_id)
        if contours:
            on_others = (ids != BACKGROUND_INDEX) & (ids != own_id)
            label = _place_label(name, max(contours, key=cv2.contourArea), on_others)
            label = _avoid_overlaps(label, [outline.label for outline in outlines], ids.shape)
            path = "".join("M" + " ".join(f"{x},{y}" for x, y in contour) + "Z" for contour in contours)
            outlines.append(Outline(get_object_color(index), path, label))
    return outlines


def _find_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return an (N, 2) polygon around each region of `mask`, after blurring away its ragged edges."""
    smooth = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), BLUR_SIGMA_PX) > 0.5
    contours, _ = cv2.findContours(smooth.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    large = [contour for contour in contours if cv2.contourArea(contour) >= MIN_CONTOUR_AREA_PX]
    return [cv2.approxPolyDP(contour, 0.8, closed=True)[:, 0] for contour in large]


def _place_label(name: str, contour: np.ndarray, on_others: np.ndarray) -> Label:
    """Place a label above the outline, else below it, else in its middle, so it covers no other object."""
    text = name if len(name) <= MAX_NAME_CHARS else name[: MAX_NAME_CHARS - 1] + "\N{HORIZONTAL ELLIPSIS}"
    cells = sum(2 if east_asian_width(character) in "WF" else 1 for character in text)
    width = cells * CHARACTER_WIDTH_PX + LABEL_PADDING_PX
    low, high = contour.min(axis=0), contour.max(axis=0)
    x, y = (low + high) / 2
    tops = (low[1] - LABEL_HEIGHT_PX, high[1], y - LABEL_HEIGHT_PX / 2)
    shape = on_others.shape
    *beside, middle = (_clamp_to_image(Label(text, x - width / 2, top, width), shape) for top in tops)
    for label in beside:
        left, top = int(label.left), int(label.top)
        if not on_others[top : top + LABEL_HEIGHT_PX, left : left + int(width)].any():
            return label
    return middle


def _avoid_overlaps(label: Label, others: Sequence[Label], shape: tuple[int, ...]) -> Label:
    """Move a label to the nearest place where it overlaps none of `others`, if there is one."""
    steps = np.arange(-6, 7) * (LABEL_HEIGHT_PX / 2 + 1)
    for right, down in sorted(product(steps, steps), key=lambda shift: np.hypot(*shift)):
        moved = _clamp_to_image(replace(label, left=label.left + right, top=label.top + down), shape)
        if not any(map(moved.overlaps, others)):
            return moved
    return label


def _clamp_to_image(label: Label, shape: tuple[int, ...]) -> Label:
    left, top = min(label.left, shape[1] - label.width), min(label.top, shape[0] - label.height)
    return replace(label, left=max(0.0, float(left)), top=max(0.0, float(top)))
