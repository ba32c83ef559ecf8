"""For processes of our own: spend less on looking for garbage."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# New objects between searches. Python's 700 makes importing PyTorch and SciPy a quarter slower.
GC_THRESHOLD = 10_000


def reduce_garbage_collection() -> None:
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Nor is there any use in a search at the exit.


STDOUT, STDERR = 1, 2


@contextmanager
def silence_native_output() -> Iterator[None]:
    """Discard all that the process writes to stdout and stderr within the block."""
    _flush_streams()
    with Path(os.devnull).open("wb") as sink, ExitStack() as restore:
        for descriptor in (STDOUT, STDERR):
            with suppress(OSError):  # The stream is closed, so it is silent already.
                original = os.dup(descriptor)
                restore.callback(os.close, original)
                restore.callback(os.dup2, original, descriptor)
                os.dup2(sink.fileno(), descriptor)
        try:
            yield
        finally:
            _flush_streams()


def _flush_streams() -> None:
    """C buffers its output apart from Python, and would print it once the streams are back."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
