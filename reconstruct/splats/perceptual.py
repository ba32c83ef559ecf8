"""The perceptual distance between two images, from DINOv2's patch features."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reconstruct.runtime.weights import PretrainedWeights, read_transformers_model

DINO_WEIGHTS = PretrainedWeights("DINOv2", "facebook/dinov2-small", 88, "SIMBRIDGE_DINO_WEIGHTS")
MAX_SIDE_PIXELS = 448  # The largest images that policies commonly take.
PATCH_SIDE_PIXELS = 14
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def measure_perceptual_distance(
    first: np.ndarray, second: np.ndarray, mask: np.ndarray | None = None, device: torch.device | str = "cpu"
) -> float:
    """Return the mean cosine distance between two images' corresponding DINOv2 patch tokens.

    The tokens are those of the last layer. Images are reduced to at most 448 pixels along their longer side,
    and each side is rounded to whole patches. Identical images score 0, and unrelated ones about 0.75.

    Args:
        first: An (H, W, 3) RGB image, as uint8 or as floats in [0, 1].
        second: An image of the same size.
        mask: (H, W) bool. A patch counts by the share of its pixels that the mask holds.
        device: Where the model runs.

    Raises:
        ValueError: If the sizes differ, or the mask is empty.
        InputError: If the folder in `SIMBRIDGE_DINO_WEIGHTS` does not hold usable weights.
        WeightsUnavailableError: If the download fails, or the cached weights are damaged.
    """
    return average_patches(compute_patch_distances(first, second, device), mask)


@torch.inference_mode()
def compute_patch_distances(
    first: np.ndarray, second: np.ndarray, device: torch.device | str = "cpu"
) -> np.ndarray:
    """Return the (rows, columns) cosine distances of the patches, which several masks can then share."""
    if first.shape != second.shape or first.shape[2:] != (3,):
        raise ValueError(f"Give two RGB images of one size, not {first.shape} and {second.shape}.")
    pixels = torch.cat([_prepare_image(first), _prepare_image(second)]).to(device)
    tokens = load_dino(device)(pixels).last_hidden_state[:, 1:]  # The first is the class token.
    distances = (1 - functional.cosine_similarity(tokens[0], tokens[1], dim=1)).clamp(min=0)
    return distances.reshape(pixels.shape[2] // PATCH_SIDE_PIXELS, -1).cpu().numpy()


def average_patches(distances: np.ndarray, mask: np.ndarray | None = None) -> float:
    """Return the mean of the patches' distances, each weighted by the share of its pixels in `mask`."""
    if mask is None:
        return float(distances.mean())
    if not mask.any():
        raise ValueError("The mask holds no pixel.")
    shares = functional.adaptive_avg_pool2d(torch.from_numpy(mask.astype(np.float32))[None], distances.shape)
    return float(np.average(distances, weights=shares[0].numpy()))


def load_dino(device: torch.device | str = "cpu") -> Any:
    """Return the model, which a process loads once. It raises as `measure_perceptual_distance` does."""
    return _load_model(DINO_WEIGHTS.check_folder(), torch.device(device))


@cache
def _load_model(folder: Path | None, device: torch.device) -> Any:
    def read(source: Path) -> Any:
        from transformers import Dinov2Model

        return read_transformers_model(Dinov2Model, source)

    return DINO_WEIGHTS.load(folder, read).to(device)


def _prepare_image(image: np.ndarray) -> Tensor:
    """Return an image as the model's (1, 3, H, W) input."""
    colors = image.astype(np.float32) / (255 if image.dtype == np.uint8 else 1)
    normalized = torch.from_numpy(((colors - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32))
    patches_per_pixel = min(MAX_SIDE_PIXELS / max(image.shape[:2]), 1) / PATCH_SIDE_PIXELS
    size = [PATCH_SIDE_PIXELS * max(round(side * patches_per_pixel), 1) for side in image.shape[:2]]
    return functional.interpolate(normalized.permute(2, 0, 1)[None], size, mode="bicubic", antialias=True)
