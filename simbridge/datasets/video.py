"""Camera frames as MP4 files.

We write Motion JPEG, with a container of our own making. PyAV's wheels load x264 and x265, which are GPL.
OpenCV's writer drops a row or column of an odd size and has no setting for quality: its VP9 gives 29 dB at
64x64. With JPEG every frame is a key frame, which suits training, because that reads frames at random.
"""

import os
import struct
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa

from reconstruct.runtime.native_output import silenced
from simbridge.datasets.layout import damaged, reading

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # Our own message says that a file is damaged.

# Colour is kept at full resolution, because a small object is a few pixels wide. On a panned photograph this
# gives 39 dB at 64x64 and 43 dB at 224x224.
JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 96),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
    *(cv2.IMWRITE_JPEG_OPTIMIZE, 1),
)
# Readers round a seek to whole ticks, so a frame lasts at least this many.
TICKS_IN_A_FRAME = 1000
FIXED_ONE = 1 << 16
IDENTITY = struct.pack(">9I", FIXED_ONE, 0, 0, 0, FIXED_ONE, 0, 0, 0, 1 << 30)
# MPEG-4's descriptors of a stream (3), of its decoder (4), where 6c is JPEG and 11 video, and of packets (6).
JPEG_DESCRIPTORS = bytes.fromhex("03 15 0001 00  04 0d 6c 11 000000 00000000 00000000  06 01 02")


def frame_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def video_info(shape: Sequence[int], fps: float) -> dict[str, Any]:
    """What info.json says of a video.

    The codec and the pixel format are left to the file itself. LeRobot's editing tools take those named here
    as orders for their own encoder, and refuse JPEG.
    """
    return {
        "video.height": shape[0],
        "video.width": shape[1],
        "video.is_depth_map": False,
        "video.fps": fps,
        "video.channels": 3,
        "has_audio": False,
    }


def encode(path: Path, frames: np.ndarray) -> None:
    """Writes (T, H, W, 3) uint8 as a clip for `join`: an Arrow file with one JPEG a row."""
    pictures = []
    for pixels in frames:
        encoded, picture = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), JPEG_OPTIONS)
        if not encoded:
            raise OSError(f"OpenCV cannot encode a frame of {pixels.shape} for {path}.")
        pictures.append(picture.tobytes())
    table = pa.table({"jpeg": pa.array(pictures, pa.large_binary())})
    with pa.ipc.new_file(str(path), table.schema) as file:
        file.write_table(table)


def join(path: Path, clips: Sequence[Path], shape: Sequence[int], fps: float) -> None:
    """Puts clips from `encode` end to end in an MP4 file, without decoding them."""
    brands = _box(b"ftyp", b"isom", bytes(4), b"isom", b"mp41")
    media = struct.Struct(">I4sQ")  # The header of a box whose size takes 64 bits.
    start, sizes = len(brands) + media.size, []
    with path.open("wb") as movie:
        movie.seek(start)
        for clip in clips:
            with reading(clip):
                pictures = pa.ipc.open_file(clip.read_bytes()).read_all()["jpeg"].to_pylist()
            sizes += [movie.write(picture) for picture in pictures]
        movie.write(_movie_box(_sample_table(start, sizes, shape, fps), len(sizes), shape, fps))
        movie.seek(0)
        movie.write(brands + media.pack(1, b"mdat", media.size + sum(sizes)))


def _box(kind: bytes, *parts: bytes) -> bytes:
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


def _full_box(kind: bytes, fields: str, *values: int | bytes, version: int = 0, flags: int = 0) -> bytes:
    """`fields` is a format of `struct`, in which x skips what is reserved or may stay zero."""
    return _box(kind, struct.pack(f">I{fields}", version << 24 | flags, *values))


