"""Camera frames as MP4 files."""

from collections.abc import Generator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from simbridge.datasets.layout import damaged, reading

# Colour is kept at full resolution, because a small object is a few pixels wide. On a panned photograph of
# 64x64 this gives 42 dB, where 4:2:0, which is all that SVT-AV1 encodes, stays under 33 dB.
PIXEL_FORMAT = "yuv444p"
QUANTISER = "6"
# Training reads frames at random, and each read decodes from the key frame before it.
KEY_FRAME_INTERVAL = "10"
VP9_OPTIONS = {
    "deadline": "realtime",
    "cpu-used": "8",
    "lag-in-frames": "0",
    "g": KEY_FRAME_INTERVAL,
    "b": "0",
    "crf": QUANTISER,
    "qmin": QUANTISER,
    "qmax": QUANTISER,
}


def frame_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def video_info(shape: Sequence[int], fps: float) -> dict[str, Any]:
    """What info.json says of a video.

    The codec and the pixel format are left to the file itself. LeRobot's editing tools take those named here
    as orders for their own encoder, and refuse VP9.
    """
    return {
        "video.height": shape[0],
        "video.width": shape[1],
        "video.is_depth_map": False,
        "video.fps": fps,
        "video.channels": 3,
        "has_audio": False,
    }


def encode(path: Path, frames: np.ndarray, fps: float) -> None:
    """Writes (T, H, W, 3) uint8."""
    converter = VideoReformatter()
    with av.open(str(path.absolute()), "w", format="mp4") as movie:
        stream = movie.add_stream("libvpx-vp9", rate=frame_rate(fps), options=VP9_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = PIXEL_FORMAT
        stream.codec_context.thread_count = 1
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            movie.mux(stream.encode(converter.reformat(frame, format=PIXEL_FORMAT)))
        movie.mux(stream.encode())


def join(path: Path, clips: Sequence[Path], fps: float) -> None:
    """Puts clips from `encode` end to end without decoding them. VP9 has one packet a frame, in order."""
    count = 0
    with av.open(str(path.absolute()), "w", format="mp4") as movie:
        for clip in clips:
            with reading(clip), av.open(str(clip.absolute()), format="mp4") as source:
                template = source.streams.video[0]
                packets = [packet for packet in source.demux(template) if packet.size]
                if not movie.streams:
                    stream = movie.add_stream_from_template(template, opaque=True)
            for packet in packets:
                packet.stream = stream
                packet.time_base = 1 / frame_rate(fps)
                packet.pts = packet.dts = count
                packet.duration = 1
                movie.mux(packet)
                count += 1


def decode(
    path: Path, spans: Sequence[tuple[float, int]], shape: tuple[int, ...], fps: float
) -> Generator[np.ndarray, None, None]:
    """(T, H, W, 3) uint8 for each span of (start in seconds, T), in one pass. Spans come in order."""
    converter = VideoReformatter()
    half_a_frame = 0.5 / fps
    with reading(path), av.open(str(path.absolute()), format="mp4") as movie:
        frames = movie.decode(video=0)
        for start, length in spans:
            pictures = []
            for due in (start + step / fps for step in range(length)):
                frame = next((frame for frame in frames if frame.time > due - half_a_frame), None)
                if frame is None or frame.time > due + half_a_frame or frame.is_corrupt:
                    raise damaged(path, f"it has no frame at {due:.3f} s")
                if (frame.height, frame.width) != shape[:2]:
                    raise damaged(path, f"its frames are {(frame.height, frame.width)}, not {shape[:2]}")
                pictures.append(converter.reformat(frame, format="rgb24").to_ndarray())
            yield np.stack(pictures)
