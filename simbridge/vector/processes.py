"""A worker process that holds one object and makes calls on it. It never outlives its parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import Enum, auto
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

# A death shows at once as a closed pipe, unless a child of the worker holds that open. So it is also polled.
POLL_SECONDS = 1.0

# An idle worker gets this long to flush what a policy has written, and is then killed.
EXIT_SECONDS = 5.0


class Kind(Enum):
    RESULT = auto()
    QUESTION = auto()  # The call waits until it is sent an answer.
    ERROR = auto()


class WorkerDiedError(RuntimeError):
    def __init__(self, pid: int | None, code: int, hint: str) -> None:
        self.how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        self.by_alarm = code == -signal.SIGALRM
        super().__init__(f"Worker process {pid} {self.how} before its work was done.{hint}")


class Worker:
    """It is spawned, since a fork hangs once PyTorch has run.

    `make` gets a function that puts its arguments to the parent as a question, and gives the object to hold.
    Only a worker that `runs_user_code` imports the main script, with PyTorch and all else that that loads.
    """

    def __init__(self, make: Callable[[Callable[..., Any]], Any], runs_user_code: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make), name="simbridge-worker")
        self._idle, self._importing_main = False, runs_user_code
        with theirs, _interrupts_held(), nullcontext() if runs_user_code else _main_script_hidden():
            self._process.start()
            # It also runs when this is collected, and at exit before multiprocessing waits for its children.
            self._kill = util.Finalize(self, _kill, (self._process, self.connection), exitpriority=0)

    def send(self, message: Any) -> None:
        """A call, which takes the object that the worker holds, or the answer to a question."""
        self._idle = False
        try:
            self.connection.send(message)
        except OSError:
            raise self._death() from None

    def receive(self) -> tuple[Kind, Any]:
        """The call's result or its question. Its error is raised."""
        first_to_speak([self])
        try:
            if not self.connection.poll():
                raise EOFError
            kind, content = self.connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        self._idle, self._importing_main = kind is not Kind.QUESTION, False
        if kind is Kind.ERROR:
            error, trace = content
            raise error from RuntimeError(f"In a worker process:\n{trace}")
        return kind, content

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
                self._process.join(EXIT_SECONDS)
        finally:
            self._kill()

    def _death(self) -> WorkerDiedError:
        self._process.join(EXIT_SECONDS)
        code = self._process.exitcode or 0
        hint = ""
        if code == -signal.SIGKILL:
            hint = " If memory ran out, use fewer workers."
        elif self._importing_main:
            hint = " Workers import the main script, so put its work under `if __name__ == '__main__'`."
        return WorkerDiedError(self._process.pid, code, hint)


def first_to_speak(workers: Collection[Worker]) -> list[Worker]:
    """Wait until at least one has something to be received, or has died, and give all such."""
    while not (ready := wait([worker.connection for worker in workers], POLL_SECONDS)):
        if dead := [worker for worker in workers if not worker.is_alive()]:
            return dead
    return [worker for worker in workers if worker.connection in ready]


def _kill(process: BaseProcess, connection: Connection) -> None:
    process.kill()
    process.join()
    connection.close()


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ctrl-C reaches the whole process group. A child inherits this mask, so only the parent acts on it."""
    resource_tracker.ensure_running()  # Starting it would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _serve(parent: Connection, make: Callable[[Callable[..., Any]], Any]) -> None:
    def ask(*question: Any) -> Any:
        parent.send((Kind.QUESTION, question))
        return parent.recv()

    # A handler, unlike the mask or SIG_IGN, is not handed down to programs that a policy starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    held = make(ask)
    with suppress(EOFError, OSError):  # The parent has gone.
        while (call := parent.recv()) is not None:
            try:
                parent.send((Kind.RESULT, call(held)))
            except Exception as error:
                parent.send((Kind.ERROR, (_portable(error), traceback.format_exc())))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _portable(error: Exception) -> Exception:
    """`error`, or its words if it would not survive the pipe."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError("".join(traceback.format_exception_only(error)).strip())
    return error
