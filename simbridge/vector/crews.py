"""Who runs the physics: stations in worker processes, or one in this process."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from simbridge.sensors.snapshots import Snapshot
from simbridge.simulation import Observation
from simbridge.vector.processes import Kind, Worker, first_to_speak
from simbridge.vector.station import Station

Call = Callable[[Station], Any]

# Gives the named camera observations for each of a batch of moments.
Draw = Callable[[Sequence[str], Sequence[Snapshot]], list[Observation]]


class Crew(Protocol):
    def __len__(self) -> int: ...

    def each(self, calls: Sequence[Call]) -> list[Any]:
        """Make one call at each station, all at the same time."""

    def deal(self, calls: Sequence[Call], draw: Draw) -> Iterator[tuple[int, Any]]:
        """Make each call at whichever station is free, and yield its index and result when it ends.

        Those that are waiting for images at the same time are drawn together.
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

    def each(self, calls: Sequence[Call]) -> list[Any]:
        return [call(self._station) for call in calls]

    def deal(self, calls: Sequence[Call], draw: Draw) -> Iterator[tuple[int, Any]]:
        self._draw = draw
        for index, call in enumerate(calls):
            yield index, call(self._station)

    def close(self) -> None:
        self._station.close()


class _InWorkers:
    def __init__(self, count: int, runs_user_code: bool) -> None:
        self._workers = [Worker(Station, runs_user_code) for _ in range(count)]

    def __len__(self) -> int:
        return len(self._workers)

    def each(self, calls: Sequence[Call]) -> list[Any]:
        for worker, call in zip(self._workers, calls, strict=True):
            worker.send(call)
        return [worker.receive()[1] for worker in self._workers]

    def deal(self, calls: Sequence[Call], draw: Draw) -> Iterator[tuple[int, Any]]:
        waiting, busy = deque(enumerate(calls)), dict[Worker, int]()
        while waiting or busy:
            for worker in self._workers:
                if waiting and worker not in busy:
                    busy[worker], call = waiting.popleft()
                    worker.send(call)
            looking: dict[Sequence[str], dict[Worker, Snapshot]] = {}
            for worker in first_to_speak(busy):
                kind, content = worker.receive()
                if kind is Kind.QUESTION:
                    names, snapshot = content
                    looking.setdefault(names, {})[worker] = snapshot
                else:
                    yield busy.pop(worker), content
            for names, snapshots in looking.items():
                for worker, images in zip(snapshots, draw(names, list(snapshots.values())), strict=True):
                    worker.send(images)

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.stop()
