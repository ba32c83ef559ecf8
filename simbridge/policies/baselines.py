"""Policies in Stable-Baselines3 checkpoints, of any of its algorithms for continuous actions."""

import logging
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file

from reconstruct.errors import InputError
from simbridge.policies.options import Declared, Options, flattened

logger = logging.getLogger(__name__)


class Checkpoint(Declared):
    def __init__(self, path: Path, query: str) -> None:
        options = Options(str(path), query, ("normalize",))
        logger.warning("Loading %s runs any code that it holds. Use only checkpoints that you trust.", path)
        stored, weights, _ = load_from_zip_file(path, device="cpu")
        assert stored is not None
        self._space, self._named = stored["observation_space"], options.observations()
        settings = dict(stored["policy_kwargs"])
        if stored.get("use_sde"):
            settings["use_sde"] = True
        self._policy = stored["policy_class"](self._space, stored["action_space"], lambda _: 0.0, **settings)
        self._policy.load_state_dict(weights["policy"])
        self._scaler, self._memory = None, None
        if file := options.given.get("normalize"):
            self._scaler = pickle.loads(Path(file).expanduser().read_bytes())
        if isinstance(self._space, spaces.Dict):
            shapes = {str(name): space.shape or () for name, space in self._space.items()}
        elif len(self._space.shape) == 1:
            shapes = {} if self._named else {"state": ()}
        elif len(self._named) == 1:
            shapes = {self._named[0]: self._space.shape}
        else:
            raise InputError(f"{path} takes one image. Say which: ?observations=rgb_fixed")
        sizes = [max(shape) for name, shape in shapes.items() if name.startswith(("rgb_", "depth_"))]
        super().__init__(options, tuple(shapes), max(sizes, default=None))

    def reset(self, seed: int, instruction: str) -> None:
        self._memory = None

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        seen: Any
        if isinstance(self._space, spaces.Dict):
            seen = {name: observation[name] for name in self._space}
        elif len(self._space.shape) == 1:
            seen = flattened(observation, self._named, self._space.shape[0])
        else:
            seen = observation[self._named[0]]
        if self._scaler is not None:
            seen = self._scaler.normalize_obs(seen)
        action, self._memory = self._policy.predict(seen, self._memory, deterministic=True)
        return np.asarray(action)
