import cv2
import numpy as np
import pytest

from reconstruct.core.errors import InputError
from reconstruct.splats.perceptual import (
    DINO_WEIGHTS,
    average_patches,
    compute_patch_distances,
    measure_perceptual_distance,
)

pytestmark = pytest.mark.slow


def draw_clutter(seed):
    random = np.random.default_rng(seed)
    image = np.full((112, 169, 3), 150, np.uint8)
    for x, y, radius, *color in random.integers(0, (169, 112, 14, 256, 256, 256), (60, 6)).tolist():
        cv2.circle(image, (x, y), radius, color, -1, cv2.LINE_AA)
    return image


def test_blur_counts_for_more_than_a_shift_or_a_change_of_exposure():
    photo, shifted = draw_clutter(0)[:, :-1], draw_clutter(0)[:, 1:]
    others = (photo / 255, 0.9 * photo / 255, shifted, cv2.GaussianBlur(photo, (0, 0), 2.5))
    same, darker, moved, blurred = (measure_perceptual_distance(photo, other) for other in others)
    assert same < 1e-5 and max(darker, moved) < blurred / 3


def test_a_mask_selects_the_patches_that_count():
    photo, smeared, left = draw_clutter(0), draw_clutter(0), np.zeros((112, 169), bool)
    left[:, :56] = True
    smeared[left] = cv2.blur(photo, (25, 25))[left]
    distances = compute_patch_distances(photo, smeared)
    assert distances.shape == (8, 12)
    assert average_patches(distances, left) > 3 * average_patches(distances, ~left)
    with pytest.raises(ValueError, match="no pixel"):
        average_patches(distances, left & False)


def test_damaged_weights_in_the_users_folder_are_refused(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("damaged")
    monkeypatch.setenv(DINO_WEIGHTS.variable, str(tmp_path))
    with pytest.raises(InputError, match=r"DINOv2 weights in .* cannot be read"):
        measure_perceptual_distance(draw_clutter(0), draw_clutter(1))
