"""Policies in Stable-Baselines3 checkpoints, from any of its algorithms for continuous actions."""

import base64
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from reconstruct.core.errors import InputError
from simbridge.policies.checkpoint_files import make_checkpoint_loader
from simbridge.policies.options import TRUST_OPTION, PolicyOptions, flatten_observation, infer_image_size
from simbridge.policies.protocol import Observation, Policy

# The other entries, such as the learning rate schedule, are pickled functions that inference does not need.
NEEDED_ENTRIES = ("observation_space", "action_space", "policy_class", "policy_kwargs", "use_sde")


class SB3Policy(Policy):
    """An SB3 policy that acts deterministically, on the observations that its checkpoint lists."""

    def __init__(self, path: Path, query: str) -> None:
        import torch

        options = PolicyOptions(str(path), query, ("normalize", TRUST_OPTION))
        with zipfile.ZipFile(path) as archive, archive.open("policy.pth") as file:
            entries = json.loads(archive.read("data"))
            stored = {name: _decode(entries.get(name), name, options) for name in NEEDED_ENTRIES}
            weights = torch.load(file, map_location="cpu", weights_only=True)
        self._space = stored["observation_space"]
        self._input_names = options.get_observations()
        kwargs = dict(stored["policy_kwargs"])
        if stored.get("use_sde"):
            kwargs["use_sde"] = True
        self._policy = stored["policy_class"](self._space, stored["action_space"], lambda _: 0.0, **kwargs)
        self._policy.load_state_dict(weights)
        self._normalizer, self._hidden_state = None, None
        if normalizer := options.given.get("normalize"):
            self._normalizer = _unpickle(Path(normalizer).expanduser().read_bytes(), normalizer, options)
        if isinstance(self._space, spaces.Dict):
            shapes = {str(name): space.shape or () for name, space in self._space.items()}
        elif len(self._space.shape) == 1:
            shapes = {} if self._input_names else {"state": ()}
        elif len(self._input_names) == 1:
            shapes = {self._input_names[0]: self._space.shape}
        else:
            raise InputError(f"{path} takes one image. Say which: ?observations=rgb_fixed")
        self.spec = options.make_spec(tuple(shapes), infer_image_size(shapes))

    def reset(self, seed: int, instruction: str) -> None:
        self._hidden_state = None

    def __call__(self, observation: Observation) -> np.ndarray:
        inputs: Any
        if isinstance(self._space, spaces.Dict):
            inputs = {name: observation[name] for name in self._space}
        elif len(self._space.shape) == 1:
            inputs = flatten_observation(observation, self._input_names, self._space.shape[0])
        else:
            inputs = observation[self._input_names[0]]
        if self._normalizer is not None:
            inputs = self._normalizer.normalize_obs(inputs)
        action, self._hidden_state = self._policy.predict(inputs, self._hidden_state, deterministic=True)
        return np.asarray(action)


def _decode(entry: Any, name: str, options: PolicyOptions) -> Any:
    """Decode one entry of a checkpoint's `data`, which is plain JSON or a pickle in base64."""
    if isinstance(entry, dict) and ":serialized:" in entry:
        return _unpickle(base64.b64decode(entry[":serialized:"]), f"its {name}", options)
    return entry


def _unpickle(content: bytes, label: str, options: PolicyOptions) -> Any:
    from simbridge.policies.sb3_pickles import UntrustedCodeError, load_pickle  # It loads PyTorch.

    try:
        return load_pickle(content, options.trusts_code())
    except UntrustedCodeError as error:
        raise options.make_untrusted_error(f"{label} is a pickle that would run {error!s:.80}") from None


# A trusted pickle may import the user's modules, which may load anything.
LOADER = make_checkpoint_loader({"policy.pth"}, SB3Policy, is_self_contained=False)
