"""`simbridge doctor`."""

import json
import textwrap
from dataclasses import asdict
from itertools import groupby
from typing import Annotated

import typer

LINE_COLUMNS, INDENT_COLUMNS = 110, 16


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")] = False,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda", help="cpu leaves GPUs unchecked, and cuda requires one.")
    ] = "auto",
) -> None:
    """Show versions, the SIMD level and the GPU, and check each kernel on this machine."""
    from simbridge.cli.health_checks import run_health_checks

    found = list(run_health_checks(device))
    faults = [finding.name for finding in found if finding.is_fault]
    if as_json:
        print(json.dumps({"ok": not faults, "findings": [*map(asdict, found)]}, indent=2))
    else:
        for topic, own in groupby(found, key=lambda finding: finding.topic):
            print(topic)
            for finding in own:
                # A line to be pasted into a shell must stay whole.
                text = (
                    textwrap.fill(finding.text, LINE_COLUMNS - INDENT_COLUMNS)
                    if finding.name == "packages"
                    else finding.text
                )
                label = f"{'!' if finding.is_fault else ' '} {finding.name}"
                print(f"{label:<{INDENT_COLUMNS}}{textwrap.indent(text, ' ' * INDENT_COLUMNS).lstrip()}")
        print(f"\nAt fault: {', '.join(faults)}." if faults else "\nAll is well.")
    raise typer.Exit(1 if faults else 0)
