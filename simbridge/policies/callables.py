"""Policies that are Python callables, given as objects or as `module:name` and `file.py:name`."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from simbridge.core.credentials import redact
from simbridge.core.user_imports import import_user_object, summarize_exception
from simbridge.policies.checkpoint_files import find_checkpoint
from simbridge.policies.fingerprints import fingerprint_module, fingerprint_object
from simbridge.policies.names import get_policy_name
from simbridge.policies.protocol import CallablePolicy, Fingerprint, Policy, PolicyLoader
from simbridge.policies.scripted import ExpertPolicy, ScriptedExpert


def _load_object(policy: Any, name: str) -> Policy:
    """Wrap a Python object as a `Policy`. A factory (a class or no-argument function) is called first."""
    if callable(policy) and _is_factory(policy):
        try:
            policy = policy()
        except InputError:
            raise
        except Exception as error:
            reason = redact(summarize_exception(error))
            raise InputError(f"The policy {name!r} cannot be made. {reason}") from error
    if isinstance(policy, ScriptedExpert):
        return ExpertPolicy(policy)
    if not callable(policy) or inspect.isclass(policy) or not _accepts(policy, 1):
        raise InputError(
            f"The policy {name!r} cannot be called with an observation alone: "
            f"it is {policy!r:.60}. Give a function from an observation to an action."
        )
    if hasattr(policy, "reset") and not _accepts(policy.reset, 2):
        raise InputError(f"The policy {name!r} has a reset that does not take (seed, instruction).")
    return CallablePolicy(policy)


def _import_policy(source: str) -> Policy:
    def is_policy(value: object) -> bool:
        return callable(value) or isinstance(value, ScriptedExpert)

    return _load_object(import_user_object("policy", source, is_policy), get_policy_name(source))


def _split_import(source: str) -> tuple[str, str]:
    """Return the name under which the module is imported, and the attribute in it."""
    module, _, attribute = source.rpartition(":")
    return Path(module).expanduser().resolve().stem if module.endswith(".py") else module, attribute


def _fingerprint_import(source: str) -> Fingerprint:
    module, attribute = _split_import(source)
    return fingerprint_module(sys.modules.get(module), attribute, is_top_level=True)


def _is_factory(candidate: Callable[..., Any]) -> bool:
    return _accepts(candidate, 0) and (inspect.isclass(candidate) or not _accepts(candidate, 1))


def _accepts(function: Callable[..., Any], count: int) -> bool:
    """Return whether `function` takes `count` arguments. One without a signature is assumed to."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        return True
    return True


OBJECT_LOADER = PolicyLoader(
    forms=(),
    matches=lambda source: not isinstance(source, str),
    load=lambda policy: _load_object(policy, get_policy_name(policy)),
    fingerprint=fingerprint_object,
)
IMPORT_LOADER = PolicyLoader(
    forms=("module:function",),
    matches=lambda source: all(source.rpartition(":")) and find_checkpoint(source) is None,
    load=_import_policy,
    fingerprint=_fingerprint_import,
    bundle=lambda source: (":".join(_split_import(source)), None),  # The user's modules are sent anyway.
)
