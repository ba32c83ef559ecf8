"""Require a token from anyone who opens the viewer from another machine.

viser has no access control, so it listens on loopback. A relay on the public address checks each connection,
whether for the page or its WebSocket, before forwarding it.
"""

import errno
import ipaddress
import secrets
import socket
import threading
from contextlib import suppress
from http.client import HTTPException, parse_headers
from io import BufferedReader
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import cast
from urllib.parse import parse_qs

from reconstruct.core.errors import InputError

LOOPBACK = "127.0.0.1"
MAX_PORTS_TRIED = 1000
REQUEST_TIMEOUT_S = 10.0  # A client must send its headers within this time.
MAX_LINE_BYTES = 8192
CHUNK_BYTES = 1 << 16


def needs_token(host: str) -> bool:
    """Return whether other machines can reach a server that listens on `host`.

    Raises:
        InputError: `host` is not an address of this machine.
    """
    try:
        with socket.socket(_find_address_family(host)) as trial:
            trial.bind((host, 0))
        addresses = {entry[4][0] for entry in socket.getaddrinfo(host or "0.0.0.0", 0)}
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}: {error.strerror}. Give an address of this machine."
        ) from error
    return not all(ipaddress.ip_address(address).is_loopback for address in addresses)


def format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class TokenRelay(ThreadingTCPServer):
    """Forwards connections that present its token to `upstream_port` on loopback, until it is closed.

    It listens on the first free port from `port` up. A browser exchanges the token in `url` for a cookie.
    """

    daemon_threads = allow_reuse_address = True

    def __init__(self, host: str, port: int, upstream_port: int) -> None:
        self.address_family = _find_address_family(host)
        self.upstream_port = upstream_port
        self.token = secrets.token_urlsafe(24)
        for candidate in range(port, min(port + MAX_PORTS_TRIED, 1 << 16)):
            try:
                super().__init__((host, candidate), _RelayHandler)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise InputError(
                        f"Cannot listen on port {port}: {error.strerror}. Give another."
                    ) from error
        else:
            raise InputError(f"No port from {port} on is free. Give another.")
        bound_port = self.socket.getsockname()[1]
        self.cookie_name = f"simbridge-{bound_port}"  # Browsers share cookies among a host's ports.
        is_wildcard = ipaddress.ip_address(self.socket.getsockname()[0]).is_unspecified
        public_host = socket.gethostname() if is_wildcard else host
        self.url = f"{format_url(public_host, bound_port)}/?token={self.token}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _RelayHandler(StreamRequestHandler):
    timeout = REQUEST_TIMEOUT_S

    def handle(self) -> None:
        relay = cast(TokenRelay, self.server)
        with suppress(OSError, HTTPException):  # The client disconnected, or did not send HTTP.
            request_line = self.rfile.readline(MAX_LINE_BYTES)
            headers = parse_headers(self.rfile)
            query = request_line.decode("latin-1").partition("?")[2].partition(" ")[0]
            cookies = [cookie.strip() for cookie in headers.get("Cookie", "").split(";")]
            cookie = f"{relay.cookie_name}={relay.token}"
            if _contains_secret(parse_qs(query).get("token", []), relay.token):
                # The redirect takes the token out of the address bar.
                set_cookie = f"Set-Cookie: {cookie}; HttpOnly; SameSite=Lax"
                self._answer("303 See Other", "", "Location: /", set_cookie)
            elif _contains_secret(cookies, cookie):
                lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
                self._relay(request_line + lines.encode("latin-1") + b"\r\n", relay.upstream_port)
            else:
                advice = "Open the address that `simbridge view` printed, with its token.\n"
                self._answer("403 Forbidden", advice)

    def _answer(self, status: str, body: str, *headers: str) -> None:
        lines = [f"HTTP/1.1 {status}", *headers, f"Content-Length: {len(body)}", "Connection: close"]
        self.wfile.write("\r\n".join([*lines, "", body]).encode())

    def _relay(self, head: bytes, port: int) -> None:
        self.connection.settimeout(None)
        with socket.create_connection((LOOPBACK, port)) as upstream, upstream.makefile("rb") as replies:
            upstream.sendall(head)
            answering = threading.Thread(target=_copy_stream, args=(replies, self.connection), daemon=True)
            answering.start()
            _copy_stream(cast(BufferedReader, self.rfile), upstream)
            answering.join()


def _copy_stream(source: BufferedReader, target: socket.socket) -> None:
    with suppress(OSError):
        while chunk := source.read1(CHUNK_BYTES):
            target.sendall(chunk)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _contains_secret(candidates: list[str], secret: str) -> bool:
    return any(secrets.compare_digest(candidate.encode(), secret.encode()) for candidate in candidates)


def _find_address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
