"""Errors that are the machine's fault and not ours, in words that say what to do."""

import re

from reconstruct.core.errors import is_disk_full
from reconstruct.runtime.extras import explain_missing_library

# A kernel's fault is reported by whichever later call meets it: ours, PyTorch's, cuBLAS's or cuDNN's. These
# are matched by their text, since an error from a worker process may have lost its type.
GPU_FAILURE_PATTERN = re.compile(r"\b(?:CUDA (?:driver )?error|cuDNN error).*")


def explain_system_error(error: BaseException) -> str | None:
    """None for any other error, which is then shown with its traceback."""
    if is_disk_full(error):
        where = f" at {name}" if (name := getattr(error, "filename", None)) else ""
        return f"The disk is full{where}. Earlier output is whole. Make room, and run this again."
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        detail = str(error).partition("\n")[0][:160].rstrip(".") or "none was left"
        return f"Memory ran out ({detail}). Use fewer workers, or a lower quality."
    if isinstance(error, RuntimeError) and (failure := GPU_FAILURE_PATTERN.search(str(error))):
        return (
            f"The GPU failed ({failure[0].rstrip('.')}). "
            "Run this again with --device cpu, or run `simbridge doctor` to check the GPU."
        )
    return explain_missing_library(error) or (
        explain_system_error(error.__cause__) if error.__cause__ else None
    )
