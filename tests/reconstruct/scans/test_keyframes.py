import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from reconstruct import read_scan
from reconstruct.scans import keyframes
from reconstruct.scans.keyframes import measure_blur


def smear(folder, indices):
    for path in (folder / f"frame-{index:06d}.color.png" for index in indices):
        Image.fromarray(ndimage.uniform_filter1d(np.array(Image.open(path)), 15, axis=1)).save(path)


def choice_in(folder):
    scan = read_scan(folder)
    return keyframes.select_keyframes(scan, scan.poses, 0.5)


@pytest.mark.parametrize("contrast", [80, 220])
@pytest.mark.parametrize("sigmas", [(2, 2), (0, 3), (4, 0)])
def test_blur_is_the_width_of_edges_in_their_worst_direction(sigmas, contrast):
    squares = np.kron(np.indices((6, 8)).sum(axis=0) % 2, np.ones((80, 80)))
    noisy = (
        15
        + contrast * ndimage.gaussian_filter(squares, sigmas)
        + np.random.default_rng(0).normal(0, 1, squares.shape)
    )
    assert measure_blur(np.dstack([noisy.round().astype(np.uint8)] * 3)) == pytest.approx(
        max(sigmas), rel=0.15
    )


@pytest.mark.slow
def test_a_short_scan_keeps_every_frame_but_not_its_blurred_photos(orbit_folder):
    smear(orbit_folder, [2, 17])
    choice = choice_in(orbit_folder)
    assert (choice.blurred, choice.held_out, choice.streamed) == ([2, 17], [4, 12, 20, 28], [])
    assert sorted(choice.training + choice.held_out) == list(range(30))


@pytest.mark.slow
def test_a_long_scan_keeps_sharp_frames_from_all_around_and_streams_the_rest(orbit_folder, monkeypatch):
    monkeypatch.setattr(keyframes, "MAX_COLOR_FRAMES", 8)
    smear(orbit_folder, range(0, 30, 3))
    choice = choice_in(orbit_folder)
    assert len(choice.training) == 8 and all(index % 3 for index in choice.training)
    assert np.diff([*choice.training, choice.training[0] + 30]).max() <= 7
    assert sorted(choice.training + choice.held_out + choice.streamed) == list(range(30))


@pytest.mark.slow
def test_frames_from_a_resting_camera_are_not_streamed(orbit_folder, monkeypatch):
    monkeypatch.setattr(keyframes, "MAX_COLOR_FRAMES", 4)
    scan = read_scan(orbit_folder)
    poses = scan.poses
    poses[10:20] = poses[10]
    streamed = keyframes.select_keyframes(scan, poses, 0.5).streamed
    assert len(set(streamed) & set(range(10, 20))) == 1 and len(streamed) > 12
