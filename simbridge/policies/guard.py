"""Confine a policy's errors and hangs to one episode, and distinguish them from infrastructure faults."""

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

MAX_REASON_CHARS = 300
MAX_CHAINED_EXCEPTIONS = 10


class EpisodeError(Exception):
    """An error that ends an episode early. `reason` is one line, with any credentials removed."""

    def __init__(self, kind: str, reason: str) -> None:
        self.kind = kind
        self.reason = " ".join(redact(reason).split())[:MAX_REASON_CHARS]
        super().__init__(kind, self.reason)

    def __str__(self) -> str:
        return self.reason


class PolicyError(EpisodeError):
    """An error that the policy caused, so the episode counts as a failure. `kind` is an `ErrorKind`."""


class InfrastructureError(EpisodeError):
    """A fault that is not the policy's, so the episode is retried or left out of the results.

    `kind` is "unreachable", "disconnected", "node_lost", "not_loaded" or "skipped".
    """


class _PolicyTimeout(BaseException):
    """The interruption of a policy that is out of time. A policy's `except Exception` does not catch it."""


@dataclass(frozen=True)
class PolicyGuard:
    """A context for calls into a policy, which limits their time and classifies their exceptions.

    If the process is `expendable`, a timeout kills it, which also ends a hang in compiled code. Otherwise it
    interrupts the policy. Timeouts apply only on the main thread.
    """

    seconds: float
    expendable: bool = False

    @contextmanager
    def __call__(self, kind: ErrorKind) -> Iterator[None]:
        """Raise any error in the block as an `EpisodeError`, which by default is of this `kind`."""
        try:
            with self._limit_time():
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
            if error.code == 128 + signal.SIGTERM:  # The command itself exits this way on SIGTERM.
                raise
            raise PolicyError(kind, f"It called exit({error.code!r}).") from error

    def make_timeout_error(self) -> PolicyError:
        return PolicyError("hung", f"It gave no answer within {self.seconds:g} s.")

    @contextmanager
    def _limit_time(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, signal.SIG_DFL if self.expendable else _interrupt)
        # The timer repeats, in case a bare `except` swallows it. Any timer of the caller's is paused.
        previous = signal.setitimer(signal.ITIMER_REAL, self.seconds, 1.0)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
            signal.setitimer(signal.ITIMER_REAL, *previous)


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
    message = (redact(str(error)).strip().splitlines() or [""])[-1 if "TorchScript" in str(error) else 0]
    return f"{type(error).__name__}: {message[:200]} ({last.filename.rpartition('/')[2]}, line {last.lineno})"
