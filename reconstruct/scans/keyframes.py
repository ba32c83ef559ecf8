"""Choose the frames that a build works from, and hold them in memory at a working size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from cuda_kernels.tsdf import DepthView
from reconstruct.pinholes import rescaled
from reconstruct.progress import track
from reconstruct.scans import depth as depths
from reconstruct.scans.scan import Frame, Scan

# Counted among the frames with colour.
HELD_OUT = slice(4, None, 8)
HELD_OUT_WIDTH = 640

# These bound a build's memory and time, however long the scan is.
MOST_COLOR_FRAMES = 120
MOST_DEPTH_FRAMES = 40
MOST_HELD_OUT = 24
LONGEST_DEPTH_SIDE = 848


@dataclass(frozen=True)
class Keyframes:
    training: list[DepthView]  # Some may lack colour.
    held_out: list[DepthView]  # Prepared like those for training, to join them later.
    references: list[DepthView]  # The held-out frames as measured, with depth on the colour's pixels.


def load_keyframes(scan: Scan, poses: np.ndarray, typical_depth: float, longest_side: int) -> Keyframes:
    held_out = scan.color_frames[HELD_OUT]
    with_color = sorted(set(scan.color_frames) - set(held_out))
    without_color = sorted(set(range(len(scan))) - set(scan.color_frames))
    training = _spread(with_color, poses, typical_depth, MOST_COLOR_FRAMES)
    training += _spread(without_color, poses, typical_depth, MOST_DEPTH_FRAMES)
    held_out = _spread(held_out, poses, typical_depth, MOST_HELD_OUT)
    keyframes = Keyframes([], [], [])
    for index in track(sorted(training + held_out), "Reading frames"):
        frame = scan[index]
        view = _prepared(frame, poses[index], typical_depth, longest_side)
        if index in held_out:
            keyframes.held_out.append(view)
            keyframes.references.append(_reference(frame, poses[index]))
        else:
            keyframes.training.append(view)
    return keyframes


def moved(views: Sequence[DepthView], new_from_old: np.ndarray) -> list[DepthView]:
    return [replace(view, world_from_camera=new_from_old @ view.world_from_camera) for view in views]


def color_of(view: DepthView) -> tuple[np.ndarray, np.ndarray]:
    """The colour image of a view that has one, and its intrinsics."""
    assert view.color is not None
    return view.color, view.intrinsics if view.color_intrinsics is None else view.color_intrinsics


def resized(color: np.ndarray, intrinsics: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    shape, new_intrinsics = _scaled(color.shape, intrinsics, scale)
    method = Image.Resampling.BOX if scale < 1 else Image.Resampling.BILINEAR
    return np.array(Image.fromarray(color).resize(shape[::-1], method)), new_intrinsics


def _scaled(
    shape: tuple[int, ...], intrinsics: np.ndarray, scale: float
) -> tuple[tuple[int, int], np.ndarray]:
    height, width = (max(round(side * scale), 1) for side in shape[:2])
    return (height, width), rescaled(intrinsics, width / shape[1], height / shape[0])


def _spread(indices: list[int], poses: np.ndarray, typical_depth: float, most: int) -> list[int]:
    """At most `most` of the frames, each as far as can be from those before it in place and direction."""
    if len(indices) <= most:
        return indices
    places = np.hstack([poses[indices, :3, 3] / typical_depth, poses[indices, :3, 2]])
    distances, chosen = np.full(len(indices), np.inf), []
    for _ in range(most):
        farthest = int(distances.argmax())
        chosen.append(indices[farthest])
        distances = np.minimum(distances, np.linalg.norm(places - places[farthest], axis=1))
        distances[farthest] = -1
    return chosen


def _prepared(frame: Frame, pose: np.ndarray, typical_depth: float, longest_side: int) -> DepthView:
    scale = min(LONGEST_DEPTH_SIDE / max(frame.depth.shape), 1.0)
    shape, intrinsics = _scaled(frame.depth.shape, frame.depth_intrinsics, scale)
    depth = depths.cleaned(
        depths.resampled(frame.depth, frame.depth_intrinsics, intrinsics, shape), intrinsics
    )
    weights = depths.trust(depth, intrinsics, typical_depth)
    if frame.confidence is not None:
        # A phone marks dark and distant surfaces as doubtful, yet they may be all that it has of the table.
        weights *= np.maximum(
            depths.resampled(frame.confidence, frame.depth_intrinsics, intrinsics, shape), 0.1
        )
    if frame.color is None:
        return DepthView(depth, intrinsics, pose, weights)
    color = resized(frame.color, frame.color_intrinsics, min(longest_side / max(frame.color.shape), 1.0))
    return DepthView(depth, intrinsics, pose, weights, *color)


def _reference(frame: Frame, pose: np.ndarray) -> DepthView:
    assert frame.color is not None
    color, intrinsics = resized(frame.color, frame.color_intrinsics, HELD_OUT_WIDTH / frame.color.shape[1])
    depth = depths.resampled(frame.depth, frame.depth_intrinsics, intrinsics, color.shape)
    return DepthView(depth, intrinsics, pose, depth > 0, color)
