"""`simbridge build`."""

import logging
from contextlib import ExitStack
from os.path import isfile
from pathlib import Path
from typing import Annotated, Any

import typer

from reconstruct.errors import InputError
from reconstruct.staging import staged_folder
from simbridge.cli.scan_options import with_scan_options

logger = logging.getLogger(__name__)


@with_scan_options
def build(
    paths: Annotated[list[Path], typer.Argument(metavar="SCAN...", help="RGB-D scans, or a folder of them.")],
    out: Annotated[
        Path,
        typer.Option(
            "-o", "--out", metavar="OUT", help="The scene folder. With several scans, it holds one each."
        ),
    ],
    quality: Annotated[
        str, typer.Option(metavar="draft|standard|high", help="How long the splats are trained.")
    ] = "standard",
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the kernels run.")] = "auto",
    hold_out: Annotated[
        bool, typer.Option("--hold-out", help="Never use the frames on which the figures are measured.")
    ] = False,
    rasterizer: Annotated[
        str,
        typer.Option(
            metavar="simbridge|gsplat", help="What draws the splats in training. gsplat needs a GPU."
        ),
    ] = "simbridge",
    splats: Annotated[
        Path | None,
        typer.Option(metavar="FILE.ply", help="Splats trained elsewhere, to take in place of training."),
    ] = None,
    robot: Annotated[
        str, typer.Option("--robot", metavar="ROBOT", help="panda, a URDF, or a TOML description of one.")
    ] = "panda",
    **options: Any,
) -> None:
    """Turn a scan into a scene, with a robot, cameras and a report."""
    from reconstruct.scans.checks import check_buildable
    from reconstruct.scans.formats import find_scans, read_scan

    sources = _by_destination([scan for path in paths for scan in find_scans(path)], out.expanduser())
    if splats is not None and len(sources) > 1:
        raise InputError(f"--splats goes with one scan, and there are {len(sources)}. Build them one by one.")
    scans = {destination: read_scan(path, **options) for destination, path in sources.items()}
    for scan in scans.values():
        check_buildable(scan)

    # These load PyTorch, which a bad scan should not have to wait for.
    from reconstruct.devices import describe
    from reconstruct.settings import BuildSettings

    settings = BuildSettings.checked(quality, device, hold_out, rasterizer, splats)
    with ExitStack() as unfinished:
        # Every destination is claimed now, so that none is refused late. Each scene appears once it is done.
        stages = {destination: unfinished.enter_context(ExitStack()) for destination in scans}
        folders = {
            place: stage.enter_context(staged_folder(place, "scene")) for place, stage in stages.items()
        }

        from simbridge.building import build_furnished
        from simbridge.cli.summary import summary

        logger.info("Device: %s", describe(settings.device))
        for number, (destination, scan) in enumerate(scans.items(), start=1):
            turn = f" ({number} of {len(scans)})" if len(scans) > 1 else ""
            logger.info(
                "Building %s%s: %d frames, %s quality", sources[destination], turn, len(scan), quality
            )
            manifest = build_furnished(scan, folders[destination], settings, robot)
            stages[destination].close()
            print(summary(destination, manifest), flush=True)
            for warning in manifest.quality.warnings:
                logger.warning(warning)


def _by_destination(scans: list[Path], out: Path) -> dict[Path, Path]:
    """Each scan, under the folder that its scene goes to."""
    from reconstruct.scans.formats import scan_name
    from reconstruct.scene.reader import MANIFEST_NAME

    if len(scans) == 1:
        return {out: scans[0]}
    if isfile(out) or isfile(out / MANIFEST_NAME):  # noqa: PTH113  # `Path.is_file` raises where it cannot look.
        kind = "a file" if out.is_file() else "a scene"
        raise InputError(f"{out} is {kind}, so it cannot hold {len(scans)} scenes. Give a new folder.")
    # Case is ignored, as it is by the file systems of macOS and Windows.
    names = [scan_name(scan) for scan in scans]
    folded = [name.casefold() for name in names]
    for index, name in enumerate(folded):
        if (first := folded.index(name)) < index:
            raise InputError(
                f"{scans[first]} and {scans[index]} would both be built into {out / names[first]}. "
                "Rename one, or build them with separate commands."
            )
    return {out / name: scan for name, scan in zip(names, scans, strict=True)}
