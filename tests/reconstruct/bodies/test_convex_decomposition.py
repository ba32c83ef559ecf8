import sys

import numpy as np
import pytest
from scipy.spatial import Delaunay

from reconstruct.bodies import coacd_process as decomposition
from reconstruct.bodies.convex_decomposition import decompose_convex
from tests.reconstruct.stages import cup

CUP = cup((0, 0, 0))[0]


def holds(pieces, point):
    return any(Delaunay(hull.vertices).find_simplex(point) >= 0 for hull in pieces.hulls)


@pytest.mark.slow
def test_a_cup_stays_open_and_stands_on_one_piece():
    pieces = decompose_convex(CUP, sole=0.0015)
    assert not pieces.coarse and holds(pieces, (0, 0, 0.004))
    assert not any(holds(pieces, (0.02, 0, z)) for z in np.arange(0.025, 0.09, 0.005))
    assert sum(hull.vertices[:, 2].min() < 0.001 for hull in pieces.hulls) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["import os; os.abort()", "import time; time.sleep(600)", "pass"])
def test_a_decomposition_that_crashes_or_hangs_costs_only_detail(monkeypatch, fault):
    monkeypatch.setattr(decomposition, "COMMAND", (sys.executable, "-c", fault))
    monkeypatch.setattr(decomposition, "TIME_LIMIT_S", 1.0)
    pieces = decompose_convex(CUP, sole=0.0015)
    corners = np.concatenate([hull.vertices for hull in pieces.hulls])
    assert pieces.coarse and not holds(pieces, (0, 0, 0.05))
    assert np.ptp(corners, axis=0) == pytest.approx(CUP.extents, abs=0.003)
