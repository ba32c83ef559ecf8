"""Which blocks of voxels exist: the hash table of csrc/common/block_table.h, which lives on the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.choice import get_backend
from cuda_kernels.backends.interface import MAX_ITEMS, KernelArgument
from cuda_kernels.memory import guard_allocation

# As in csrc/common/block_table.h.
BLOCK_SIDE = 8
BLOCK_VOXELS = BLOCK_SIDE**3
KEY_BITS = 21
KEY_OFFSET = 1 << (KEY_BITS - 1)
STALLED_COUNTER = 1
COUNTER_COUNT = 4

KEY_STEPS = np.array([1, 1 << KEY_BITS, 1 << 2 * KEY_BITS])
MAX_BLOCKS = MAX_ITEMS // BLOCK_VOXELS
MIN_BUCKETS_PER_BLOCK = 4  # At the least, so that probes are short.
BUCKET_BYTES = 16
MAX_QUEUED_SEARCHES = 16  # The host queues this many frames before it waits to hear whether they had room.

Frame = TypeVar("Frame")


@contextmanager
def guard_block_allocation(blocks: float, size: int, device: torch.device) -> Iterator[None]:
    """Raise `MemoryError` if there are too many `blocks`, or the `size` bytes for them do not fit."""
    message = f"{blocks:,.0f} blocks of voxels are more than {device} can hold. Use larger voxels."
    if blocks > MAX_BLOCKS:
        raise MemoryError(message)
    try:
        with guard_allocation(size, device, "Voxels"):
            yield
    except MemoryError as error:
        raise MemoryError(message) from error


class BlockTable:
    """A block keeps its slot for good. On a GPU, the order in which slots are given out varies."""

    count: int
    capacity: int
    keys: Tensor  # (capacity,), of which the first `count` are in use.
    listed: Tensor
    counters: Tensor

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.stamp = 0
        self._rebuild(torch.zeros(0, dtype=torch.int64, device=device), capacity)

    def arguments(self) -> tuple[KernelArgument, ...]:
        """SB_TABLE_PARAMETERS, with a new stamp."""
        self.stamp += 1
        return *self._arguments, self.stamp

    def add(self, keys: Tensor) -> None:
        """Make those of some distinct blocks that are missing."""
        present = self.keys[: self.count]
        wanted = torch.cat([present, keys[~torch.isin(keys, present)]])
        self._rebuild(wanted, max(self.capacity, len(wanted)))

    def search_each(self, frames: Sequence[Frame], search: Callable[[Frame], None]) -> None:
        """`search` queues one kernel with `arguments()`. It is called again for frames that had no room."""
        done = 0
        while done < len(frames):
            first_stamp = self.stamp + 1
            try:
                for frame in frames[done : done + MAX_QUEUED_SEARCHES]:
                    search(frame)
            finally:  # A frame that is refused must leave the table usable.
                wanted, stalled_at, *_ = self.counters.tolist()
                self.count = min(wanted, self.capacity)
                if stalled_at:
                    self._grow(wanted)
            done += stalled_at - first_stamp if stalled_at else MAX_QUEUED_SEARCHES

    def _grow(self, wanted: int) -> None:
        try:
            self._rebuild(self.keys[: self.count], max(wanted, self.capacity) * 3 // 2 + 1)
        except MemoryError:
            self._rebuild(self.keys[: self.count], self.capacity)
            raise

    def _rebuild(self, keys: Tensor, capacity: int) -> None:
        size = 1 << (MIN_BUCKETS_PER_BLOCK * capacity - 1).bit_length()
        with guard_block_allocation(capacity, size * BUCKET_BYTES, keys.device):
            held, entries = keys.new_full((size,), -1), keys.new_full((size, 2), -1, dtype=torch.int32)
            self.keys, self.listed = keys.new_empty(capacity), entries.new_empty(capacity)
        self.count, self.capacity = len(keys), capacity
        self.keys[: self.count] = keys
        self.counters = entries.new_tensor([self.count] + [0] * (COUNTER_COUNT - 1))
        self._arguments = (held, entries, self.keys, self.listed, self.counters, size, capacity)
        get_backend(keys.device).each("index_blocks", self.count, *self.arguments())
        if self.count and self.counters[STALLED_COUNTER]:
            self._rebuild(keys, 2 * capacity)
