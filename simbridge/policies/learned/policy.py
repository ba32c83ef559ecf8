"""Load, run and save a trained policy, whose folder holds `policy.json` and `weights.safetensors`."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError

from reconstruct.core.errors import InputError, check_version, unknown_name_error
from reconstruct.runtime.atomic_output import replace_file
from simbridge.core.arguments import check_finite_array
from simbridge.policies.learned.features import decode_actions, encode_observations
from simbridge.policies.learned.network import PolicyNetwork
from simbridge.policies.learned.spec import FORMAT_VERSION, SPEC_FILE, WEIGHTS_FILE, TrainedPolicySpec


class TrainedPolicy:
    """A callable that maps an observation to an action chunk of shape (horizon, action_dim)."""

    def __init__(self, spec: TrainedPolicySpec, network: PolicyNetwork) -> None:
        self._spec, self._network = spec, network
        self.observations, self.image_size = tuple(spec.inputs), spec.image_size
        self.action_space, self.control_rate = spec.action_space, spec.control_rate

    def __call__(self, observation: Mapping[str, Any]) -> np.ndarray:
        batch = {name: self._check_input(name, observation)[None] for name in self._spec.inputs}
        device = self._network.move_mean.device
        arrays = encode_observations(self._spec, batch)
        inputs = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        with torch.inference_mode():
            outputs = self._network.eval()(inputs).numpy(force=True)
        return decode_actions(self._spec, batch, outputs[:, : self._spec.played])[0]

    def _check_input(self, name: str, observation: Mapping[str, Any]) -> np.ndarray:
        """Validate one observation and return it as an array. Images and point clouds may be of any size."""
        if name not in observation:
            needed = ", ".join(self.observations)
            raise InputError(f"The observation has no {name!r}. This policy needs {needed}.")
        shape = tuple(self._spec.inputs[name])
        kind = name.partition("_")[0]
        is_image = kind in ("rgb", "depth")
        value = np.asarray(observation[name]) if is_image else check_finite_array(name, observation[name])
        free = {"rgb": 2, "depth": 2, "points": 1}.get(kind, 0)  # This many leading axes may differ in size.
        if value.ndim != len(shape) or value.shape[free:] != shape[free:] or not value.size:
            raise InputError(f"{name} has shape {value.shape}, and this policy was trained on {shape}.")
        if kind == "rgb" and value.dtype != np.uint8:
            raise InputError(f"{name} holds {value.dtype}. Give uint8 levels.")
        if kind == "depth" and value.dtype.kind != "f":
            raise InputError(f"{name} holds {value.dtype}. Give meters, as floats.")
        if name == "tool_pose" and abs(np.linalg.norm(value[3:]) - 1) > 0.01:
            pose = value.round(3).tolist()
            raise InputError(f"tool_pose is {pose}. Give x, y, z and a unit xyzw quaternion.")
        return value


def load_policy(path: str | PathLike[str], device: str = "cpu") -> TrainedPolicy:
    """Load a trained policy. No code from its folder is run.

    Args:
        path: A folder that `simbridge train` wrote.
        device: "cpu" or "cuda".

    Returns:
        A callable that maps an observation to an action chunk of shape (horizon, action_dim).

    Raises:
        InputError: The folder is missing, damaged or from a newer release, or the device is unavailable.
    """
    if not isinstance(path, str | PathLike):
        raise InputError(f"A policy cannot be opened from {path!r:.60}. Give the path of its folder.")
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if device not in devices:
        raise unknown_name_error("device", str(device), devices)
    folder = Path(path).expanduser()
    spec = _read_spec(folder / SPEC_FILE)
    try:
        with torch.random.fork_rng([]):  # Initializing the layers must not advance the caller's generator.
            network = PolicyNetwork(spec)
        network.load_state_dict(safetensors.torch.load((folder / WEIGHTS_FILE).read_bytes()))
    except (OSError, SafetensorError, RuntimeError, ValueError, IndexError, KeyError) as error:
        problem = "is missing, damaged or another policy's"
        raise InputError(f"{folder / WEIGHTS_FILE} {problem}. Copy the folder again.") from error
    return TrainedPolicy(spec, network.to(device))


def write_policy(folder: Path, spec: TrainedPolicySpec, network: PolicyNetwork) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    replace_file(folder / WEIGHTS_FILE, safetensors.torch.save(weights))
    replace_file(folder / SPEC_FILE, spec.model_dump_json(indent=1).encode())


def _read_spec(path: Path) -> TrainedPolicySpec:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
    except OSError as error:
        advice = "Give a folder that `simbridge train` wrote."
        raise InputError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Copy the folder again.") from error
    check_version(path, version, FORMAT_VERSION)
    try:
        return TrainedPolicySpec.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, first['loc']))} {first['msg']}.") from error
