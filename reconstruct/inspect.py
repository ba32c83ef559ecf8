"""Summarize a scan's quality and coverage from a sample of its frames, for `simbridge inspect`."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import make_pose, rotation_about_z, transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.region_of_interest import sample_region_of_interest
from reconstruct.fusion.up_direction import find_ground_plane
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.depth import estimate_depth_normals
from reconstruct.scans.formats import read_scan, skim_scan
from reconstruct.scans.images import BrokenFrameError
from reconstruct.scans.keyframes import flag_blurred, measure_frame_blur
from reconstruct.scans.options import Location, ScanKeywords
from reconstruct.scans.pyramid import make_frame_thumbnail
from reconstruct.scans.scan import Scan
from reconstruct.scans.validation import (
    check_buildable,
    describe_scan_problems,
    measure_depth_mismatch,
    measure_depth_stats,
    measure_path_extent,
    sample_indices,
)
from reconstruct.tracking.color_registration.register import register_color
from reconstruct.tracking.tracker import ensure_poses, track_scan

MAX_TRACKED_FRAMES = 100  # A longer scan without poses is subsampled to this many frames for tracking.
PREVIEW_SIDE_PX = 96
MAX_BLURRED_SHARE = 0.15
MAX_MEDIAN_BLUR_PX = 5.0

# Counter-clockwise from above. The front is where the first camera stood.
SIDES = ("front", "front right", "right", "back right", "back", "back left", "left", "front left")
MAX_SIDE_ELEVATION_RAD, MIN_TOP_ELEVATION_RAD = np.radians(75), np.radians(50)
MAX_SIDE_AZIMUTH_RAD = np.radians(30)
MIN_HORIZONTAL_GAZE = np.cos(np.radians(70))


@dataclass(frozen=True)
class ScanSummary:
    """The statistics and warnings that `simbridge inspect` prints."""

    format: str
    frames: int
    checked_frames: int  # The frames whose images were opened. A long scan is sampled.
    color_frames: int
    color_size: tuple[int, int]
    depth_size: tuple[int, int]
    median_depth_m: float
    depth_range_m: tuple[float, float]  # The 5th and 95th percentiles.
    depth_coverage: float
    blur_px: float  # The median blur, measured in images 640 pixels across.
    blurred_share: float
    poses: str  # "given", or "tracked" for a scan that has none.
    # The next fields are None if a trial on some of the frames could not track the camera.
    camera_travel_m: float | None  # The diagonal of the box around the camera's path.
    depth_mismatch: float | None  # Between neighboring frames, as a share of depth. None without overlap.
    unseen_sides: list[str] | None
    warnings: list[str]


@dataclass(frozen=True)
class ScanPreview:
    """A point cloud and camera poses, centered on the scanned area, with z up and the first view along +y."""

    points: np.ndarray  # (N, 3)
    colors: np.ndarray  # (N, 3), from 0 to 1
    cameras: np.ndarray  # (V, 4, 4)

    def list_unseen_sides(self) -> list[str]:
        x, y, z = self.cameras[:, :3, 3].T
        elevations, azimuths = np.arctan2(z, np.hypot(x, y)), np.arctan2(x, -y)
        side_azimuths = 2 * np.pi * np.arange(len(SIDES)) / len(SIDES)
        apart = azimuths[elevations < MAX_SIDE_ELEVATION_RAD, None] - side_azimuths
        sides_seen = (np.cos(apart) > np.cos(MAX_SIDE_AZIMUTH_RAD)).any(axis=0)
        seen = [*sides_seen, (elevations > MIN_TOP_ELEVATION_RAD).any()]
        return [side for side, was_seen in zip((*SIDES, "top"), seen, strict=True) if not was_seen]


class _PosedDepth(NamedTuple):
    depth: np.ndarray
    intrinsics: np.ndarray
    world_from_camera: np.ndarray


def inspect_scan(path: Location, **options: Unpack[ScanKeywords]) -> tuple[ScanSummary, ScanPreview | None]:
    """Return a scan's summary and, if it has poses, a preview. Refuse a scan that a build would refuse."""
    try:
        return _inspect(skim_scan(path, **options))
    except BrokenFrameError:
        return _inspect(read_scan(path, **options))


