"""Select the keyframes that a build holds in memory: sharp frames, spread over the camera's path."""

from dataclasses import dataclass

import cv2
import numpy as np

from reconstruct.runtime.progress import track
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.images import read_color
from reconstruct.scans.scan import Scan

BLUR_SIDE_PX = 640  # Blur is measured in an image with this longest side.
FINE_SIGMA_PX, COARSE_SIGMA_PX = 1.0, 3.0  # Two Gaussian filters. The fine one removes noise.
EDGE_PIXEL_SHARE = 0.02  # The share of pixels, in each direction, that are taken as edges.
MIN_EDGE_GRADIENT = 1.5  # In gray levels per pixel. Weaker gradients are not edges.
MAX_MEASURED_BLUR_PX = 10.0
# A photo counts as blurred if it exceeds both of these limits.
MAX_SHARP_BLUR_PX, MAX_BLUR_TO_MEDIAN_RATIO = 1.6, 2.3

# These limits bound a build's memory, however long the scan is.
MAX_COLOR_FRAMES = 120
MAX_DEPTH_FRAMES = 40
MAX_HELD_OUT_FRAMES = 24

CANDIDATES_PER_KEYFRAME = 3  # Each keyframe is the sharpest of this many nearby frames.
# Distances between views combine radians with translation divided by the typical depth.
MAX_SUBSTITUTE_DISTANCE = 0.4  # A blurred photo is used unless a sharp one was taken this close to it.
MIN_VIEW_DISTANCE = 0.005  # Closer views are dropped, or a camera at rest would outweigh all others.


@dataclass(frozen=True)
class FrameSelection:
    """The role of each frame in a build, as lists of frame indices."""

    training: list[int]
    blurred: list[int]  # Training frames that contribute only their depth.
    held_out: list[int]
    streamed: list[int]  # Frames that are fused one at a time and not kept in memory.


def select_keyframes(scan: Scan, poses: np.ndarray, typical_depth: float) -> FrameSelection:
    """Choose views by farthest point sampling, and take the sharpest photo near each one."""
    views = np.hstack([poses[:, :3, 3] / typical_depth, poses[:, :3, 2]])
    usable = sorted(set(range(len(scan))) - set(scan.held_out))
    with_color = sorted(set(scan.color_frames) & set(usable))
    groups = _group_candidates(_sample_farthest_views(with_color, views, MAX_COLOR_FRAMES), with_color, views)
    candidates = sorted(index for group in groups for index in group)
    measured = prefetch_map(lambda index: measure_frame_blur(scan, index), candidates)
    blurs = dict(zip(candidates, track(measured, "Choosing frames", len(candidates)), strict=True))
    photos = np.array([min(group, key=blurs.__getitem__) for group in groups], int)
    is_blurred = flag_blurred(np.array([blurs[index] for index in photos]))
    if scan.has_few_views:  # One camera of a rig may be softer than the others, and is still needed.
        is_blurred[:] = False
    gaps = np.linalg.norm(views[photos[is_blurred], None] - views[photos[~is_blurred]], axis=2)
    blurred = photos[is_blurred][gaps.min(axis=1, initial=np.inf) < MAX_SUBSTITUTE_DISTANCE].tolist()
    depth_only = sorted(set(usable) - set(with_color))
    training = photos.tolist() + _sample_farthest_views(depth_only, views, MAX_DEPTH_FRAMES)
    streamed = _drop_stationary(sorted(set(usable) - set(training)), views)
    held_out = _sample_farthest_views(scan.held_out, views, MAX_HELD_OUT_FRAMES)
    return FrameSelection(sorted(training), blurred, held_out, streamed)


