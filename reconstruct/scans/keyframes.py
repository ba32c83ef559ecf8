"""Choose the frames that a build holds in memory: sharp ones, from all over the camera's path."""

from dataclasses import dataclass

import numpy as np

from reconstruct.runtime.prefetch import prefetch_map
from reconstruct.runtime.progress import track
from reconstruct.scans.blur import flag_blurred, measure_blur
from reconstruct.scans.images import read_color
from reconstruct.scans.scan import Scan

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
