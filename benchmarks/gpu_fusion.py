"""Time TSDF fusion on a GPU against the same sparse update in plain PyTorch."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.fusion_frames import (
    TRUNCATION_M,
    VOXEL_SIZE_M,
    count_blocks,
    count_voxel_bytes,
    read_fusion_views,
)
from benchmarks.timing import (
    COMPARISON_COLUMNS,
    Rows,
    Times,
    format_comparison,
    require_agreement,
    time_alternately,
)
from cuda_kernels.tsdf import (
    BLOCK_SIDE,
    BLOCK_VOXELS,
    CONFIDENCE,
    KEY_BITS,
    KEY_OFFSET,
    KEY_STEPS,
    PLANES,
    DepthView,
    DeviceView,
    TsdfVolume,
)

FRAMES = 32
# A voxel that projects between two pixels may round to either, and so may a ray's sample between two blocks.
MAX_DIFFERING_FRACTION = 0.01


class TorchVolume:
    """`TsdfVolume.integrate` as whole-tensor operations, with sorted keys in place of a hash table."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.voxels = torch.zeros(capacity, PLANES, BLOCK_VOXELS, device=device)
        # The last key is above any other, so a search always ends within the list.
        self.keys, self.slots = torch.tensor([[2**63 - 1], [-1]], device=device)
        self._key_steps = torch.tensor(KEY_STEPS, device=device)
        side = torch.arange(BLOCK_SIDE, device=device)
        self._within = torch.cartesian_prod(side, side, side).flip(1) * VOXEL_SIZE_M
        steps = math.ceil(2 * TRUNCATION_M / (BLOCK_SIDE * VOXEL_SIZE_M))
        self._offsets = torch.linspace(-TRUNCATION_M, TRUNCATION_M, 2 * steps + 1, device=device)[
            :, None, None
        ]
        self._pixels = torch.zeros(0, device=device)

    def integrate(self, depth: Tensor, confidence: Tensor, color: Tensor, camera: Tensor) -> None:
        keys = self._keys_near(depth, camera[0])
        slots = self._slots_of(keys)
        blocks = keys[:, None] // self._key_steps % (1 << KEY_BITS) - KEY_OFFSET
        world = blocks[:, None] * (BLOCK_SIDE * VOXEL_SIZE_M) + self._within
        pixel, inside, z = _project(world, camera[1], depth)
        measured = depth.flatten()[pixel]
        distance = (measured - z) / TRUNCATION_M
        weight = (2 + 2 * distance).clamp_(0, 1) * confidence.flatten()[pixel] * (inside & (measured > 0))
        pixel, inside, _ = _project(world, camera[2], color)
        paint = color.view(-1, 3)[pixel].transpose(1, 2) / 255
        voxels = self.voxels[slots]
        _update_weighted_mean(voxels[:, : CONFIDENCE + 1], distance.clamp(max=1)[:, None], weight)
        _update_weighted_mean(voxels[:, CONFIDENCE + 1 :], paint, weight * (inside & (distance < 1)))
        self.voxels[slots] = voxels

    def _keys_near(self, depth: Tensor, world_from_depth: Tensor) -> Tensor:
        if self._pixels.shape[:2] != depth.shape:
            v, u = torch.meshgrid(*(torch.arange(n, device=depth.device) for n in depth.shape), indexing="ij")
            self._pixels = torch.stack([u + 0.5, v + 0.5, torch.ones_like(depth)], dim=2)
        rays = self._pixels @ world_from_depth[:, :3].T
        points = torch.addcmul(world_from_depth[:, 3], rays, (depth + self._offsets)[..., None])
        blocks = (points / (BLOCK_SIDE * VOXEL_SIZE_M) + 0.5 / BLOCK_SIDE).floor_().long() + KEY_OFFSET
        keys = (blocks * self._key_steps).sum(3).masked_fill_(depth <= 0, -1)
        # Dropping consecutive duplicates first leaves far less to sort.
        keys = keys.flatten().unique_consecutive().unique()
        return keys[keys >= 0]

    def _slots_of(self, keys: Tensor) -> Tensor:
        new = keys[self.keys[torch.searchsorted(self.keys, keys)] != keys]
        if len(new):
            slots = torch.arange(len(new), device=keys.device) + (len(self.keys) - 1)
            self.keys, order = torch.cat([self.keys, new]).sort()
            self.slots = torch.cat([self.slots, slots])[order]
        return self.slots[torch.searchsorted(self.keys, keys)]


