from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.scans.views import PhotoView
from reconstruct.splats.photo_model import GAIN_SHRINKAGE, PhotoModel, center_models
from reconstruct.splats.photos import make_photo
from reconstruct.tracking.twists import twist_to_pose
from tests.reconstruct.splats.wall import ABOVE, make_wall, photograph

WALL = make_wall()
VIEW = photograph(WALL, ABOVE)


def fit(view):
    """Return the model of a view's photo, and the color loss's gradient under that model."""
    photo, model = make_photo(view, torch.device("cpu")), PhotoModel(view.world_from_camera, 0.45)
    for _ in range(8):
        rendering = render(WALL, Views.from_poses(view.intrinsics, model.world_from_camera, 160, 120))
        model.fit(photo, rendering)
    return model, model.compute_color_gradient(photo, rendering.color)[0].abs().mean(dim=0).numpy()


def test_a_wrong_pose_and_white_balance_are_recovered():
    wrong = ABOVE @ twist_to_pose(np.array([0.002, -0.001, 0.002, 0.003, 0.002, -0.004]))
    model = fit(replace(VIEW, world_from_camera=wrong, color=np.uint8(VIEW.color * (1.25, 1, 0.7) + 0.5)))[0]
    before, after = (
        photograph(WALL, pose).color - 1.0 * VIEW.color for pose in (wrong, model.world_from_camera)
    )
    assert np.abs(after).mean() < np.abs(before).mean() / 10
    assert np.exp(model.log_gain / GAIN_SHRINKAGE) == pytest.approx([1.25, 1, 0.7], abs=0.02)
    assert not model.occluded.any()


def test_motion_blur_is_measured_along_its_direction():
    model = fit(replace(VIEW, color=cv2.blur(VIEW.color, (7, 1))))[0]
    across, down = np.sqrt(model.blur.diagonal()) * VIEW.intrinsics[0, 0]
    assert across == pytest.approx(2, abs=0.4)
    assert down < 0.6


def test_an_occluder_hardly_pulls_on_the_splats_and_a_known_one_not_at_all():
    color, moving = VIEW.color.copy(), np.zeros(VIEW.depth.shape, bool)
    color[20:60, 30:70], moving[80:, 100:] = (240, 190, 160), True
    gradient = fit(PhotoView(**vars(VIEW) | {"color": color}, moving=moving))[1]
    assert 0 < gradient[20:60, 30:70].mean() < gradient[80:, :90].mean() / 5
    assert not gradient[80:, 100:].any()


def test_what_all_photos_share_is_left_to_the_splats():
    models = [PhotoModel(ABOVE, 0.45) for _ in range(5)]
    for model in models:
        model.twist, model.log_gain, model.blur = np.ones(6), np.ones(3), np.eye(2)
    models[0].blur = np.diag([5.0, 1.0])
    center_models(models)
    assert np.array([[*model.twist, *model.log_gain] for model in models]) == pytest.approx(0, abs=1e-9)
    assert models[0].blur == pytest.approx(np.diag([4, 0]))
    assert not models[1].blur.any()
