"""Give each episode its own instance of a user's task, with its own copy of the class's variables."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class IsolatedInstance(Generic[T]):
    """A new instance of `kind` that shares no class variable with any other.

    A class variable such as `visited = []` is state too. Several environments may take turns in one process,
    so the instance's values stand on the class only while it is in use.

    Args:
        kind: The class, which is called with no arguments.
        base: A base of `kind`. It and its own bases hold no state, and are left alone.
    """

    def __init__(self, kind: type[T], base: type) -> None:
        self._variables = {
            owner: {name: _copy_value(value) for name, value in _read_variables(owner).items()}
            for owner in kind.__mro__
            if owner not in base.__mro__
        }
        with self._install_variables():
            self._instance = kind()

    @contextmanager
    def use(self) -> Iterator[T]:
        with self._install_variables():
            yield self._instance

    @contextmanager
    def _install_variables(self) -> Iterator[None]:
        originals = {owner: _swap_variables(owner, own) for owner, own in self._variables.items()}
        try:
            yield
        finally:
            self._variables = {owner: _swap_variables(owner, values) for owner, values in originals.items()}


def _read_variables(owner: type) -> dict[str, Any]:
    """Return the data that a class itself defines, without its methods, properties and Python's own names."""
    return {
        name: value
        for name, value in vars(owner).items()
        if not (name.startswith(("__", "_abc_")) or callable(value) or hasattr(value, "__get__"))
    }


def _swap_variables(owner: type, values: dict[str, Any]) -> dict[str, Any]:
    """Replace a class's variables with `values`, and return those that it had."""
    before = _read_variables(owner)
    for name in before.keys() - values.keys():
        delattr(owner, name)
    for name, value in values.items():
        setattr(owner, name, value)
    return before


def _copy_value(value: Any) -> Any:
    try:
        return deepcopy(value)
    except TypeError:  # An open file, a lock or a module is a resource, which all episodes share.
        return value
