"""Tell whether a policy, or a task, is that of the episodes which were kept."""

import sys
from functools import partial
from hashlib import sha256
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

DEEPEST = 4  # Of things within things.


def stamp_of(source: Any) -> str:
    """Changes with the files that it is in, and with an object's values. It knows no other files."""
    if isinstance(source, str | PathLike):
        label = fspath(source)
        path = Path(label.partition("?")[0]).expanduser()
        files = [path, *sorted(path.glob("*.safetensors")), path / "policy.json"]
        module = label.rpartition(":")[0]
        module = Path(module).stem if module.endswith(".py") else module
    else:
        label, files = _described(source, DEEPEST), []
        while isinstance(source, partial):
            source = source.func
        module = getattr(source, "__module__", "")
    files.append(Path(getattr(sys.modules.get(module), "__file__", None) or ""))
    digest = sha256(label.encode())
    for file in filter(Path.is_file, files):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _described(value: Any, depth: int) -> str:
    """The same for an equal value in another process."""
    if isinstance(value, str | int | float | PathLike | None):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return sha256(value.tobytes()).hexdigest()
    name, parts = getattr(value, "__qualname__", type(value).__qualname__), list[Any]()
    if not depth or isinstance(value, type):
        return name
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _described(value.detach().float().cpu().numpy(), depth)
    if torch and isinstance(value, torch.nn.Module):
        parts, depth = list(value.state_dict().values()), 2
    elif isinstance(value, partial):
        parts = [value.func, *value.args, value.keywords]
    elif isinstance(value, dict):
        parts = [part for pair in value.items() for part in pair]
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        parts = [getattr(value, "__self__", None), *getattr(value, "__dict__", {}).values()]
    return f"{name}({', '.join(_described(part, depth - 1) for part in parts)})"
