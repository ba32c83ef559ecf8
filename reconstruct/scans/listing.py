"""The listing of frames that a reader returns, and the checks that turn it into a scan of usable frames."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import orthonormalize_pose
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.progress import track
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.calibration import Calibration
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import read_json
from reconstruct.scans.images import (
    BrokenFrameError,
    FrameImages,
    ImageFile,
    ImageSource,
    Size,
    read_confidence,
    read_depth,
)
from reconstruct.scans.limits import check_frame_count
from reconstruct.scans.scan import MAX_FEW_VIEWS, Scan, StoredFrame
from reconstruct.scans.validation import sample_indices

SAMPLED_RUN_FRAMES = 10
MIN_FRAMES_FOR_PROGRESS = 400
# Most depth cameras run at this rate. It gives timestamps to formats that have none.
DEFAULT_FRAME_RATE_HZ = 30.0


@dataclass(frozen=True, eq=False, slots=True)
class FrameEntry:
    """A frame as its format describes it, before any validation."""

    images: FrameImages
    color_calibration: Calibration
    depth_calibration: Calibration  # The same object as `color_calibration` if one camera serves both.
    pose: np.ndarray | None  # As stored. The listing's `convention` says how to interpret it.
    pose_file: Path  # Where the pose is, or should have been.
    number: int
    time: float | None = None
    color_from_depth: np.ndarray | None = None


@dataclass
class Listing:
    """Everything that a reader found: frames, skipped files, warnings and the format's default convention."""

    entries: list[FrameEntry] = field(default_factory=list)
    skipped: list[BrokenFrameError] = field(default_factory=list)
    warnings: list[BuildWarning] = field(default_factory=list)
    convention: ScanConvention = field(default_factory=ScanConvention)
    unpaired_photos: dict[int, ImageSource] = field(default_factory=dict)  # Keyed by frame number.
    used_files: set[Path] = field(default_factory=set)  # Files of poses or calibration that were read.

    def warn(self, code: str, text: str) -> None:
        self.warnings.append(BuildWarning(code, text))

    def skip(self, path: Path, problem: str) -> None:
        self.skipped.append(BrokenFrameError(path, problem))

    def skip_photo(self, path: Path, number: int) -> None:
        """Record a photo that lacks a depth image as skipped, but keep it in case its content matches one."""
        self.skip(path, "has no depth image")
        self.unpaired_photos[number] = ImageFile(path)

    def read_or_skip(self, path: Path) -> dict[str, Any] | None:
        """Return a frame's JSON record, or skip the frame and return None if the file cannot be read."""
        try:
            return read_json(path)
        except InputError:
            self.skip(path, "is not valid JSON")
            return None


class _ImageInfo(NamedTuple):
    depth_size: Size
    color_size: Size | None
    depth_unit: float


def assemble_scan(path: Path, format: str, listing: Listing, sample: int | None = None) -> Scan:
    """Validate every image and pose, and return a scan of the usable frames, with their poses as stored.

    With `sample`, only that many frames' images are checked, provided that all of them are valid and alike.
    """
    check_frame_count(len(listing.entries), path)
    skipped, warnings = list(listing.skipped), list(listing.warnings)
    poses = _select_valid_poses(listing.entries, skipped, warnings)
    entries = list(poses)
    from_sample = _check_image_sample(entries, sample) if sample and len(entries) > sample else {}
    valid = from_sample or _check_all_images(entries, skipped)
    if not valid:
        example = f": {skipped[-1]}" if skipped else ""
        raise InputError(
            f"{path} has no usable frame with depth{example}. "
            "Copy or export the scan again, with its 16-bit depth images."
        )
    frames = _make_frames(path, valid, poses, skipped)
    warnings = ([_make_skip_warning(skipped, len(frames))] if skipped else []) + warnings
    return Scan(path, format, frames, warnings, sample=sample if from_sample else None)


def _select_valid_poses(
    entries: list[FrameEntry], skipped: list[BrokenFrameError], warnings: list[BuildWarning]
) -> dict[FrameEntry, np.ndarray | None]:
    """Map the entries that have a valid pose to that pose. If none has one, map every entry to None."""
    poses = {entry: None if entry.pose is None else orthonormalize_pose(entry.pose) for entry in entries}
    lost = [entry for entry, pose in poses.items() if pose is None]
    if len(lost) == len(poses):
        if any(entry.pose is not None for entry in entries):
            text = f"{entries[0].pose_file.name} gives no valid pose, so the camera is tracked."
            warnings.append(BuildWarning("pose_source", text))
        return poses
    skipped += [BrokenFrameError(entry.pose_file, "gives no valid pose") for entry in lost]
    if 2 * len(lost) > len(poses):
        text = "Most frames have no pose. With --poses track they can be used too."
        warnings.append(BuildWarning("pose_source", text))
    return {entry: pose for entry, pose in poses.items() if pose is not None}


