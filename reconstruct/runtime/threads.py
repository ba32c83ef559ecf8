"""Count the usable CPU cores, and map a function over a sequence in a pool of that many threads."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


def count_usable_cores() -> int:
    """Return the number of cores that the CPU affinity, the cgroup quota and OMP_NUM_THREADS all allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA_PATH.read_text().split())
        limits.append(math.ceil(quota / period))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))


PREFETCH_THREADS = min(count_usable_cores(), 8)  # Decoders and OpenCV release the GIL.


def prefetch_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `map(work, items)` in order, computed by a thread pool that runs a few items ahead."""
    pool = ThreadPoolExecutor(PREFETCH_THREADS)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * PREFETCH_THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
