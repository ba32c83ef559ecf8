"""Import what a user names as `module:name` or `file.py:name`."""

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


def import_user_object(kind: str, given: str, could_be: Callable[[Any], bool]) -> Any:
    """A `kind` ("policy", "task") of thing. If the name is wrong, those that `could_be` one are listed."""
    module_name, _, attribute = given.rpartition(":")
    module = import_user_module(kind, module_name, given)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        own = (
            key for key, value in vars(module).items() if could_be(value) and not _is_imported(value, module)
        )
        raise unknown_name_error(kind, given, [f"{module_name}:{key}" for key in own]) from None


def _is_imported(value: object, module: ModuleType) -> bool:
    return hasattr(value, "__name__") and getattr(value, "__module__", None) != module.__name__


def import_user_module(kind: str, name: str, given: str) -> ModuleType:
    """An installed module, one in the current folder, or a `.py` file."""
    folder = Path.cwd()
    file = Path(name).expanduser().resolve() if name.endswith(".py") else None
    if file is not None:
        if not file.is_file():
            raise InputError(f"Unknown {kind} {given!r}: {file} is not a file. Check the path.")
        folder, name = file.parent, file.stem
    # It stays on the path, for what the module imports later on.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    invalidate_caches()
    missing = InputError(
        f"Unknown {kind} {given!r}: there is no module {name!r}, installed or in {folder}. "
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
        raise InputError(f"The {kind} {given!r} cannot be imported. {summarize_exception(error)}") from error
    if file is not None and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise InputError(f"The {kind} {given!r} is hidden by another module called {name!r}. Rename {file}.")
    return module


def summarize_exception(error: BaseException) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({last.filename}, line {last.lineno})"
    return f"{type(error).__name__}: {error}{place}"
