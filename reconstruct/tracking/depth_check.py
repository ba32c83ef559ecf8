"""Judge poses by depth alone, so that a refinement which followed faulty color can be rejected."""

from collections.abc import Sequence

import numpy as np

from reconstruct.scans.pyramid import PyramidLevel, measure_depth_disagreement
from reconstruct.scans.thumbnails import Thumbnail
from reconstruct.scans.validation import sample_indices

CHECK_SIDE_PX, CHECK_POINTS = 160, 2000
MAX_CHECKED_VIEWS = 24
# Each source is compared with the views nearest to these gaps, as `view_gaps` measures them. Bent poses keep
# neighbors in agreement, and show only across the wider ones.
CHECK_VIEW_DISTANCES = (0.1, 0.3, 0.6, 1.0)


def make_depth_level(glance: Thumbnail) -> PyramidLevel:
    """Return a small copy of a frame's depth. Its color is dropped, so that it cannot guide the sampling."""
    small = glance.downsample(CHECK_SIDE_PX)
    return PyramidLevel(Thumbnail(small.depth, np.zeros_like(small.rgba), small.intrinsics), CHECK_POINTS)


def is_depth_worse(before: Sequence[float], after: Sequence[float]) -> bool:
    """Compare the pairs' depth disagreements under two sets of poses. NaN is a pair without overlap."""
    judged = np.isfinite(before)
    return bool(np.nan_to_num(after, nan=1.0)[judged].sum() > np.asarray(before)[judged].sum())


class DepthCheck:
    """A sample of pairs of views, near and far apart. `gaps` are the (N, N) gaps between the views."""

    def __init__(self, glances: Sequence[Thumbnail], gaps: np.ndarray) -> None:
        pairs = set()
        for source in sample_indices(len(glances), MAX_CHECKED_VIEWS):
            others = np.flatnonzero(np.arange(len(glances)) != source)
            for gap in CHECK_VIEW_DISTANCES if len(others) else ():
                target = int(others[np.abs(gaps[source, others] - gap).argmin()])
                pairs.add((min(source, target), max(source, target)))
        self._pairs = sorted(pairs)
        self._surfaces = {number: make_depth_level(glances[number]) for number in set().union(*pairs)}

    def measure(self, poses: np.ndarray) -> list[float]:
        """Return each pair's depth disagreement under the views' (N, 4, 4) poses."""
        return [
            measure_depth_disagreement(
                self._surfaces[a], self._surfaces[b], np.linalg.solve(poses[b], poses[a])
            )
            for a, b in self._pairs
        ]