def _find_common_sizes(valid: dict[FrameEntry, _ImageInfo]) -> dict[FrameEntry, tuple[Size, Size]]:
    """Return, for each entry, the most common color and depth sizes among the frames of its camera.

    The cameras of a rig are told apart by their intrinsics. If there are many different intrinsics, as from a
    phone, all frames count as one camera's.
    """
    by_intrinsics = defaultdict(list)
    for entry in valid:
        calibrations = (entry.color_calibration, entry.depth_calibration)
        by_intrinsics[tuple((camera.matrix.tobytes(), camera.size) for camera in calibrations)].append(entry)
    sizes = {}
    for entries in by_intrinsics.values() if len(by_intrinsics) <= MAX_FEW_VIEWS else [list(valid)]:
        depth_size = Counter(valid[entry].depth_size for entry in entries).most_common(1)[0][0]
        color_sizes = Counter(size for entry in entries if (size := valid[entry].color_size))
        color_size = color_sizes.most_common(1)[0][0] if color_sizes else depth_size
        sizes.update(dict.fromkeys(entries, (color_size, depth_size)))
    return sizes


def _make_frames(
    path: Path,
    valid: dict[FrameEntry, _ImageInfo],
    poses: dict[FrameEntry, np.ndarray | None],
    skipped: list[BrokenFrameError],
) -> list[StoredFrame]:
    """Return the frames that have their camera's most common image size and intrinsics that fit it."""
    common_sizes = _find_common_sizes(valid)
    frames = []
    refusal = InputError(f"The images in {path} differ in size. Export the scan again at one size.")
    for entry, checked in valid.items():
        color_size, depth_size = common_sizes[entry]
        if checked.depth_size != depth_size or checked.color_size not in (None, color_size):
            odd = entry.images.color if checked.depth_size == depth_size else None
            odd_path = (odd or entry.images.depth).path
            skipped.append(BrokenFrameError(odd_path, "is not the size of the others"))
            continue
        try:
            frames.append(_make_stored_frame(entry, poses[entry], checked.depth_unit, color_size, depth_size))
        except InputError as error:
            refusal = error
            skipped.append(BrokenFrameError(entry.color_calibration.source, "has intrinsics that do not fit"))
    if not frames:
        raise refusal
    return frames


def _check_image_sample(entries: list[FrameEntry], sample: int) -> dict[FrameEntry, _ImageInfo]:
    """Check a sample of frames. Map all entries to the sample's image sizes, or return {} if they vary."""
    starts = sample_indices(len(entries) - SAMPLED_RUN_FRAMES + 1, sample // SAMPLED_RUN_FRAMES)
    sampled = (entries[start + k] for start in starts for k in range(SAMPLED_RUN_FRAMES))
    outcomes = set(prefetch_map(_check_images, sampled))
    valid = [outcome for outcome in outcomes if isinstance(outcome, _ImageInfo)]
    first = next((outcome for outcome in valid if outcome.color_size), None)
    if first is None or outcomes - {first, first._replace(color_size=None)}:
        return {}
    return {
        entry: first._replace(depth_unit=entry.images.depth_unit or first.depth_unit) for entry in entries
    }


def _check_all_images(
    entries: list[FrameEntry], skipped: list[BrokenFrameError]
) -> dict[FrameEntry, _ImageInfo]:
    valid = {}
    outcomes = prefetch_map(_check_images, entries)
    if len(entries) >= MIN_FRAMES_FOR_PROGRESS:
        outcomes = track(outcomes, "Checking images", len(entries))
    for entry, outcome in zip(entries, outcomes, strict=True):
        if isinstance(outcome, BrokenFrameError):
            skipped.append(outcome)
        else:
            valid[entry] = outcome
    return valid


def _check_images(entry: FrameEntry) -> _ImageInfo | BrokenFrameError:
    images = entry.images
    try:
        (depth, unit), confidence = read_depth(images), read_confidence(images)
        if not depth.any():
            return BrokenFrameError(images.depth.path, "holds no depth (every pixel is unknown)")
        if confidence is not None and confidence.shape != depth.shape:
            return BrokenFrameError(images.depth.path, "is not the size of its confidence image")
        color_size = images.color.read_size() if images.color else None
        return _ImageInfo((depth.shape[1], depth.shape[0]), color_size, unit)
    except BrokenFrameError as error:
        # Return a new error, since the raised one's traceback keeps the decoded images in memory.
        return BrokenFrameError(error.path, error.problem)


_scale_calibration = lru_cache(maxsize=8)(Calibration.scale_to_image)


def _make_stored_frame(
    entry: FrameEntry, pose: np.ndarray | None, unit: float, color_size: Size, depth_size: Size
) -> StoredFrame:
    color, depth = entry.color_calibration, entry.depth_calibration
    both = (color_size, depth_size)
    return StoredFrame(
        images=entry.images,
        depth_unit=unit,
        color_optics=_scale_calibration(color, color_size, both if color is depth else both[:1]),
        depth_optics=_scale_calibration(depth, depth_size, both if color is depth else both[1:]),
        color_from_depth=entry.color_from_depth,
        world_from_camera=pose,
        timestamp=entry.number / DEFAULT_FRAME_RATE_HZ if entry.time is None else entry.time,
    )


def _make_skip_warning(skipped: list[BrokenFrameError], usable: int) -> BuildWarning:
    names = defaultdict(list)
    for error in skipped:
        names[error.problem].append(error.path.name)
    reasons = "; ".join(
        f"{files[0]} {problem}" + (f" ({len(files)} such frames)" if len(files) > 1 else "")
        for problem, files in names.items()
    )
    total = len(skipped) + usable
    return BuildWarning("frames_skipped", f"Skipped {len(skipped)} of {total} frames: {reasons}.")