def measure_blur(color: np.ndarray) -> float:
    """Estimate a photo's blur as a Gaussian sigma in pixels, in the most blurred of four directions.

    The estimate uses the ratio of gradients after two Gaussian filters: smoothing flattens a sharp edge more
    than a blurred one, whatever its contrast.
    """
    gray = cv2.cvtColor(color, cv2.COLOR_RGB2GRAY)
    scale = BLUR_SIDE_PX / max(color.shape)
    if scale < 1:
        size = [max(round(side * scale), 1) for side in gray.shape[::-1]]
        gray = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
    gradients = []
    for sigma in (FINE_SIGMA_PX, COARSE_SIGMA_PX):
        smooth = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), sigma)
        gradients.append(
            [cv2.Sobel(smooth, -1, *order, scale=1 / 8)[::2, ::2].ravel() for order in ((1, 0), (0, 1))]
        )
    (across, down), (coarse_across, coarse_down) = gradients
    widths = [0.0]
    for angle in np.arange(4) * np.pi / 4:
        x, y = np.float32(np.cos(angle)), np.float32(np.sin(angle))
        fine = np.abs(x * across + y * down)
        fine *= fine**2 > 0.8 * (across**2 + down**2)  # Motion along an edge leaves it sharp.
        count = max(int(EDGE_PIXEL_SHARE * len(fine)), 1)
        edges = np.argpartition(fine, -count)[-count:]
        edges = edges[fine[edges] > MIN_EDGE_GRADIENT]
        ratios = fine[edges] / (np.abs(x * coarse_across[edges] + y * coarse_down[edges]) + 1e-6)
        ratios = ratios[ratios > 1]  # The rest lie beside an edge, and not on it.
        if len(ratios) > count / 4:
            squared = np.quantile(ratios, 0.7) ** 2
            variance = (COARSE_SIGMA_PX**2 - squared * FINE_SIGMA_PX**2) / (squared - 1)
            widths.append(np.sqrt(np.clip(variance, 0, MAX_MEASURED_BLUR_PX**2)))
    return float(max(widths))


def flag_blurred(blurs: np.ndarray) -> np.ndarray:
    median = float(np.median(blurs)) if len(blurs) else 0.0
    return blurs > max(MAX_SHARP_BLUR_PX, MAX_BLUR_TO_MEDIAN_RATIO * median)


def measure_frame_blur(scan: Scan, index: int) -> float:
    source = scan.stored[index].images.color
    assert source is not None
    return measure_blur(read_color(source))


def _sample_farthest_views(indices: list[int], views: np.ndarray, limit: int) -> list[int]:
    """Return at most `limit` of the frames, in order, chosen by farthest point sampling of their views."""
    if len(indices) <= limit:
        return indices
    candidates, distances, chosen = views[indices], np.full(len(indices), np.inf), list[int]()
    while len(chosen) < limit:
        farthest = int(distances.argmax())
        chosen.append(indices[farthest])
        distances = np.minimum(distances, np.linalg.norm(candidates - candidates[farthest], axis=1))
        distances[farthest] = -1
    return sorted(chosen)


def _drop_stationary(indices: list[int], views: np.ndarray) -> list[int]:
    moving = indices[:1]
    for index in indices[1:]:
        if np.linalg.norm(views[index] - views[moving[-1]]) > MIN_VIEW_DISTANCE:
            moving.append(index)
    return moving


def _group_candidates(centers: list[int], indices: list[int], views: np.ndarray) -> list[list[int]]:
    """Return, for each frame in `centers`, a group of a few nearby frames from which to pick a keyframe."""
    groups = {center: [center] for center in centers}
    center_views = views[centers]
    for index in sorted(set(indices) - set(centers)):
        groups[centers[int(np.linalg.norm(center_views - views[index], axis=1).argmin())]].append(index)
    # Blur lasts several frames, so candidates are spread over the nearer half of each group.
    for center, group in groups.items():
        group.sort(key=lambda index: float(np.linalg.norm(views[index] - views[center])))
        del group[max(len(group) // 2, CANDIDATES_PER_KEYFRAME) :]
    return [group[:: -(-len(group) // CANDIDATES_PER_KEYFRAME)] for group in groups.values()]
