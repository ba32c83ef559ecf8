"""Refuse WebSocket connections to the viewer that another site's page opens in the user's browser."""

import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

from websockets.asyncio import server
from websockets.http11 import Request, Response


@contextmanager
def refuse_other_origins(names: set[str] | None) -> Iterator[None]:
    """Add a check of the origin to the servers that start in this block, since viser has no option for one.

    `names` are the host names that the page may be opened under, besides IP addresses, or None for any.
    """

    def check(connection: server.ServerConnection, request: Request, _: Response) -> Response | None:
        origin = urlsplit(request.headers.get("Origin", ""))
        is_own = origin.netloc == request.headers.get("Host") and _is_allowed(origin.hostname or "", names)
        if is_own or "Origin" not in request.headers:
            return None
        return connection.respond(HTTPStatus.FORBIDDEN, "Only the viewer's own page may connect.\n")

    serve = server.serve
    vars(server)["serve"] = partial(serve, process_response=check)
    try:
        yield
    finally:
        vars(server)["serve"] = serve


def _is_allowed(hostname: str, names: set[str] | None) -> bool:
    """Tell whether a page's host can be trusted. An unknown name may be DNS rebinding by another site."""
    try:
        ipaddress.ip_address(hostname)
    except ValueError:
        return names is None or hostname in names
    return True
