"""What a worker holds between episodes. It loads PyTorch only once a policy does, or looks at a camera."""

import logging
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

from reconstruct.core.errors import InputError
from simbridge.envs.config import EnvConfig
from simbridge.envs.simulation import Simulation
from simbridge.parallel.file_transfer import FileBundle
from simbridge.policies.guard import InfrastructureError
from simbridge.policies.runner import PolicyRunner
from simbridge.robots.control_modes import Control

SEND_BY_NAME = "Put it in a module and give it as 'module:function', or use one worker."


Play = Callable[[PolicyRunner, Simulation], Any]


class SentPolicy(NamedTuple):
    pickled: bytes
    files: str  # The digest of its files when the run began.
    parcel: FileBundle | None = None  # If there is one, the policy is a path inside it.


class RolloutWorker:
    def __init__(self, drivers: Mapping[str, PolicyRunner] | None = None) -> None:
        self._drivers = dict(drivers or {})
        self._playground: Simulation | None = None

    def accept(self, policies: Mapping[str, SentPolicy], usual: Control, code: Sequence[FileBundle]) -> None:
        self._sent, self._usual = policies, usual
        sys.path[:0] = [str(parcel.locate()) for parcel in code]
        logging.getLogger("simbridge").setLevel(logging.ERROR)  # The parent has said it all, in loading them.

    def enter(self, config: EnvConfig, device: str, scene: FileBundle) -> None:
        self.close()
        self._playground = Simulation(replace(config, folder=scene.locate(), device=device))

    def play(self, policy: str, play: Play) -> Any:
        """The result is an `InfrastructureError` if the policy cannot be made here."""
        assert self._playground is not None
        if policy not in self._drivers:
            source = _received(policy, self._sent[policy])
            try:
                driver = PolicyRunner(policy, source, self._usual)
            except InputError as error:
                return InfrastructureError("not_loaded", str(error))
            if isinstance(source, str | PathLike) and driver.stamp.files != self._sent[policy].files:
                driver.close()
                return InfrastructureError("not_loaded", f"The files of {policy!r} changed during the run.")
            self._drivers[policy] = driver
        return play(self._drivers[policy], self._playground)

    def close(self) -> None:
        if self._playground is not None:
            self._playground.close()
            self._playground = None


def _received(name: str, sent: SentPolicy) -> Any:
    try:
        policy = pickle.loads(sent.pickled)
    except (AttributeError, ImportError) as error:  # It was defined in a notebook, say.
        raise InputError(f"Policy {name!r} cannot be found by a worker: {error}. {SEND_BY_NAME}") from error
    return policy if sent.parcel is None else f"{sent.parcel.locate()}/{policy}"
