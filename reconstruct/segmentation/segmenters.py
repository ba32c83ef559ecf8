"""The sources of per-view object masks: SAM 2.1, the user's own masks, or none."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch

from cuda_kernels.tsdf import DepthView
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.runtime.progress import track
from reconstruct.scans.images import FrameImages
from reconstruct.segmentation.candidates import Candidates
from reconstruct.segmentation.keyframes import Keyframe, choose_views, render_keyframes
from reconstruct.segmentation.sam import Sam, WeightsUnavailableError
from reconstruct.segmentation.sam_masks import MaskedKeyframe, choose_prompts, select_masks

MAX_PASSES = 8  # Each pass encodes one image.
# The share of the surface normals' image that is blended into the photo, in each further pass over a
# keyframe. It hides print and labels, and shows the edges between objects of one color.
NORMAL_BLENDS = (0.0, 0.5, 0.0, 0.8)

SegmenterName = Literal["sam2", "masks", "geometry"]


@dataclass(frozen=True)
class ViewMasks:
    source: SegmenterName
    views: list[MaskedKeyframe]
    warnings: list[BuildWarning] = field(default_factory=list)


class Segmenter(Protocol):
    @property
    def frames(self) -> Sequence[FrameImages]:
        """The frames that it needs. If there are none, it is given the build's keyframes."""
        ...

    def mask_views(
        self, surface: SceneSurface, candidates: Candidates, views: Sequence[DepthView | None]
    ) -> ViewMasks:
        """Mask the objects in some of the `views`, which are in the frame of the surface."""
        ...


@dataclass(frozen=True)
class GeometricSegmenter:
    """Provide no masks, which leaves the geometric segmentation as it is."""

    frames: Sequence[FrameImages] = ()

    def mask_views(
        self, surface: SceneSurface, candidates: Candidates, views: Sequence[DepthView | None]
    ) -> ViewMasks:
        return ViewMasks("geometry", [])


@dataclass(frozen=True)
class SamSegmenter:
    """Prompt SAM 2.1 on a few well-spread keyframes. With few frames, each is passed over several times."""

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
                "segmenter_fallback",
                "Objects were separated by geometry alone, which misses clear objects and many that touch. "
                f"SAM 2.1 was not used because {error}. Then build again.",
            )
            return ViewMasks("geometry", [], [warning])
        near = np.linalg.norm(surface.vertices[:, :2], axis=1) < 0.5 * surface.camera_distance
        targets = near & candidates.mask if (near & candidates.mask).any() else near
        points = np.vstack([surface.vertices[targets], np.zeros(3)])
        keyframes = render_keyframes(
            surface, choose_views([view for view in views if view], points, MAX_PASSES)
        )
        passes = [(keyframe, turn) for turn in range(len(NORMAL_BLENDS)) for keyframe in keyframes]
        random = np.random.default_rng(0)
        masked = [
            _mask_keyframe(sam, keyframe, turn, surface, candidates, random)
            for keyframe, turn in track(passes[:MAX_PASSES], "Masking objects")
        ]
        return ViewMasks("sam2", masked)


def _mask_keyframe(
    sam: Sam,
    keyframe: Keyframe,
    turn: int,
    surface: SceneSurface,
    candidates: Candidates,
    random: np.random.Generator,
) -> MaskedKeyframe:
    prompts, crop = choose_prompts(keyframe, surface, candidates, random)
    image, vertex_ids = keyframe.color[crop], keyframe.vertex_ids[crop]
    if blend := NORMAL_BLENDS[turn]:
        shaded = np.where(vertex_ids[..., None] >= 0, 127.5 * (surface.normals[vertex_ids] + 1), image)
        image = (blend * shaded + (1 - blend) * image).astype(np.uint8)
    corner = (crop[1].start, crop[0].start)
    proposals = sam.predict(image, [prompt - corner for prompt in prompts], mirror=turn >= 2)
    return select_masks(proposals, crop, keyframe, surface, candidates)