def _project(world: Tensor, matrix: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each point's pixel index, whether it is inside the image, and its depth."""
    x, y, z = torch.nn.functional.linear(world, matrix[:, :3], matrix[:, 3]).unbind(2)
    u, v, (height, width) = x / z, y / z, image.shape[:2]
    inside = (z > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
    return (v.long() * width + u.long()) * inside, inside, z


def _update_weighted_mean(planes: Tensor, values: Tensor, weight: Tensor) -> None:
    total = planes[:, -1].add_(weight)
    planes[:, :-1].lerp_(values, (weight / total.clamp(min=1e-30))[:, None])


def gpu_fusion(data: Path, out: Path, device_name: str = "cuda", rounds: int = 7) -> Rows:
    """Fuse a scan's frames into a new volume in each round, and report the time per frame."""
    yield [
        "Scan",
        "Depth",
        *COMPARISON_COLUMNS,
        "Ours, a call for each frame",
        "Ours, from the host",
        "Voxels moved",
    ]
    for name, views in read_fusion_views(data, FRAMES):
        size = "{1}x{0}".format(*views[0].depth.shape)
        yield [name, size, *_time_both(views, torch.device(device_name), rounds)]


def _time_both(views: list[DepthView], device: torch.device, rounds: int) -> list[str]:
    capacity = math.ceil(count_blocks(views, device) * (1 + MAX_DIFFERING_FRACTION))
    frames = [view.to(device) for view in views]

    def empty() -> TsdfVolume:
        return TsdfVolume(VOXEL_SIZE_M, TRUNCATION_M, device, capacity)

    def fused(some: Sequence[DepthView | DeviceView]) -> TsdfVolume:
        volume = empty()
        volume.integrate(*some)
        return volume

    def plain() -> TorchVolume:
        volume = TorchVolume(capacity, device)
        for frame in frames:
            volume.integrate(frame.depth, frame.confidence, frame.color, frame.camera)
        return volume

    def one_by_one() -> None:
        """Fuse as from a live camera: the images are on the device, and the pose comes from the host."""
        volume = empty()
        for view, frame in zip(views, frames, strict=True):
            camera, color = (view.intrinsics, view.world_from_camera), (frame.color, view.color_intrinsics)
            volume.integrate(DeviceView(device, frame.depth, *camera, frame.confidence, *color))

    finding = _compare_voxels(fused(frames), plain())
    works = (lambda: fused(frames), plain, one_by_one, lambda: fused(views))
    batched, peer, singly, from_host = (
        Times([seconds / len(views) for seconds in times.seconds])
        for times in time_alternately(*works, rounds=rounds, warm_up=1)
    )
    rate = np.mean([count_voxel_bytes(fused([frame])) for frame in frames]) / batched.median
    return [
        *format_comparison(batched, peer, finding),
        str(singly),
        str(from_host),
        f"{rate / 1e9:,.1f} GB/s",
    ]


def _compare_voxels(ours: TsdfVolume, peer: TorchVolume) -> str:
    keys = torch.tensor(ours.keys(), device=peer.keys.device)
    places = torch.searchsorted(peer.keys, keys)
    shared = peer.keys[places] == keys
    close = (ours.voxels[shared] - peer.voxels[peer.slots[places[shared]]]).abs().amax(1) < 1e-2
    equal = int(close.sum()) / (max(len(keys), len(peer.keys) - 1) * BLOCK_VOXELS)
    return require_agreement(equal > 1 - MAX_DIFFERING_FRACTION, f"{equal:.2%} of voxels equal")
