"""What the rasteriser is asked to draw from, and what it gives back."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Views:
    """V pinhole cameras of one image size, each with its own pose for each of B rigid bodies."""

    pinholes: Tensor  # (V, 4) float32: fx, fy, cx, cy, with pixel centres at whole numbers
    camera_from_body: Tensor  # (V, B, 3, 4) float32
    width: int
    height: int

    def __post_init__(self) -> None:
        poses = self.camera_from_body.shape
        if len(poses) != 4 or poses[2:] != (3, 4) or 0 in poses or self.pinholes.shape != (poses[0], 4):
            shapes = f"{tuple(self.pinholes.shape)} and {tuple(poses)}"
            raise ValueError(f"Views need (V, 4) pinholes and (V, B, 3, 4) poses; got {shapes}.")
        if self.width < 1 or self.height < 1:
            raise ValueError(f"An image cannot be {self.width} by {self.height} pixels.")

    def __len__(self) -> int:
        return len(self.pinholes)

    @classmethod
    def of(
        cls,
        intrinsics: np.ndarray,
        world_from_camera: np.ndarray,
        width: int,
        height: int,
        world_from_body: np.ndarray | None = None,
    ) -> Self:
        """Views from 3x3 intrinsics, a 4x4 camera pose and (B, 4, 4) body poses.

        Each may have a leading axis of length V. Without body poses there is one body, fixed to the world.
        """
        bodies = np.eye(4)[None] if world_from_body is None else np.asarray(world_from_body)
        poses = np.linalg.inv(np.reshape(world_from_camera, (-1, 1, 4, 4))) @ bodies
        pinholes = np.reshape(intrinsics, (-1, 9))[:, [0, 4, 2, 5]]
        pinholes = np.broadcast_to(pinholes, (len(poses), 4))
        pinhole_tensor, pose_tensor = (
            torch.from_numpy(np.array(array, np.float32, order="C")) for array in (pinholes, poses[:, :, :3])
        )
        return cls(pinhole_tensor, pose_tensor, int(width), int(height))


@dataclass(frozen=True)
class Rendering:
    """Images of V views, on the device of the Gaussians."""

    color: Tensor  # (V, 3, H, W) float32, over the background; may exceed 1
    opacity: Tensor  # (V, H, W)
    blended_depth: Tensor  # (V, H, W), the sum of weight times depth, which has a gradient
    depth: Tensor  # (V, H, W), where the ray first becomes half opaque; 0 where it never does
    ids: Tensor  # (V, H, W) int32, the body at that depth; 0 where there is none
    saved: Any = field(repr=False, default=None)  # What the backward pass needs.
