"""Nested dicts and lists of tensors, arrays and plain values in one safetensors file, with no pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import replace_file


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def outline(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            tensors[name := str(len(tensors))] = torch.as_tensor(value).detach().cpu().contiguous().clone()
            return {"tensor" if isinstance(value, torch.Tensor) else "array": name}
        if isinstance(value, dict):  # As pairs, since an optimiser's keys are numbers.
            return {"pairs": [[key, outline(each)] for key, each in value.items()]}
        return [outline(each) for each in value] if isinstance(value, list | tuple) else value

    metadata = {"outline": json.dumps(outline(state))}
    replace_file(path, save(tensors, metadata))


def read_checkpoint(path: Path) -> dict[str, Any]:
    def filled(value: Any) -> Any:
        if not isinstance(value, dict):
            return [filled(each) for each in value] if isinstance(value, list) else value
        if "pairs" in value:
            return {key: filled(each) for key, each in value["pairs"]}
        tensor = file.get_tensor(*value.values()).clone()
        return tensor if "tensor" in value else tensor.numpy()

    try:
        with safe_open(path, "pt") as file:
            return dict(filled(json.loads(file.metadata()["outline"])))
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it to train from the start.") from error
