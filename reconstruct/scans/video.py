"""Read the frames of a video file as color images, in any order."""

import os
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

import cv2
import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.scans.images import BrokenFrameError, Size, check_size
from reconstruct.scans.limits import MAX_SCAN_FRAMES, check_frame_count

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # Our own message says that a file is damaged.

MAX_SEQUENTIAL_FRAMES = 60  # To skip more frames than this, seeking is faster than decoding.
TIME_TOLERANCE_MS = 0.5
MAX_HIDDEN_FRAMES = 8


class Video:
    """A video file. Frames are located by timestamp, since seeking by number fails if the rate varies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = Lock()
        packets = self._open(cv2.CAP_PROP_FORMAT, -1)  # Raw mode lists packets without decoding them.
        times: list[float] = []
        while len(times) <= MAX_SCAN_FRAMES and packets.grab():
            times.append(packets.get(cv2.CAP_PROP_POS_MSEC))
        check_frame_count(len(times), path)
        sides = (packets.get(cv2.CAP_PROP_FRAME_WIDTH), packets.get(cv2.CAP_PROP_FRAME_HEIGHT))
        self.size = check_size((int(sides[0]), int(sides[1])), path)
        times.sort()
        self.hidden = self._count_hidden(times)  # Frames before the video's start, which cannot be decoded.
        self._times = [time - times[self.hidden] + times[0] for time in times[self.hidden :]]
        self._capture = self._open()
        self._next = 0
        try:
            self.read(0)
        except (BrokenFrameError, IndexError) as error:
            raise InputError(f"{path} is cut short or is not a video. Copy the scan again.") from error

    def __len__(self) -> int:
        return len(self._times)

    def read(self, number: int) -> np.ndarray:
        wanted = self._times[number]
        with self._lock:
            # A seek may overshoot. Then try from further back, and at last from the start.
            starts = [max(number - back, 0) for back in (0, MAX_SEQUENTIAL_FRAMES, number)]
            for start in [None, *starts] if 0 <= number - self._next <= MAX_SEQUENTIAL_FRAMES else starts:
                if start == 0:
                    self._capture = self._open()
                elif start is not None:
                    self._capture.set(cv2.CAP_PROP_POS_MSEC, self._times[start])
                if abs(self._advance_to(wanted) - wanted) < TIME_TOLERANCE_MS:
                    decoded, bgr = self._capture.retrieve()
                    if decoded and bgr.shape[1::-1] == self.size:
                        self._next = number + 1
                        return bgr[..., ::-1]
            self._next = len(self)
        raise BrokenFrameError(self.path, f"is damaged at frame {number}. Copy the scan again.")

    def _count_hidden(self, times: list[float]) -> int:
        """Count the leading frames that an MP4 edit list hides, by comparing packet and decoded times."""
        capture, last = self._open(), -np.inf
        if len(times) > MAX_SEQUENTIAL_FRAMES:
            capture.set(cv2.CAP_PROP_POS_MSEC, times[-MAX_SEQUENTIAL_FRAMES])
        while capture.grab():
            last = capture.get(cv2.CAP_PROP_POS_MSEC)
        starts = enumerate(times[: MAX_HIDDEN_FRAMES + 1])
        return next(
            (n for n, start in starts if abs(times[-1] - start + times[0] - last) < TIME_TOLERANCE_MS), 0
        )

    def _advance_to(self, wanted: float) -> float:
        while self._capture.grab():
            if (time := self._capture.get(cv2.CAP_PROP_POS_MSEC)) > wanted - TIME_TOLERANCE_MS:
                return time
        return np.inf

    def _open(self, *settings: int) -> cv2.VideoCapture:
        capture = cv2.VideoCapture(os.fsencode(self.path.resolve()), cv2.CAP_FFMPEG, settings)  # type: ignore[call-overload]
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)  # The intrinsics do not follow a rotation.
        return capture


@dataclass(frozen=True, slots=True)
class VideoFrame:
    video: Video
    number: int

    @property
    def path(self) -> Path:
        return self.video.path

    def pixels(self) -> np.ndarray:
        return self.video.read(self.number)

    def read_size(self) -> Size:
        return self.video.size
