"""Judge poses by depth alone, so that a refinement which followed faulty color can be rejected."""

from collections.abc import Sequence

import numpy as np

from reconstruct.scans.pyramid import Layer, depth_disagreement
from reconstruct.scans.thumbnails import Glance
from reconstruct.scans.validation import sampled

SIDE_PX, SAMPLED_POINTS = 160, 2000
MAX_SOURCES = 24
# Each source is compared with the views nearest to these gaps, as `view_gaps` measures them. Bent poses keep
# neighbors in agreement, and show only across the wider ones.
GAPS = (0.1, 0.3, 0.6, 1.0)


def make_surface(glance: Glance) -> Layer:
    """Return a small copy of a frame's depth. Its color is dropped, so that it cannot guide the sampling."""
    small = glance.downsample(SIDE_PX)
    return Layer(Glance(small.depth, np.zeros_like(small.rgba), small.intrinsics), SAMPLED_POINTS)


def agrees_less(before: Sequence[float], after: Sequence[float]) -> bool:
    """Compare the pairs' depth disagreements under two sets of poses. NaN is a pair without overlap."""
    judged = np.isfinite(before)
    return bool(np.nan_to_num(after, nan=1.0)[judged].sum() > np.asarray(before)[judged].sum())


class DepthCheck:
    """A sample of pairs of views, near and far apart. `gaps` are the (N, N) gaps between the views."""

    def __init__(self, glances: Sequence[Glance], gaps: np.ndarray) -> None:
        pairs = set()
        for source in sampled(len(glances), MAX_SOURCES):
            others = np.flatnonzero(np.arange(len(glances)) != source)
            for gap in GAPS if len(others) else ():
                target = int(others[np.abs(gaps[source, others] - gap).argmin()])
                pairs.add((min(source, target), max(source, target)))
        self._pairs = sorted(pairs)
        self._surfaces = {number: make_surface(glances[number]) for number in set().union(*pairs)}

    def measure(self, poses: np.ndarray) -> list[float]:
        """Return each pair's depth disagreement under the views' (N, 4, 4) poses."""
        return [
            depth_disagreement(self._surfaces[a], self._surfaces[b], np.linalg.solve(poses[b], poses[a]))
            for a, b in self._pairs
        ]
