import numpy as np
import pytest

from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import invert, look_at
from simbridge.rendering.images import View
from simbridge.rendering.markers import BallMarker, DiskMarker, Marker

INTRINSICS = make_centered_intrinsics(200, 160, 120)

FROM_ABOVE = invert(look_at((0, 0, 0.5), (0, 0, 0)))
MARKERS = [DiskMarker(0.025), BallMarker(0.025)]


def make_flat_views(depth, body=0, count=1):
    size = (count, 120, 160)
    return View(np.zeros((*size, 3), np.uint8), np.full(size, depth, np.float32), np.full(size, body))


def paint(marker, views, camera_from_goal):
    marker.paint(views, INTRINSICS, np.reshape(camera_from_goal, (-1, 4, 4)))
    return views


def sample_camera_poses(count=40):
    """From near and far, with the mark in view, cut by an edge, beside the camera or around it."""
    rng = np.random.default_rng(0)
    eyes = rng.uniform((-1, -1, 0.1), (1, 1, 1), (count, 3)) * np.geomspace(0.01, 1, count)[:, None]
    return np.array([invert(look_at(eye, rng.normal(0, 0.3, 3) * np.linalg.norm(eye))) for eye in eyes])


@pytest.mark.parametrize(("marker", "depth"), [(DiskMarker(0.025), 0.5), (BallMarker(0.025), 0.475)])
def test_a_mark_has_its_true_size_and_depth(marker, depth):
    view = paint(marker, make_flat_views(0), FROM_ABOVE)[0]
    assert np.count_nonzero(view.depth) == pytest.approx(np.pi * 10**2, rel=0.05)
    assert view.depth[60, 80] == pytest.approx(depth, abs=1e-3)
    assert view.rgb[60, 80].argmax() == 1


@pytest.mark.parametrize(
    ("depth", "body", "shows"), [(0.49, 0, True), (0.4, 0, False), (0.49, 1, False), (0.51, 1, True)]
)
def test_objects_and_walls_hide_a_spot_and_the_roughness_of_its_surface_does_not(depth, body, shows):
    assert paint(DiskMarker(0.025), make_flat_views(depth, body), FROM_ABOVE).rgb.any() == shows


@pytest.mark.parametrize("marker", MARKERS)
def test_a_mark_behind_the_camera_is_not_drawn(marker):
    assert not paint(marker, make_flat_views(0), invert(look_at((0, 0, 0.5), (0, 0, 1)))).rgb.any()


@pytest.mark.parametrize("marker", MARKERS)
def test_tracing_a_batch_near_the_mark_equals_tracing_every_pixel_of_each_view(marker, monkeypatch):
    poses = sample_camera_poses()
    batch = paint(marker, make_flat_views(0.4, count=len(poses)), poses)
    assert 10 < batch.rgb.any(axis=(1, 2, 3)).sum() < len(poses)
    monkeypatch.setattr(
        Marker, "_find_covered_lines", lambda self, side, ahead, lines, focal: np.ones((1, len(lines)), bool)
    )
    for index, pose in enumerate(poses):
        alone = paint(marker, make_flat_views(0.4), pose)[0]
        assert np.array_equal(batch.rgb[index], alone.rgb) and np.array_equal(batch.depth[index], alone.depth)
