"""Limits on a scan's size and depth range. Sizes are checked before memory or disk space is spent."""

from pathlib import Path

from reconstruct.core.errors import InputError

MAX_IMAGE_PIXELS = 64_000_000  # A phone's largest photo has 48 million.
MAX_SCAN_FRAMES = 200_000  # Nearly an hour at 60 Hz.
MAX_SCAN_FILES = 5 * MAX_SCAN_FRAMES
MAX_UNPACKED_BYTES = 200 << 30
MAX_PATH_EXTENT_M = 500.0  # The diagonal of the box around the cameras.
POSSIBLE_MEDIAN_DEPTH_M = (0.03, 15.0)
PLAUSIBLE_MEDIAN_DEPTH_M = (0.1, 4.5)  # A scan outside this range gets a warning.


def check_frame_count(count: int, source: Path) -> None:
    if count > MAX_SCAN_FRAMES:
        raise InputError(
            f"{source} has {count:,} frames, and the limit is {MAX_SCAN_FRAMES:,}. Give a part of the scan."
        )
