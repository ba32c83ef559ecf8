"""Keep a policy's errors and hangs to the episode in which they happen, and tell them from outside faults."""

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NoReturn

from reconstruct.core.errors import InputError
from simbridge.core.credentials import redact

ErrorKind = Literal["raised", "bad_action", "hung", "crashed"]
FaultKind = Literal["unreachable", "disconnected", "node_lost", "not_loaded", "skipped"]

MAX_REASON_CHARS = 300
MAX_CHAINED_EXCEPTIONS = 10  # That are followed in a chain of exceptions.


class EpisodeError(Exception):
    """Why an episode ended early. `reason` is one line without credentials."""

    def __init__(self, kind: str, reason: str) -> None:
        self.kind, self.reason = kind, " ".join(redact(reason).split())[:MAX_REASON_CHARS]
        super().__init__(kind, self.reason)

    def __str__(self) -> str:
        return self.reason


class PolicyError(EpisodeError):
    """The policy's own doing, of an `ErrorKind`. The episode counts as a failure."""


class InfrastructureError(EpisodeError):
    """A `FaultKind` that says nothing of the policy. The episode is played again, or else left out."""


class _PolicyTimeout(BaseException):
    """No `except Exception` in a policy catches it."""


@dataclass(frozen=True)
class PolicyGuard:
    """In a process that is `expendable`, the timer kills it, which also ends a hang in compiled code.

    Otherwise it interrupts the policy, which only the main thread can do.
    """

    seconds: float
    expendable: bool = False

    @contextmanager
    def __call__(self, kind: ErrorKind) -> Iterator[None]:
        """Whatever goes wrong in the block is raised as an `EpisodeError`, by default of this `kind`."""
        try:
            with self._timer():
                yield
        except _PolicyTimeout:
            raise self.make_timeout_error() from None
        except EpisodeError:
            raise
        except Exception as error:
            if lost := _find_connection_error(error):  # The policy is a client of the user's own server.
                fault = "unreachable" if isinstance(lost, ConnectionRefusedError) else "disconnected"
                raise InfrastructureError(fault, _describe_exception(error)) from error
            raise PolicyError(kind, _describe_exception(error)) from error
        except SystemExit as error:
            if error.code == 128 + signal.SIGTERM:  # How the command stops when it is told to.
                raise
            raise PolicyError(kind, f"It called exit({error.code!r}).") from error

    def make_timeout_error(self) -> PolicyError:
        return PolicyError("hung", f"It gave no answer within {self.seconds:g} s.")

    @contextmanager
    def _timer(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, signal.SIG_DFL if self.expendable else _interrupt)
        # It repeats, in case a bare `except` swallows it. A timer of the caller's own waits meanwhile.
        theirs = signal.setitimer(signal.ITIMER_REAL, self.seconds, 1.0)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
            signal.setitimer(signal.ITIMER_REAL, *theirs)


def _interrupt(*_: object) -> NoReturn:
    raise _PolicyTimeout


def _find_connection_error(error: BaseException | None) -> ConnectionError | None:
    """Return the socket's error that led to `error`. HTTP clients wrap it in errors of their own."""
    for _ in range(MAX_CHAINED_EXCEPTIONS):
        if error is None or isinstance(error, ConnectionError):
            return error
        error = error.__cause__ or error.__context__
    return None


def _describe_exception(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    # TorchScript puts its whole trace before the message.
    words = (redact(str(error)).strip().splitlines() or [""])[-1 if "TorchScript" in str(error) else 0]
    return f"{type(error).__name__}: {words[:200]} ({last.filename.rpartition('/')[2]}, line {last.lineno})"
