"""Policies in TorchScript files and exported PyTorch programs."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.policies.checkpoint_files import make_checkpoint_loader
from simbridge.policies.options import TRUST_OPTION, PolicyOptions, flatten_observation, infer_image_size
from simbridge.policies.protocol import Policy

if TYPE_CHECKING:
    import torch

OBSERVATION_NAME = re.compile(
    r"joint_positions|joint_velocities|gripper|tool_pose|state|points|(rgb|depth|segmentation)_\w+"
)
FLAT_INPUT = ""  # Stands for the one input of a network that names no observation.


class TorchProgramPolicy(Policy):
    """Its inputs are found by name: those of its arguments, or the keys of its one dict."""

    def __init__(self, path: Path, query: str) -> None:
        from torch.utils import _pytree as pytree

        options = PolicyOptions(str(path), query, ("batch", "images", TRUST_OPTION))
        if not options.trusts_code():
            raise options.refuse_code("a PyTorch program holds pickles and code, which loading it would run")
        self._named = options.observations()
        self._batched = options.choice("batch", ("true", "false")) == "true"
        self._as_floats = options.choice("images", ("uint8_hwc", "float_chw")) == "float_chw"
        # The arguments, with a name in the place of each tensor; and examples of those, if it keeps any.
        self._arguments: Any
        self._examples: dict[str, torch.Tensor] = {}
        with zipfile.ZipFile(path) as archive:
            scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and still in wide use.
            self._module = self._scripted(path) if scripted else self._exported(path)
        names = pytree.tree_leaves(self._arguments)
        if names != [FLAT_INPUT] and (
            strange := [name for name in names if not OBSERVATION_NAME.fullmatch(name)]
        ):
            raise InputError(
                f"{path} has the inputs {', '.join(strange)}, which are no observations. "
                "Name them as the observations are, or list those in order: ?observations=state,gripper"
            )
        size = infer_image_size({name: tuple(example.shape) for name, example in self._examples.items()})
        for name, example in self._examples.items():
            if name.startswith("rgb_") and example.shape[-3 if self._as_floats else -1] != 3:
                fix = (
                    "Leave out images."
                    if self._as_floats
                    else "For (3, H, W) from 0 to 1, add ?images=float_chw"
                )
                raise InputError(f"{path} takes {name} in the shape {tuple(example.shape)}. {fix}")
        self.spec = options.make_spec(
            ("state",) * (not self._named) if names == [FLAT_INPUT] else tuple(names), size
        )

    def __call__(self, observation: Mapping[str, np.ndarray]) -> Any:
        import torch
        from torch.utils import _pytree as pytree

        arguments, keywords = pytree.tree_map(lambda name: self._input(name, observation), self._arguments)
        with torch.inference_mode():
            action = self._module(*arguments, **keywords)
        if isinstance(action, Mapping):
            action = action.get("actions", action.get("action", action))
        if isinstance(action, tuple):  # With a value or a log probability after it.
            action = action[0]
        return action[0] if getattr(action, "ndim", 0) == 3 and len(action) == 1 else action

    def _scripted(self, path: Path) -> Any:
        import torch

        module = torch.jit.load(path, map_location="cpu").eval()
        _, *arguments = module.forward.schema.arguments
        needed = [argument for argument in arguments if not argument.has_default_value()]
        if len(needed) == 1 and str(needed[0].type).startswith("Dict"):
            keys = re.findall(r'value="(\w+)"', str(module.inlined_graph))
            self._arguments = (
                ({key: key for key in (*filter(OBSERVATION_NAME.fullmatch, keys), *self._named)},),
                {},
            )
        else:
            self._arguments = tuple(self._renamed([argument.name for argument in needed])), {}
        return module

    def _exported(self, path: Path) -> Any:
        import torch
        from torch.utils import _pytree as pytree

        program = torch.export.load(_move_to_cpu(path))
        nodes = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
        inputs = [nodes[name] for name in program.graph_signature.user_inputs if isinstance(name, str)]
        layout = program.call_spec.in_spec
        paths = [keys for keys, _ in pytree.tree_flatten_with_path(pytree.tree_unflatten(inputs, layout))[0]]
        names = self._renamed(
            [getattr(keys[-1], "key", node.name) for keys, node in zip(paths, inputs, strict=True)]
        )
        self._arguments = pytree.tree_unflatten(names, layout)
        self._examples = {name: node.meta["val"] for name, node in zip(names, inputs, strict=True)}
        return program.module()

    def _renamed(self, names: list[str]) -> list[str]:
        """Inputs that are not named after observations take those of the options, in order."""
        if all(map(OBSERVATION_NAME.fullmatch, names)):
            return names
        if len(names) == len(self._named):
            return list(self._named)
        return [FLAT_INPUT] if len(names) == 1 else names

    def _input(self, name: str, observation: Mapping[str, np.ndarray]) -> "torch.Tensor":
        import torch

        example = self._examples.get(name)
        size = None if example is None else int(example.shape[-1])
        tensor = torch.tensor(
            observation[name] if name else flatten_observation(observation, self._named, size)
        )
        if self._as_floats and name.startswith("rgb_"):
            tensor = tensor.permute(2, 0, 1) / 255
        if example is None:
            return tensor[None] if self._batched else tensor
        return tensor[(None,) * (example.ndim - tensor.ndim)].to(example.dtype)


def _move_to_cpu(path: Path) -> io.BytesIO:
    """Rewrite an exported program so that its weights, inputs and operations are all on the CPU.

    `torch.export.load` has no `map_location`. It creates each tensor on the device that it was exported
    from, and so fails on a machine without that device, before `move_to_device_pass` could be applied.
    """
    import torch

    moved = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(moved, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".json") and "/extra/" not in name:
                content = json.dumps(json.loads(content, object_hook=_set_cpu_device)).encode()
            elif "/data/" in name and content.startswith(b"PK\x03\x04"):  # Written by `torch.save`.
                saved = io.BytesIO()
                torch.save(torch.load(io.BytesIO(content), map_location="cpu", weights_only=False), saved)
                content = saved.getvalue()
            target.writestr(name, content)
    moved.seek(0)
    return moved


def _set_cpu_device(entries: dict[str, Any]) -> dict[str, Any]:
    devices = [key for key in ("device", "as_device") if isinstance(entries.get(key), dict)]
    return entries | {key: {"type": "cpu", "index": None} for key in devices if "type" in entries[key]}


LOADER = make_checkpoint_loader(
    {"constants.pkl", "archive_format"}, TorchProgramPolicy, is_self_contained=True
)
