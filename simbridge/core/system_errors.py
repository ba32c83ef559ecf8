"""Turn failures of the machine, such as a full disk or a GPU fault, into messages that say what to do."""

import re

from reconstruct.core.errors import is_disk_full
from reconstruct.runtime.extras import explain_missing_library

# A CUDA fault is reported by a later call, which may be into our kernels, PyTorch, cuBLAS or cuDNN. It is
# matched by its text, since an error from a worker process may have lost its type.
GPU_FAILURE_PATTERN = re.compile(r"\b(?:CUDA (?:driver )?error|cuDNN error).*")


def explain_system_error(error: BaseException) -> str | None:
    """Return advice for a disk, memory, GPU or missing-library error, or None for any other error."""
    if is_disk_full(error):
        where = f" at {name}" if (name := getattr(error, "filename", None)) else ""
        return f"The disk is full{where}. Earlier output is intact. Make room, and run this again."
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
