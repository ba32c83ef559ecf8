"""What `simbridge inspect` says of a scan, from a sample of its frames."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import rays
from reconstruct.core.transforms import about_z, rigid, transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.region_of_interest import sample_region_of_interest
from reconstruct.fusion.up_direction import find_ground
from reconstruct.runtime.prefetch import ahead
from reconstruct.scans.blur import are_blurred
from reconstruct.scans.depth import normals
from reconstruct.scans.formats import read_scan, skim_scan
from reconstruct.scans.images import BrokenFrameError
from reconstruct.scans.keyframes import blur_in
from reconstruct.scans.options import Location, ScanKeywords
from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import glance_at
from reconstruct.scans.validation import (
    check_buildable,
    depth_figures,
    depth_mismatch,
    doubts,
    sampled,
    travel,
)
from reconstruct.tracking.registration.register import register_color
from reconstruct.tracking.tracker import tracked, with_poses

TRACKED_FRAMES = 100  # Of a scan without poses. A longer one is thinned to this.
SKETCH_SIDE = 96
MOST_BLURRED, MOST_BLUR = 0.15, 5.0  # A share of the photos; and their median, in pixels.

# Counter-clockwise from above. The front is where the first camera stood.
SIDES = ("front", "front right", "right", "back right", "back", "back left", "left", "front left")
SIDE_SEEN_BELOW, TOP_SEEN_ABOVE = np.radians(75), np.radians(50)  # Elevations of the camera.
SIDE_SEEN_WITHIN = np.radians(30)
STEEP = np.cos(np.radians(70))


@dataclass(frozen=True)
class Summary:
    format: str
    frames: int
    checked_frames: int  # Those whose images were opened. A long scan is sampled.
    color_frames: int
    color_size: tuple[int, int]
    depth_size: tuple[int, int]
    median_depth_m: float
    depth_range_m: tuple[float, float]  # The 5th and 95th percentiles.
    depth_coverage: float
    blur_px: float  # The median, at 640 pixels across.
    blurred_share: float
    poses: str  # "given", or "tracked" for a scan that has none.
    # These are None where a trial on some of the frames could not track the camera.
    camera_travel_m: float | None  # The diagonal of the box around the camera's path.
    depth_mismatch: float | None  # Between neighbouring frames, as a share of depth. None without overlap.
    unseen_sides: list[str] | None
    warnings: list[str]


@dataclass(frozen=True)
class Sketch:
    """With z up from the support, the origin at what was looked at, and the first camera facing +y."""

    points: np.ndarray  # (N, 3)
    colors: np.ndarray  # (N, 3), from 0 to 1
    cameras: np.ndarray  # (V, 4, 4)

    def unseen_sides(self) -> list[str]:
        x, y, z = self.cameras[:, :3, 3].T
        elevations, azimuths = np.arctan2(z, np.hypot(x, y)), np.arctan2(x, -y)
        apart = azimuths[elevations < SIDE_SEEN_BELOW, None] - 2 * np.pi * np.arange(len(SIDES)) / len(SIDES)
        seen = [*(np.cos(apart) > np.cos(SIDE_SEEN_WITHIN)).any(axis=0), (elevations > TOP_SEEN_ABOVE).any()]
        return [side for side, was_seen in zip((*SIDES, "top"), seen, strict=True) if not was_seen]


class _View(NamedTuple):
    depth: np.ndarray
    intrinsics: np.ndarray
    world_from_camera: np.ndarray


def inspect_scan(path: Location, **options: Unpack[ScanKeywords]) -> tuple[Summary, Sketch | None]:
    """Refuses what a build would."""
    try:
        return _inspect(skim_scan(path, **options))
    except BrokenFrameError:
        return _inspect(read_scan(path, **options))


def _inspect(scan: Scan) -> tuple[Summary, Sketch | None]:
    check_buildable(scan)
    figures, color = depth_figures(scan), scan.color_frames
    blurs = np.array(list(ahead(lambda row: blur_in(scan, color[row]), sampled(len(color)))))
    blur, blurred = float(np.median(blurs)), float(are_blurred(blurs).mean())
    if scan.has_few_views:  # One camera of a rig may be softer than the others.
        blurred = 0.0
    posed = _posed(register_color(scan, figures.median).scan, figures.median)
    poses, mismatch, sketch = posed.poses, None, None
    if poses is not None:
        mismatch = depth_mismatch(lambda index: _depth_of(posed, index), poses, figures.median)
        sketch = _sketch(posed, poses)
    warnings = posed.warnings + doubts(figures, poses, mismatch) + _blur_warnings(blur, blurred)
    first = scan[color[0]]
    assert first.color is not None
    summary = Summary(
        format=scan.format,
        frames=len(scan),
        checked_frames=min(scan.sample or len(scan), len(scan)),
        color_frames=len(color),
        color_size=(first.color.shape[1], first.color.shape[0]),
        depth_size=(first.depth.shape[1], first.depth.shape[0]),
        median_depth_m=figures.median,
        depth_range_m=(figures.near, figures.far),
        depth_coverage=figures.coverage,
        blur_px=blur,
        blurred_share=blurred,
        poses="tracked" if scan.poses is None else "given",
        camera_travel_m=None if poses is None else travel(poses),
        depth_mismatch=mismatch,
        unseen_sides=None if sketch is None else sketch.unseen_sides(),
        warnings=[warning.text for warning in warnings],
    )
    return summary, sketch


def _blur_warnings(blur: float, blurred_share: float) -> list[BuildWarning]:
    advice = "Move more slowly, and add light."
    if blur > MOST_BLUR:
        return [BuildWarning("blur", f"The photos are blurred by {blur:.0f} pixels. {advice}")]
    return (
        [BuildWarning("blur", f"{blurred_share:.0%} of the photos are blurred. {advice}")]
        if blurred_share > MOST_BLURRED
        else []
    )


def _depth_of(scan: Scan, index: int) -> tuple[np.ndarray, np.ndarray]:
    frame = scan.load_without_color(index)
    return frame.depth, frame.depth_intrinsics


def _posed(scan: Scan, depth: float) -> Scan:
    """A long scan without poses gets only a trial, which may fail where a build would not."""
    step = -(-len(scan) // TRACKED_FRAMES)
    if step == 1 or scan.poses is not None:
        return with_poses(scan, depth)
    trial = f"A trial with one frame in {step}"
    try:
        result = tracked(scan[::step], depth)
    except BrokenFrameError:
        raise
    except InputError:
        return scan.with_warnings(
            BuildWarning(
                "tracking_lost",
                f"{trial} could not track the camera. A build uses every frame, and may do better.",
            )
        )
    if (lost := len(scan[::step]) - len(result)) == 0:
        return result
    warning = BuildWarning(
        "tracking_lost",
        f"{trial} lost the track in {lost} of them. A build uses every frame, and may do better.",
    )
    return replace(result, warnings=[*scan.warnings, warning])


def _sketch(scan: Scan, poses: np.ndarray) -> Sketch | None:
    poses = rigid(None, -poses[0, :3, 3]) @ poses
    colored = scan.color_frames or list(range(len(scan)))
    indices = [colored[row] for row in sampled(len(colored))]
    views, parts = [], []
    for index, glance in zip(
        indices, ahead(lambda index: glance_at(scan[index], SKETCH_SIDE), indices), strict=True
    ):
        depth, intrinsics, pose, known = glance.depth, glance.intrinsics, poses[index], glance.depth > 0
        views.append(_View(depth, intrinsics, pose))
        points = transform_points(pose, rays(intrinsics, depth.shape)[known] * depth[known, None])
        parts.append(
            (points, normals(depth, intrinsics)[known] @ pose[:3, :3].T, glance.rgba[known, :3] / 255)
        )
    points, facings, colors = (np.concatenate(part) for part in zip(*parts, strict=True))
    if not len(points):
        return None
    level = find_ground(
        sample_region_of_interest(points, facings, np.ones(len(points)), views)
    ).scene_from_scan
    # A camera that looks straight down has its holder towards the bottom of its picture.
    _, down, ahead_of, _ = (level @ poses[0])[:2].T
    x, y = -ahead_of if np.linalg.norm(ahead_of) > STEEP else down
    frame = rigid(about_z(-np.arctan2(x, -y))) @ level
    return Sketch(transform_points(frame, points), colors, frame @ poses)
