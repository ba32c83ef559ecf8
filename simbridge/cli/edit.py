"""`simbridge edit`."""

from pathlib import Path
from typing import Annotated

import typer

import simbridge


def edit(
    scene: Annotated[Path, typer.Argument(metavar="SCENE", help="A scene folder.")],
    corrections: Annotated[Path, typer.Argument(metavar="CORRECTIONS.toml", help="What to change.")],
    out: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="DIR", help="Write here, and leave SCENE as it is.")
    ] = None,
) -> None:
    """Name, merge, split, extract, drop, fix, weigh or add objects, or change the robot."""
    from reconstruct.scene.reader import read_manifest
    from simbridge.cli.summary import summarize_scene

    read_manifest(scene.expanduser())  # What is not a scene is refused before the slow imports.
    edited = simbridge.edit(scene, corrections, out)
    print(summarize_scene((out or scene).expanduser(), edited.manifest))
