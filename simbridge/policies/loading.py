"""From what the user calls a policy (a built-in's name, `module:function` or a callable) to the policy."""

import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from reconstruct.errors import InputError, unknown_name
from simbridge.policies.scripted import Policy, RandomPolicy, ScriptedExpert

PolicyLike = str | Policy | ScriptedExpert
Policies = PolicyLike | Iterable[PolicyLike] | Mapping[str, PolicyLike]

BUILT_IN: dict[str, Callable[[], Policy | ScriptedExpert]] = {
    "expert": ScriptedExpert,
    "random": RandomPolicy,
}


def by_name(policies: Policies) -> dict[str, PolicyLike]:
    """One policy, a list of them or a dict, under the names that they have in the results."""
    if isinstance(policies, Mapping):
        pairs = [(str(name).strip(), policy) for name, policy in policies.items()]
    elif isinstance(policies, str) or callable(policies) or not isinstance(policies, Iterable):
        pairs = [(_name(policies), policies)]
    else:
        pairs = [(_name(policy), policy) for policy in policies]
    if not pairs:
        raise InputError("There is no policy to evaluate. Give at least one, such as 'expert'.")
    for name, count in Counter(name for name, _ in pairs).items():
        if not name:
            raise InputError("A policy's name is empty. Give each a name.")
        if count > 1:
            raise InputError(
                f"{count} policies are called {name!r}. Give each once, under a name of its own."
            )
    return dict(pairs)


def load_policy(source: PolicyLike) -> Policy | ScriptedExpert:
    """A class, or a function without parameters, is called once to make the policy."""
    policy: Any = _find(source) if isinstance(source, str) else source
    if callable(policy) and _makes_policy(policy):
        policy = policy()
    if isinstance(policy, ScriptedExpert):
        return policy
    if not callable(policy) or inspect.isclass(policy) or not _accepts(policy, 1):
        raise InputError(
            f"The policy {_name(source)!r} cannot be called with an observation alone: it is {policy!r:.60}. "
            "Give a function from an observation to an action."
        )
    if hasattr(policy, "reset") and not _accepts(policy.reset, 2):
        raise InputError(f"The policy {_name(source)!r} has a reset that does not take (seed, instruction).")
    return policy


def _name(policy: object) -> str:
    if isinstance(policy, str | ScriptedExpert):
        return str(policy)
    return getattr(policy, "__name__", type(policy).__name__)


def _find(name: str) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    module_name, _, attribute = name.rpartition(":")
    if not module_name or not attribute:
        raise unknown_name("policy", name, [*BUILT_IN, "module:function"])
    module = _import(module_name, name)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if _could_be_policy(value, module)]
        raise unknown_name("policy", name, [f"{module_name}:{key}" for key in defined]) from None


def _could_be_policy(value: object, module: ModuleType) -> bool:
    defined_here = callable(value) and getattr(value, "__module__", None) == module.__name__
    return defined_here or isinstance(value, ScriptedExpert)


def _import(name: str, policy: str) -> ModuleType:
    """An installed module, one in the current folder, or a `.py` file."""
    folder = Path.cwd()
    file = Path(name).expanduser().resolve() if name.endswith(".py") else None
    if file is not None:
        if not file.is_file():
            raise InputError(f"Unknown policy {policy!r}: {file} is not a file. Check the path.")
        folder, name = file.parent, file.stem
    # It stays on the path, for what the module imports later on.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    invalidate_caches()
    missing = InputError(
        f"Unknown policy {policy!r}: there is no module {name!r}, installed or in {folder}. "
        "Give module:function or file.py:function."
    )
    if not all(name.split(".")):
        raise missing
    try:
        module = import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise missing from error
        raise InputError(f"The policy {policy!r} cannot be imported. {_summary(error)}") from error
    if file is not None and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise InputError(f"The policy {policy!r} is hidden by another module called {name!r}. Rename {file}.")
    return module


def _summary(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({last.filename}, line {last.lineno})"
    return f"{type(error).__name__}: {error}{place}"


def _makes_policy(candidate: Callable[..., Any]) -> bool:
    return _accepts(candidate, 0) and (inspect.isclass(candidate) or not _accepts(candidate, 1))


def _accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with `count` arguments. Compiled ones may not tell, and pass."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        return True
    return True
