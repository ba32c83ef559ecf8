"""For processes of our own: spend less on looking for garbage."""

import atexit
import gc

# New objects between searches. Python's 700 makes importing PyTorch and SciPy a quarter slower.
GC_THRESHOLD = 10_000


def reduce_garbage_collection() -> None:
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Nor is there any use in a search at the exit.
