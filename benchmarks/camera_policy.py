"""The policies whose evaluation is timed. Workers import this module, so it loads only NumPy."""

from collections.abc import Mapping

import numpy as np


class RandomCameraPolicy:
    """Requests both cameras at every step but ignores them, so every renderer gets the same episodes."""

    observations = ("rgb_fixed", "rgb_wrist")

    def reset(self, seed: int, instruction: str) -> None:
        self._rng = np.random.default_rng(seed)

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        return self._rng.uniform(-0.5, 0.5, 7)


class ChunkedCameraPolicy(RandomCameraPolicy):
    """Requests small images once per second, so that thousands of episodes take minutes."""

    image_size = 64

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        return self._rng.uniform(-0.5, 0.5, (15, 7))
