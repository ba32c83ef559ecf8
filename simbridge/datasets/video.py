"""Encode and decode a data set's camera frames.

Frames are stored as Motion JPEG in MP4. That needs no GPL encoder, allows odd sizes and a fixed quality,
and makes every frame a key frame, which suits training because it reads frames in random order.
"""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa

from reconstruct.runtime.process import silence_native_output
from simbridge.core.video import write_video
from simbridge.datasets.layout import make_damage_error, report_damage

# Chroma is not subsampled, because a small object is only a few pixels wide. On a panned photograph this
# gives a PSNR of 39 dB at 64x64 and 43 dB at 224x224.
JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 96),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
    *(cv2.IMWRITE_JPEG_OPTIMIZE, 1),
)


def describe_video(shape: Sequence[int], fps: float) -> dict[str, Any]:
    """Return a video's entry for info.json.

    The codec and the pixel format are omitted, because LeRobot's editing tools would pass them to their own
    encoder, which does not accept JPEG.
    """
    return {
        "video.height": shape[0],
        "video.width": shape[1],
        "video.is_depth_map": False,
        "video.fps": fps,
        "video.channels": 3,
        "has_audio": False,
    }


def encode_clip(path: Path, frames: np.ndarray) -> None:
    """Write (T, H, W, 3) uint8 frames as a clip, which is an Arrow file with one JPEG per row."""
    jpegs = []
    for pixels in frames:
        encoded, jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), JPEG_OPTIONS)
        if not encoded:
            raise OSError(f"OpenCV cannot encode a frame of {pixels.shape} for {path}.")
        jpegs.append(jpeg.tobytes())
    table = pa.table({"jpeg": pa.array(jpegs, pa.large_binary())})
    with pa.ipc.new_file(str(path), table.schema) as file:
        file.write_table(table)


def join_clips(path: Path, clips: Sequence[Path], fps: float) -> None:
    """Write the clips from `encode_clip` end to end as an MP4 file, without encoding them again."""
    write_video(path, (jpeg for clip in clips for jpeg in _read_clip(clip)), fps)


def _read_clip(path: Path) -> list[bytes]:
    with report_damage(path):
        return list(pa.ipc.open_file(path.read_bytes()).read_all()["jpeg"].to_pylist())


def decode_spans(
    path: Path, spans: Sequence[tuple[float, int]], shape: tuple[int, ...], fps: float
) -> Generator[np.ndarray, None, None]:
    """Yield (T, H, W, 3) uint8 frames for each (start in seconds, T) span. The spans must be in order."""
    half_a_frame = 0.5 / fps
    with report_damage(path), _open_video(path) as movie:
        times = _iterate_frame_times(movie)
        for start, length in spans:
            frames = []
            expected_time = start
            for _ in range(length):
                time = next((time for time in times if time > expected_time - half_a_frame), None)
                bgr = None if time is None or time > expected_time + half_a_frame else movie.retrieve()[1]
                if time is None or bgr is None:
                    raise make_damage_error(path, f"it has no frame at {expected_time:.3f} s")
                if bgr.shape[:2] != shape[:2]:
                    raise make_damage_error(path, f"its frames are {bgr.shape[:2]}, not {shape[:2]}")
                frames.append(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))
                expected_time = time + 1 / fps
            yield np.stack(frames)


@contextmanager
def _open_video(path: Path) -> Iterator[cv2.VideoCapture]:
    # FFmpeg detects the format from the content, and would follow a playlist to files outside the data set.
    with path.open("rb") as file:
        if file.read(8)[4:] != b"ftyp":
            raise make_damage_error(path, "it is not an MP4 file")
    name: Any = os.fsencode(path.absolute())  # As text, a name that is not UTF-8 crashes OpenCV.
    with silence_native_output():
        movie = cv2.VideoCapture(name, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    try:
        if not movie.isOpened():
            raise make_damage_error(path, "it is cut short, or holds no video that OpenCV decodes")
        movie.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)  # LeRobot does not rotate frames either.
        yield movie
    finally:
        movie.release()


def _iterate_frame_times(movie: cv2.VideoCapture) -> Iterator[float]:
    """Grab each frame in turn, and yield its timestamp in seconds."""
    while movie.grab():
        yield movie.get(cv2.CAP_PROP_POS_MSEC) / 1000
