"""Who runs the physics: stations in worker processes, or one in this process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

from simbridge.sensors.snapshots import Snapshot
from simbridge.simulation import Observation
from simbridge.vector.processes import Kind, Worker, WorkerDiedError, first_to_speak
from simbridge.vector.station import Station

Call = Callable[[Station], Any]

# Gives the named camera observations for each of a batch of moments.
Draw = Callable[[Sequence[str], Sequence[Snapshot]], list[Observation]]


class Crew(Protocol):
    def __len__(self) -> int: ...

    def each(self, calls: Sequence[Call], lasting: str = "") -> list[Any]:
        """Make one call at each station, all at the same time.

        The latest under each `lasting` name is made again for a worker that takes the place of a dead one.
        """

    def deal(self, calls: Iterable[Call], draw: Draw, survive: bool) -> Iterator[tuple[int, Any]]:
        """Make each call at whichever station is free, and yield its index and result when it ends.

        Those that are waiting for images at the same time are drawn together. To `survive`, a worker that
        dies is replaced, and the call's result is the `WorkerDiedError`.
        """

    def close(self) -> None: ...


def hire(workers: int, runs_user_code: bool = False) -> Crew:
    """With no `workers`, all is done in this process, and nothing is pickled."""
    return _InWorkers(workers, runs_user_code) if workers else _Here()


class _Here:
    _draw: Draw

    def __init__(self) -> None:
        self._station = Station(lambda names, snapshot: self._draw(names, [snapshot])[0])

    def __len__(self) -> int:
        return 1

    def each(self, calls: Sequence[Call], lasting: str = "") -> list[Any]:
        return [call(self._station) for call in calls]

    def deal(self, calls: Iterable[Call], draw: Draw, survive: bool) -> Iterator[tuple[int, Any]]:
        self._draw = draw
        for index, call in enumerate(calls):
            yield index, call(self._station)

    def close(self) -> None:
        self._station.close()


class _InWorkers:
    def __init__(self, count: int, runs_user_code: bool) -> None:
        self._runs_user_code = runs_user_code
        self._workers = [Worker(Station, runs_user_code) for _ in range(count)]
        self._lasting: dict[str, Sequence[Call]] = {}

    def __len__(self) -> int:
        return len(self._workers)

    def each(self, calls: Sequence[Call], lasting: str = "") -> list[Any]:
        if lasting:
            self._lasting[lasting] = calls
        for worker, call in zip(self._workers, calls, strict=True):
            worker.send(call)
        return [worker.receive()[1] for worker in self._workers]

    def deal(self, calls: Iterable[Call], draw: Draw, survive: bool) -> Iterator[tuple[int, Any]]:
        waiting, busy = enumerate(calls), dict[Worker, int]()
        while True:
            for worker in self._workers:
                if worker not in busy and (turn := next(waiting, None)):
                    busy[worker] = turn[0]
                    _send(worker, turn[1])
            if not busy:
                return
            looking: dict[Sequence[str], dict[Worker, Snapshot]] = {}
            for worker in first_to_speak(busy):
                try:
                    kind, content = worker.receive()
                except WorkerDiedError as death:
                    if not survive:
                        raise
                    kind, content = Kind.RESULT, death
                    self._replace(worker)
                if kind is Kind.QUESTION:
                    names, snapshot = content
                    looking.setdefault(names, {})[worker] = snapshot
                else:
                    yield busy.pop(worker), content
            for names, snapshots in looking.items():
                for worker, images in zip(snapshots, draw(names, list(snapshots.values())), strict=True):
                    _send(worker, images)

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.stop()

    def _replace(self, dead: Worker) -> None:
        dead.stop()
        index = self._workers.index(dead)
        self._workers[index] = worker = Worker(Station, self._runs_user_code)
        for calls in self._lasting.values():
            worker.send(calls[index])
            worker.receive()


def _send(worker: Worker, message: Any) -> None:
    with suppress(WorkerDiedError):  # It shows again when the worker is listened to.
        worker.send(message)
