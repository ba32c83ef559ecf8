"""Policies that worker processes can import."""

import fcntl
import itertools
import os
import sys
import time
import zlib
from contextlib import suppress

import numpy as np

_memory = {"digest": 0}


def pixel_hash_policy(observation):
    """Acts on every pixel that it has seen in the episode, which it keeps in its module."""
    for name in pixel_hash_policy.observations:
        _memory["digest"] = zlib.crc32(observation[name].tobytes(), _memory["digest"])
    return np.random.default_rng(_memory["digest"]).uniform(-0.3, 0.3, (20, 7))


pixel_hash_policy.observations = ("rgb_fixed", "depth_wrist")
pixel_hash_policy.reset = lambda seed, instruction: _memory.update(digest=seed)


class PointCloudPolicy:
    observations = ("points",)

    def __call__(self, observation):
        return np.tile(np.append(observation["points"].mean(axis=0) / 10, [0, 0, 0, 0]), (30, 1))


class Unreliable:
    """Goes wrong in the episode with this seed, after one chunk."""

    def __init__(self, how, seed):
        self.how, self.bad_seed = how, seed

    def reset(self, seed, instruction):
        self.calls, self.seed = 0, seed

    def __call__(self, observation):
        self.calls += 1
        return FAULTS[self.how]() if (self.seed, self.calls) == (self.bad_seed, 2) else np.zeros((20, 7))


class Exclusive:
    """Holds an exclusive lock, as a policy that opens a serial port would."""

    def __init__(self):
        self.port = open(os.environ["PORT_FILE"], "w")  # noqa: PTH123, SIM115
        fcntl.flock(self.port, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def __call__(self, observation):
        return np.zeros((200, 7))


def approach(observation, speed=1.0):
    """Solves `reach`."""
    move = np.clip((observation["state"][:3] - observation["tool_pose"][:3]) / 0.03, -speed, speed)
    return np.append(move, np.zeros(4))


def _reset_connection():
    raise ConnectionResetError


def _sleep_forever():
    while True:
        with suppress(Exception):
            time.sleep(100)


FAULTS = {
    "raises": lambda: 1 / 0,
    "exits": lambda: sys.exit(3),
    "nan": lambda: np.full(7, np.nan),
    "shape": lambda: np.zeros(6),
    "none": lambda: None,
    "resets": _reset_connection,
    "hangs": _sleep_forever,
    "hangs in C": lambda: sum(itertools.repeat(0)),
    "crashes": lambda: os._exit(3),
}
