import http.client
from contextlib import ExitStack, closing

import pytest

from simbridge.viewer.server import _open_server

HANDSHAKE = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Key": "A" * 22 + "==",
    "Sec-WebSocket-Version": "13",
}


@pytest.mark.slow
def test_only_the_viewers_own_page_may_open_its_websocket():
    with ExitStack() as stack:
        port = _open_server(stack, "127.0.0.1", 0, False)[0].get_port()

        def connect(host, origin):
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/", headers={**HANDSHAKE, "Host": host, "Origin": origin})
                return connection.getresponse().status

        for host in (f"127.0.0.1:{port}", "localhost:9000"):
            assert connect(host, f"http://{host}") == 101
        for origin in ("https://site.example", "http://127.0.0.1:1", "null"):
            assert connect(f"127.0.0.1:{port}", origin) == 403
        assert connect(f"site.example:{port}", f"http://site.example:{port}") == 403
