"""Seats for workers. A seat makes one call at a time, and gets a new process when its last one has gone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from simbridge.parallel.file_transfer import FileBundle
from simbridge.parallel.worker_process import Worker, WorkerDiedError, wait_for_any

Call = Callable[[Any], Any]


class WorkerPool(Protocol):
    def __len__(self) -> int: ...

    def free_seats(self) -> list[int]: ...

    def send(self, seat: int, call: Call, parcels: Sequence[FileBundle]) -> None: ...

    def receive(self) -> dict[int, Any]:
        """Wait until a seat is free, and give the results so far. A death is one. Other errors are raised."""

    def close(self) -> None: ...


class InProcessPool:
    """Nothing is pickled."""

    def __init__(self, held: Any) -> None:
        self._held = held
        self._calls: list[Call] = []

    def __len__(self) -> int:
        return 1

    def free_seats(self) -> list[int]:
        return [] if self._calls else [0]

    def send(self, seat: int, call: Call, parcels: Sequence[FileBundle]) -> None:
        self._calls.append(call)

    def receive(self) -> dict[int, Any]:
        return {0: self._calls.pop()(self._held)}

    def close(self) -> None:
        self._held.close()


class ProcessPool:
    """A seat for each environment. Where workers are `single_use`, each call has a process to itself."""

    def __init__(
        self,
        make: Callable[[], Any],
        environments: Sequence[Mapping[str, str]],
        runs_user_code: bool = True,
        single_use: bool = False,
    ) -> None:
        self._start = lambda seat: Worker(make, runs_user_code, environments[seat])
        self._count, self._single_use, self._busy = len(environments), single_use, set[int]()
        self._workers = {} if single_use else {seat: self._start(seat) for seat in range(self._count)}

    def __len__(self) -> int:
        return self._count

    def free_seats(self) -> list[int]:
        return [seat for seat in range(self._count) if seat not in self._busy]

    def send(self, seat: int, call: Call, parcels: Sequence[FileBundle]) -> None:
        if seat not in self._workers:
            self._workers[seat] = self._start(seat)
        self._busy.add(seat)
        self._workers[seat].send(call)

    def receive(self) -> dict[int, Any]:
        seats, results = {self._workers[seat]: seat for seat in self._busy}, {}
        for worker in wait_for_any(seats):
            self._busy.remove(seat := seats[worker])
            try:
                results[seat] = worker.receive()
            except WorkerDiedError as death:
                results[seat] = death
            if self._single_use or isinstance(results[seat], WorkerDiedError):
                self._workers.pop(seat).dismiss()
                worker.stop()
        return results

    def close(self) -> None:
        for worker in self._workers.values():
            worker.dismiss()
        while self._workers:
            self._workers.popitem()[1].stop()
