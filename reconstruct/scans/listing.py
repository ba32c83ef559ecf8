"""What a reader finds in a folder, and the sifting that turns it into a scan of usable frames."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scans.images import BrokenFrameError, ImageFiles, Size, checked_sizes
from reconstruct.scans.intrinsics import Calibration, off_centre
from reconstruct.scans.scan import Scan, StoredFrame
from reconstruct.transforms import is_rigid, rigid

# Real cameras are within a few percent. Intrinsics for an image of half the size are off by 0.25.
SUSPICIOUSLY_OFF_CENTRE = 0.15
# No world frame lies this far away, and beyond it squared distances overflow single precision.
FARTHEST_CAMERA_M = 1e8


@dataclass(frozen=True, eq=False)
class Entry:
    """A frame as its format describes it, in OpenCV axes, with nothing checked yet."""

    files: ImageFiles
    color_calibration: Calibration
    depth_calibration: Calibration  # The same object as the colour's, where one serves for both.
    world_from_camera: np.ndarray | None
    pose_file: Path  # Where the pose is, or should have been.
    timestamp: float


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    skipped: list[BrokenFrameError] = field(default_factory=list)


def usable_scan(folder: Path, format: str, listing: Listing) -> Scan:
    """Check every image and pose, so that a frame which is counted can also be read."""
    skipped = list(listing.skipped)
    entries = listing.entries
    if any(_has_pose(entry) for entry in entries):
        lost = [entry for entry in entries if not _has_pose(entry)]
        skipped += [BrokenFrameError(entry.pose_file, "gives no valid pose") for entry in lost]
        entries = [entry for entry in entries if _has_pose(entry)]
    sizes = _sound_images(entries, skipped)
    if not sizes:
        example = f": {skipped[-1]}" if skipped else ""
        raise InputError(
            f"{folder} has no usable frame with depth{example}. "
            "Copy or export the scan again, with its 16-bit depth images."
        )
    depth_size = Counter(depth for depth, _ in sizes.values()).most_common(1)[0][0]
    color_sizes = Counter(color for _, color in sizes.values() if color)
    color_size = color_sizes.most_common(1)[0][0] if color_sizes else depth_size
    frames = []
    for entry, (depth, color) in sizes.items():
        if depth == depth_size and color in (None, color_size):
            frames.append(_stored(entry, color_size, depth_size))
        else:
            odd = entry.files.color if depth == depth_size and entry.files.color else entry.files.depth
            skipped.append(BrokenFrameError(odd, "is not the size of the other images"))
    if not frames:
        raise InputError(f"The images in {folder} differ in size. Export the scan again at one size.")
    warnings = [_skip_warning(skipped, len(frames))] if skipped else []
    if off_centre(frames[0].depth_intrinsics, depth_size) > SUSPICIOUSLY_OFF_CENTRE:
        warnings.append(
            f"The principal point in {entries[0].depth_calibration.source.name} is far from the middle of "
            "the image. Check that the intrinsics are for images of this size."
        )
    return Scan(folder, format, frames, warnings)


def _has_pose(entry: Entry) -> bool:
    pose = entry.world_from_camera
    return pose is not None and bool(np.abs(pose).max() < FARTHEST_CAMERA_M) and is_rigid(pose)


def _sound_images(
    entries: list[Entry], skipped: list[BrokenFrameError]
) -> dict[Entry, tuple[Size, Size | None]]:
    sizes = {}
    pool = ThreadPoolExecutor()  # Pillow decodes outside the GIL.
    try:
        for entry, check in [(entry, pool.submit(checked_sizes, entry.files)) for entry in entries]:
            try:
                sizes[entry] = check.result()
            except BrokenFrameError as error:
                # A fresh error, since the raised one's traceback holds on to the decoded images.
                skipped.append(BrokenFrameError(error.path, error.problem))
    finally:
        pool.shutdown(cancel_futures=True)
    return sizes


def _stored(entry: Entry, color_size: Size, depth_size: Size) -> StoredFrame:
    color, depth = entry.color_calibration, entry.depth_calibration
    both = [color_size, depth_size]
    pose = None
    if entry.world_from_camera is not None and _has_pose(entry):
        # Trackers' rotations drift from orthonormal, and later stages invert them by transposing.
        left, _, right = np.linalg.svd(entry.world_from_camera[:3, :3])
        pose = rigid(left @ right, entry.world_from_camera[:3, 3])
    return StoredFrame(
        files=entry.files,
        color_intrinsics=color.for_image(color_size, both if color is depth else [color_size]),
        depth_intrinsics=depth.for_image(depth_size, both if color is depth else [depth_size]),
        world_from_camera=pose,
        timestamp=entry.timestamp,
    )


def _skip_warning(skipped: list[BrokenFrameError], kept: int) -> str:
    names = defaultdict(list)
    for error in skipped:
        names[error.problem].append(error.path.name)
    reasons = "; ".join(
        f"{files[0]} {problem}" + (f" ({len(files)} such frames)" if len(files) > 1 else "")
        for problem, files in names.items()
    )
    return f"Skipped {len(skipped)} of {len(skipped) + kept} frames: {reasons}."
