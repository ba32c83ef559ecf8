"""`simbridge view`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer


def view(
    scene: Annotated[Path, typer.Argument(metavar="SCENE", help="A scene folder.")],
    replay: Annotated[
        Path | None, typer.Option(metavar="EPISODE", help="A file from the replays/ of an evaluation.")
    ] = None,
    task: Annotated[
        str | None, typer.Option("--task", metavar="FILE", help="For the replay of a task of your own.")
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Off loopback, the page needs the token that is printed.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=1, max=65535, help="The next free one is taken.")
    ] = 8080,
) -> None:
    """Show a scene in the browser, with live physics or a stored episode."""
    from simbridge.viewer.page import serve_viewer

    with suppress(KeyboardInterrupt):
        serve_viewer(
            scene,
            replay and replay.expanduser(),
            host,
            port,
            lambda url: print(f"Open {url} (Ctrl-C stops it)", flush=True),
            task,
        )
