"""The rasterizer's inputs and outputs: batches of cameras, and their images."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.interface import MAX_ITEMS, Projection
from cuda_kernels.gaussians import Gaussians


@dataclass(frozen=True)
class Views:
    """V pinhole cameras of one image size, each with its own pose for each of B rigid bodies."""

    pinholes: Tensor  # (V, 4) float32: fx, fy, cx, cy, with pixel centers at whole numbers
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

    def __getitem__(self, rows: slice) -> "Views":
        return Views(self.pinholes[rows], self.camera_from_body[rows], self.width, self.height)

    @property
    def body_count(self) -> int:
        return self.camera_from_body.shape[1]

    def to(self, device: torch.device) -> "Views":
        return Views(self.pinholes.to(device), self.camera_from_body.to(device), self.width, self.height)

    def scale_bodies(self, scales: np.ndarray) -> "Views":
        """Return views in which each body is scaled about its origin, by (B,) `scales`."""
        poses = self.camera_from_body.numpy(force=True).copy()
        poses[..., :3] *= np.asarray(scales, np.float32)[:, None, None]
        return Views(self.pinholes, torch.from_numpy(poses), self.width, self.height)

    def share_camera_with(self, view: "Views") -> bool:
        """Return whether all views match `view` in image size, intrinsics and body 0's `camera_from_body`."""
        pairs = ((self.pinholes, view.pinholes), (self.camera_from_body[:, 0], view.camera_from_body[:, 0]))
        return (self.width, self.height) == (view.width, view.height) and all(
            (ours.numpy(force=True) == theirs.numpy(force=True)).all() for ours, theirs in pairs
        )

    @classmethod
    def from_poses(
        cls,
        intrinsics: np.ndarray,
        world_from_camera: np.ndarray,
        width: int,
        height: int,
        world_from_body: np.ndarray | None = None,
    ) -> Self:
        """Make views from 3x3 intrinsics, a 4x4 camera pose and (B, 4, 4) body poses.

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


@dataclass(frozen=True)
class CameraImages:
    """The 8-bit images of V cameras, on the device of the Gaussians. Depth and ids are as in `Rendering`."""

    rgb: Tensor  # (V, H, W, 3) uint8
    depth: Tensor  # (V, H, W) float32
    ids: Tensor  # (V, H, W) int32


def check_body_indices(bodies: Tensor | None, count: int, body_count: int, device: torch.device) -> Tensor:
    """Validate the body indices of `count` Gaussians and return them as int32, or zeros for None."""
    # On the CPU this function uses NumPy, which leaves PyTorch's threads asleep.
    if bodies is None:
        if device.type == "cpu":
            return torch.from_numpy(np.zeros(count, np.int32))
        return torch.zeros(count, dtype=torch.int32, device=device)
    if bodies.shape != (count,):
        raise ValueError(f"{count} Gaussians need as many body indices, not {tuple(bodies.shape)}.")
    indices = bodies.numpy() if bodies.is_cpu else bodies
    if count and not 0 <= indices.min() <= indices.max() < body_count:
        raise ValueError(f"Body indices must be from 0 to {body_count - 1}, since there are that many poses.")
    return bodies.to(device, torch.int32).contiguous()


def make_projection(gaussians: Gaussians, bodies: Tensor, views: Views) -> Projection:
    """Pack the arguments of the projection kernel. `bodies` comes from `check_body_indices`."""
    count, view_count, device = len(gaussians), len(views), gaussians.device
    if max(count, views.width * views.height) * view_count > MAX_ITEMS:
        raise ValueError(f"{view_count} views of this size are too many for one call. Draw them in parts.")
    means, log_scales, wxyz, opacity_logits, sh_dc, sh_rest = map(Tensor.contiguous, gaussians.tensors())
    pinholes = views.pinholes.to(device, torch.float32).contiguous()
    poses = views.camera_from_body.to(device, torch.float32).contiguous()
    sizes = (sh_rest.shape[1], view_count, views.body_count, views.width, views.height)
    return Projection(
        count, means, log_scales, wxyz, opacity_logits, sh_dc, sh_rest, bodies, pinholes, poses, *sizes
    )
