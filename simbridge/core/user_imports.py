"""Import a user's policy or task, which is given as `module:name` or `file.py:name`."""

import signal
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from reconstruct.core.errors import InputError, unknown_name_error


def import_user_object(kind: str, reference: str, is_candidate: Callable[[Any], bool]) -> Any:
    """Import the policy or task that `reference` names. If it is missing, the error lists alternatives."""
    module_name, _, attribute = reference.rpartition(":")
    module = import_user_module(kind, module_name, reference)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if is_candidate(value)]
        candidates = [f"{module_name}:{key}" for key in names if not _is_imported(vars(module)[key], module)]
        raise unknown_name_error(kind, reference, candidates) from None


def _is_imported(value: object, module: ModuleType) -> bool:
    return hasattr(value, "__name__") and getattr(value, "__module__", None) != module.__name__


def import_user_module(kind: str, name: str, reference: str) -> ModuleType:
    """Import an installed module, a module in the current folder, or a `.py` file."""
    folder = Path.cwd()
    file = Path(name).expanduser().resolve() if name.endswith(".py") else None
    if file is not None:
        if not file.is_file():
            raise InputError(f"Unknown {kind} {reference!r}: {file} is not a file. Check the path.")
        folder, name = file.parent, file.stem
    # The folder stays on the path, since the module may import its neighbors later.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    invalidate_caches()
    missing = InputError(
        f"Unknown {kind} {reference!r}: there is no module {name!r}, installed or in {folder}. "
        "Give module:name or file.py:name."
    )
    if not all(name.split(".")):
        raise missing
    try:
        module = import_module(name)
    except (Exception, SystemExit) as error:  # A script may parse its arguments as it is imported.
        if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
            raise
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise missing from error
        raise InputError(
            f"The {kind} {reference!r} cannot be imported. {summarize_exception(error)}"
        ) from error
    if file is not None and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise InputError(
            f"The {kind} {reference!r} is hidden by another module called {name!r}. Rename {file}."
        )
    return module


def summarize_exception(error: BaseException) -> str:
    """Return the error's type and message, with the file and line that raised it."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({last.filename}, line {last.lineno})"
    return f"{type(error).__name__}: {error}{place}"
