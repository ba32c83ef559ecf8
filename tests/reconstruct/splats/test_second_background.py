from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from cuda_kernels.gaussians import SH_DC
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, rotation_about_z
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.splats.background_merging import replace_inferred_splats
from reconstruct.splats.background_registration import ScannedBackground, register_backgrounds
from tests.reconstruct.splats.textured_room import (
    CAMERAS,
    VOXEL,
    draw,
    guess_under,
    look_down_on,
    make_room,
    paint_mottle,
)

pytestmark = pytest.mark.slow


def test_a_darker_scan_replaces_the_guesses_that_it_saw_and_no_others():
    truth, left, right = make_room(paint_mottle), (-0.08, 0), (0.08, 0)
    first, second = (
        guess_under(truth, left, right),
        guess_under(truth, right),
    )  # One object was left standing.
    second = replace(second, sh_dc=(second.sh_dc + 0.5 / SH_DC) * torch.tensor([0.6, 0.7, 0.8]) - 0.5 / SH_DC)
    second = transform_splats(second, make_pose(None, (0, 0, 0.002)))
    merged, share = replace_inferred_splats(first, CAMERAS, second, CAMERAS, VOXEL)
    assert share == pytest.approx(0.5, abs=0.05)
    assert merged.means[merged.is_inferred(), 0].min() > 0
    (color, _, depth), (true_color, _, true_depth) = (
        draw(splats, look_down_on(*left)) for splats in (merged, truth)
    )
    assert (
        np.abs(color - true_color).mean()
        < 0.01
        < np.abs(draw(first, look_down_on(*left))[0] - true_color).mean()
    )
    assert np.abs(depth - true_depth).mean() < 0.001


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (paint_mottle, partial(paint_mottle, seed=1), "does not match"),
        (
            *[lambda points: 0.5 + 0.2 * np.sin(200 * points[:, :2]).prod(axis=1)[:, None] * np.ones(3)] * 2,
            "several",
        ),
    ],
)
def test_another_table_or_an_endless_pattern_does_not_register(first, second, cause):
    scans = [ScannedBackground(make_room(paint), CAMERAS, np.zeros(3)) for paint in (first, second)]
    stated = invert(make_pose(rotation_about_z(0.7), (0.3, 0, 0)))
    with pytest.raises(InputError, match=cause):
        register_backgrounds(*scans, stated, 0.18, VOXEL)
