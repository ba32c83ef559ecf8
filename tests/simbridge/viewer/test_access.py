import subprocess
import sys
from contextlib import closing

import pytest
import viser

from simbridge.viewer.access import TokenRelay, needs_token

# Runs in a network that has only loopback, so that listening on every interface exposes nothing.
VISITOR = """
import http.client, subprocess, sys
from urllib.parse import urlsplit

def ask(path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", url.port)
    connection.request("GET", path, headers=headers)
    reply = connection.getresponse()
    print(reply.status)
    return reply

line = [sys.executable, "-m", "simbridge", "view", sys.argv[1], "--host", "0.0.0.0"]
with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as view:
    try:
        url = urlsplit(view.stdout.readline().split()[1])
        ask("/")
        ask("/?token=wrong")
        ask("/", Upgrade="websocket", Connection="Upgrade", Cookie=f"simbridge-{url.port}=wrong")
        ask("/", Cookie=ask(f"/?{url.query}").getheader("Set-Cookie", "").partition(";")[0])
    finally:
        view.terminate()
"""


@pytest.mark.slow
def test_off_loopback_the_page_and_its_websocket_need_the_token(bare_scene):
    enclosure = [
        "unshare",
        "--user",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    line = [*enclosure, sys.executable, "-c", VISITOR, bare_scene.folder]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.stdout.split() == ["403", "403", "403", "303", "200"], done.stderr


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_needs_no_token(host):
    assert not needs_token(host)


@pytest.mark.slow
def test_a_browser_with_the_token_gets_the_live_page(tab):
    server = viser.ViserServer("127.0.0.1", 0, verbose=False)
    try:
        server.gui.add_checkbox("Sent over the WebSocket", True)
        with closing(TokenRelay("127.0.0.1", 0, server.get_port())) as relay:
            assert tab.goto(relay.url.partition("?")[0]).status == 403
            tab.goto(relay.url)
            assert tab.get_by_label("Sent over the WebSocket").is_checked() and relay.token not in tab.url
    finally:
        server.stop()