def _sample_table(start: int, sizes: Sequence[int], shape: Sequence[int], fps: float) -> bytes:
    """Frames of equal duration, which lie in one chunk from the byte `start` on."""
    count, dots_per_inch = len(sizes), 72 * FIXED_ONE
    picture = struct.pack(">6xH16x2H2I4xH32xHh", 1, shape[1], shape[0], *[dots_per_inch] * 2, 1, 24, -1)
    entry = _box(b"mp4v", picture, _box(b"esds", bytes(4), JPEG_DESCRIPTORS))
    return _box(
        b"stbl",
        _full_box(b"stsd", f"I{len(entry)}s", 1, entry),
        _full_box(b"stts", "3I", 1, count, frame_rate(fps).denominator * TICKS_IN_A_FRAME),
        _full_box(b"stsc", "4I", 1, 1, count, 1),
        _full_box(b"stsz", f"4xI{count}I", count, *sizes),
        _full_box(b"stco", "2I", 1, start),
    )


def _movie_box(samples: bytes, count: int, shape: Sequence[int], fps: float) -> bytes:
    """The least that ISO/IEC 14496-12 asks of a file with one video track."""
    rate = frame_rate(fps)
    ticks_a_second, ticks = rate.numerator * TICKS_IN_A_FRAME, count * rate.denominator * TICKS_IN_A_FRAME
    size = shape[1] * FIXED_ONE, shape[0] * FIXED_ONE
    full_volume, no_language = 0x0100, 0x55C4
    in_this_file = _box(b"dinf", _full_box(b"dref", "I12s", 1, _full_box(b"url ", "", flags=1)))
    media = _box(
        b"mdia",
        _full_box(b"mdhd", "16xIQH2x", ticks_a_second, ticks, no_language, version=1),
        _full_box(b"hdlr", "4x4s13x", b"vide"),
        _box(b"minf", _full_box(b"vmhd", "8x", flags=1), in_this_file, samples),
    )
    track = _full_box(b"tkhd", "16xI4xQ16x36s2I", 1, ticks, IDENTITY, *size, version=1, flags=3)
    playback = ticks_a_second, ticks, FIXED_ONE, full_volume, IDENTITY
    header = _full_box(b"mvhd", "16xIQIH10x36s24xI", *playback, 2, version=1)
    return _box(b"moov", header, _box(b"trak", track, media))


def decode(
    path: Path, spans: Sequence[tuple[float, int]], shape: tuple[int, ...], fps: float
) -> Generator[np.ndarray, None, None]:
    """(T, H, W, 3) uint8 for each span of (start in seconds, T), in one pass. Spans come in order."""
    half_a_frame = 0.5 / fps
    with reading(path), _opened(path) as movie:
        times = _advancing(movie)
        for start, length in spans:
            pictures = []
            for due in (start + step / fps for step in range(length)):
                time = next((time for time in times if time > due - half_a_frame), None)
                bgr = None if time is None or time > due + half_a_frame else movie.retrieve()[1]
                if bgr is None:
                    raise damaged(path, f"it has no frame at {due:.3f} s")
                if bgr.shape[:2] != shape[:2]:
                    raise damaged(path, f"its frames are {bgr.shape[:2]}, not {shape[:2]}")
                pictures.append(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))
            yield np.stack(pictures)


@contextmanager
def _opened(path: Path) -> Iterator[cv2.VideoCapture]:
    # FFmpeg goes by a file's content, and would follow a playlist out of the data set.
    with path.open("rb") as file:
        if file.read(8)[4:] != b"ftyp":
            raise damaged(path, "it is not an MP4 file")
    name: Any = os.fsencode(path.absolute())  # As text, a name that is not UTF-8 crashes OpenCV.
    with silenced():
        movie = cv2.VideoCapture(name, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    try:
        if not movie.isOpened():
            raise damaged(path, "it is cut short, or holds no video that OpenCV decodes")
        movie.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)  # LeRobot does not turn frames either.
        yield movie
    finally:
        movie.release()


def _advancing(movie: cv2.VideoCapture) -> Iterator[float]:
    """Steps through the frames, and gives the time of each in seconds."""
    while movie.grab():
        yield movie.get(cv2.CAP_PROP_POS_MSEC) / 1000
