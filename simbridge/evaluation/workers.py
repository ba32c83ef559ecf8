"""Play many episodes, in this process or in several."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache
from itertools import groupby
from multiprocessing import get_context

import torch

from reconstruct.errors import InputError
from simbridge.environment import SceneEnv
from simbridge.evaluation.episodes import Episode, Setting, Trial, play
from simbridge.policies.driver import Driver
from simbridge.policies.loading import PolicyLike

SEND_BY_NAME = "Put it in a module and give it as 'module:function', or use one worker."

# What a worker process holds between episodes.
_settings: dict[str, Setting] = {}
_pickled_policies: dict[str, bytes] = {}
_open_env: dict[str, SceneEnv] = {}


def play_here(
    trials: Sequence[Trial], settings: Mapping[str, Setting], drivers: Mapping[str, Driver]
) -> Iterator[Episode]:
    for scene, group in groupby(trials, key=lambda trial: trial.scene):
        with closing(settings[scene].open()) as env:
            for trial in group:
                yield play(env, drivers[trial.policy], trial)


def play_in_workers(
    trials: Sequence[Trial], settings: Mapping[str, Setting], policies: Mapping[str, PolicyLike], count: int
) -> Iterator[Episode]:
    """The episodes in the order of `trials`. Workers are spawned: a fork hangs once PyTorch has run."""
    pickled = {name: _pickle(name, policy) for name, policy in policies.items()}
    threads = max(1, torch.get_num_threads() // count)
    pool = ProcessPoolExecutor(count, get_context("spawn"), _start_worker, (settings, pickled, threads))
    try:
        yield from pool.map(_play_in_worker, trials)
    finally:
        pool.shutdown(cancel_futures=True)


def _pickle(name: str, policy: PolicyLike) -> bytes:
    try:
        return pickle.dumps(policy)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"Policy {name!r} cannot be sent to a worker: {error}. {SEND_BY_NAME}") from error


def _start_worker(settings: Mapping[str, Setting], policies: Mapping[str, bytes], threads: int) -> None:
    torch.set_num_threads(threads)
    _settings.update(settings)
    _pickled_policies.update(policies)


def _play_in_worker(trial: Trial) -> Episode:
    if trial.scene not in _open_env:
        while _open_env:
            _open_env.popitem()[1].close()
        _open_env[trial.scene] = _settings[trial.scene].open()
    return play(_open_env[trial.scene], _driver(trial.policy), trial)


@cache
def _driver(name: str) -> Driver:
    try:
        policy = pickle.loads(_pickled_policies[name])
    except (AttributeError, ImportError) as error:  # It was defined in a notebook, say.
        raise InputError(f"Policy {name!r} cannot be found by a worker: {error}. {SEND_BY_NAME}") from error
    return Driver(name, policy)
