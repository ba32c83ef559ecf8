"""A worker process that holds one object and makes calls on it. It never outlives its parent."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from reconstruct.runtime.garbage_collection import reduce_garbage_collection

# A death shows at once as a closed pipe, unless a child of the worker holds that open. So it is also polled.
POLL_INTERVAL_S = 1.0

# An idle worker gets this long to flush what a policy has written, and is then killed.
EXIT_TIMEOUT_S = 5.0

PR_SET_PDEATHSIG = 1


class WorkerDiedError(RuntimeError):
    """`code` is its exit status, minus a signal's number, or None if its whole machine was lost."""

    def __init__(self, pid: int | None, code: int | None, hint: str = "") -> None:
        super().__init__(pid, code, hint)
        self.code, self.description = code, "was lost with its node"
        if code is not None:
            self.description = (
                f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
            )

    def __str__(self) -> str:
        pid, _, hint = self.args
        return f"Worker process{f' {pid}' if pid else ''} {self.description} before its work was done.{hint}"


class WorkerProcess:
    """One process of a `ProcessPool`. It is spawned, since a fork hangs once PyTorch has run.

    `make` gives the object to hold, and `environment` is added to the process's own.
    Only a worker that `runs_user_code` imports the main script, with PyTorch and all else that that loads.
    """

    def __init__(
        self, make: Callable[[], Any], runs_user_code: bool, environment: Mapping[str, str] | None = None
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        arguments = theirs, make, threading.current_thread() is threading.main_thread()
        self._process = context.Process(target=_serve, args=arguments, name="simbridge-worker")
        self._idle, self._importing_main = False, runs_user_code
        hidden = nullcontext() if runs_user_code else _hide_main_script()
        with theirs, _block_interrupts(), hidden, _extend_environment(environment or {}):
            self._process.start()
            # It also runs when this is collected, and at exit before multiprocessing waits for its children.
            self._kill = util.Finalize(self, _kill, (self._process, self.connection), exitpriority=0)

    def send(self, call: Callable[[Any], Any]) -> None:
        """Start a call, which is given the object that the worker holds."""
        self._idle = False
        with suppress(OSError):  # A death shows when the worker is listened to.
            self.connection.send(call)

    def receive(self) -> Any:
        """Return the call's result or raise its error, once `wait_for_any` has reported this worker."""
        try:
            if not self.connection.poll():
                raise EOFError
            content, trace = self.connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        self._idle, self._importing_main = True, False
        if trace:
            raise content from RuntimeError(f"In a worker process:\n{trace}")
        return content

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def dismiss(self) -> None:
        """Let an idle worker begin to exit."""
        if self._idle:
            with suppress(OSError):
                self.connection.send(None)

    def stop(self) -> None:
        try:
            if self._idle:
                self._process.join(EXIT_TIMEOUT_S)
        finally:
            self._kill()

    def _death(self) -> WorkerDiedError:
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
    """Ctrl-C reaches the whole process group. A child inherits this mask, so only the parent acts on it."""
    resource_tracker.ensure_running()  # Starting it would lift the mask.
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
    """Libraries count their threads and GPUs as they load, before any call of ours could tell them."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _serve(parent: Connection, make: Callable[[], Any], from_main_thread: bool) -> None:
    # A handler, unlike the mask or SIG_IGN, is not handed down to programs that a policy starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Compiled code may keep the GIL from that thread. Linux needs none, but goes by the parent's thread.
    if sys.platform == "linux" and from_main_thread:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    reduce_garbage_collection()
    held = make()
    with suppress(EOFError, OSError):  # The parent has gone.
        while (call := parent.recv()) is not None:
            try:
                parent.send((call(held), ""))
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
