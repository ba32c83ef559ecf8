"""`simbridge inspect`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

logger = logging.getLogger(__name__)


def inspect(
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help="The folder of an RGB-D scan.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")] = False,
) -> None:
    """Say what a scan holds, and whether it is worth building."""
    from reconstruct.scans.checks import summarize
    from reconstruct.scans.formats import read_scan

    summary = summarize(read_scan(scan))
    for warning in summary.warnings:
        logger.warning(warning)
    if as_json:
        print(json.dumps(asdict(summary), indent=2))
        return
    near, far = summary.depth_range_m
    mismatch = summary.depth_mismatch
    lines = {
        "Format": summary.format,
        "Frames": f"{summary.frames} usable, {summary.color_frames} with colour",
        "Images": "colour {}x{}, depth {}x{}".format(*summary.color_size, *summary.depth_size),
        "Depth": f"median {summary.median_depth_m:.2f} m, mostly {near:.2f} to {far:.2f} m",
        "Coverage": f"{summary.depth_coverage:.0%} of pixels have depth",
        "Camera": f"its path spans {summary.camera_travel_m:.2f} m",
        "Agreement": "not measured" if mismatch is None else f"neighbours' depths differ by {mismatch:.1%}",
    }
    for label, text in lines.items():
        print(f"{label:<11}{text}")
