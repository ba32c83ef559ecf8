"""The `simbridge doctor` command, which prints the results of the health checks."""

import json
import textwrap
from dataclasses import asdict
from itertools import groupby
from typing import Annotated

import typer
from typer import Option

from simbridge.cli.options import AsJson

LINE_COLUMNS, INDENT_COLUMNS = 110, 16


def doctor(
    as_json: AsJson = False,
    device: Annotated[
        str, Option(metavar="auto|cpu|cuda", help="cpu leaves GPUs unchecked, and cuda requires one.")
    ] = "auto",
) -> None:
    """Show versions, the SIMD level and the GPU, and check each kernel on this machine."""
    from simbridge.cli.health_checks import run_health_checks

    findings = list(run_health_checks(device))
    faults = [finding.name for finding in findings if finding.is_fault]
    if as_json:
        print(json.dumps({"ok": not faults, "findings": [*map(asdict, findings)]}, indent=2))
    else:
        for topic, group in groupby(findings, key=lambda finding: finding.topic):
            print(topic)
            for finding in group:
                text = finding.text
                if finding.name == "packages":  # Other findings may hold commands, which must not be wrapped.
                    text = textwrap.fill(text, LINE_COLUMNS - INDENT_COLUMNS)
                label = f"{'!' if finding.is_fault else ' '} {finding.name}"
                print(f"{label:<{INDENT_COLUMNS}}{textwrap.indent(text, ' ' * INDENT_COLUMNS).lstrip()}")
        print(f"\nAt fault: {', '.join(faults)}." if faults else "\nAll is well.")
    raise typer.Exit(1 if faults else 0)
