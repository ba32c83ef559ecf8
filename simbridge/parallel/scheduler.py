"""Deal jobs to a pool's seats as they come free, and deal again those whose worker was lost."""

import logging
import signal
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from simbridge.parallel.file_transfer import FileBundle
from simbridge.parallel.pool import Call, WorkerPool
from simbridge.parallel.worker_process import WorkerDiedError

logger = logging.getLogger(__name__)

# By how its worker ended. These come from outside, though a job that takes all memory may be the cause.
TRIES = {None: 4, -signal.SIGKILL: 2, -signal.SIGTERM: 2}


@dataclass(frozen=True, eq=False)
class Setup:
    """A call that makes a worker ready for jobs, and is made only if it has not been."""

    call: Call
    parcels: tuple[FileBundle, ...] = ()


@dataclass(frozen=True, eq=False)
class JobGroup:
    """Jobs that need the same briefings. Each is a tag and a call, and is taken only when a seat is free."""

    briefings: tuple[Setup, ...]
    jobs: Iterator[tuple[Any, Call]]


@dataclass(frozen=True)
class _Job:
    round: JobGroup
    tag: Any
    call: Call
    tries: int = 1


class Scheduler:
    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        self._briefed: dict[int, tuple[Setup, ...]] = {}

    def deal(self, rounds: Iterable[JobGroup]) -> Iterator[tuple[Any, Any]]:
        """Each job's tag and result, as they end. A job that is given up gives its `WorkerDiedError`."""
        waiting, again, busy = list(rounds), deque[_Job](), dict[int, _Job]()
        while True:
            for seat in self.pool.free_seats():
                if (job := again.popleft() if again else self._next_for(seat, waiting, busy)) is None:
                    break
                self._send(seat, job)
                busy[seat] = job
            if not (busy or again or waiting):
                return
            for seat, result in self.pool.receive().items():
                job = busy.pop(seat)
                if isinstance(result, WorkerDiedError):
                    del self._briefed[seat]
                    if job.tries < TRIES.get(result.code, 1):
                        logger.warning("A worker %s. Its share is run again.", result.how)
                        again.append(replace(job, tries=job.tries + 1))
                        continue
                yield job.tag, result

    def _next_for(self, seat: int, waiting: list[JobGroup], busy: dict[int, _Job]) -> _Job | None:
        """A seat stays with its round, and then goes to the one that the fewest are at."""
        crowds, briefed = Counter(job.round for job in busy.values()), self._briefed.get(seat)
        while waiting:
            chosen = min(waiting, key=lambda each: (each.briefings != briefed, crowds[each]))
            if job := next(chosen.jobs, None):
                return _Job(chosen, *job)
            waiting.remove(chosen)
        return None

    def _send(self, seat: int, job: _Job) -> None:
        new = [each for each in job.round.briefings if each not in self._briefed.get(seat, ())]
        self._briefed[seat] = job.round.briefings
        calls = [*(each.call for each in new), job.call]
        self.pool.send(seat, partial(_in_turn, calls), [parcel for each in new for parcel in each.parcels])


def _in_turn(calls: Sequence[Call], held: Any) -> Any:
    return [call(held) for call in calls][-1]
