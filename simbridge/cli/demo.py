"""`simbridge demo`."""

from pathlib import Path
from typing import Annotated

import typer

from reconstruct.runtime.atomic_output import open_draft_folder


def demo(
    out: Annotated[
        Path,
        typer.Option("-o", "--out", metavar="DIR", help="A folder for the scan, the scene and the page."),
    ] = Path("simbridge-demo"),
) -> None:
    """Generate a scan of a table, build it, and rank policies in it. Takes a few minutes."""
    with open_draft_folder(out, "demo") as folder:
        from simbridge.demo.page import PAGE_NAME
        from simbridge.demo.run import DEFAULT_DEMO_CONFIG, run_demo

        results = run_demo(folder, DEFAULT_DEMO_CONFIG)
    print(results)
    print("\nThe scan is generated, and every result is simulated.")
    print(f"Open {(out.expanduser().resolve() / PAGE_NAME).as_uri()}")
