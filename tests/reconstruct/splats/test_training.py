from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from reconstruct.core.transforms import look_at
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.splats.photos import make_photos
from reconstruct.splats.presets import QualityPreset
from reconstruct.splats.training import SplatTrainer, regularize_splats
from reconstruct.splats.view_dependence import damp_unseen_directions
from reconstruct.tracking.twists import twist_to_pose
from tests.reconstruct.splats.wall import make_wall, photograph


def test_needles_and_balls_become_discs_and_a_disc_stays_as_it_is():
    splats = make_disc_splats(np.zeros((3, 3)), np.eye(3), np.full((3, 3), 0.5), 1.0).with_degree(1)
    splats.log_scales[:] = torch.tensor([[1, 0.1, 64], [1, 1, 1], [2, 0.1, 1]]).log()
    splats.sh_rest[:] = 1
    regularize_splats(splats, 0.5)
    assert splats.log_scales.exp()[[0, 2]].numpy() == pytest.approx(np.array([[4, 0.1, 16], [2, 0.1, 1]]))
    assert sorted(splats.log_scales[1].exp().tolist()) == pytest.approx([0.2, 1, 1])
    assert splats.sh_rest.numpy() == pytest.approx(np.exp(-0.5))


def test_gloss_is_kept_from_the_photos_side_and_fades_from_the_other():
    splats = make_wall().with_degree(3)
    splats.sh_rest[:] = torch.from_numpy(np.random.default_rng(0).normal(0, 0.1, (15, 3)))
    poses = [look_at((x, 0, 0.6), (0, 0, 0), up=(0, 1, 0)) for x in (-0.15, 0, 0.15)]
    photos = make_photos([photograph(splats, pose) for pose in poses], torch.device("cpu"))
    elsewhere = [look_at(eye, (0, 0, 0), up=(0, 1, 0)) for eye in ((0.6, 0, 0.2), (0, 0.5, -0.3))]

    def look(pose):
        return photograph(splats, pose).color[50:70, 70:90].mean(axis=(0, 1))

    seen = np.array([look(pose) for pose in poses])
    before = max(np.abs(look(pose) - seen.mean(axis=0)).max() for pose in elsewhere)
    random = np.random.default_rng(0)
    for _ in range(3):
        damp_unseen_directions(splats, photos, random)
    assert np.ptp(seen, axis=0).max() > 10
    assert np.array([look(pose) for pose in poses]) == pytest.approx(seen, abs=4)
    assert max(np.abs(look(pose) - seen.mean(axis=0)).max() for pose in elsewhere) < before / 2


@pytest.mark.slow
def test_training_is_not_misled_by_exposure_blur_pose_errors_or_a_gripper_in_view():
    wall, random, views = make_wall(), np.random.default_rng(0), []
    for number in range(12):
        pose = look_at(
            (*random.uniform(-0.15, 0.15, 2), 0.45), (*random.uniform(-0.08, 0.08, 2), 0), up=(0, 1, 0)
        )
        view = photograph(wall, pose)
        color = view.color * np.exp(random.normal(0, 0.15) + random.normal(0, 0.05, 3))
        color = cv2.blur(color, (7, 1)) if number % 4 == 0 else color
        color[70:, 20:60], view.depth[70:, 20:60] = 250, 0  # It is too near for the depth sensor.
        wrong = pose @ twist_to_pose(random.normal(0, 0.002, 6))
        views.append(replace(view, color=color.clip(0, 255).astype(np.uint8), world_from_camera=wrong))
    seeds = replace(wall, sh_dc=0.3 * wall.sh_dc)
    trainer = SplatTrainer(seeds, QualityPreset(360, len(wall), 160, 1), len(views), 0.45)
    trainer.train(views, 1.0)
    between = look_at((0.02, 0.01, 0.45), (0, 0, 0), up=(0, 1, 0))
    errors = photograph(trainer.splats, between).color - photograph(wall, between).color.astype(float)
    errors -= errors.mean(axis=(0, 1))
    assert np.sqrt(np.square(errors).mean()) < 7
    assert np.abs(cv2.blur(errors, (15, 15))).max() < 15
