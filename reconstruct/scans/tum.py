"""TUM RGB-D: `rgb.txt`, `depth.txt` and `groundtruth.txt`, each on its own clock."""

import re
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.errors import InputError
from reconstruct.scans.files import contents, read_lines
from reconstruct.scans.images import BrokenFrameError, ImageFiles
from reconstruct.scans.intrinsics import LAYOUT, Calibration, find_calibrations, pinhole
from reconstruct.scans.listing import Entry, Listing
from reconstruct.transforms import rigid

DEPTH_UNITS_PER_METRE = 5000.0

# The data set's three Kinects, as fx, fy, cx, cy at 640x480.
FREIBURG = {
    "1": (517.3, 516.5, 318.6, 255.3),
    "2": (520.9, 521.0, 325.1, 249.7),
    "3": (535.4, 539.2, 320.1, 247.6),
}

COLOR_WITHIN_S = 0.035  # One frame at 30 Hz.
POSE_WITHIN_S = 0.02  # A sample this near will do, even at the edge of a gap.
LONGEST_POSE_GAP_S = 0.5  # Across a longer loss of tracking, a hand-held camera's path is a guess.


def matches(folder: Path) -> bool:
    return bool({"rgb.txt", "depth.txt", "groundtruth.txt"} & contents(folder).keys())


def read(folder: Path) -> Listing:
    files = contents(folder)
    if "depth.txt" not in files:
        raise InputError(f"{folder} has no depth.txt. Add it, with a line 'timestamp path' per depth image.")
    listing = Listing()
    depths = _read_index(files["depth.txt"], listing.skipped)
    colors = _read_index(files["rgb.txt"], []) if "rgb.txt" in files else {}
    pose_file = files.get("groundtruth.txt", folder / "groundtruth.txt")
    trajectory = _read_trajectory(pose_file)
    calibrations = _calibrations(folder)
    color_times = _associate(sorted(depths), sorted(colors))
    for time, path in sorted(depths.items()):
        color = colors[color_times[time]] if time in color_times else None
        images = ImageFiles(path, color, depth_units_per_metre=DEPTH_UNITS_PER_METRE)
        listing.entries.append(Entry(images, *calibrations, _pose_at(time, trajectory), pose_file, time))
    return listing


def _calibrations(folder: Path) -> tuple[Calibration, Calibration]:
    if found := find_calibrations(folder):
        return found
    for name in (folder.absolute().name, folder.resolve().name):
        if match := re.search(r"(?:freiburg|(?<![a-z])fr)[-_ ]?([123])(?!\d)", name.lower()):
            calibration = Calibration(pinhole(*FREIBURG[match[1]]), folder, (640, 480))
            return calibration, calibration
    raise InputError(
        f"{folder} has no intrinsics, and its name does not say freiburg1, 2 or 3. "
        f"Add intrinsics.txt with {LAYOUT}."
    )


def _read_index(index: Path, skipped: list[BrokenFrameError]) -> dict[float, Path]:
    """The listed images that exist, by time."""
    listed = cache(contents)
    images = {}
    for stamp, *words in read_lines(index):
        name = " ".join(words).replace("\\", "/")
        path = index.parent
        for part in Path(name).parts:
            path = listed(path).get(part.lower(), path / part) if path.is_dir() else path / part
        if not name or not np.isfinite(_number(stamp)):
            skipped.append(BrokenFrameError(index, "has a line that is not 'timestamp path'"))
        elif not path.is_file():
            skipped.append(BrokenFrameError(path, "is listed but missing"))
        else:
            images[float(stamp)] = path
    return images


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def _associate(depth_times: list[float], color_times: list[float]) -> dict[float, float]:
    """Each depth time's colour time. The nearest pairs are made first, and no image is used twice."""
    after = np.searchsorted(color_times, depth_times)
    pairs = [
        (abs(depth - color), depth, color)
        for depth, index in zip(depth_times, after, strict=True)
        for color in color_times[max(index - 1, 0) : index + 1]
    ]
    chosen: dict[float, float] = {}
    taken = set()
    for apart, depth, color in sorted(pairs):
        if apart <= COLOR_WITHIN_S and depth not in chosen and color not in taken:
            chosen[depth] = color
            taken.add(color)
    return chosen


def _read_trajectory(path: Path) -> np.ndarray:
    """The valid rows `t tx ty tz qx qy qz qw`, in order of time."""
    lines = read_lines(path) if path.is_file() else []
    rows = np.array([[_number(field) for field in line] for line in lines if len(line) == 8]).reshape(-1, 8)
    rows = rows[np.isfinite(rows).all(axis=1)]
    rows = rows[np.abs(np.linalg.norm(rows[:, 4:], axis=1) - 1) < 0.05]
    return rows[np.unique(rows[:, 0], return_index=True)[1]]


def _pose_at(time: float, trajectory: np.ndarray) -> np.ndarray | None:
    if not len(trajectory):
        return None
    index = int(np.searchsorted(trajectory[:, 0], time))
    before, after = trajectory[max(index - 1, 0)], trajectory[min(index, len(trajectory) - 1)]
    gap = after[0] - before[0]
    nearest = min(abs(time - before[0]), abs(time - after[0]))
    if nearest > POSE_WITHIN_S and not 0 < gap <= LONGEST_POSE_GAP_S:
        return None
    share = (time - before[0]) / gap if gap else 0.0
    start, end = Rotation.from_quat(before[4:]), Rotation.from_quat(after[4:])
    rotation = start * (start.inv() * end) ** share
    return rigid(rotation.as_matrix(), (1 - share) * before[1:4] + share * after[1:4])
