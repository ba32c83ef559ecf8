"""Anti-aliasing: what a surface covers does not depend on how large its splats are in the image."""

import numpy as np
import pytest

from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.transforms import look_at
from reconstruct.scene.splat_operations import make_disc_splats


def make_sheet(half_width, half_length, spacing):
    """Return discs that tile a rectangle at z = 0."""
    grid = np.mgrid[-half_width:half_width:spacing, -half_length:half_length:spacing].reshape(2, -1).T
    grid += np.random.default_rng(0).uniform(-0.1, 0.1, grid.shape) * spacing
    points = np.column_stack([grid, np.zeros(len(grid))])
    normals = np.tile([0.0, 0, 1], (len(points), 1))
    return make_disc_splats(points, normals, np.ones_like(points), 0.65 * spacing, 0.95)


def render_opacity(splats, eye, side, focal):
    intrinsics = np.array([[focal, 0, (side - 1) / 2], [0, focal, (side - 1) / 2], [0, 0, 1]])
    views = Views.from_poses(intrinsics, look_at(eye, (0, 0, 0)), side, side)
    return render(splats, views).opacity[0].cpu().numpy()


@pytest.mark.parametrize("elevation_deg", [80, 30, 8])
@pytest.mark.parametrize("spacing_px", [0.04, 0.3, 1, 4])
def test_a_sheet_of_discs_is_opaque_at_every_size_and_angle(device, elevation_deg, spacing_px):
    spacing, elevation = 0.001, np.radians(elevation_deg)
    half_side_px = 3 if spacing_px < 1 else 12
    half_width = half_side_px * spacing / spacing_px
    sheet = make_sheet(half_width, half_width / np.sin(elevation), spacing).to(device)
    eye = 5 * np.array([0, -np.cos(elevation), np.sin(elevation)])
    opacity = render_opacity(sheet, eye, half_side_px, focal=5 * spacing_px / spacing)
    assert opacity.mean() > 0.96


@pytest.mark.parametrize("side", [16, 32, 64])
def test_a_strip_grows_by_under_a_third_of_a_pixel_on_each_side(device, side):
    strip = make_sheet(0.03, 0.3, 0.002).to(device)
    widths = [
        render_opacity(strip, (0, -0.01, 1), pixels, 2.1 * pixels).mean() * side for pixels in (side, 512)
    ]
    assert -0.05 < (widths[0] - widths[1]) / 2 < 1 / 3
