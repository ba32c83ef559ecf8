"""Give each episode its own instance of a user's task, and its own copy of every variable that it uses.

A task may keep state in its class, in a module, in a closure, in a default argument or in an object that any
of those holds. Several environments may take turns in one process, so an episode's values are put in those
places only while its task is being called.
"""

import dis
import io
import pickle
import random
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from reconstruct.core.errors import InputError

T = TypeVar("T")

OUR_PACKAGES = frozenset({"simbridge", "reconstruct", "cuda_kernels"})

# Objects from these libraries are copied. Those from any other, such as networks and locks, are shared.
DATA_PACKAGES = frozenset(
    {"builtins", "argparse", "array", "collections", "functools", "itertools", "numpy", "types"}
)

RNG_FACTORIES: dict[type, Callable[[int], object]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}

_UNSET: Any = object()
_IMMUTABLE = (str, bytes, int, float, type(None))


class IsolatedInstance(Generic[T]):
    """A new instance of a class, with private copies of the variables that its code can reach.

    `seed` reseeds the random generators among those variables, which would otherwise repeat in every episode.
    """

    def __init__(self, kind: type[T], seed: int) -> None:
        copier = _Copier(kind, seed)
        self._variables = copier.variables
        self._own = copier.copy_values()  # The values that differ from the program's, by variable index.
        with self.activate():
            self.instance = kind()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Swap the private values in for the duration of the block, and keep any changes to them."""
        originals = [variable.read() for variable in self._variables]
        for index, value in self._own.items():
            self._variables[index].write(value)
        try:
            yield
        finally:
            values = enumerate(variable.read() for variable in self._variables)
            self._own = {index: value for index, value in values if value is not originals[index]}
            for index in self._own:
                self._variables[index].write(originals[index])


def pickle_class(kind: type) -> bytes:
    """Pickle a class by name, or by value with the variables that it uses if it cannot be imported."""
    file = io.BytesIO()
    try:
        _ClassPickler(file).dump(kind)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"The task {kind.__name__} uses an object that cannot be copied ({error}). "
            "Define the class at the top of a module that your script imports."
        ) from error
    return file.getvalue()


class _ClassPickler(cloudpickle.Pickler):
    """A pickler that keeps a closure variable shared among functions. cloudpickle gives each its own."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._cells: dict[int, CellType] = {}

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, FunctionType) or not value.__closure__:
            return reduced
        make_function, (*arguments, _), *rest = reduced  # The last argument is a tuple of empty cells.
        cells = tuple(self._cells.setdefault(id(cell), CellType()) for cell in value.__closure__)
        return make_function, (*arguments, cells), *rest


@dataclass(eq=False)
class _Global:
    namespace: dict[str, Any]
    name: str

    def read(self) -> Any:
        return self.namespace.get(self.name, _UNSET)

    def write(self, value: Any) -> None:
        if value is _UNSET:
            self.namespace.pop(self.name, None)
        else:
            self.namespace[self.name] = value


@dataclass(eq=False)
class _Attribute:
    """An attribute of a function or of a closure's cell."""

    owner: Any
    name: str

    def read(self) -> Any:
        try:
            return getattr(self.owner, self.name)
        except ValueError:  # The cell is empty.
            return _UNSET

    def write(self, value: Any) -> None:
        if value is _UNSET:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


@dataclass(eq=False)
class _ClassVariables:
    """Reads and writes a class's own data attributes as one dict, so that added ones are included."""

    owner: type

    def read(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self.owner).items()
            if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
        }

    def write(self, value: dict[str, Any]) -> None:
        for name in self.read().keys() - value.keys():
            delattr(self.owner, name)
        for name, member in value.items():
            setattr(self.owner, name, member)


