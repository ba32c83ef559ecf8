"""Fingerprint Python code, to decide whether a policy or a task is the one that ran the stored episodes."""

import ast
import sys
from collections import deque
from enum import Enum, EnumType
from functools import partial
from hashlib import sha256
from os import PathLike
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from reconstruct.runtime.hashing import hash_file, hash_value
from simbridge.policies.protocol import Fingerprint
from simbridge.policies.scripted import ScriptedExpert

MAX_NESTING_DEPTH = 4  # Values inside other values are fingerprinted down to this depth.
_SCALARS = str | bytes | int | float | np.generic | PathLike | None

# A module is self-contained if it imports only `PURE_MODULES`, and uses none of the `IMPURE_NAMES`.
PURE_MODULES = {
    *("__future__", "abc", "collections", "collections.abc", "copy", "dataclasses", "enum", "functools"),
    *("itertools", "math", "random", "typing", "numpy", "numpy.linalg", "numpy.random", "numpy.typing"),
    *("scipy.spatial.transform", "simbridge", "simbridge.policies"),
}
_PURE_PACKAGES = {"builtins", *(name.partition(".")[0] for name in PURE_MODULES)}
_STATELESS_PACKAGES = {"__future__", "_abc", "numpy", "typing"}  # Only their arrays can hold weights.
IMPURE_NAMES = {
    *("open", "input", "os", "sys"),
    *("eval", "exec", "getattr", "globals", "vars", "__import__", "__builtins__"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "lib", "ctypeslib"),
    *("load_policy", "load_scene", "make_env", "make_vector_env"),
}


def fingerprint_object(source: Any) -> Fingerprint:
    """Fingerprint a policy object, or the class of a user's task. None stands for a built-in task."""
    if source is None:
        return Fingerprint(hash_value(repr(source)), True)
    function = source
    while isinstance(function, partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", ""))
    # An instance, a closure or a partial holds values that may have come from anywhere.
    is_top_level = getattr(module, getattr(source, "__qualname__", ""), None) is source
    return fingerprint_module(module, _describe(source, MAX_NESTING_DEPTH), is_top_level)


def fingerprint_module(module: ModuleType | None, description: str, is_top_level: bool) -> Fingerprint:
    """Fingerprint an imported module together with the `description` of a value that it defines."""
    path = Path(getattr(module, "__file__", None) or "")
    files = hash_file(path)
    if not (is_top_level and files and _is_self_contained(path)):
        return Fingerprint(hash_value([files, description]), False, files)
    # The module in memory may differ from its file: a program can set its values, or outlive an edit.
    values = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    described = {name: _describe(value, MAX_NESTING_DEPTH) for name, value in values.items()}
    module_name = vars(module)["__name__"]
    is_complete = all(_is_describable(value, module_name, MAX_NESTING_DEPTH) for value in values.values())
    return Fingerprint(hash_value([files, description, described]), is_complete, files)


def _is_describable(value: Any, home: str, depth: int) -> bool:
    """Return whether `_describe` captures all of a value that is in the module named `home`.

    `_describe` cannot capture an object of another module's class, such as a loaded model.
    """
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if isinstance(value, _SCALARS | ModuleType | BuiltinFunctionType | Enum | EnumType | ScriptedExpert):
        return True
    is_code = isinstance(value, type | FunctionType)
    origin = value.__module__ if is_code else type(value).__module__
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        parts = list(value.values() if isinstance(value, dict) else value)
    elif origin == home:
        members = getattr(value, "__dict__", {}).items()
        # Methods and properties are code from the module's file.
        parts = [part for name, part in members if not (name.startswith("__") or hasattr(part, "__get__"))]
    else:
        return origin.partition(".")[0] in (_PURE_PACKAGES if is_code else _STATELESS_PACKAGES)
    return not parts or (depth > 0 and all(_is_describable(part, home, depth - 1) for part in parts))


def _is_self_contained(path: Path) -> bool:
    """Return whether a source file uses no module or name through which it could read files or settings."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # A compiled module.
        return False
    modules, names = set[str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add("." * node.level + (node.module or ""))
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
    return modules <= PURE_MODULES and not names & IMPURE_NAMES


def _describe(value: Any, depth: int) -> str:
    """Return text that is the same for an equal value in another process."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return sha256(value.tobytes()).hexdigest()
    name = getattr(value, "__qualname__", type(value).__qualname__)
    is_library = isinstance(value, type | FunctionType) and value.__module__ in PURE_MODULES
    if not depth or is_library or isinstance(value, ModuleType):
        return str(name)
    torch = sys.modules.get("torch")
    parts: list[Any]
    if torch and isinstance(value, torch.Tensor):
        return _describe(value.detach().float().cpu().numpy(), depth)
    if torch and isinstance(value, torch.nn.Module):
        parts, depth = list(value.state_dict().values()), 2
    elif isinstance(value, partial):
        parts = [value.func, *value.args, value.keywords]
    elif isinstance(value, dict):
        parts = [part for pair in value.items() for part in pair]
    elif isinstance(value, list | tuple | deque):
        parts = list(value)
    elif isinstance(value, set | frozenset):
        parts = sorted(_describe(member, depth - 1) for member in value)
    elif isinstance(value, CodeType):
        parts = [value.co_code, *value.co_names, *value.co_consts]
    elif isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, *vars(value).values()]
    elif isinstance(value, type):
        parts = [part for key, part in vars(value).items() if callable(part) or not key.startswith("__")]
    else:
        parts = [getattr(value, "__self__", None), *getattr(value, "__dict__", {}).values()]
    return f"{name}({', '.join(_describe(part, depth - 1) for part in parts)})"
