"""Refuse work that cannot fit in memory. The system would grant it, and kill the process on first touch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Asking the system costs more than a small render, which a machine that runs PyTorch has room for.
MAX_UNCHECKED_BYTES = 1 << 28


@contextmanager
def guard_allocation(size: int, device: torch.device, what: str) -> Iterator[None]:
    """Raise `MemoryError` if the block, which allocates about `size` bytes for `what`, does not fit."""
    message = (
        f"{what} need {size / 1e9:.1f} GB, which {device} does not have free. "
        "Draw fewer views at once, smaller images or fewer Gaussians."
    )
    if device.type == "cpu" and size > MAX_UNCHECKED_BYTES:
        import psutil  # A GPU host may have nothing but PyTorch and cuda-core.

        if size > psutil.virtual_memory().available:
            raise MemoryError(message)
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(message) from error
