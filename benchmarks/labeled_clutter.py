"""Score instance segmentation on real, labeled frames of clutter, using the ids that the scene renders."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from string import digits

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

from benchmarks.product import RefusalError, run_simbridge
from benchmarks.records import update_record
from benchmarks.timing import Rows
from reconstruct.scans.formats import read_scan
from simbridge.scene import load_scene

LABEL_SUFFIX = ".label.png"
NO_DEPTH_LABEL, TABLE_LABEL = 0, 1  # Greater labels are objects.
MIN_OBJECT_F = 0.75


@dataclass(frozen=True)
class OverlapScore:
    """How well the found objects of one frame overlap the true ones."""

    overlap_f: float
    object_f: list[float]  # One for each true object; 0 if it has no match.
    found_objects: int


def clutter(data: Path, out: Path) -> Rows:
    """Build and score each labeled frame. Frames whose names differ only in their number form one set.

    A frame that the build refuses scores 0. Scenes that an earlier run left in `out` are used again.
    """
    yield ["Frames", "Overlap F", f"Objects with F of {MIN_OBJECT_F}", "Objects built", "Note"]
    sets: dict[str, list[OverlapScore]] = defaultdict(list)
    frames = {}
    for path in sorted((data / "clutter").glob(f"*{LABEL_SUFFIX}")):
        name = path.name.removesuffix(LABEL_SUFFIX)
        labels = np.array(Image.open(path))
        scan, scene = path.with_name(name), out / "clutter" / name
        try:
            run_simbridge("build", scan, "-o", scene)
        except RefusalError as refusal:
            ids, note = np.zeros_like(labels), f"Refused: {refusal}"
        else:
            ids, note = render_ids(scan, scene), ""
        score = score_overlap(ids, labels)
        sets[name.rstrip(digits + "-_")].append(score)
        frames[name] = asdict(score)
        update_record(out / "clutter.json", frames=frames)
        yield [name, *_summarize([score]), note]
    for prefix, scores in sets.items():
        yield [f"{prefix}*", *_summarize(scores), f"Frames scored: {len(scores)}"]


def render_ids(scan: Path, folder: Path) -> np.ndarray:
    """Render the object ids of the scene in `folder` from the camera of a one-frame scan."""
    frame, scene = read_scan(scan)[0], load_scene(folder)
    scan_from_camera = np.eye(4) if frame.world_from_camera is None else frame.world_from_camera
    scene_from_camera = np.array(scene.manifest.scene_from_scan) @ scan_from_camera
    height, width = frame.depth.shape
    return scene.render(frame.depth_intrinsics, scene_from_camera, width, height).ids


def score_overlap(ids: np.ndarray, labels: np.ndarray) -> OverlapScore:
    """Match found and true objects one to one for the largest sum of F, on the pixels that have depth.

    Args:
        ids: (H, W) found objects, with 0 for the background.
        labels: (H, W) truth: 0 where there is no depth, 1 for the table, and 2 and up for objects.

    Returns:
        The overlap F, which is twice the matched pixels over all found and all true object pixels, and
        each true object's own F = 2 |A and B| / (|A| + |B|).
    """
    has_depth = labels != NO_DEPTH_LABEL
    ids, labels = ids[has_depth], labels[has_depth]
    true_masks = labels == np.unique(labels[labels > TABLE_LABEL])[:, None]
    found_masks = ids == np.unique(ids[ids > 0])[:, None]
    shared = true_masks.astype(float) @ found_masks.T
    pair_f = 2 * shared / np.add.outer(true_masks.sum(axis=1), found_masks.sum(axis=1))
    rows, columns = linear_sum_assignment(pair_f, maximize=True)
    object_f = np.zeros(len(true_masks))
    object_f[rows] = pair_f[rows, columns]
    object_pixels = true_masks.sum() + found_masks.sum()
    overlap_f = 2 * shared[rows, columns].sum() / object_pixels if object_pixels else 1.0
    return OverlapScore(float(overlap_f), object_f.tolist(), len(found_masks))


def _summarize(scores: list[OverlapScore]) -> list[str]:
    """Format the mean overlap F of the frames and their total object counts."""
    is_right = [each >= MIN_OBJECT_F for score in scores for each in score.object_f]
    return [
        f"{np.mean([score.overlap_f for score in scores]):.3f}",
        f"{sum(is_right)} of {len(is_right)} ({sum(is_right) / max(len(is_right), 1):.0%})",
        str(sum(score.found_objects for score in scores)),
    ]
