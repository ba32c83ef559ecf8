"""Working memory for the CPU kernels. It is used again, because the first touch of each page is slow."""

import weakref

import numpy as np

ALIGNMENT_BYTES = 64  # Bytes: the widest set of lanes, and a cache line.
MAX_IDLE_BUFFERS = 8  # Buffers of one size.
MAX_POOLED_BYTES = 1 << 27  # Bytes.


class ArrayPool:
    """Buffers have sizes that are powers of two. The part of one that is never touched takes no memory."""

    def __init__(self) -> None:
        self._idle: dict[int, list[np.ndarray]] = {}

    def empty(self, count: int, dtype: type) -> np.ndarray:
        """A flat, aligned array. Its memory returns to the pool once it and all views of it are gone."""
        size = max(count * np.dtype(dtype).itemsize, ALIGNMENT_BYTES)
        if size > MAX_POOLED_BYTES:
            return np.frombuffer(_allocate_aligned(size), dtype, count)
        size = 1 << (size - 1).bit_length()
        idle = self._idle.setdefault(size, [])
        try:  # Threads may share a pool, and `pop` is atomic.
            buffer = idle.pop()
        except IndexError:
            buffer = _allocate_aligned(size)
        # Through a memoryview, so that a view of the array holds the array itself.
        array: np.ndarray = np.frombuffer(buffer.data, dtype, count)
        weakref.finalize(array, _return_to_pool, idle, buffer)
        return array


def _allocate_aligned(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT_BYTES, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT_BYTES :][:size]


def _return_to_pool(idle: list[np.ndarray], buffer: np.ndarray) -> None:
    if len(idle) < MAX_IDLE_BUFFERS:
        idle.append(buffer)
