"""`simbridge inspect`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simbridge.cli.scan_options import with_scan_options

if TYPE_CHECKING:
    from reconstruct.inspect import ScanSummary

logger = logging.getLogger(__name__)


@with_scan_options
def inspect(
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help="An RGB-D scan: a folder, a zip or a bag.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")] = False,
    picture: Annotated[
        Path | None,
        typer.Option("-o", "--picture", metavar="FILE.png", help="Draw the camera's path over the scan."),
    ] = None,
    **options: Any,
) -> None:
    """Say what a scan holds, and whether it is worth building."""
    from reconstruct.inspect import inspect_scan
    from simbridge.reports import camera_path

    summary, sketch = inspect_scan(scan, **options)
    for warning in summary.warnings:
        logger.warning(warning)
    if picture is not None and sketch is None:
        logger.warning("No picture is written, since the camera's path is not known.")
    elif picture is not None and sketch is not None:
        camera_path.write_path_plot(sketch, picture.expanduser())
    if as_json:
        print(json.dumps(asdict(summary), indent=2))
        return
    for label, text in _describe_scan(summary).items():
        print(f"{label:<11}{text}")
    if sketch is not None:
        print("\nThe camera's path from above (S start, E end, + what it looked at):\n")
        print("\n".join(f"{'':<11}{line}".rstrip() for line in camera_path.draw_as_text(sketch)))


def _describe_scan(summary: "ScanSummary") -> dict[str, str]:
    (near, far), mismatch, unseen = summary.depth_range_m, summary.depth_mismatch, summary.unseen_sides
    span = "" if summary.camera_travel_m is None else f"; the path spans {summary.camera_travel_m:.2f} m"
    sample = f" ({summary.checked_frames} were checked)" if summary.checked_frames < summary.frames else ""
    return {
        "Format": summary.format,
        "Frames": f"{summary.frames} usable, {summary.color_frames} with colour{sample}",
        "Images": "colour {}x{}, depth {}x{}".format(*summary.color_size, *summary.depth_size),
        "Depth": f"median {summary.median_depth_m:.2f} m, mostly {near:.2f} to {far:.2f} m",
        "Coverage": f"{summary.depth_coverage:.0%} of pixels have depth",
        "Blur": f"median {summary.blur_px:.1f} pixels; {summary.blurred_share:.0%} of photos are much worse",
        "Poses": ("given" if summary.poses == "given" else "none given, so the camera is tracked") + span,
        "Agreement": "not measured" if mismatch is None else f"neighbours' depths differ by {mismatch:.1%}",
        "Not seen": "not measured" if unseen is None else ", ".join(unseen) or "nothing: every side was seen",
    }