class _Copier(pickle.Pickler):
    """A pickler that finds the variables which a class's code can reach, and copies their values.

    Unlike `deepcopy`, a pickler visits every object within a value. It can therefore share a lock inside an
    object that it copies, and find code that is reached only through data, such as a list of callbacks.
    """

    def __init__(self, kind: type, seed: int) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._package = _get_package(kind.__module__)
        self._seeds = np.random.default_rng(seed)
        self._shared: dict[int, Any] = {}  # The substitute for each object that is not pickled, by its id.
        self._known: set[tuple[int, str]] = set()
        self.variables: list[_Global | _Attribute | _ClassVariables] = []
        self._share(kind)

    def copy_values(self) -> dict[int, Any]:
        """Return a copy of each variable's value, by index. Aliasing between the values is preserved."""
        indices = []
        for index, variable in enumerate(self.variables):  # The list grows as the values lead to more code.
            if (value := variable.read()) is not _UNSET and not isinstance(value, _IMMUTABLE):
                self.dump(value)
                indices.append(index)
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return shared[key]

        unpickler = Unpickler(io.BytesIO(self._file.getvalue()))
        return {index: unpickler.load() for index in indices}

    def persistent_id(self, value: Any) -> int | None:
        if seed_generator := RNG_FACTORIES.get(type(value)):
            self._shared.setdefault(id(value), seed_generator(int(self._seeds.integers(2**32))))
            return id(value)
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:  # A `Parameter` is shared.
            self._shared.setdefault(id(value), value.clone())
            return id(value)
        return None if self._is_data(value) else self._share(value)

    def _is_data(self, value: Any) -> bool:
        if type(value) in (*_IMMUTABLE, bool, tuple, list, dict, pickle.PickleBuffer):
            return True
        if isinstance(value, type | FunctionType | ModuleType | Enum):
            return False
        if isinstance(value, np.ndarray):
            return value.flags.writeable
        if hasattr(type(value), "__getattr__") and not isinstance(value, dict):
            return False  # An empty copy of a proxy would recurse forever when it looks up its attributes.
        module = type(value).__module__
        if _get_package(module) in DATA_PACKAGES or self._is_user_module(module):
            with suppress(Exception):  # Any error means that the value cannot be pickled, as for a generator.
                return not isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
        return False

    def _is_user_module(self, module: str | None) -> bool:
        package = _get_package(module)
        return package not in OUR_PACKAGES and (package == self._package or not _is_installed(package))

    def _share(self, value: Any) -> int:
        """Mark an object as shared instead of copied, and register the variables of any code in it."""
        if id(value) not in self._shared:
            self._shared[id(value)] = value
            if isinstance(value, type):
                self._add_class(value)
            elif isinstance(value, FunctionType):
                self._add_function(value)
        return id(value)

    def _add_class(self, owner: type) -> None:
        if not self._is_user_module(owner.__module__) or issubclass(owner, Enum):
            return
        self.variables.append(_ClassVariables(owner))
        for base in owner.__bases__:
            self._share(base)
        for member in vars(owner).values():
            # A property, a static method or a class method holds its function in one of these attributes.
            inner = (getattr(member, name, None) for name in ("fget", "fset", "func", "__func__"))
            for function in (member, *inner) if hasattr(type(member), "__get__") else ():
                self._share(function)

    def _add_function(self, function: FunctionType) -> None:
        if not self._is_user_module(function.__globals__.get("__name__")):
            self._share(getattr(function, "__wrapped__", None))  # A library may have decorated user code.
            return
        self.variables += [_Attribute(function, n) for n in ("__defaults__", "__kwdefaults__", "__dict__")]
        for cell in function.__closure__ or ():
            if self._is_new(cell, "cell_contents"):
                self.variables.append(_Attribute(cell, "cell_contents"))
        names, global_names = _list_names(function.__code__)
        for namespace in self._find_namespaces(function.__globals__, names):
            used = global_names if namespace is function.__globals__ else names
            self.variables += [_Global(namespace, name) for name in used if self._is_new(namespace, name)]

    def _find_namespaces(self, first: dict[str, Any], names: list[str]) -> list[dict[str, Any]]:
        """Return the namespace `first`, plus the namespaces of user modules reachable from it by `names`."""
        namespaces = [first]
        for namespace in namespaces:
            for module in (namespace.get(name, sys.modules.get(name)) for name in names):
                is_user_module = isinstance(module, ModuleType) and self._is_user_module(module.__name__)
                if is_user_module and not any(vars(module) is known for known in namespaces):
                    namespaces.append(vars(module))
        return namespaces

    def _is_new(self, owner: object, name: str) -> bool:
        is_new = (id(owner), name) not in self._known
        self._known.add((id(owner), name))
        return is_new


def _list_names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return all the names that a function and its nested functions use, and the global ones among them."""
    steps = [step for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    names = [step.argval for step in steps if not step.argval.startswith("__")]
    global_names = [step.argval for step in steps if step.opname.endswith("_GLOBAL") and step.argval in names]
    for inner in (_list_names(value) for value in code.co_consts if isinstance(value, CodeType)):
        names += inner[0]
        global_names += inner[1]
    return names, global_names


def _get_package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@cache
def _is_installed(package: str) -> bool:
    """Return whether a package is part of Python or an installed library."""
    module = sys.modules.get(package)
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    roots = (sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages())
    return package in sys.stdlib_module_names or str(place).startswith(roots)
