"""Refuse allocations that do not fit. Linux would grant them, and kill the process when they are used."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Smaller allocations are not checked, since querying free memory costs more than a small render.
MAX_UNCHECKED_BYTES = 1 << 28


@contextmanager
def guard_allocation(size: int, device: torch.device, label: str) -> Iterator[None]:
    """Raise `MemoryError` if the `with` block's allocation of about `size` bytes does not fit."""
    message = (
        f"{label} need {size / 1e9:.1f} GB, which {device} does not have free. "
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
