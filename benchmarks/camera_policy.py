"""The policy whose evaluation is timed. Workers import it, so it loads nothing but NumPy."""

from collections.abc import Mapping

import numpy as np


class Wanderer:
    """Sees both cameras at every step, but acts on its seed alone, so renderers get the same episodes."""

    observations = ("rgb_fixed", "rgb_wrist")

    def reset(self, seed: int, instruction: str) -> None:
        self._rng = np.random.default_rng(seed)

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        return self._rng.uniform(-0.5, 0.5, 7)


class Glancer(Wanderer):
    """Looks once a second, at small pictures, so that thousands of episodes take minutes."""

    image_size = 64

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        return self._rng.uniform(-0.5, 0.5, (15, 7))
