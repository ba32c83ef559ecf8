"""Read the pickles of Stable-Baselines3 without running code from them."""

import io
import pickle
from importlib import import_module
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

_NUMPY_CORES = ("numpy.core", "numpy._core")

# The functions and classes that rebuild plain data, by module.
ALLOWED_NAMES = {
    "collections": {"OrderedDict"},
    "numpy": {"dtype", "ndarray"},
    **{f"{core}.multiarray": {"_reconstruct", "scalar"} for core in _NUMPY_CORES},
    **{f"{core}.numeric": {"_frombuffer"} for core in _NUMPY_CORES},
    "numpy.random._pickle": {"__bit_generator_ctor", "__generator_ctor", "__randomstate_ctor"},
    "numpy.random._pcg64": {"PCG64"},
    "numpy.random._mt19937": {"MT19937"},
    "numpy.random.bit_generator": {"SeedSequence", "__pyx_unpickle_SeedSequence"},
    "stable_baselines3.common.running_mean_std": {"RunningMeanStd"},
    "stable_baselines3.common.vec_env.vec_normalize": {"VecNormalize"},
}

_POLICY_MODULES = (
    *(f"stable_baselines3.{package}.policies" for package in ("common", "sac", "td3")),
    *(f"sb3_contrib.{package}.policies" for package in ("ars", "common.recurrent", "crossq", "tqc")),
)
_OPTIMIZER_MODULES = (
    *(f"torch.optim.{name}" for name in ("adam", "adamw", "adamax", "nadam", "radam", "rmsprop", "sgd")),
    "stable_baselines3.common.sb2_compat.rmsprop_tf_like",
)

# A class in one of these modules is allowed if it subclasses the given base. Such classes describe a network.
ALLOWED_BASES: dict[str, type] = {
    "gymnasium.spaces.box": spaces.Box,
    "gymnasium.spaces.dict": spaces.Dict,
    "stable_baselines3.common.torch_layers": BaseFeaturesExtractor,
    "torch.nn.modules.activation": torch.nn.Module,
    **dict.fromkeys(_POLICY_MODULES, BasePolicy),
    **dict.fromkeys(_OPTIMIZER_MODULES, torch.optim.Optimizer),
}


class UntrustedCodeError(pickle.UnpicklingError):
    """The pickle asks for a function or a class that is not allowed. The message is its name."""


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in ALLOWED_NAMES.get(module, ()):
            return super().find_class(module, name)
        if module in ALLOWED_BASES:
            value = vars(import_module(module)).get(name)
            if isinstance(value, type) and issubclass(value, ALLOWED_BASES[module]):
                return value
        raise UntrustedCodeError(f"{module}.{name}")


def load_pickle(content: bytes, trust_code: bool) -> Any:
    """Unpickle `content`. Without `trust_code`, allow only arrays, spaces and the libraries' own classes."""
    return pickle.loads(content) if trust_code else _RestrictedUnpickler(io.BytesIO(content)).load()
