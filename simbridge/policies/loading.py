"""From what the user calls a policy (a name, a path, an address or a callable) to the policy."""

import inspect
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from reconstruct.errors import InputError, unknown_name
from simbridge.importing import find_named, summary_of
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
    return _unique(pairs)


def named(arguments: Iterable[str]) -> dict[str, str]:
    """From the command line, where `NAME=P` names a policy."""
    pairs = []
    for argument in arguments:
        match = (
            None if Path(argument.partition("?")[0]).exists() else re.fullmatch(r"([^?]+?)=(.+)", argument)
        )
        pairs.append((match[1].strip(), match[2]) if match else (argument, argument))
    return _unique(pairs)


def is_ours(source: str) -> bool:
    """Whether it runs none of the user's code, and so cannot crash or hang the process."""
    return source in BUILT_IN or Path(source).expanduser().is_dir()


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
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
        try:
            policy = policy()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The policy {_name(source)!r} cannot be made. {summary_of(error)}") from error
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
    place, _, query = name.partition("?")
    if place.startswith(("ws://", "wss://")):
        from simbridge.policies.openpi import open_server

        return open_server(place, query)
    if "://" in place:
        raise InputError(f"The policy {name!r} is no WebSocket. Give its address as ws://host:port.")
    if (path := Path(place).expanduser()).is_file() and path.suffix != ".py":
        return _from_file(path, query)
    if not all(name.rpartition(":")):
        kinds = ["module:function", "the folder of a trained policy", "a checkpoint file", "ws://host:port"]
        raise unknown_name("policy", name, [*BUILT_IN, *kinds])
    return find_named("policy", name, lambda value: callable(value) or isinstance(value, ScriptedExpert))


def _from_file(path: Path, query: str) -> Policy:
    """All three kinds are ZIP archives, which their members tell apart."""
    from simbridge.policies.baselines import Checkpoint
    from simbridge.policies.programs import Program

    members = set()
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = {Path(member).name for member in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from error
    if not members & {"policy.pth", "constants.pkl", "archive_format"}:
        raise InputError(
            f"{path} is not TorchScript, an exported program or a Stable-Baselines3 checkpoint. "
            "Weights alone need their code: give module:function, which loads them."
        )
    try:
        return Checkpoint(path, query) if "policy.pth" in members else Program(path, query)
    except InputError:
        raise
    except Exception as error:  # Unpickling raises whatever the code in the file does.
        raise InputError(
            f"{path} cannot be loaded ({type(error).__name__}: {error!s:.150}). "
            "Check that it is whole, and that the code and versions which saved it are installed."
        ) from error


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
