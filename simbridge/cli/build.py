"""`simbridge build`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from reconstruct.core.errors import InputError
from simbridge.cli.scan_options import with_scan_options
from simbridge.cli.task_options import Ray

if TYPE_CHECKING:
    from reconstruct.config import BuildConfig
    from reconstruct.scans.options import ScanKeywords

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
    segmenter: Annotated[
        str, typer.Option(metavar="sam2|geometry", help="What separates the objects.")
    ] = "sam2",
    masks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your own instance masks, in place of the segmenter.")
    ] = None,
    sam_weights: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A folder with SAM 2.1's files, in place of a download."),
    ] = None,
    robot: Annotated[
        str, typer.Option("--robot", metavar="ROBOT", help="panda, a URDF, or a TOML description of one.")
    ] = "panda",
    force: Annotated[bool, typer.Option("--force", help="Build even what is up to date.")] = False,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Scans built at once. By default as many as there is room for."),
    ] = None,
    ray: Ray = False,
    **options: Any,
) -> None:
    """Turn scans into scenes, with a robot, cameras and a report. Run it again to resume."""
    from reconstruct.config import BuildConfig
    from simbridge.batches.batch import build_batch, lock_batch_folder, make_build_configs
    from simbridge.batches.builds import check_batch_config
    from simbridge.batches.discovery import discover_scans
    from simbridge.batches.outcomes import choose_exit_status
    from simbridge.batches.summaries import format_outcome_table, list_failure_reasons, write_summaries
    from simbridge.building.build import build_if_outdated

    out = out.expanduser()
    found = discover_scans(paths, out)
    config = BuildConfig(
        found.scans[0],
        out,
        quality=quality,
        device=device,
        hold_out=hold_out,
        rasterizer=rasterizer,
        splats=splats,
        segmenter=segmenter,
        masks=masks,
        sam_weights=sam_weights,
        scan_options=cast("ScanKeywords", options),
        robot=robot,
        force=force,
    )
    if len(found.scans) == 1 and not ray:
        build_if_outdated(config)
        return _print_scene_summary(config)
    for flag, value in (("--splats", splats), ("--masks", masks)):
        if value is not None and len(found.scans) > 1:
            raise InputError(
                f"{flag} goes with one scan, and there are {len(found.scans)}. Build them one by one."
            )
    configs = make_build_configs(found, config) if len(found.scans) > 1 else [config]
    check_batch_config(config, workers, ray)
    with lock_batch_folder(
        out if len(configs) > 1 else out.absolute().parent, out.name * (len(configs) == 1)
    ) as token:
        outcomes = build_batch(configs, found.skipped, workers, ray, token, when_built=_print_scene_summary)
        lines = [format_outcome_table(outcomes), *list_failure_reasons(outcomes)]
        if len(configs) > 1:
            page, summary = write_summaries(out, "build", {"scenes": outcomes}, results=None)
            lines.append(f"See {page} and {summary}.")
    print("", *lines, sep="\n")
    raise typer.Exit(choose_exit_status(outcomes))


def _print_scene_summary(config: "BuildConfig") -> None:
    from reconstruct.scene.reader import read_manifest
    from simbridge.cli.summary import summarize_scene

    print(summarize_scene(config.out, read_manifest(config.out)), flush=True)
