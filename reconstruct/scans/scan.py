"""A scan, and the frames it decodes on demand."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np

from reconstruct.scans import images


@dataclass(frozen=True, eq=False)
class Frame:
    """One RGB-D view, in OpenCV axes with pixel centres at whole numbers. Colour and depth share a pose."""

    color: np.ndarray | None  # (H, W, 3) uint8; its size may differ from the depth's
    depth: np.ndarray  # (H, W) float32 metres along z; 0 where unknown
    color_intrinsics: np.ndarray  # (3, 3)
    depth_intrinsics: np.ndarray  # (3, 3)
    world_from_camera: np.ndarray | None  # (4, 4)
    timestamp: float  # seconds
    confidence: np.ndarray | None = None  # float32 in [0, 1], the size of the depth


@dataclass(frozen=True, eq=False)
class StoredFrame:
    """A frame whose images are still on disk."""

    files: images.ImageFiles
    color_intrinsics: np.ndarray
    depth_intrinsics: np.ndarray
    world_from_camera: np.ndarray | None
    timestamp: float

    def load(self, *, color: bool = True) -> Frame:
        files = self.files
        return Frame(
            color=images.read_color(files.color) if color and files.color else None,
            depth=images.read_depth(files),
            color_intrinsics=self.color_intrinsics.copy(),
            depth_intrinsics=self.depth_intrinsics.copy(),
            world_from_camera=None if self.world_from_camera is None else self.world_from_camera.copy(),
            timestamp=self.timestamp,
            confidence=images.read_confidence(files),
        )


class Scan(Sequence[Frame]):
    """The usable frames of a capture, in order. Either all have a pose or none has."""

    def __init__(self, path: Path, format: str, frames: Sequence[StoredFrame], warnings: list[str]) -> None:
        self.path = path
        self.format = format
        self.warnings = warnings
        self.color_frames = [index for index, frame in enumerate(frames) if frame.files.color]
        self._frames = list(frames)

    def __len__(self) -> int:
        return len(self._frames)

    @overload
    def __getitem__(self, index: int) -> Frame: ...

    @overload
    def __getitem__(self, index: slice) -> "Scan": ...

    def __getitem__(self, index: int | slice) -> "Frame | Scan":
        if isinstance(index, slice):
            return Scan(self.path, self.format, self._frames[index], self.warnings)
        return self._frames[index].load()

    def __repr__(self) -> str:
        return f"<Scan {self.path}: {self.format}, {len(self)} frames>"

    def leaving_out(self, indices: Collection[int]) -> "Scan":
        kept = [frame for index, frame in enumerate(self._frames) if index not in indices]
        return Scan(self.path, self.format, kept, self.warnings)

    def without_color(self, index: int) -> Frame:
        """A frame with its colour left undecoded, which is most of the cost of a phone's frame."""
        return self._frames[index].load(color=False)

    @property
    def poses(self) -> np.ndarray | None:
        """Every frame's `world_from_camera` as (N, 4, 4), with no image decoded."""
        poses = [frame.world_from_camera for frame in self._frames if frame.world_from_camera is not None]
        return np.stack(poses) if poses else None
