from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.transforms import look_at
from reconstruct.scans.views import make_depth_view
from reconstruct.splats.close_ups import MIN_ZOOM, Focus
from tests.reconstruct.splats.wall import ABOVE, make_wall, photograph

FOCUS = Focus([np.mgrid[0.02:0.08:9j, -0.08:-0.02:9j, 0:1].reshape(3, -1).T], 0.45)


@pytest.mark.parametrize(("scale", "zoom"), [(1, MIN_ZOOM), (3, 3)])
def test_a_window_shows_the_objects_at_full_resolution_and_the_corrected_exposure(scale, zoom):
    wall = make_wall()
    full = photograph(wall, ABOVE, scale)
    cameras = {"depth_intrinsics": full.intrinsics, "color_intrinsics": full.intrinsics}
    frame = SimpleNamespace(depth=full.depth, color=full.color, confidence=None, **cameras)
    view = make_depth_view(frame, ABOVE, 0.45, 160)
    view = replace(view, color=np.uint8(view.color * (0.8, 1, 1.2) + 0.5))
    away = replace(view, world_from_camera=look_at((0, 0, 0.4), (0, 0, 1), up=(0, 1, 0)))
    crops = FOCUS.crop_photos([away, replace(view, color=None), view])
    assert list(crops) == [2]
    window = FOCUS.choose_window(crops[2], view, np.random.default_rng(0))
    assert window.color_intrinsics[0, 0] == pytest.approx(170 * zoom, rel=0.02)
    camera = Views.from_poses(window.color_intrinsics, ABOVE, *window.color.shape[1::-1])
    expected = 255 * render(wall, camera).color[0].permute(1, 2, 0).numpy() * (0.8, 1, 1.2)
    assert np.abs(window.color - expected).mean() < 2
    u, v, depth = window.color_intrinsics @ (np.linalg.inv(ABOVE) @ (0.05, -0.05, 0, 1))[:3]
    assert 0 < u / depth < camera.width and 0 < v / depth < camera.height


def test_densification_prefers_the_objects_and_the_table_beside_them():
    on, beside, far = FOCUS.compute_priorities(np.array([(0.05, -0.05, 0), (0.12, -0.05, 0), (-0.3, 0.3, 0)]))
    assert on > beside > 2 * far
