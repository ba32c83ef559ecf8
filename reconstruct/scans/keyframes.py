"""Choose the frames that a build holds in memory: sharp ones, from all over the camera's path."""

from dataclasses import dataclass

import cv2
import numpy as np

from reconstruct.runtime.progress import track
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.images import read_color
from reconstruct.scans.scan import Scan

BLUR_SIDE_PX = 640  # Blur is in pixels of an image with this longest side.
FINE_SIGMA_PX, COARSE_SIGMA_PX = 1.0, 3.0  # Two smoothings, in pixels. The first takes out noise.
EDGE_PIXEL_SHARE = 0.02  # The share of pixels, in each direction, that are taken as edges.
MIN_EDGE_GRADIENT = 1.5  # In levels of 255 a pixel. Below this a direction has no edges.
MAX_MEASURED_BLUR_PX = 10.0
# A photo is blurred if it passes this many pixels, and this many times the scan's median.
MAX_SHARP_BLUR_PX, MAX_BLUR_TO_MEDIAN_RATIO = 1.6, 2.3


def measure_blur(color: np.ndarray) -> float:
    """The width of its sharpest edges, as a Gaussian's deviation, in the direction where that is largest.

    Smoothing flattens a sharp edge more than a blurred one, whatever its contrast.
    """
    grey, scale = cv2.cvtColor(color, cv2.COLOR_RGB2GRAY), BLUR_SIDE_PX / max(color.shape)
    if scale < 1:
        size = [max(round(side * scale), 1) for side in grey.shape[::-1]]
        grey = cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
    slopes = []
    for sigma in (FINE_SIGMA_PX, COARSE_SIGMA_PX):
        smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), sigma)
        slopes.append(
            [cv2.Sobel(smooth, -1, *order, scale=1 / 8)[::2, ::2].ravel() for order in ((1, 0), (0, 1))]
        )
    (across, down), (coarse_across, coarse_down), widths = slopes[0], slopes[1], [0.0]
    for angle in np.arange(4) * np.pi / 4:
        x, y = np.float32(np.cos(angle)), np.float32(np.sin(angle))
        fine = np.abs(x * across + y * down)
        fine *= fine**2 > 0.8 * (across**2 + down**2)  # A streak along an edge leaves it sharp.
        edges = np.argpartition(fine, -(count := max(int(EDGE_PIXEL_SHARE * len(fine)), 1)))[-count:]
        edges = edges[fine[edges] > MIN_EDGE_GRADIENT]
        ratios = fine[edges] / (np.abs(x * coarse_across[edges] + y * coarse_down[edges]) + 1e-6)
        ratios = ratios[ratios > 1]  # The rest lie beside an edge, and not on it.
        if len(ratios) > count / 4:
            squared = np.quantile(ratios, 0.7) ** 2
            widths.append(
                np.sqrt(
                    np.clip(
                        (COARSE_SIGMA_PX**2 - squared * FINE_SIGMA_PX**2) / (squared - 1),
                        0,
                        MAX_MEASURED_BLUR_PX**2,
                    )
                )
            )
    return float(max(widths))


def flag_blurred(blurs: np.ndarray) -> np.ndarray:
    return (
        blurs > max(MAX_SHARP_BLUR_PX, MAX_BLUR_TO_MEDIAN_RATIO * float(np.median(blurs)))
        if len(blurs)
        else blurs > 0
    )


# These bound a build's memory, however long the scan is.
MAX_COLOR_FRAMES = 120
MAX_DEPTH_FRAMES = 40
MAX_HELD_OUT_FRAMES = 24

CANDIDATES_PER_KEYFRAME = 3  # For each place on the path, the sharpest of this many frames is taken.
# In radians, or shares of the typical depth.
MAX_SUBSTITUTE_DISTANCE = 0.4  # A blurred photo is kept unless a sharp one was taken this near.
MIN_VIEW_DISTANCE = 0.005  # A camera that rests would otherwise outweigh every other view.


@dataclass(frozen=True)
class FrameSelection:
    """Frames by their indices."""

    training: list[int]
    blurred: list[int]  # Those of them whose depth alone is used.
    held_out: list[int]
    streamed: list[int]  # Fused one at a time, and not kept.


def select_keyframes(scan: Scan, poses: np.ndarray, typical_depth: float) -> FrameSelection:
    places = np.hstack([poses[:, :3, 3] / typical_depth, poses[:, :3, 2]])
    usable = sorted(set(range(len(scan))) - set(scan.held_out))
    with_color = sorted(set(scan.color_frames) & set(usable))
    groups = _group_candidates(
        _sample_farthest_views(with_color, places, MAX_COLOR_FRAMES), with_color, places
    )
    tried = sorted(index for group in groups for index in group)
    measured = track(
        prefetch_map(lambda index: measure_frame_blur(scan, index), tried), "Choosing frames", len(tried)
    )
    blurs = dict(zip(tried, measured, strict=True))
    photos = np.array([min(group, key=blurs.__getitem__) for group in groups], int)
    poor = flag_blurred(np.array([blurs[index] for index in photos]))
    if scan.has_few_views:  # One camera of a rig may be softer than the others, and is still needed.
        poor[:] = False
    gaps = np.linalg.norm(places[photos[poor], None] - places[photos[~poor]], axis=2)
    blurred = photos[poor][gaps.min(axis=1, initial=np.inf) < MAX_SUBSTITUTE_DISTANCE].tolist()
    training = photos.tolist() + _sample_farthest_views(
        sorted(set(usable) - set(with_color)), places, MAX_DEPTH_FRAMES
    )
    streamed = _drop_stationary(sorted(set(usable) - set(training)), places)
    return FrameSelection(
        sorted(training),
        blurred,
        _sample_farthest_views(scan.held_out, places, MAX_HELD_OUT_FRAMES),
        streamed,
    )


def measure_frame_blur(scan: Scan, index: int) -> float:
    source = scan.stored[index].images.color
    assert source is not None
    return measure_blur(read_color(source))


def _sample_farthest_views(indices: list[int], places: np.ndarray, most: int) -> list[int]:
    """At most `most` of the frames, in order, each chosen as far as can be from those chosen before it."""
    if len(indices) <= most:
        return indices
    own, distances, chosen = places[indices], np.full(len(indices), np.inf), list[int]()
    while len(chosen) < most:
        farthest = int(distances.argmax())
        chosen.append(indices[farthest])
        distances = np.minimum(distances, np.linalg.norm(own - own[farthest], axis=1))
        distances[farthest] = -1
    return sorted(chosen)


def _drop_stationary(indices: list[int], places: np.ndarray) -> list[int]:
    kept = indices[:1]
    for index in indices[1:]:
        if np.linalg.norm(places[index] - places[kept[-1]]) > MIN_VIEW_DISTANCE:
            kept.append(index)
    return kept


def _group_candidates(centres: list[int], indices: list[int], places: np.ndarray) -> list[list[int]]:
    """For each centre, itself and some frames that are nearer to it than to any other."""
    groups = {centre: [centre] for centre in centres}
    own = places[centres]
    for index in sorted(set(indices) - set(centres)):
        groups[centres[int(np.linalg.norm(own - places[index], axis=1).argmin())]].append(index)
    # Blur lasts several frames, so rivals are taken from all over the nearer half of a group.
    for centre, group in groups.items():
        group.sort(key=lambda index: float(np.linalg.norm(places[index] - places[centre])))
        del group[max(len(group) // 2, CANDIDATES_PER_KEYFRAME) :]
    return [group[:: -(-len(group) // CANDIDATES_PER_KEYFRAME)] for group in groups.values()]
