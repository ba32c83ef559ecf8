"""Read Polycam's raw data: `keyframes/` with `images`, `cameras`, `depth` and `confidence`, named by time."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.scans.calibration import Calibration, Lens, make_calibration, parse_pinhole
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import get_numbers, index_by_number, list_folder, require_file
from reconstruct.scans.images import COLOR_TYPES, BrokenFrameError, ImageFile, make_phone_images, read_color
from reconstruct.scans.intrinsics import get_user_camera
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.pose_logs import parse_pose_matrix

POSE_KEYS = [f"t_{row}{column}" for row in range(3) for column in range(4)]
MAX_CONFIDENCE = 255.0
MIN_CORRECTED_SHARE = 0.98

SAMPLED_IMAGES = 6
MAX_BLACK_LEVEL = 12  # The brightest level out of 255 that counts as black, allowing for JPEG's ringing.
MAX_BORDER_SHARE = 0.08  # The widest black border, as a share of the image's shorter side.


def matches(folder: Path) -> bool:
    files = list_folder(folder)
    has_cameras = "cameras" in files or "corrected_cameras" in files
    return "keyframes" in files or (has_cameras and "depth" in files)


def read(folder: Path, options: ScanOptions) -> Listing:
    keyframes = list_folder(folder).get("keyframes", folder)

    def index(name: str, types: str) -> dict[int, Path]:
        return index_by_number(list_folder(list_folder(keyframes).get(name)), rf"(\d+){types}")

    # The corrected cameras have had their drift removed, and go with the corrected images.
    # They are in a world frame of their own, so a partial set cannot be filled up with raw ones.
    records, colors = index("cameras", r"\.json"), index("images", COLOR_TYPES)
    corrected, undistorted = index("corrected_cameras", r"\.json"), index("corrected_images", COLOR_TYPES)
    listing = Listing(convention=ScanConvention(axes="opengl", is_depth_unit_stated=True))
    lacks_images = 0 < len(undistorted) < MIN_CORRECTED_SHARE * len(colors)
    if len(corrected) < MIN_CORRECTED_SHARE * len(records) or lacks_images:
        if corrected:
            count = min(len(corrected), len(undistorted) or len(corrected))
            text = f"Only {count} frames are corrected, so the raw cameras and images are used."
            listing.warn("pose_source", text)
        corrected, undistorted = corrected if not records else {}, {}
    records, colors = corrected or records, undistorted or colors
    advice = 'Turn on developer mode in Polycam, and export a LiDAR capture as "raw data".'
    require_file(keyframes, "depth", advice)
    if not records:
        raise InputError(f"{keyframes} has no cameras/ with a JSON file for each frame. {advice}")
    depths, confidences = index("depth", r"\.png"), index("confidence", r"\.png")
    lens = Lens(border=_measure_black_border(list(undistorted.values())))
    for number, (stamp, path) in enumerate(sorted((records | depths).items())):
        if stamp not in depths or stamp not in records:
            listing.skip(path, "has no camera" if stamp in depths else "has no depth image")
            continue
        source = records[stamp]
        if (record := listing.read_or_skip(source)) is None:
            continue
        matrix = parse_pinhole(record, "fx", "fy", "cx", "cy")
        size = get_numbers(record, "width", "height")
        if (camera := make_calibration(matrix, source, size) or get_user_camera(options)) is None:
            listing.skip(source, "has no valid intrinsics")
            continue
        images = make_phone_images(path, colors.get(stamp), confidences.get(stamp), MAX_CONFIDENCE)
        numbers = get_numbers(record, *POSE_KEYS)
        cropped = Calibration(camera.matrix, source, camera.size, lens)
        pose = None if numbers is None else parse_pose_matrix(numbers)
        listing.entries.append(FrameEntry(images, cropped, camera, pose, source, number, stamp / 1e6))
    return listing


def _measure_black_border(paths: list[Path]) -> int:
    """Return the width in pixels of the black border that undistortion left in all the sampled images."""
    lit = []
    for path in paths[:: max(len(paths) // SAMPLED_IMAGES, 1)]:
        with suppress(BrokenFrameError):
            lit.append(read_color(ImageFile(path)).max(axis=2) > MAX_BLACK_LEVEL)
    if not lit:
        return 0
    ever_lit = np.any([image for image in lit if image.shape == lit[0].shape], axis=0)
    widest = int(MAX_BORDER_SHARE * min(ever_lit.shape))
    for border in range(widest + 1):
        inner = ever_lit[border : len(ever_lit) - border, border : ever_lit.shape[1] - border]
        if min(edge.mean() for edge in (inner[0], inner[-1], inner[:, 0], inner[:, -1])) > 0.98:
            return border and border + 2  # The next pixels are still dimmed.
    return widest
