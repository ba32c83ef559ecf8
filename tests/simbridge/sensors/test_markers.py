import numpy as np
import pytest

from reconstruct.transforms import invert, look_at
from simbridge.sensors.markers import Ball, Spot
from simbridge.sensors.splat_bodies import View
from tests.simbridge.scenes import INTRINSICS

FROM_ABOVE = invert(look_at((0, 0, 0.5), (0, 0, 0)))


def wall(depth, body=0):
    size = (120, 160)
    return View(np.zeros((*size, 3), np.uint8), np.full(size, depth, np.float32), np.full(size, body))


@pytest.mark.parametrize(("marker", "depth"), [(Spot(0.025), 0.5), (Ball(0.025), 0.475)])
def test_a_mark_has_its_true_size_and_depth(marker, depth):
    view = marker.painted(wall(0), INTRINSICS, FROM_ABOVE)
    assert np.count_nonzero(view.depth) == pytest.approx(np.pi * 10**2, rel=0.05)
    assert view.depth[60, 80] == pytest.approx(depth, abs=1e-3)
    assert view.rgb[60, 80].argmax() == 1


@pytest.mark.parametrize(
    ("depth", "body", "shows"), [(0.49, 0, True), (0.4, 0, False), (0.49, 1, False), (0.51, 1, True)]
)
def test_objects_and_walls_hide_a_spot_and_the_roughness_of_its_surface_does_not(depth, body, shows):
    assert Spot(0.025).painted(wall(depth, body), INTRINSICS, FROM_ABOVE).rgb.any() == shows


@pytest.mark.parametrize("marker", [Spot(0.025), Ball(0.025)])
def test_a_mark_behind_the_camera_is_not_drawn(marker):
    assert not marker.painted(wall(0), INTRINSICS, invert(look_at((0, 0, 0.5), (0, 0, 1)))).rgb.any()
