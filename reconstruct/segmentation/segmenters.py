"""The `Segmenter` interface for per-view object masks, and its sources: SAM 2.1, the user's PNGs, or none."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Literal, Protocol, Self

import cv2
import numpy as np
import torch

from cuda_kernels.tsdf import DepthView
from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.runtime.progress import track
from reconstruct.scans.files import list_folder, normalize_file_name
from reconstruct.scans.images import FrameImages, ImageFile
from reconstruct.scans.scan import Scan, StoredFrame
from reconstruct.scans.validation import sample_indices
from reconstruct.segmentation.candidates import Candidates
from reconstruct.segmentation.keyframes import Keyframe, choose_views, render_keyframes
from reconstruct.segmentation.sam import Sam, WeightsUnavailableError
from reconstruct.segmentation.sam_masks import (
    MIN_GEOMETRY_SHARE,
    MIN_MASK_PIXELS,
    MaskedKeyframe,
    choose_prompts,
    select_masks,
)

FALLBACK_WARNING = "segmenter_fallback"
MAX_PASSES = 8  # Each pass encodes one image.
# The share of the surface normals' image that is blended into the photo, in each further pass over a
# keyframe. It hides print and labels, and shows the edges between objects of one color.
NORMAL_BLENDS = (0.0, 0.5, 0.0, 0.8)

SegmenterName = Literal["sam2", "masks", "geometry"]

MAX_FRAMES = 16
MAX_LABELS = 255
MAX_DEPTHLESS_AREA = 0.2  # A larger mask without raised geometry in it is the table.
MIN_FITTING_SHARE = 0.5  # Less of the masked area on raised geometry means that the masks fit other frames.


@dataclass(frozen=True)
class ViewMasks:
    source: SegmenterName
    views: list[MaskedKeyframe]
    warnings: list[BuildWarning] = field(default_factory=list)


class Segmenter(Protocol):
    """A source of object masks for some of a scan's frames."""

    @property
    def frames(self) -> Sequence[FrameImages]:
        """The frames that the segmenter needs. If there are none, it is given the build's keyframes."""

    def mask_views(
        self, surface: SceneSurface, candidates: Candidates, views: Sequence[DepthView | None]
    ) -> ViewMasks:
        """Return object masks for some of the `views`, which are posed in the scene frame."""
        ...


@dataclass(frozen=True)
class GeometricSegmenter:
    """A segmenter that gives no masks, so that objects are separated by geometry alone."""

    frames: Sequence[FrameImages] = ()

    def mask_views(
        self, surface: SceneSurface, candidates: Candidates, views: Sequence[DepthView | None]
    ) -> ViewMasks:
        return ViewMasks("geometry", [])


@dataclass(frozen=True)
class SamSegmenter:
    """A segmenter that runs SAM 2.1 on well-spread keyframes, with augmented repeats if there are few."""

    device: torch.device
    weights: Path | None = None  # By default they come from the Hugging Face Hub.
    frames: Sequence[FrameImages] = ()

    def mask_views(
        self, surface: SceneSurface, candidates: Candidates, views: Sequence[DepthView | None]
    ) -> ViewMasks:
        try:
            sam = Sam.load(self.weights, self.device)
        except WeightsUnavailableError as error:
            warning = BuildWarning(
                FALLBACK_WARNING,
                "Objects were separated by geometry alone, which misses clear objects and many that touch. "
                f"SAM 2.1 was not used because {error}. Then build again.",
            )
            return ViewMasks("geometry", [], [warning])
        near = np.linalg.norm(surface.vertices[:, :2], axis=1) < 0.5 * surface.camera_distance
        targets = near & candidates.mask if (near & candidates.mask).any() else near
        points = np.vstack([surface.vertices[targets], np.zeros(3)])
        chosen = choose_views([view for view in views if view], points, MAX_PASSES)
        keyframes = render_keyframes(surface, chosen)
        passes = [(keyframe, repeat) for repeat in range(len(NORMAL_BLENDS)) for keyframe in keyframes]
        random = np.random.default_rng(0)
        masked = [
            _mask_keyframe(sam, keyframe, repeat, surface, candidates, random)
            for keyframe, repeat in track(passes[:MAX_PASSES], "Masking objects")
        ]
        return ViewMasks("sam2", masked)


def _mask_keyframe(
    sam: Sam,
    keyframe: Keyframe,
    repeat: int,
    surface: SceneSurface,
    candidates: Candidates,
    random: np.random.Generator,
) -> MaskedKeyframe:
    prompts, crop = choose_prompts(keyframe, surface, candidates, random)
    image, vertex_ids = keyframe.color[crop], keyframe.vertex_ids[crop]
    if blend := NORMAL_BLENDS[repeat]:
        shaded = np.where(vertex_ids[..., None] >= 0, 127.5 * (surface.normals[vertex_ids] + 1), image)
        image = (blend * shaded + (1 - blend) * image).astype(np.uint8)
    corner = (crop[1].start, crop[0].start)
    proposals = sam.predict(image, [prompt - corner for prompt in prompts], mirror=repeat >= 2)
    return select_masks(proposals, crop, keyframe, surface, candidates)


@dataclass(frozen=True)
class UserMaskSegmenter:
    """A segmenter that reads label images, where 0 is background. Labels may differ between frames."""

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
        masked = []
        on_geometry = 0
        on_support = 0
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
            text = (
                "Most of the masks cover no raised geometry. Unless the objects are clear or black, "
                "check that the masks belong to these frames."
            )
            warnings.append(BuildWarning("masks_unmatched", text))
        return ViewMasks("masks", masked, warnings)


def _pair_with_frames(paths: Sequence[Path], scan: Scan) -> list[tuple[StoredFrame, Path]]:
    """Pair masks with frames by the numbers in their names, or by frame order if photos share one file."""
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
    """Read a mask file as a uint8 label image: 0 for black, and from 1 for each other gray or color."""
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
    """Make a `MaskedKeyframe`. Masks with little geometry above the support are listed as `depthless`."""
    raised = keyframe.lookup(candidates.mask, False).astype(bool)
    raised_labels = labels.astype(np.int32)
    depthless = []
    for label in np.unique(labels[labels > 0]):
        mask = labels == label
        if raised[mask].mean() < MIN_GEOMETRY_SHARE:
            raised_labels[mask] = 0
            if MIN_MASK_PIXELS < np.count_nonzero(mask) < MAX_DEPTHLESS_AREA * mask.size:
                depthless.append(mask)
    return MaskedKeyframe(keyframe, raised_labels, np.ones(int(labels.max()) + 1), depthless)
