"""From what the user calls a policy (a name, a path, an address or a callable) to the policy."""

import inspect
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError, unknown_name
from simbridge.core.credentials import redact
from simbridge.core.user_imports import find_named, summary_of
from simbridge.policies.addresses import KEY_OPTION, SCHEMES, Address
from simbridge.policies.options import TRUST_OPTION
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
        pairs = [(_hide_credentials(str(name).strip()), policy) for name, policy in policies.items()]
    elif isinstance(policies, str) or callable(policies) or not isinstance(policies, Iterable):
        pairs = [(name_of(policies), policies)]
    else:
        pairs = [(name_of(policy), policy) for policy in policies]
    if not pairs:
        raise InputError("There is no policy to evaluate. Give at least one, such as 'expert'.")
    return _unique(pairs)


def named(arguments: Iterable[str]) -> dict[str, str]:
    """From the command line, where `NAME=P` names a policy."""
    pairs = []
    for argument in arguments:
        match = re.fullmatch(r"([^?]+?)=(.+)", argument)
        # An address may have `=` in its password, and a path in its name.
        if match and "://" not in match[1] and not os.path.exists(argument.partition("?")[0]):  # noqa: PTH110
            pairs.append((match[1].strip(), match[2]))
        else:
            pairs.append((name_of(argument), argument))
    return _unique(pairs)


def is_ours(source: str) -> bool:
    """Whether it runs none of the user's code, and so cannot crash or hang the process."""
    return source in BUILT_IN or (not Address.parse(source) and Path(source).expanduser().is_dir())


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
            reason = redact(summary_of(error))
            raise InputError(f"The policy {name_of(source)!r} cannot be made. {reason}") from error
    if isinstance(policy, ScriptedExpert | RandomPolicy):
        return policy
    if not callable(policy) or inspect.isclass(policy) or not _accepts(policy, 1):
        raise InputError(
            f"The policy {name_of(source)!r} cannot be called with an observation alone: "
            f"it is {policy!r:.60}. Give a function from an observation to an action."
        )
    if hasattr(policy, "reset") and not _accepts(policy.reset, 2):
        raise InputError(
            f"The policy {name_of(source)!r} has a reset that does not take (seed, instruction)."
        )
    return policy


def name_of(policy: object) -> str:
    """Return a policy's default name, which is safe to print and store.

    It has no credentials, and none of the options that only say how the policy may be loaded.
    """
    if not isinstance(policy, str | PathLike | ScriptedExpert):
        return getattr(policy, "__name__", type(policy).__name__)
    return _hide_credentials(str(policy))


def is_baselines_checkpoint(path: Path) -> bool:
    return "policy.pth" in _list_members(path)


def _hide_credentials(source: str) -> str:
    address = Address.parse(source)
    place, query = (address.url, address.query) if address else source.partition("?")[::2]
    if not address and not query:
        return source
    shown = [
        part for part in query.split("&") if part.partition("=")[0] not in (KEY_OPTION, TRUST_OPTION, "")
    ]
    return place + redact("?" + "&".join(shown)) if shown else place


def _find(name: str) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    if address := Address.parse(name):
        if address.scheme not in SCHEMES:
            raise InputError(
                f"The policy {name_of(name)!r} is no WebSocket. Give its address as ws://host:port."
            )
        from simbridge.policies.openpi import open_server

        return open_server(address)
    if Path(name).expanduser().is_dir():
        from simbridge.policies.learned.policy import load_policy  # It loads PyTorch.

        return load_policy(name)
    place, _, query = name.partition("?")
    if (path := Path(place).expanduser()).is_file() and path.suffix != ".py":
        return _from_file(path, query)
    if not all(name.rpartition(":")):
        kinds = ["module:function", "the folder of a trained policy", "a checkpoint file", "ws://host:port"]
        raise unknown_name("policy", name, [*BUILT_IN, *kinds])
    return find_named("policy", name, lambda value: callable(value) or isinstance(value, ScriptedExpert))


def _from_file(path: Path, query: str) -> Policy:
    """All three kinds are ZIP archives, which their members tell apart."""
    from simbridge.policies.sb3 import Checkpoint
    from simbridge.policies.torch_programs import Program

    members = _list_members(path)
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


def _list_members(path: Path) -> set[str]:
    """Return the names of the files in a ZIP archive, or none if it is something else."""
    try:
        if not zipfile.is_zipfile(path):
            return set()
        with zipfile.ZipFile(path) as archive:
            return {Path(member).name for member in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from error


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
