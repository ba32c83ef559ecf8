"""The addresses of policy servers: their credentials, and which server gets the API key."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar
from urllib.parse import parse_qsl

logger = logging.getLogger(__name__)

Source = TypeVar("Source")

SCHEMES = ("ws", "wss")
DEFAULT_KEY_VARIABLE = "OPENPI_API_KEY"
KEY_OPTION = "api_key_env"

_HOST = r"(?:\[[^\]]*\]|[\w.-]+)(?::\d+)?"
_PATH_WITHOUT_USERINFO = re.compile(rf"{_HOST}/")
_LOCATION_AND_OPTIONS = re.compile(rf"{_HOST}(?:/[^?@]*)?\?\w+=")
_SCHEME_LEFT_OUT = re.compile(r"[^/:]+:.+@[\w.-]+(:\d+)?(\?.*)?")


@dataclass(frozen=True)
class ServerAddress:
    """`scheme://userinfo@location?query`, where `location` is the host with any port and path."""

    scheme: str
    userinfo: str = field(repr=False)
    location: str
    query: str

    @classmethod
    def parse(cls, source: object) -> Self | None:
        """Return None for what is no address.

        Users paste passwords without escaping `/`, `?`, `#` and `@`. `urlsplit` would take part of such a
        password for the host or the path, which are shown in messages.
        """
        if not isinstance(source, str):
            return None
        scheme, mark, rest = source.strip().partition("://")
        if not mark:
            if not _SCHEME_LEFT_OUT.fullmatch(source) or os.path.exists(source.partition("?")[0]):  # noqa: PTH110
                return None
            scheme, rest = "", source
        # The credentials end at the last `@`, unless that is in the path or in an option's value.
        starts = [0, *(sign.end() for sign in re.finditer("@", rest))]
        start = next((index for index in starts if _LOCATION_AND_OPTIONS.match(rest, index)), starts[-1])
        if _PATH_WITHOUT_USERINFO.match(rest):
            start = 0
        userinfo = rest[:start].removesuffix("@")
        location, _, query = rest[start:].partition("?")
        return cls(scheme.lower(), userinfo, location, query)

    @property
    def url(self) -> str:
        """The address without its credentials and options."""
        return f"{self.scheme}://{self.location}" if self.scheme else self.location

    def names_key(self) -> bool:
        return KEY_OPTION in dict(parse_qsl(self.query, keep_blank_values=True))


def withhold_default_key(policies: Mapping[str, Source]) -> dict[str, Source | str]:
    """Among several servers, stop `OPENPI_API_KEY` from going to any that does not name it.

    Args:
        policies: The policies of one run, by name.

    Returns:
        The same policies. If they are on several servers, each address states which key it takes, if any.
    """
    addresses = {name: found for name, source in policies.items() if (found := ServerAddress.parse(source))}
    changed: dict[str, Source | str] = dict(policies)
    if len({address.url.rstrip("/") for address in addresses.values()}) < 2:
        return changed
    unnamed = {name: address for name, address in addresses.items() if not address.names_key()}
    for name, address in unnamed.items():
        changed[name] = f"{str(policies[name]).rstrip('? ')}{'&' if address.query else '?'}{KEY_OPTION}="
    if os.environ.get(DEFAULT_KEY_VARIABLE) and len(unnamed) == len(addresses):
        logger.warning(
            "%s is sent to no server, because there are several. Add ?%s=%s to the address that it is for.",
            DEFAULT_KEY_VARIABLE,
            KEY_OPTION,
            DEFAULT_KEY_VARIABLE,
        )
    return changed
