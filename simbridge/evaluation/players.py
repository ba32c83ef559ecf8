"""Play trials beside the physics. A process has one copy of each policy, and plays one episode at a time."""

import os
import pickle
import sys
from collections.abc import Mapping
from functools import cache, partial

from reconstruct.errors import InputError
from simbridge.evaluation.episodes import Episode, Trial, play
from simbridge.policies.driver import Driver
from simbridge.policies.loading import PolicyLike
from simbridge.simulation import Simulation
from simbridge.vector.crews import Call
from simbridge.vector.station import Station

SEND_BY_NAME = "Put it in a module and give it as 'module:function', or use one worker."

# What a worker process holds between episodes.
_pickled_policies: dict[str, bytes] = {}


def delivery(policies: Mapping[str, PolicyLike], threads: int) -> Call:
    """The call that hands a worker its copies of `policies`, and its share of PyTorch's threads."""
    return partial(_accept, {name: _pickle(name, policy) for name, policy in policies.items()}, threads)


def play_delivered(trial: Trial, simulation: Simulation) -> Episode:
    return play(_driver(trial.policy), trial, simulation)


def _pickle(name: str, policy: PolicyLike) -> bytes:
    try:
        return pickle.dumps(policy)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"Policy {name!r} cannot be sent to a worker: {error}. {SEND_BY_NAME}") from error


def _accept(policies: Mapping[str, bytes], threads: int, station: Station) -> None:
    _pickled_policies.update(policies)
    # PyTorch is left for the main script or a policy to load, and reads these if that is yet to come.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)


@cache
def _driver(name: str) -> Driver:
    try:
        policy = pickle.loads(_pickled_policies[name])
    except (AttributeError, ImportError) as error:  # It was defined in a notebook, say.
        raise InputError(f"Policy {name!r} cannot be found by a worker: {error}. {SEND_BY_NAME}") from error
    return Driver(name, policy)
