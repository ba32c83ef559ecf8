"""Work on a sequence in threads, only a few items ahead of its use, so that memory stays bounded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from reconstruct.runtime.cores import count_usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

PREFETCH_THREADS = min(count_usable_cores(), 8)  # Decoders and OpenCV release the GIL.


def prefetch_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map(work, items)`."""
    pool, pending = ThreadPoolExecutor(PREFETCH_THREADS), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * PREFETCH_THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
