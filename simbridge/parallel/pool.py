"""Worker pools. Each worker holds one object, and runs one call on that object at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from simbridge.parallel.file_transfer import FileBundle
from simbridge.parallel.worker_process import WorkerDiedError, WorkerProcess, wait_for_any

W = TypeVar("W")  # The object that each worker holds.
W_co = TypeVar("W_co", covariant=True)
R = TypeVar("R")


class WorkerPool(Protocol[W_co]):
    """A fixed number of workers, addressed by index. A worker that dies is replaced by a fresh one."""

    def __len__(self) -> int: ...

    def list_idle(self) -> list[int]:
        """Return the indices of the workers that can take a call."""

    def submit(self, index: int, call: Callable[[W_co], object], files: Sequence[FileBundle] = ()) -> None:
        """Start `call` on an idle worker. A worker on another machine receives `files` first."""

    def collect(self) -> dict[int, Any]:
        """Wait until a worker becomes idle, and return the finished results by worker index.

        The result of a worker that died is its `WorkerDiedError`. An exception in a call is raised here.
        """

    def close(self) -> None: ...


class InProcessPool(Generic[W]):
    """A single worker in this process, so nothing is pickled. `close_worker` runs when the pool closes."""

    def __init__(self, worker: W, close_worker: Callable[[W], None]) -> None:
        self._worker, self._close_worker = worker, close_worker
        self._calls: list[Callable[[W], object]] = []

    def __len__(self) -> int:
        return 1

    def list_idle(self) -> list[int]:
        return [] if self._calls else [0]

    def submit(self, index: int, call: Callable[[W], object], files: Sequence[FileBundle] = ()) -> None:
        self._calls.append(call)

    def collect(self) -> dict[int, Any]:
        return {0: self._calls.pop()(self._worker)}

    def close(self) -> None:
        self._close_worker(self._worker)


class ProcessPool(Generic[W]):
    """Worker processes on this machine.

    Args:
        make_worker: Creates the object that a worker holds. It is called in the worker's process.
        environments: The additional environment variables of each worker.
        runs_user_code: Whether workers import the main script, where the user's classes may be defined.
        single_use: Whether each call gets a new process.
    """

    def __init__(
        self,
        make_worker: Callable[[], W],
        environments: Sequence[Mapping[str, str]],
        runs_user_code: bool = True,
        single_use: bool = False,
    ) -> None:
        self._start = lambda index: WorkerProcess(make_worker, runs_user_code, environments[index])
        self._count = len(environments)
        self._single_use = single_use
        self._busy: set[int] = set()
        self._processes = {} if single_use else {index: self._start(index) for index in range(self._count)}

    def __len__(self) -> int:
        return self._count

    def list_idle(self) -> list[int]:
        return [index for index in range(self._count) if index not in self._busy]

    def submit(self, index: int, call: Callable[[W], object], files: Sequence[FileBundle] = ()) -> None:
        if index not in self._processes:
            self._processes[index] = self._start(index)
        self._busy.add(index)
        self._processes[index].send(call)

    def collect(self) -> dict[int, Any]:
        indices = {self._processes[index]: index for index in self._busy}
        results = {}
        for process in wait_for_any(indices):
            index = indices[process]
            self._busy.remove(index)
            try:
                results[index] = process.receive()
            except WorkerDiedError as death:
                results[index] = death
            if self._single_use or isinstance(results[index], WorkerDiedError):
                self._processes.pop(index).dismiss()
                process.stop()
        return results

    def close(self) -> None:
        for process in self._processes.values():
            process.dismiss()
        while self._processes:
            self._processes.popitem()[1].stop()


def run_on_each(pool: WorkerPool[W], calls: Sequence[Callable[[W], R]]) -> list[R]:
    """Run the i-th call on the i-th worker, all at once, and return the results in that order.

    Raises:
        WorkerDiedError: A worker died during its call.
    """
    for index, call in enumerate(calls):
        pool.submit(index, call)
    results: dict[int, R] = {}
    while len(results) < len(calls):
        for index, result in pool.collect().items():
            if isinstance(result, WorkerDiedError):
                raise result
            results[index] = result
    return [results[index] for index in range(len(calls))]