def _inspect(scan: Scan) -> tuple[ScanSummary, ScanPreview | None]:
    check_buildable(scan)
    stats = measure_depth_stats(scan)
    color = scan.color_frames
    rows = sample_indices(len(color))
    blurs = np.array(list(prefetch_map(lambda row: measure_frame_blur(scan, color[row]), rows)))
    blur, blurred = float(np.median(blurs)), float(flag_blurred(blurs).mean())
    if scan.has_few_views:  # One camera of a rig may be softer than the others.
        blurred = 0.0
    posed = _estimate_poses(register_color(scan, stats.median).scan, stats.median)
    poses, mismatch, preview = posed.poses, None, None
    if poses is not None:
        mismatch = measure_depth_mismatch(lambda index: _load_depth(posed, index), poses, stats.median)
        preview = _make_preview(posed, poses)
    warnings = [*posed.warnings, *describe_scan_problems(stats, poses, mismatch)]
    warnings += _list_blur_warnings(blur, blurred)
    first = scan[color[0]]
    assert first.color is not None
    summary = ScanSummary(
        format=scan.format,
        frames=len(scan),
        checked_frames=min(scan.sample or len(scan), len(scan)),
        color_frames=len(color),
        color_size=(first.color.shape[1], first.color.shape[0]),
        depth_size=(first.depth.shape[1], first.depth.shape[0]),
        median_depth_m=stats.median,
        depth_range_m=(stats.near, stats.far),
        depth_coverage=stats.coverage,
        blur_px=blur,
        blurred_share=blurred,
        poses="tracked" if scan.poses is None else "given",
        camera_travel_m=None if poses is None else measure_path_extent(poses),
        depth_mismatch=mismatch,
        unseen_sides=None if preview is None else preview.list_unseen_sides(),
        warnings=[warning.text for warning in warnings],
    )
    return summary, preview


def _list_blur_warnings(blur: float, blurred_share: float) -> list[BuildWarning]:
    advice = "Move more slowly, and add light."
    if blur > MAX_MEDIAN_BLUR_PX:
        return [BuildWarning("blur", f"The photos are blurred by {blur:.0f} pixels. {advice}")]
    if blurred_share > MAX_BLURRED_SHARE:
        return [BuildWarning("blur", f"{blurred_share:.0%} of the photos are blurred. {advice}")]
    return []


def _load_depth(scan: Scan, index: int) -> tuple[np.ndarray, np.ndarray]:
    frame = scan.load_without_color(index)
    return frame.depth, frame.depth_intrinsics


def _estimate_poses(scan: Scan, depth: float) -> Scan:
    """Return the scan with poses, tracking the camera if it has none. A long scan is subsampled first."""
    step = -(-len(scan) // MAX_TRACKED_FRAMES)
    if step == 1 or scan.poses is not None:
        return ensure_poses(scan, depth)
    trial = f"A trial with one frame in {step}"
    advice = "A build uses every frame, and may do better."
    try:
        result = track_scan(scan[::step], depth)
    except BrokenFrameError:
        raise
    except InputError:
        return scan.with_warnings(
            BuildWarning("tracking_lost", f"{trial} could not track the camera. {advice}")
        )
    if (lost := len(scan[::step]) - len(result)) == 0:
        return result
    warning = BuildWarning("tracking_lost", f"{trial} lost the track in {lost} of them. {advice}")
    return replace(result, warnings=[*scan.warnings, warning])


def _make_preview(scan: Scan, poses: np.ndarray) -> ScanPreview | None:
    poses = make_pose(None, -poses[0, :3, 3]) @ poses
    colored = scan.color_frames or list(range(len(scan)))
    indices = [colored[row] for row in sample_indices(len(colored))]
    views, parts = [], []
    thumbnails = prefetch_map(lambda index: make_frame_thumbnail(scan[index], PREVIEW_SIDE_PX), indices)
    for pose, thumbnail in zip(poses[indices], thumbnails, strict=True):
        depth, intrinsics = thumbnail.depth, thumbnail.intrinsics
        known = depth > 0
        views.append(_PosedDepth(depth, intrinsics, pose))
        points = transform_points(pose, make_pixel_rays(intrinsics, depth.shape)[known] * depth[known, None])
        normals = estimate_depth_normals(depth, intrinsics)[known] @ pose[:3, :3].T
        parts.append((points, normals, thumbnail.rgba[known, :3] / 255))
    points, normals, colors = (np.concatenate(part) for part in zip(*parts, strict=True))
    if not len(points):
        return None
    region = sample_region_of_interest(points, normals, np.ones(len(points)), views)
    level = find_ground_plane(region).scene_from_scan
    # If the camera looks straight down, the person holding it is toward the bottom of the image.
    _, down, forward, _ = (level @ poses[0])[:2].T
    x, y = -forward if np.linalg.norm(forward) > MIN_HORIZONTAL_GAZE else down
    frame = make_pose(rotation_about_z(-np.arctan2(x, -y))) @ level
    return ScanPreview(transform_points(frame, points), colors, frame @ poses)
