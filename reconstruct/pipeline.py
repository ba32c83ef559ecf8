"""The whole build, from a scan to a scene folder."""

import logging
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Unpack

from reconstruct.bodies.convex_decomposition import coarse_warning
from reconstruct.bodies.floors import assumed_floor_warning
from reconstruct.bodies.layout import Layout, build_rigid_bodies
from reconstruct.config import BuildSettings
from reconstruct.fusion.fused_scan import FusedScan, fuse_scan
from reconstruct.physics.settling import settled
from reconstruct.physics.stabilization import steady_objects
from reconstruct.runtime.atomic_output import claimed
from reconstruct.runtime.devices import describe
from reconstruct.runtime.progress import console
from reconstruct.runtime.stage_cache import NOT_KEPT, Stages
from reconstruct.scans.formats import read_scan
from reconstruct.scans.options import ScanKeywords
from reconstruct.scans.scan import Scan
from reconstruct.scene.build_inputs import Inputs
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.previous import earlier_scene
from reconstruct.scene.writer import write_manifest
from reconstruct.segmentation.instances import Segmentation, segment_objects
from reconstruct.splats.appearance import Appearance, import_splats, train_splats
from reconstruct.splats.scene_parts import scan_cameras, write_parts, write_photos

logger = logging.getLogger(__name__)


def build(
    path: str | PathLike[str],
    out: str | PathLike[str],
    quality: str = "standard",
    *,
    device: str = "auto",
    hold_out: bool = False,
    rasterizer: str = "simbridge",
    splats: str | PathLike[str] | None = None,
    segmenter: str = "sam2",
    masks: str | PathLike[str] | None = None,
    sam_weights: str | PathLike[str] | None = None,
    **options: Unpack[ScanKeywords],
) -> Path:
    """Build the scan at `path` into the scene folder `out`, which appears whole or not at all, and return it.

    `quality` is "draft", "standard" or "high", and `device` is "auto", "cpu" or "cuda". With `hold_out`,
    every eighth colour frame is only measured against. `rasterizer` is "simbridge", or on a GPU "gsplat".
    `splats` is a PLY file to take in place of training. `segmenter` is "sam2" or "geometry", `masks` is a
    folder of label images to take in its place, and `sam_weights` is a folder with SAM 2.1's files.
    The other options are those of `read_scan`.
    An interrupted build goes on from its last finished stage. Unusable input raises `InputError`.
    """
    scan = read_scan(path, **options)
    settings = BuildSettings.checked(
        quality, device, hold_out, rasterizer, splats, segmenter, masks, sam_weights
    )
    chosen = {"quality": quality, "device": device, "hold_out": hold_out, "rasterizer": rasterizer}
    with claimed(Path(out), "scene") as claim:
        inputs = Inputs.of(
            Path(path),
            claim.out,
            {**chosen, "splats": splats, "segmenter": segmenter, "masks": masks, **options},
        )
        record, earlier, copy = inputs.record(), earlier_scene(claim), None
        console.print(f"Building on {describe(settings.device)}.")
        manifest = build_scene(scan, claim.draft, settings, Stages(claim.kept, inputs.key()))
        if earlier is not None and (earlier.is_revised or earlier.changed_by_hand):
            logger.warning(
                "Only `simbridge build` carries corrections over. The scene that had them is kept in %s.",
                claim.out / (copy := earlier.place_for_copy()),
            )
        claim.commit(record, copy)
    for warning in manifest.quality.warnings:
        logger.warning(warning)
    return Path(out)


def build_scene(scan: Scan, folder: Path, settings: BuildSettings, stages: Stages = NOT_KEPT) -> Manifest:
    """Fill an empty folder with the scene of a scan. `stages` keeps each step's result for a later run."""
    segmenter = settings.segmenter_for(scan)

    def is_fallback(found: Segmentation) -> bool:
        return found.source == "geometry" and settings.segmenter != "geometry"

    fusion = stages.run("fusion", lambda: fuse_scan(scan, settings, segmenter.frames, stages))
    surface, views = fusion.analyze(), fusion.frames.training
    segmentation = stages.run(
        "segmentation",
        lambda: segment_objects(surface, views, segmenter, fusion.frames.requested),
        keep_if=lambda found: not is_fallback(found),
    )
    if is_fallback(segmentation):  # A later run may have SAM's weights, and then finds other objects.
        stages = replace(stages, variant="-fallback")
    layout = stages.run(
        "bodies", lambda: build_rigid_bodies(segmentation, surface, views, fusion.region, settings.device)
    )
    if settings.splats is None:
        appearance = stages.run("splats", lambda: train_splats(fusion, layout, settings))
    else:
        appearance = import_splats(settings.splats, fusion, layout, settings)
    manifest = _write_scene(folder, fusion, segmentation, layout, appearance)
    manifest = manifest.warned(*([] if settings.splats is None else settings.splats.warnings))
    manifest = settled(folder, steady_objects(folder, manifest, layout.balance_points))
    write_manifest(folder, manifest)
    return manifest


def _write_scene(
    folder: Path, fusion: FusedScan, segmentation: Segmentation, layout: Layout, appearance: Appearance
) -> Manifest:
    background, objects = write_parts(folder, layout, appearance.separated, appearance.color)
    coarse = [entry.name for entry, body in zip(objects, layout.bodies, strict=True) if body.coarse]
    warnings = [*fusion.warnings, *segmentation.warnings, *layout.warnings, *map(coarse_warning, coarse)]
    warnings += [assumed_floor_warning(objects[number].name) for number in layout.assumed_floors]
    return Manifest(
        scene_from_scan=fusion.scene_from_scan.tolist(),
        background=background,
        supports=layout.supports,
        objects=objects,
        light=appearance.light,
        workspace=layout.workspace,
        scan_cameras=scan_cameras(fusion.frames.training),
        held_out_cameras=write_photos(folder, fusion.frames.references),
        quality=appearance.figures.model_copy(
            update={"splat_count": len(appearance.separated.splats), "warning_records": warnings}
        ),
        built_from=fusion.built_from.model_copy(update={"segmenter": segmentation.source}),
    )
