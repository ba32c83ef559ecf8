"""A frame in the form that the fusion kernels read, on their device."""

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.interface import MAX_ITEMS

Image = np.ndarray | Tensor

MAX_FLOAT32 = float(np.finfo(np.float32).max)
_DTYPES = {torch.float32: np.float32, torch.uint8: np.uint8}


def check_images(depth: Image, confidence: Image, color: Image | None) -> None:
    if depth.ndim != 2 or tuple(confidence.shape) != tuple(depth.shape):
        raise ValueError("Depth and confidence must be images of one size.")
    if color is not None and (color.shape[2:] != (3,) or color.dtype not in (np.uint8, torch.uint8)):
        raise ValueError("Colour must be (height, width, 3) uint8.")


class DeviceView:
    """Takes the fields of a `DepthView`. Images that are contiguous tensors on `device` are not copied."""

    height: int
    width: int

    def __init__(
        self,
        device: torch.device,
        depth: Image,
        intrinsics: np.ndarray,
        world_from_camera: np.ndarray,
        confidence: Image,
        color: Image | None = None,
        color_intrinsics: np.ndarray | None = None,
    ) -> None:
        check_images(depth, confidence, color)
        color = np.zeros((0, 0, 3), np.uint8) if color is None else color
        (self.height, self.width), (color_height, color_width, _) = depth.shape, color.shape
        if not 0 < self.width * self.height <= MAX_ITEMS // 3 or color_width * color_height > MAX_ITEMS // 3:
            raise ValueError(f"A frame's images must have from 1 to {MAX_ITEMS // 3:,} pixels.")
        matrices = _make_camera_matrices(intrinsics, color_intrinsics, world_from_camera)
        self.depth, self.camera = (
            _to_device(device, depth, torch.float32),
            _to_device(device, matrices, torch.float32),
        )
        self.confidence, self.color = (
            _to_device(device, confidence, torch.float32),
            _to_device(device, color, torch.uint8),
        )
        # The frame's part of SB_INTEGRATION_PARAMETERS (csrc/common/fusion.h).
        self.arguments = (
            *(self.depth, self.confidence, self.color, self.camera),
            *(self.width, self.height, color_width, color_height),
        )


def _to_device(device: torch.device, image: Image, dtype: torch.dtype) -> Tensor:
    if isinstance(image, Tensor):
        return image.to(device, dtype).contiguous()
    # The driver has read ordinary host memory by the time this returns, so there is no need to wait.
    return torch.from_numpy(np.require(image, _DTYPES[dtype], ["C", "W"])).to(device, non_blocking=True)


def _make_camera_matrices(
    intrinsics: np.ndarray, color_intrinsics: np.ndarray | None, world_from_camera: np.ndarray
) -> np.ndarray:
    """The three matrices that csrc/common/fusion.h describes."""
    pinholes = np.array([intrinsics, intrinsics if color_intrinsics is None else color_intrinsics], float)
    if pinholes.shape != (2, 3, 3) or np.shape(world_from_camera) != (4, 4):
        raise ValueError("Intrinsics must be 3x3, and a pose 4x4.")
    if not (np.isfinite(pinholes).all() and np.isfinite(world_from_camera).all()):
        raise ValueError("A frame's intrinsics and pose must be finite.")
    pinholes[:, :2, 2] += 0.5
    pinholes[:, 2] = 0, 0, 1
    matrices = np.zeros((3, 4, 4))
    matrices[:, 3, 3] = 1
    try:
        matrices[1:, :3] = pinholes @ np.linalg.inv(world_from_camera)[:3]
        matrices[0] = np.linalg.inv(matrices[1])
    except np.linalg.LinAlgError as error:
        raise ValueError("A frame's intrinsics and pose must be invertible.") from error
    if not np.abs(matrices).max() < MAX_FLOAT32:
        raise ValueError("A frame's camera and its inverse must be finite in single precision.")
    return matrices[:, :3]
