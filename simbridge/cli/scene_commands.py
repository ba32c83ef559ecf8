"""The commands that make, change and show scenes: demo, inspect, build, edit, grade, view and export."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

import simbridge
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.atomic_output import open_draft_folder
from simbridge.cli.options import AsJson, Ray, Scene, with_scan_options
from simbridge.exports.formats import SCENE_FORMATS, export_scene

if TYPE_CHECKING:
    from reconstruct.config import BuildConfig
    from reconstruct.inspect import ScanSummary
    from reconstruct.scans.options import ScanKeywords

logger = logging.getLogger(__name__)

EXPORT_FORMATS = (*SCENE_FORMATS, "nerfstudio")
ROBOT_HELP = "panda, droid, so101, ur5e, xarm7, a URDF, xacro or MJCF file, or a TOML description."


def demo(
    out: Annotated[
        Path, Option("-o", "--out", metavar="DIR", help="A folder for the scan, the scene and the page.")
    ] = Path("simbridge-demo"),
) -> None:
    """Generate a scan of a table, build it, and rank policies in it. Takes a few minutes."""
    with open_draft_folder(out, "demo") as folder:
        from simbridge.demo.run import DEFAULT_DEMO_CONFIG, PAGE_NAME, run_demo

        results = run_demo(folder, DEFAULT_DEMO_CONFIG)
    print(results)
    print("\nThe scan is generated, and every result is simulated.")
    print(f"Open {(out.expanduser().resolve() / PAGE_NAME).as_uri()}")


@with_scan_options
def inspect(
    scan: Annotated[Path, Argument(metavar="SCAN", help="An RGB-D scan: a folder, a zip or a bag.")],
    as_json: AsJson = False,
    picture: Annotated[
        Path | None,
        Option("-o", "--picture", metavar="FILE.png", help="Draw the camera's path over the scan."),
    ] = None,
    **options: Any,
) -> None:
    """Say what a scan holds, and whether it is worth building."""
    from reconstruct.inspect import inspect_scan
    from simbridge.reports import camera_path

    summary, preview = inspect_scan(scan, **options)
    for warning in summary.warnings:
        logger.warning(warning)
    if picture is not None and preview is None:
        logger.warning("No picture is written, since the camera's path is not known.")
    elif picture is not None and preview is not None:
        camera_path.write_path_plot(preview, picture.expanduser())
    if as_json:
        print(json.dumps(asdict(summary), indent=2))
        return
    for label, text in _describe_scan(summary).items():
        print(f"{label:<11}{text}")
    if preview is not None:
        print("\nThe camera's path from above (S start, E end, + what it looked at):\n")
        print("\n".join(f"{'':<11}{line}".rstrip() for line in camera_path.draw_as_text(preview)))


def _describe_scan(summary: "ScanSummary") -> dict[str, str]:
    near, far = summary.depth_range_m
    mismatch, unseen = summary.depth_mismatch, summary.unseen_sides
    span = "" if summary.camera_travel_m is None else f"; the path spans {summary.camera_travel_m:.2f} m"
    sample = f" ({summary.checked_frames} were checked)" if summary.checked_frames < summary.frames else ""
    return {
        "Format": summary.format,
        "Frames": f"{summary.frames} usable, {summary.color_frames} with color{sample}",
        "Images": "color {}x{}, depth {}x{}".format(*summary.color_size, *summary.depth_size),
        "Depth": f"median {summary.median_depth_m:.2f} m, mostly {near:.2f} to {far:.2f} m",
        "Coverage": f"{summary.depth_coverage:.0%} of pixels have depth",
        "Blur": f"median {summary.blur_px:.1f} pixels; {summary.blurred_share:.0%} of photos are much worse",
        "Poses": ("given" if summary.poses == "given" else "none given, so the camera is tracked") + span,
        "Agreement": "not measured" if mismatch is None else f"neighbors' depths differ by {mismatch:.1%}",
        "Not seen": "not measured" if unseen is None else ", ".join(unseen) or "nothing: every side was seen",
    }


@with_scan_options
def build(
    paths: Annotated[list[Path], Argument(metavar="SCAN...", help="RGB-D scans, or a folder of them.")],
    out: Annotated[
        Path, Option("-o", "--out", metavar="OUT", help="The scene folder, or the folder for several scenes.")
    ],
    quality: Annotated[
        str, Option(metavar="draft|standard|high", help="How long the splats are trained.")
    ] = "standard",
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="Where the kernels run.")] = "auto",
    hold_out: Annotated[
        bool, Option("--hold-out", help="Never use the frames that the metrics are measured on.")
    ] = False,
    rasterizer: Annotated[
        str, Option(metavar="simbridge|gsplat", help="For splat training. gsplat needs a GPU.")
    ] = "simbridge",
    splats: Annotated[
        Path | None, Option(metavar="FILE.ply", help="Import these splats instead of training.")
    ] = None,
    segmenter: Annotated[
        str, Option(metavar="sam2|geometry", help="The object segmentation method.")
    ] = "sam2",
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="Your own instance masks, in place of the segmenter.")
    ] = None,
    sam_weights: Annotated[
        Path | None, Option(metavar="DIR", help="A folder with SAM 2.1's files, in place of a download.")
    ] = None,
    robot: Annotated[str, Option("--robot", metavar="ROBOT", help=ROBOT_HELP)] = "panda",
    force: Annotated[bool, Option("--force", help="Rebuild scenes that are up to date.")] = False,
    workers: Annotated[
        int | None, Option(metavar="N", help="Parallel builds. By default as many as fit.")
    ] = None,
    ray: Ray = False,
    **options: Any,
) -> None:
    """Turn scans into scenes, with a robot, cameras and a report. Run it again to resume."""
    from reconstruct.config import BuildConfig
    from simbridge.batches import builds
    from simbridge.batches.discovery import discover_scans
    from simbridge.batches.outcomes import choose_exit_status
    from simbridge.batches.summaries import format_outcome_table, list_failure_reasons, write_summaries
    from simbridge.building.build import build_if_outdated

    out = out.expanduser()
    discovered = discover_scans(paths, out)
    scans = discovered.scans
    config = BuildConfig(
        scans[0],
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
    if len(scans) == 1 and not ray:
        build_if_outdated(config)
        return _print_scene_summary(config)
    for flag, value in (("--splats", splats), ("--masks", masks)):
        if value is not None and len(scans) > 1:
            raise InputError(f"{flag} goes with one scan, and there are {len(scans)}. Build them one by one.")
    configs = builds.make_build_configs(scans, config) if len(scans) > 1 else [config]
    builds.check_batch_config(config, workers, ray)
    folder, part = (out, "") if len(configs) > 1 else (out.absolute().parent, out.name)
    with builds.lock_batch_folder(folder, part) as token:
        outcomes = builds.build_batch(
            configs, discovered.skipped, workers, ray, token, when_built=_print_scene_summary
        )
        lines = [format_outcome_table(outcomes), *list_failure_reasons(outcomes)]
        if len(configs) > 1:
            page, summary = write_summaries(out, "build", {"scenes": outcomes}, results=None)
            lines.append(f"See {page} and {summary}.")
    print("", *lines, sep="\n")
    raise typer.Exit(choose_exit_status(outcomes))


def _print_scene_summary(config: "BuildConfig") -> None:
    from reconstruct.scene.reader import read_manifest
    from simbridge.cli.scene_summary import summarize_scene

    print(summarize_scene(config.out, read_manifest(config.out)), flush=True)


def edit(
    scene: Scene,
    corrections: Annotated[Path, Argument(metavar="CORRECTIONS.toml", help="What to change.")],
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="DIR", help="Write here, and leave SCENE as it is.")
    ] = None,
) -> None:
    """Name, merge, split, extract, drop, fix, weigh or add objects, or change the robot and cameras."""
    from reconstruct.scene.reader import read_manifest
    from simbridge.cli.scene_summary import summarize_scene

    read_manifest(scene.expanduser())  # This refuses a bad folder before the slow imports.
    edited = simbridge.edit(scene, corrections, out)
    print(summarize_scene((out or scene).expanduser(), edited.manifest))


def grade(
    scene: Scene,
    task: Annotated[str | None, Option("--task", metavar="TASK", help="Grade this task.")] = None,
    target: Annotated[str | None, Option(metavar="OBJECT", help="The task's object.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check whether a scene is ready for evaluation, and say how to fix each problem."""
    from reconstruct.runtime.progress import report_if_slow
    from simbridge.evaluation import grading
    from simbridge.evaluation.policy_views import render_policy_views
    from simbridge.placement import place_robot_and_cameras
    from simbridge.scene import load_scene
    from simbridge.tasks.catalog import resolve_task

    if target is not None and task is None:
        raise InputError("--target goes with a task. Give --task too.")
    opened = load_scene(scene, "cpu")
    task_type = None if task is None else resolve_task(task)
    target_index = None if target is None else opened.object_index(target)
    with report_if_slow("Grading the scene"):
        placed = replace(opened, manifest=place_robot_and_cameras(opened.folder, opened.manifest))
        manifest = render_policy_views(placed, target_index).record_in(placed.manifest)
        result = grading.grade_scene(opened.folder, manifest, task_type, target_index)
    if as_json:
        print(json.dumps({"grade": result.level, **asdict(result)}, indent=2))
        return
    print(f"{result.subject}: {result.level}\n")
    for check in result.list_worst_first():
        print(f"{check.level:<8}{check.topic:<9}{check.finding}")
        if check.fix:
            print(f"{'':<17}{check.fix}")


