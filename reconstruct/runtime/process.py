"""Process-wide settings: garbage collection, and the output of native libraries."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# Allocations between collections. Python's default of 700 makes importing PyTorch a quarter slower.
GC_THRESHOLD = 10_000

STDOUT, STDERR = 1, 2


def reduce_garbage_collection() -> None:
    """Make the garbage collector run less often. Call this only in our own processes, not in the user's."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # This skips the final collection at exit.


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
    """Flush Python's and C's buffers, whose contents would otherwise reach the wrong stream later."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
