import resource
import signal

import cv2
import numpy as np
import pytest

from reconstruct.core.errors import is_disk_full
from simbridge.core.video import round_frame_rate, write_video


def make_jpegs(count, height, width):
    images = np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)
    return [cv2.imencode(".jpg", image)[1].tobytes() for image in images]


@pytest.mark.parametrize("fps", [0.01, 7.5, 10.0014, 240 / 13, 30000 / 1001, 240 / 7, 1000])
def test_jpeg_frames_of_an_odd_size_are_stored_unchanged_at_the_stated_times(tmp_path, fps):
    jpegs = make_jpegs(200, 9, 13)
    write_video(tmp_path / "a.mp4", jpegs, fps)
    assert b"".join(jpegs) in (tmp_path / "a.mp4").read_bytes()
    video = cv2.VideoCapture(str(tmp_path / "a.mp4"))
    for index in range(len(jpegs)):
        assert video.read()[1].shape == (9, 13, 3)
        seconds = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
        assert seconds == pytest.approx(float(index / round_frame_rate(fps)), abs=1e-6)


def test_rgb_frames_keep_their_color(tmp_path):
    write_video(tmp_path / "a.webm", np.full((5, 32, 48, 3), (200, 90, 20), np.uint8), 10)
    bgr = cv2.VideoCapture(str(tmp_path / "a.webm")).read()[1]
    assert bgr.mean(axis=(0, 1)) == pytest.approx((20, 90, 200), abs=4)


def test_a_video_that_does_not_fit_is_an_error(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    jpegs = make_jpegs(100, 128, 128)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (sum(map(len, jpegs)), limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            write_video(tmp_path / "a.mp4", jpegs, 10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert is_disk_full(caught.value)