def view(
    scene: Scene,
    corrections: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The TOML file to continue and save. By default, a new one beside SCENE."
        ),
    ] = None,
    replay: Annotated[
        Path | None, Option(metavar="EPISODE", help="A file from the replays/ of an evaluation.")
    ] = None,
    task: Annotated[
        str | None, Option("--task", metavar="FILE", help="The file of the replay's task, if it is your own.")
    ] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any address but loopback requires a token.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=1, max=65535, help="If it is busy, the next free port is used.")
    ] = 8080,
) -> None:
    """Show and set up a scene in the browser, with live physics, or replay a stored episode."""
    from simbridge.viewer.server import serve_viewer

    def announce(url: str) -> None:
        print(f"Open {url} (Ctrl-C stops it)", flush=True)

    with suppress(KeyboardInterrupt):
        episode, file = (path and path.expanduser().absolute() for path in (replay, corrections))
        serve_viewer(scene, episode, host, port, announce, task, file)


@with_scan_options
def export(
    path: Annotated[Path, Argument(metavar="SCENE|SCAN", help="A scene folder, or for nerfstudio a scan.")],
    to: Annotated[str, Option(metavar="|".join(EXPORT_FORMATS), help="The format to write.")],
    out: Annotated[Path, Option("-o", "--out", metavar="DIR", help="The folder to write.")],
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
