"""Policies beside the physics. A process has one copy of each policy, and plays one episode at a time."""

import logging
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TypeVar

from reconstruct.errors import InputError
from simbridge.arguments import whole_number
from simbridge.control import Control
from simbridge.policies.driver import USUAL, Driver
from simbridge.policies.loading import PolicyLike
from simbridge.simulation import Simulation
from simbridge.vector.crews import hire
from simbridge.vector.station import Station

Outcome = TypeVar("Outcome")

SEND_BY_NAME = "Put it in a module and give it as 'module:function', or use one worker."

# What a worker process holds between episodes.
_pickled_policies: dict[str, tuple[bytes, Control]] = {}


class Troupe:
    """Policies, and a crew to play them. Unless they are `apart`, that is this process, with no pickling."""

    def __init__(
        self, policies: Mapping[str, PolicyLike], workers: int, usual: Control = USUAL, isolate: bool = False
    ) -> None:
        self.apart = whole_number("workers", workers, at_least=1) > 1 or isolate
        self.drivers = {name: Driver(name, source, usual) for name, source in policies.items()}
        self._parcel = {
            name: (_pickle(name, source), usual) for name, source in policies.items() if self.apart
        }
        self.crew = hire(workers * self.apart, runs_user_code=True)  # They start while the scenes are read.

    def job(
        self, policy: str, play: Callable[[Driver, Simulation], Outcome]
    ) -> Callable[[Simulation], Outcome]:
        """For `SceneVectorEnv.run`."""
        if not self.apart:
            return partial(play, self.drivers[policy])
        self.deliver()
        return partial(_play_delivered, policy, play)

    def deliver(self) -> None:
        """Hand the workers their policies, if they do not have them yet. None may be busy."""
        if self._parcel:
            import torch  # Workers import this module, and are spared it.

            threads = max(1, torch.get_num_threads() // len(self.crew))
            self.crew.each([partial(_accept, self._parcel, threads)] * len(self.crew), lasting="policies")
            self._parcel = {}

    def close(self) -> None:
        for driver in self.drivers.values():
            driver.close()
        self.crew.close()


def _play_delivered(
    policy: str, play: Callable[[Driver, Simulation], Outcome], simulation: Simulation
) -> Outcome:
    return play(_driver(policy), simulation)


def _pickle(name: str, policy: PolicyLike) -> bytes:
    try:
        return pickle.dumps(policy)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"Policy {name!r} cannot be sent to a worker: {error}. {SEND_BY_NAME}") from error


def _accept(policies: Mapping[str, tuple[bytes, Control]], threads: int, station: Station) -> None:
    _pickled_policies.update(policies)
    logging.getLogger("simbridge").setLevel(logging.ERROR)  # The parent has said it all, in loading them.
    # PyTorch is left for the main script or a policy to load, and reads these if that is yet to come.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)


@cache
def _driver(name: str) -> Driver:
    pickled, usual = _pickled_policies[name]
    try:
        policy = pickle.loads(pickled)
    except (AttributeError, ImportError) as error:  # It was defined in a notebook, say.
        raise InputError(f"Policy {name!r} cannot be found by a worker: {error}. {SEND_BY_NAME}") from error
    return Driver(name, policy, usual)
