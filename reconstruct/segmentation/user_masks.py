"""Read the user's own instance masks: one label image for each of any number of frames."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.scans.files import list_folder, normalize_file_name
from reconstruct.scans.images import FrameImages, ImageFile
from reconstruct.scans.scan import Scan, StoredFrame
from reconstruct.scans.validation import sample_indices
from reconstruct.segmentation.candidates import Candidates
from reconstruct.segmentation.keyframes import Keyframe, render_keyframes
from reconstruct.segmentation.sam_masks import MIN_GEOMETRY_SHARE, MIN_MASK_PIXELS, MaskedKeyframe
from reconstruct.segmentation.segmenters import ViewMasks

MAX_FRAMES = 16
MAX_LABELS = 255
MAX_DEPTHLESS_AREA = 0.2  # A larger mask without raised geometry in it is the table.
MIN_FITTING_SHARE = 0.5  # Less of the masked area on raised geometry means that the masks fit other frames.


@dataclass(frozen=True)
class UserMaskSegmenter:
    """Use label images in which 0 is the background. An object's label may differ from frame to frame."""

    folder: Path
    masks: tuple[tuple[StoredFrame, Path], ...]

    @classmethod
    def read(cls, folder: str | PathLike[str], scan: Scan, *, hold_out: bool = False) -> Self:
        """Pair each PNG file in `folder` with a frame of `scan`, and check the ones that will be used.

        Raises:
            InputError: If there is no mask, or one has no frame, has the wrong size or cannot be read.
        """
        folder = Path(folder).expanduser()
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give --masks a folder of PNG label images.")
        paths = sorted(path for name, path in list_folder(folder).items() if name.endswith(".png"))
        if not paths:
            raise InputError(
                f"{folder} holds no PNG file. Give --masks one label image for each masked frame."
            )
        pairs = _pair_with_frames(paths, scan)
        pairs = [(frame, path) for frame, path in pairs if not (hold_out and frame.held_out)]
        if not pairs:
            raise InputError(f"{folder} has masks of held-out frames only. Mask others, or drop --hold-out.")
        masks = tuple(pairs[index] for index in sample_indices(len(pairs), MAX_FRAMES))
        if not any([_read_labels(frame, path).any() for frame, path in masks]):  # noqa: C419  # Checks them all.
            raise InputError(f"The masks in {folder} are empty. Give each object a label above 0.")
        return cls(folder, masks)

    @property
    def frames(self) -> list[FrameImages]:
        return [frame.images for frame, _ in self.masks]

    def mask_views(
        self, surface: SceneSurface, candidates: Candidates, views: Sequence[DepthView | None]
    ) -> ViewMasks:
        masked, on_geometry, on_support = [], 0, 0
        for (frame, path), view in zip(self.masks, views, strict=True):
            if view is None:  # The frame was left out of the build.
                continue
            (keyframe,) = render_keyframes(surface, [view])
            labels = frame.color_optics.undistort(_read_labels(frame, path), smoothly=False)
            labels = cv2.resize(labels, keyframe.depth.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            masked.append(_split_off_depthless(keyframe, labels, candidates))
            on_geometry += int(np.count_nonzero(masked[-1].labels))
            on_support += sum(int(mask.sum()) for mask in masked[-1].depthless)
        if not masked:
            raise InputError(f"No frame with a mask in {self.folder} fits the rest of the scan. Mask others.")
        warnings = []
        if on_geometry < MIN_FITTING_SHARE * (on_geometry + on_support):
            warnings.append(
                BuildWarning(
                    "masks_unmatched",
                    "Most of the masks cover no raised geometry. Unless the objects are clear or black, "
                    "check that the masks belong to these frames.",
                )
            )
        return ViewMasks("masks", masked, warnings)


def _pair_with_frames(paths: Sequence[Path], scan: Scan) -> list[tuple[StoredFrame, Path]]:
    """Pair by the number in the photo's name, or by the frame's position if the photos share one file."""
    frames = [frame for frame in scan.stored if frame.images.color is not None]
    names = [frame.images.color.path.name for frame in frames if frame.images.color is not None]
    if len(set(names)) < len(names):
        names = [f"{position}.png" for position in range(len(frames))]
    by_key = {_make_pairing_key(name): frame for name, frame in zip(names, frames, strict=True)}
    pairs: dict[object, Path] = {}
    for path in paths:
        key = _make_pairing_key(path.name)
        if key not in by_key:
            example = Path(names[0]).with_suffix(".png")
            raise InputError(
                f"{path} matches no usable frame. Name each mask after its photo, as in {example}."
            )
        if key in pairs:
            raise InputError(f"{pairs[key]} and {path.name} are of one frame. Give one label image for each.")
        pairs[key] = path
    return [(frame, pairs[key]) for key, frame in by_key.items() if key in pairs]


def _make_pairing_key(name: str) -> tuple[int, ...] | str:
    stem = normalize_file_name(Path(name).stem)
    return tuple(map(int, re.findall(r"[0-9]+", stem))) or stem.partition(".")[0]


def _read_labels(frame: StoredFrame, path: Path) -> np.ndarray:
    """Return a uint8 image that numbers the file's gray levels or colors from 1, with 0 for black."""
    pixels = ImageFile(path).pixels().astype(np.int64)
    width, height = frame.color_optics.size
    if pixels.shape[:2] != (height, width):
        raise InputError(
            f"{path} is {pixels.shape[1]}x{pixels.shape[0]}, and its photo is {width}x{height}. "
            "Give masks of the photo's size."
        )
    if pixels.ndim == 3:
        opaque = pixels[..., -1] > 0 if pixels.shape[2] in (2, 4) else True
        colors = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
        pixels = (colors @ 65536 ** np.arange(colors.shape[2])) * opaque
    values = np.union1d(pixels, [0])
    if len(values) > MAX_LABELS:
        raise InputError(f"{path} has {len(values)} colors, like a photo. Give each object one flat label.")
    return np.searchsorted(values, pixels).astype(np.uint8)


def _split_off_depthless(keyframe: Keyframe, labels: np.ndarray, candidates: Candidates) -> MaskedKeyframe:
    """Set apart the masks that cover little raised geometry, which may be clear objects."""
    raised = keyframe.lookup(candidates.mask, False).astype(bool)
    kept, depthless = labels.astype(np.int32), []
    for label in np.unique(labels[labels > 0]):
        mask = labels == label
        if raised[mask].mean() < MIN_GEOMETRY_SHARE:
            kept[mask] = 0
            if MIN_MASK_PIXELS < np.count_nonzero(mask) < MAX_DEPTHLESS_AREA * mask.size:
                depthless.append(mask)
    return MaskedKeyframe(keyframe, kept, np.ones(int(labels.max()) + 1), depthless)
