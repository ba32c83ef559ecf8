"""`simbridge export`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from reconstruct.core.errors import unknown_name_error
from reconstruct.runtime.atomic_output import open_draft_folder
from simbridge.cli.scan_options import with_scan_options
from simbridge.exports.formats import SCENE_FORMATS, export_scene

logger = logging.getLogger(__name__)

EXPORT_FORMATS = (*SCENE_FORMATS, "nerfstudio")


@with_scan_options
def export(
    path: Annotated[
        Path, typer.Argument(metavar="SCENE|SCAN", help="A scene folder, or for nerfstudio a scan.")
    ],
    to: Annotated[str, typer.Option(metavar="|".join(EXPORT_FORMATS), help="The format to write.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The folder to write.")],
    **options: Any,
) -> None:
    """Write a scene for another simulator or viewer, or a scan as nerfstudio's data set."""
    if to not in EXPORT_FORMATS:
        raise unknown_name_error("format", to, EXPORT_FORMATS)
    if to in SCENE_FORMATS:
        print(f"Wrote {export_scene(path.expanduser(), to, out)}")
        return

    from reconstruct.scans.formats import read_scan
    from simbridge.exports.nerfstudio import write_nerfstudio

    scan = read_scan(path, **options)
    with open_draft_folder(out, f"{to} export") as folder:
        written = write_nerfstudio(scan, folder)
    for warning in written.warnings:
        logger.warning(warning)
    print(f"Wrote {len(written)} frames to {out}")
