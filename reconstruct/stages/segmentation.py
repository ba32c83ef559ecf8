"""Choose the source of object masks for the segmentation stage."""

from pathlib import Path

import torch

from reconstruct.config import BuildConfig
from reconstruct.core.errors import unknown_name_error
from reconstruct.scans.scan import Scan
from reconstruct.segmentation.sam import check_weights_folder
from reconstruct.segmentation.segmenters import GeometricSegmenter, SamSegmenter, Segmenter, UserMaskSegmenter

SEGMENTERS = ("sam2", "geometry")


def check_segmenter(config: BuildConfig) -> None:
    """Refuse an unknown segmenter, and a folder of weights that SAM could not load."""
    if config.segmenter not in SEGMENTERS:
        raise unknown_name_error("segmenter", config.segmenter, SEGMENTERS)
    if config.segmenter == "sam2" and config.masks is None:
        check_weights_folder(config.sam_weights)


def make_segmenter(scan: Scan, config: BuildConfig, device: torch.device) -> Segmenter:
    """Return the source of object masks. The user's own masks are checked against the scan here."""
    if config.masks is not None:
        return UserMaskSegmenter.read(Path(config.masks).expanduser(), scan, hold_out=config.hold_out)
    if config.segmenter == "sam2":
        return SamSegmenter(device, check_weights_folder(config.sam_weights))
    return GeometricSegmenter()
