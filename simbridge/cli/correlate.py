"""`simbridge correlate`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

logger = logging.getLogger(__name__)

Paths = list[Path] | None


def correlate(
    tables: Annotated[
        Paths, typer.Argument(metavar="[TABLE]...", help="CSV, XLSX or JSON, with a domain column.")
    ] = None,
    sim: Annotated[Paths, typer.Option(metavar="TABLE", help="Simulated results. May be repeated.")] = None,
    real: Annotated[Paths, typer.Option(metavar="TABLE", help="Real results. May be repeated.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")] = False,
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="A folder for the report: HTML, Markdown and JSON."),
    ] = None,
) -> None:
    """Say how well success in simulation predicts success on the real robot."""
    sides = ((tables, None), (sim, "sim"), (real, "real"))
    given = [(path, side) for paths, side in sides for path in paths or []]
    if out is None:
        from simbridge.correlation.study import correlate_sides

        correlation = correlate_sides(given)
    else:
        from simbridge.correlation.output_folder import correlate_into

        correlation = correlate_into(given, out)
        logger.info("Wrote report.html, report.md and correlation.json to %s", out)
    print(json.dumps(correlation.to_dict(), indent=2) if as_json else correlation)
