"""Load SAM 2.1, and predict masks from point prompts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import torch

from reconstruct.runtime.weights import PretrainedWeights, WeightsUnavailableError, read_transformers_model

SAM_WEIGHTS = PretrainedWeights(
    "SAM 2.1", "facebook/sam2.1-hiera-tiny", 149, "SIMBRIDGE_SAM_WEIGHTS", "--sam-weights"
)
# The model was trained at 1024 pixels. Crops of a 640-pixel frame hold no more detail than this size keeps,
# and it takes a quarter of the time and memory.
INPUT_SIDE_PIXELS = 512
IMAGENET_MEAN, IMAGENET_STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], np.float32)
PROMPTS_PER_BATCH = 8
STABILITY_MARGIN = 1.0  # Stability compares the masks at logit thresholds of plus and minus this value.


@dataclass(frozen=True)
class Proposal:
    mask: np.ndarray  # (H, W) bool
    predicted_iou: float
    stability: float  # The IoU of the masks at a higher and a lower threshold.


class Sam:
    """The Segment Anything Model (SAM 2.1), loaded from a folder and run at a reduced input size."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        from transformers import Sam2Config, Sam2Model

        config: Any = Sam2Config.from_pretrained(folder)
        config.vision_config.backbone_feature_sizes = [
            [INPUT_SIDE_PIXELS // stride] * 2 for stride in (4, 8, 16)
        ]
        config.prompt_encoder_config.image_size = INPUT_SIDE_PIXELS
        self._model = read_transformers_model(Sam2Model, folder, config=config).to(device)
        self._device = device

    @classmethod
    def load(cls, folder: Path | None, device: torch.device) -> Self:
        """Load the weights from `folder`, or else from the Hugging Face cache, downloading them once.

        Raises:
            InputError: If `folder` does not hold usable weights.
            WeightsUnavailableError: If the download fails, or the cached weights are damaged.
        """
        return SAM_WEIGHTS.load(folder, lambda source: cls(source, device))

    @torch.inference_mode()
    def predict(
        self, image: np.ndarray, prompts: Sequence[np.ndarray], mirror: bool = False
    ) -> list[Proposal]:
        """Return three mask proposals for each prompt, which is an (N, 2) array of (x, y) on one object.

        `image` is (H, W, 3) uint8 RGB. With `mirror`, the model sees it flipped, as test-time augmentation.
        """
        height, width = image.shape[:2]
        if not prompts:
            return []
        if mirror:
            flipped = [prompt * (-1, 1) + (width - 1, 0) for prompt in prompts]
            mirrored = self.predict(cv2.flip(image, 1), flipped)
            return [replace(proposal, mask=proposal.mask[:, ::-1]) for proposal in mirrored]
        method = cv2.INTER_AREA if min(height, width) > INPUT_SIDE_PIXELS else cv2.INTER_CUBIC
        square = cv2.resize(image, (INPUT_SIDE_PIXELS, INPUT_SIDE_PIXELS), interpolation=method)
        pixels = torch.from_numpy((square / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD)
        embeddings = self._model.get_image_embeddings(pixels.permute(2, 0, 1)[None].to(self._device))
        proposals = []
        for length in sorted({len(prompt) for prompt in prompts}):
            points = np.array([prompt for prompt in prompts if len(prompt) == length]) + 0.5
            points = points * (INPUT_SIDE_PIXELS / width, INPUT_SIDE_PIXELS / height) - 0.5
            for batch in torch.tensor(points, dtype=torch.float32).split(PROMPTS_PER_BATCH):
                output = self._model(
                    image_embeddings=embeddings,
                    input_points=batch[None].to(self._device),
                    input_labels=torch.ones(1, *batch.shape[:2], dtype=torch.long, device=self._device),
                    multimask_output=True,
                )
                batch_logits = output.pred_masks[0].flatten(0, 1).cpu().numpy()
                for logits, iou in zip(batch_logits, output.iou_scores.flatten().tolist(), strict=True):
                    stability = np.sum(logits > STABILITY_MARGIN) / max(np.sum(logits > -STABILITY_MARGIN), 1)
                    proposals.append(Proposal(cv2.resize(logits, (width, height)) > 0, iou, float(stability)))
        return proposals


def check_weights_folder(given: str | os.PathLike[str] | None) -> Path | None:
    """Return the folder that the user chose for the weights, by argument or environment variable, if any."""
    return SAM_WEIGHTS.check_folder(given)


def can_load_weights(given: str | os.PathLike[str] | None) -> bool:
    """Return whether SAM's weights can be loaded, downloading them if necessary."""
    try:
        Sam.load(check_weights_folder(given), torch.device("cpu"))
    except WeightsUnavailableError:
        return False
    return True
