"""Worker pools and their processes. Each worker holds one object, and runs one call on it at a time."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar

from reconstruct.runtime.process import reduce_garbage_collection
from simbridge.parallel.file_transfer import FileBundle

POLL_INTERVAL_S = 1.0  # Workers are polled too, since a dead one's child may hold its pipe open.
EXIT_TIMEOUT_S = 5.0  # An idle worker gets this long to flush what a policy has written, and is then killed.
PR_SET_PDEATHSIG = 1

W = TypeVar("W")  # The object that each worker holds.
W_co = TypeVar("W_co", covariant=True)
R = TypeVar("R")


class WorkerDiedError(RuntimeError):
    """The death of a worker. `code` is its exit status, a negated signal number, or None for a lost node."""

    def __init__(self, pid: int | None, code: int | None, hint: str = "") -> None:
        super().__init__(pid, code, hint)
        self.code = code
        if code is None:
            self.description = "was lost with its node"
        elif code < 0:
            self.description = f"was killed ({signal.strsignal(-code)})"
        else:
            self.description = f"exited with status {code}"

    def __str__(self) -> str:
        pid, _, hint = self.args
        return f"Worker process{f' {pid}' if pid else ''} {self.description} before its work was done.{hint}"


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
    """A pool with a single worker in this process, so nothing is pickled. Closing calls `close_worker`."""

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
    """A pool of worker processes on this machine.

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
                self._processes.pop(index).request_exit()
                process.stop()
        return results

    def close(self) -> None:
        for process in self._processes.values():
            process.request_exit()
        while self._processes:
            self._processes.popitem()[1].stop()


def run_on_each(pool: WorkerPool[W], calls: Sequence[Callable[[W], R]]) -> list[R]:
    """Run the i-th call on the i-th worker, all at once, and return the results in that order."""
    for index, call in enumerate(calls):
        pool.submit(index, call)
    results: dict[int, R] = {}
    while len(results) < len(calls):
        for index, result in pool.collect().items():
            if isinstance(result, WorkerDiedError):
                raise result
            results[index] = result
    return [results[index] for index in range(len(calls))]


class WorkerProcess:
    """One process of a `ProcessPool` (see there for the arguments). The process never outlives its parent.

    It is spawned, since a forked process hangs once PyTorch has run.
    """

    def __init__(self, make: Callable[[], Any], runs_user_code: bool, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, child_end = context.Pipe()
        arguments = child_end, make, threading.current_thread() is threading.main_thread()
        self._process = context.Process(target=_serve, args=arguments, name="simbridge-worker")
        self._idle = False
        self._importing_main = runs_user_code
        hidden = nullcontext() if runs_user_code else _hide_main_script()
        with child_end, _block_interrupts(), hidden, _extend_environment(environment):
            self._process.start()
            # This also runs on garbage collection, and at exit before multiprocessing waits for its children.
            self._kill = util.Finalize(self, _kill, (self._process, self.connection), exitpriority=0)

    def send(self, call: Callable[[Any], Any]) -> None:
        """Start a call, which is given the object that the worker holds."""
        self._idle = False
        with suppress(OSError):  # If the worker has died, `receive` reports that.
            self.connection.send(call)

    def receive(self) -> Any:
        """Return the call's result or raise its error, once `wait_for_any` has reported this worker."""
        try:
            if not self.connection.poll():
                raise EOFError
            content, trace = self.connection.recv()
        except (EOFError, OSError):
            raise self._make_death_error() from None
        self._idle, self._importing_main = True, False
        if trace:
            raise content from RuntimeError(f"In a worker process:\n{trace}")
        return content

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def request_exit(self) -> None:
        if self._idle:
            with suppress(OSError):
                self.connection.send(None)

    def stop(self) -> None:
        try:
            if self._idle:
                self._process.join(EXIT_TIMEOUT_S)
        finally:
            self._kill()

    def _make_death_error(self) -> WorkerDiedError:
        self._process.join(EXIT_TIMEOUT_S)
        code = self._process.exitcode or 0
        hint = ""
        if code == -signal.SIGKILL:
            hint = " If memory ran out, use fewer workers."
        elif self._importing_main:
            hint = " Workers import the main script, so put its work under `if __name__ == '__main__'`."
        return WorkerDiedError(self._process.pid, code, hint)


def wait_for_any(workers: Collection[WorkerProcess]) -> list[WorkerProcess]:
    """Wait until at least one worker has a result or has died, and return all such workers."""
    while not (ready := wait([worker.connection for worker in workers], POLL_INTERVAL_S)):
        if dead := [worker for worker in workers if not worker.is_alive()]:
            return dead
    return [worker for worker in workers if worker.connection in ready]


def _kill(process: BaseProcess, connection: Connection) -> None:
    process.kill()
    process.join()
    connection.close()


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Block SIGINT while a child starts. It inherits the mask, so only the parent acts on Ctrl-C."""
    resource_tracker.ensure_running()  # Starting the tracker later would unblock SIGINT.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _hide_main_script() -> Iterator[None]:
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _extend_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a child to inherit, since libraries read their thread and GPU settings on import."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _serve(parent: Connection, make: Callable[[], Any], from_main_thread: bool) -> None:
    # A handler, unlike the mask or SIG_IGN, is not inherited by programs that a policy starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Compiled code may keep the GIL from that thread, so Linux also watches the parent thread.
    if sys.platform == "linux" and from_main_thread:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    reduce_garbage_collection()
    worker = make()
    with suppress(EOFError, OSError):  # The parent has gone.
        while (call := parent.recv()) is not None:
            try:
                parent.send((call(worker), ""))
            except Exception as error:
                parent.send((_make_picklable(error), traceback.format_exc()))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _make_picklable(error: Exception) -> Exception:
    """Return `error`, or a plain error with its text if it cannot be pickled."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError("".join(traceback.format_exception_only(error)).strip())
    return error
