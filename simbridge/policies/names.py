"""The forms in which users give policies, and the names that policies have in the results."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from reconstruct.core.errors import InputError
from simbridge.core.credentials import redact
from simbridge.policies.addresses import KEY_OPTION, ServerAddress
from simbridge.policies.options import TRUST_OPTION
from simbridge.policies.protocol import PolicyFunction
from simbridge.policies.scripted import ScriptedExpert

PolicyLike = str | PathLike[str] | PolicyFunction | ScriptedExpert
Policies = PolicyLike | Iterable[PolicyLike] | Mapping[str, PolicyLike]


def name_policies(policies: Policies) -> dict[str, PolicyLike]:
    """Return one policy, a list of policies or a dict of them, keyed by their names in the results."""
    if isinstance(policies, Mapping):
        pairs = [(_hide_credentials(str(name).strip()), policy) for name, policy in policies.items()]
    elif isinstance(policies, str) or callable(policies) or not isinstance(policies, Iterable):
        pairs = [(get_policy_name(policies), policies)]
    else:
        pairs = [(get_policy_name(policy), policy) for policy in policies]
    if not pairs:
        raise InputError("There is no policy to evaluate. Give at least one, such as 'expert'.")
    return _check_unique_names(pairs)


def parse_policy_arguments(arguments: Iterable[str]) -> dict[str, str]:
    """Return the policies of the command line by name. `NAME=P` gives a policy its name."""
    pairs = []
    for argument in arguments:
        match = re.fullmatch(r"([^?]+?)=(.+)", argument)
        # An address may have `=` in its password, and a path in its name.
        if match and "://" not in match[1] and not os.path.exists(argument.partition("?")[0]):  # noqa: PTH110
            pairs.append((match[1].strip(), match[2]))
        else:
            pairs.append((get_policy_name(argument), argument))
    return _check_unique_names(pairs)


def get_policy_name(policy: object) -> str:
    """Return a policy's default name, which is safe to print and store.

    It has no credentials, and none of the options that only say how the policy may be loaded.
    """
    if not isinstance(policy, str | PathLike | ScriptedExpert):
        return getattr(policy, "__name__", type(policy).__name__)
    return _hide_credentials(str(policy))


def _check_unique_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if not name:
            raise InputError("A policy's name is empty. Give each a name.")
        if count > 1:
            raise InputError(
                f"{count} policies are called {name!r}. Give each once, under a name of its own."
            )
    return dict(pairs)


def _hide_credentials(source: str) -> str:
    address = ServerAddress.parse(source)
    place, query = (address.url, address.query) if address else source.partition("?")[::2]
    if not address and not query:
        return source
    shown = [
        part for part in query.split("&") if part.partition("=")[0] not in (KEY_OPTION, TRUST_OPTION, "")
    ]
    return place + redact("?" + "&".join(shown)) if shown else place
