"""Policies that worker processes can import."""

import os
import zlib

import numpy as np

_memory = {"digest": 0}


def remembering(observation):
    """Acts on every pixel that it has seen in the episode, which it keeps in its module."""
    for name in remembering.observations:
        _memory["digest"] = zlib.crc32(observation[name].tobytes(), _memory["digest"])
    return np.random.default_rng(_memory["digest"]).uniform(-0.3, 0.3, (20, 7))


remembering.observations = ("rgb_fixed", "depth_wrist")
remembering.reset = lambda seed, instruction: _memory.update(digest=seed)


class Glancing:
    observations = ("points",)

    def __call__(self, observation):
        return np.tile(np.append(observation["points"].mean(axis=0) / 10, [0, 0, 0, 0]), (30, 1))


class AwkwardError(Exception):
    def __init__(self, left, right):  # Unpickling calls it with one argument.
        super().__init__(f"{left} and {right}")


def faulty(observation):
    return 1 / 0


def awkward(observation):
    raise AwkwardError("this", "that")


def crashing(observation):
    os._exit(3)
