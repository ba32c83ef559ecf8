"""What a user chooses about a build, checked before any work is done."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch

from reconstruct.core.errors import unknown_name
from reconstruct.runtime.devices import choose_device
from reconstruct.scans.scan import Scan
from reconstruct.segmentation.sam import check_weights_folder
from reconstruct.segmentation.segmenters import GeometricSegmenter, SamSegmenter, Segmenter
from reconstruct.segmentation.user_masks import UserMaskSegmenter
from reconstruct.splats.alignment import Foreign
from reconstruct.splats.presets import recipe_for
from reconstruct.splats.rasterizers import OURS, Rasterizer, choose_rasterizer

SEGMENTERS = ("sam2", "geometry")


@dataclass(frozen=True)
class BuildSettings:
    quality: str
    device: torch.device
    hold_out: bool = False
    rasterizer: Rasterizer = OURS
    splats: Foreign | None = None  # Taken in place of training.
    segmenter: str = "sam2"
    masks: Path | None = None  # A folder of label images, taken in place of the segmenter.
    sam_weights: Path | None = None

    @classmethod
    def checked(
        cls,
        quality: str,
        device: str,
        hold_out: bool,
        rasterizer: str,
        splats: str | PathLike[str] | None,
        segmenter: str = "sam2",
        masks: str | PathLike[str] | None = None,
        sam_weights: str | PathLike[str] | None = None,
    ) -> "BuildSettings":
        recipe_for(quality)
        if segmenter not in SEGMENTERS:
            raise unknown_name("segmenter", segmenter, SEGMENTERS)
        weights = check_weights_folder(sam_weights) if segmenter == "sam2" and masks is None else None
        chosen = choose_device(device)
        foreign = None if splats is None else Foreign.read(Path(splats).expanduser())
        return cls(
            quality,
            chosen,
            hold_out,
            choose_rasterizer(rasterizer, chosen),
            foreign,
            segmenter,
            None if masks is None else Path(masks).expanduser(),
            weights,
        )

    def segmenter_for(self, scan: Scan) -> Segmenter:
        """Return the source of object masks. The user's own masks are checked against the scan here."""
        if self.masks is not None:
            return UserMaskSegmenter.read(self.masks, scan, hold_out=self.hold_out)
        return (
            SamSegmenter(self.device, self.sam_weights) if self.segmenter == "sam2" else GeometricSegmenter()
        )
