"""Cache the result of each stage of a build, so that an interrupted build can resume.

A result is a tree of our dataclasses, pydantic models, containers and arrays. It is stored as one NumPy
archive without pickle, because a scene folder may come from an untrusted source.
"""

import json
import logging
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from reconstruct.runtime.progress import console

Result = TypeVar("Result")

TRUSTED_PACKAGES = ("reconstruct", "cuda_kernels")
CONTAINERS: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "dict": dict}

logger = logging.getLogger(__name__)


@dataclass
class StageCache:
    """Stage results under `folder`, keyed by a digest of the build's inputs. No folder means no caching."""

    folder: Path | None = None
    key: str = ""
    _suffix: str = field(default="", init=False)  # Marks the results that follow a provisional result.

    def run(self, name: str, work: Callable[..., Result], *arguments: Any) -> Result:
        """Return a stage's cached result, or else call `work` and cache what it returns.

        A fallback result (`is_provisional` is true) is not cached. The stages after it are cached under other
        names, so that a later run that needs no fallback does not reuse them.
        """
        if self.folder is None:
            return work(*arguments)
        path = self.folder / self.key / f"{name}{self._suffix}.npz"
        if path.exists():
            try:
                with np.load(path) as stored:
                    cached: Result = _deserialize(json.loads(stored["tree"].tobytes()), stored)
            except Exception as error:  # A damaged archive raises many kinds of error.
                logger.warning("The %s of an earlier run cannot be read (%s).", name, error)
            else:
                console.print(f"Resuming with the {name} of an earlier run.")
                return cached
        result = work(*arguments)
        if getattr(result, "is_provisional", False):
            self._suffix = "-fallback"
            return result
        try:
            for stale in set(self.folder.glob("*")) - {path.parent}:
                shutil.rmtree(stale)
            _store(path, result)
        except OSError as error:
            logger.warning("The %s cannot be kept for a later run: %s.", name, error.strerror)
        return result


NO_CACHE = StageCache()


def _store(path: Path, result: object) -> None:
    arrays: dict[str, Any] = {}
    tree = np.frombuffer(json.dumps(_serialize(result, arrays)).encode(), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name("draft.npz")
    try:
        np.savez(draft, tree=tree, **arrays)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _serialize(value: Any, arrays: dict[str, Any]) -> Any:
    """Convert a value to JSON data: a scalar, or a [type, content] pair. Arrays are moved to `arrays`."""
    kind = f"{type(value).__module__}:{type(value).__name__}"
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        name = f"array_{len(arrays)}"
        arrays[name] = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        return ["tensor" if isinstance(value, torch.Tensor) else "array", name]
    if hasattr(value, "model_dump_json"):  # A GPU host may lack pydantic, so avoid isinstance.
        return [kind, value.model_dump_json()]
    if is_dataclass(value):
        return [kind, [_serialize(getattr(value, member.name), arrays) for member in fields(value)]]
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return [kind.removeprefix("builtins:"), [_serialize(item, arrays) for item in items]]
    return value


def _deserialize(data: Any, arrays: Any) -> Any:
    """Invert `_serialize`. Only classes from `TRUSTED_PACKAGES` are instantiated."""
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind in ("tensor", "array"):
        array = arrays[content]
        return torch.from_numpy(array) if kind == "tensor" else array if array.ndim else array[()]
    if kind in CONTAINERS:
        return CONTAINERS[kind](_deserialize(item, arrays) for item in content)
    module, _, name = kind.partition(":")
    cls = getattr(sys.modules[module], name)
    if cls.__module__.partition(".")[0] in TRUSTED_PACKAGES:
        if hasattr(cls, "model_validate_json"):
            return cls.model_validate_json(content)
        if is_dataclass(cls) and len(content) != len(fields(cls)):  # Defaults would hide what it lacks.
            raise ValueError(f"other code stored its {name}")
        if is_dataclass(cls) or issubclass(cls, tuple):
            return cls(*(_deserialize(item, arrays) for item in content))
    raise ValueError(f"{kind} is not a type that a build stores")
