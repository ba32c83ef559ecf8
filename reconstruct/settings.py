"""What a user chooses about a build, checked before any work is done."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch

from reconstruct.devices import choose_device
from reconstruct.splats.placing import Foreign
from reconstruct.splats.rasterizers import OURS, Rasterizer, choose_rasterizer
from reconstruct.splats.recipes import recipe_for


@dataclass(frozen=True)
class BuildSettings:
    quality: str
    device: torch.device
    hold_out: bool = False
    rasterizer: Rasterizer = OURS
    splats: Foreign | None = None  # Taken in place of training.

    @classmethod
    def checked(
        cls, quality: str, device: str, hold_out: bool, rasterizer: str, splats: str | PathLike[str] | None
    ) -> "BuildSettings":
        recipe_for(quality)
        chosen = choose_device(device)
        foreign = None if splats is None else Foreign.read(Path(splats).expanduser())
        return cls(quality, chosen, hold_out, choose_rasterizer(rasterizer, chosen), foreign)
