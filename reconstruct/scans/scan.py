"""A scan, and the frames it decodes on demand."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np

from reconstruct.scans.images import Images, read_color, read_confidence, read_depth
from reconstruct.scans.lenses import Optics, seen_from

HELD_OUT = slice(4, None, 8)  # Counted among the frames with colour.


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


@dataclass(frozen=True, eq=False, slots=True)
class StoredFrame:
    """A frame whose images are still on disk."""

    images: Images
    depth_unit: float
    color_optics: Optics
    depth_optics: Optics
    color_from_depth: np.ndarray | None  # Where they are separate cameras.
    world_from_camera: np.ndarray | None
    timestamp: float
    held_out: bool = False

    def load(self, *, color: bool = True) -> Frame:
        images, intrinsics = self.images, self.depth_optics.intrinsics()
        depth = self.depth_optics.straightened(read_depth(images)[0], smoothly=False)
        depth = depth / np.float32(1 / self.depth_unit)
        if self.color_from_depth is not None:
            depth = seen_from(self.color_from_depth, depth, intrinsics)
        photo = read_color(images.color) if color and images.color else None
        if (confidence := read_confidence(images)) is not None:
            confidence = self.depth_optics.straightened(confidence, smoothly=False)
        return Frame(
            color=None if photo is None else self.color_optics.straightened(photo, smoothly=True),
            depth=depth,
            color_intrinsics=self.color_optics.intrinsics(),
            depth_intrinsics=intrinsics,
            world_from_camera=None if self.world_from_camera is None else self.world_from_camera.copy(),
            timestamp=self.timestamp,
            confidence=confidence,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Sequence[Frame]):
    """The usable frames of a capture, in order. Either all have a pose or none has."""

    path: Path
    format: str
    stored: list[StoredFrame]
    warnings: list[str]
    tracked: bool = False  # Whether the poses are our own.
    sample: int | None = None  # How many frames' images were checked, if not all.
    scratch: object = None  # Keeps an unpacked archive on disk.

    def __len__(self) -> int:
        return len(self.stored)

    @overload
    def __getitem__(self, index: int) -> Frame: ...

    @overload
    def __getitem__(self, index: slice) -> "Scan": ...

    def __getitem__(self, index: int | slice) -> "Frame | Scan":
        if isinstance(index, slice):
            return replace(self, stored=self.stored[index])
        return self.stored[index].load()

    def __repr__(self) -> str:
        return f"<Scan {self.path}: {self.format}, {len(self)} frames>"

    @cached_property
    def color_frames(self) -> list[int]:
        return [index for index, frame in enumerate(self.stored) if frame.images.color]

    @property
    def held_out(self) -> list[int]:
        """The frames that a build measures itself on. They stay the same when others are left out."""
        return [index for index, frame in enumerate(self.stored) if frame.held_out]

    @property
    def poses(self) -> np.ndarray | None:
        """Every frame's `world_from_camera` as (N, 4, 4), with no image decoded."""
        poses = [frame.world_from_camera for frame in self.stored if frame.world_from_camera is not None]
        return np.stack(poses) if poses else None

    def without_color(self, index: int) -> Frame:
        """A frame with its colour left undecoded, which is most of the cost of a phone's frame."""
        return self.stored[index].load(color=False)

    def leaving_out(self, indices: Collection[int]) -> "Scan":
        left_out = set(indices)
        return replace(
            self, stored=[frame for index, frame in enumerate(self.stored) if index not in left_out]
        )

    def posed(self, poses: Mapping[int, np.ndarray | None]) -> "Scan":
        """The frames that are in `poses`, at those poses."""
        return replace(
            self, stored=[replace(self.stored[k], world_from_camera=poses[k]) for k in sorted(poses)]
        )

    def holding_out(self) -> "Scan":
        chosen = set(self.color_frames[HELD_OUT])
        return replace(
            self, stored=[replace(frame, held_out=k in chosen) for k, frame in enumerate(self.stored)]
        )

    def warned(self, *warnings: str) -> "Scan":
        return replace(self, warnings=[*self.warnings, *warnings])
