"""From what the user calls a policy (a name, a folder, `module:function` or a callable) to the policy."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from reconstruct.errors import InputError, unknown_name
from simbridge.importing import find_named
from simbridge.policies.scripted import Policy, RandomPolicy, ScriptedExpert

PolicyLike = str | PathLike[str] | Policy | ScriptedExpert
Policies = PolicyLike | Iterable[PolicyLike] | Mapping[str, PolicyLike]

Resolved = Policy | ScriptedExpert | RandomPolicy

BUILT_IN: dict[str, Callable[[], Resolved]] = {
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


def resolve_policy(source: PolicyLike) -> Resolved:
    """A class, or a function without parameters, is called once to make the policy."""
    policy: Any = _find(fspath(source)) if isinstance(source, str | PathLike) else source
    if callable(policy) and _makes_policy(policy):
        policy = policy()
    if isinstance(policy, ScriptedExpert | RandomPolicy):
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
    if isinstance(policy, str | PathLike | ScriptedExpert):
        return str(policy)
    return getattr(policy, "__name__", type(policy).__name__)


def _find(name: str) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    if Path(name).expanduser().is_dir():
        from simbridge.learned.policy import load_policy  # It loads PyTorch.

        return load_policy(name)
    if not all(name.rpartition(":")):
        raise unknown_name("policy", name, [*BUILT_IN, "module:function", "the folder of a trained policy"])
    return find_named("policy", name, lambda value: callable(value) or isinstance(value, ScriptedExpert))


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
