"""Errors that are the machine's fault and not ours, in words that say what to do."""

from reconstruct.errors import is_disk_full
from reconstruct.extras import library_advice


def explained(error: BaseException) -> str | None:
    """None for any other error, which is then shown with its traceback."""
    if is_disk_full(error):
        where = f" at {name}" if (name := getattr(error, "filename", None)) else ""
        return f"The disk is full{where}. Earlier output is whole. Make room, and run this again."
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        detail = str(error).partition("\n")[0][:160].rstrip(".") or "none was left"
        return f"Memory ran out ({detail}). Use fewer workers, or a lower quality."
    return library_advice(error) or (explained(error.__cause__) if error.__cause__ else None)
