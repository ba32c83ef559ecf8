"""A scan, and the frames it decodes on demand."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np

from reconstruct.core.pinhole import scale_camera
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.calibration import CameraOptics
from reconstruct.scans.depth import reproject_depth
from reconstruct.scans.images import FrameImages, read_color, read_confidence, read_depth

HELD_OUT_SLICE = slice(4, None, 8)  # Every eighth color frame is held out for evaluation.
MAX_FEW_VIEWS = 8  # A scan with at most this many viewpoints may be a camera rig, and needs them all.


@dataclass(frozen=True, eq=False)
class Frame:
    """One RGB-D view, in OpenCV axes with pixel centers at whole numbers. Color and depth share a pose."""

    color: np.ndarray | None  # (H, W, 3) uint8; its size may differ from the depth's
    depth: np.ndarray  # (H, W) float32 meters along z; 0 where unknown
    color_intrinsics: np.ndarray  # (3, 3)
    depth_intrinsics: np.ndarray  # (3, 3)
    world_from_camera: np.ndarray | None  # (4, 4)
    timestamp: float  # seconds
    confidence: np.ndarray | None = None  # float32 in [0, 1], the size of the depth


@dataclass(frozen=True, eq=False, slots=True)
class Recalibration:
    """Corrections to a frame's stated intrinsics and extrinsics, found by registering color to depth."""

    color_zoom: np.ndarray  # (3, 3): the stated intrinsics times this are the true ones.
    depth_zoom: np.ndarray
    color_from_depth: np.ndarray  # Applied after any offset that the scan states.


@dataclass(frozen=True, eq=False, slots=True)
class StoredFrame:
    """A frame whose images are still on disk."""

    images: FrameImages
    depth_unit: float
    color_optics: CameraOptics
    depth_optics: CameraOptics
    color_from_depth: np.ndarray | None  # None if depth is already aligned to color.
    world_from_camera: np.ndarray | None
    timestamp: float
    held_out: bool = False
    recalibration: Recalibration | None = None
    depth_offset: float = 0.0  # Meters that are added to every known depth.

    def load(self, *, color: bool = True) -> Frame:
        images = self.images
        depth = self.depth_optics.undistort(read_depth(images)[0], smoothly=False)
        photo = read_color(images.color) if color and images.color else None
        if (confidence := read_confidence(images)) is not None:
            confidence = self.depth_optics.undistort(confidence, smoothly=False)
        frame = Frame(
            color=None if photo is None else self.color_optics.undistort(photo, smoothly=True),
            depth=depth / np.float32(1 / self.depth_unit) + (depth > 0) * np.float32(self.depth_offset),
            color_intrinsics=self.color_optics.intrinsics(),
            depth_intrinsics=self.depth_optics.intrinsics(),
            world_from_camera=None if self.world_from_camera is None else self.world_from_camera.copy(),
            timestamp=self.timestamp,
            confidence=confidence,
        )
        if self.color_from_depth is not None:
            frame = _reproject(frame, self.color_from_depth, frame.depth_intrinsics, frame.depth.shape)
        return frame if self.recalibration is None else self._recalibrate(frame, self.recalibration)

    def _recalibrate(self, frame: Frame, correction: Recalibration) -> Frame:
        """Return the frame with corrected intrinsics, and its depth reprojected into the color camera."""
        frame = replace(
            frame,
            color_intrinsics=frame.color_intrinsics @ correction.color_zoom,
            depth_intrinsics=frame.depth_intrinsics @ correction.depth_zoom,
        )
        photo_shape = tuple(side - 2 * self.color_optics.lens.border for side in self.color_optics.size[::-1])
        scale = max(frame.depth.shape) / max(photo_shape)
        shape, intrinsics = scale_camera(photo_shape, frame.color_intrinsics, scale)
        return _reproject(frame, correction.color_from_depth, intrinsics, shape)


def _reproject(
    frame: Frame, new_from_old: np.ndarray, intrinsics: np.ndarray, shape: tuple[int, ...]
) -> Frame:
    moved = reproject_depth(frame.depth, frame.depth_intrinsics, new_from_old, intrinsics, shape)
    confidence = None if frame.confidence is None else moved.resample(frame.confidence)
    return replace(frame, depth=moved.depth, depth_intrinsics=intrinsics, confidence=confidence)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Sequence[Frame]):
    """The usable frames of a capture, in order. Either all have a pose or none has."""

    path: Path
    format: str
    stored: list[StoredFrame]
    warnings: list[BuildWarning]
    tracked: bool = False  # Whether the poses come from our tracker, and not from the scan's files.
    sample: int | None = None  # How many frames' images were checked, if not all.
    trusts_pairs: bool = False  # Whether the user has said that each photo belongs to its depth image.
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

    @cached_property
    def viewpoints(self) -> list[list[int]]:
        """Frame indices grouped by identical pose. Without poses, each frame is its own group."""
        groups = defaultdict(list)
        for index, frame in enumerate(self.stored):
            pose = frame.world_from_camera
            groups[index if pose is None else pose.tobytes()].append(index)
        return list(groups.values())

    @property
    def has_few_views(self) -> bool:
        return len(self.viewpoints) <= MAX_FEW_VIEWS

    @property
    def held_out(self) -> list[int]:
        """The indices of the frames that are reserved for evaluating a build."""
        return [index for index, frame in enumerate(self.stored) if frame.held_out]

    @property
    def poses(self) -> np.ndarray | None:
        """Every frame's `world_from_camera` as (N, 4, 4), or None if the scan has no poses."""
        poses = [frame.world_from_camera for frame in self.stored if frame.world_from_camera is not None]
        return np.stack(poses) if poses else None

    def load_without_color(self, index: int) -> Frame:
        """Load a frame without decoding its photo, which is the slowest part of a phone's frame."""
        return self.stored[index].load(color=False)

    def drop_frames(self, indices: Collection[int]) -> "Scan":
        dropped = set(indices)
        return replace(self, stored=[frame for k, frame in enumerate(self.stored) if k not in dropped])

    def with_frame_poses(self, poses: Mapping[int, np.ndarray | None]) -> "Scan":
        """Return a scan of only the frames whose indices are in `poses`, at those poses."""
        frames = [replace(self.stored[k], world_from_camera=poses[k]) for k in sorted(poses)]
        return replace(self, stored=frames)

    def with_held_out_frames(self) -> "Scan":
        chosen = set(self.color_frames[HELD_OUT_SLICE])
        frames = [replace(frame, held_out=k in chosen) for k, frame in enumerate(self.stored)]
        return replace(self, stored=frames)

    def without_held_out_frames(self) -> "Scan":
        return replace(self, stored=[replace(frame, held_out=False) for frame in self.stored])

    def with_warnings(self, *warnings: BuildWarning) -> "Scan":
        return replace(self, warnings=[*self.warnings, *warnings])
