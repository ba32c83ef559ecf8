"""The whole build, from a scan to a scene folder."""

import logging
from importlib.metadata import version
from os import PathLike, fsencode
from pathlib import Path
from typing import Unpack

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.devices import describe
from reconstruct.geometry.fusion import Fused, fuse
from reconstruct.geometry.layout import lay_out
from reconstruct.geometry.support import find_ground
from reconstruct.packaging import scan_cameras, write_parts
from reconstruct.preparation import Frames, prepare
from reconstruct.progress import console
from reconstruct.scans.formats import read_scan, scan_name
from reconstruct.scans.options import ScanKeywords
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest, Provenance, Quality
from reconstruct.scene.writer import write_manifest
from reconstruct.seeding import first_splats
from reconstruct.settings import BuildSettings
from reconstruct.skin import Skin
from reconstruct.splats.coverage import cover_gaps
from reconstruct.splats.figures import measure
from reconstruct.splats.photos import mean_color
from reconstruct.splats.placing import placed
from reconstruct.splats.recipes import recipe_for
from reconstruct.splats.separation import separate
from reconstruct.splats.training import Trainer
from reconstruct.staging import staged_folder

# Shares of the training budget.
SEPARATE_AT = 0.65  # What is left heals the seams between the objects and the background.
MEASURE_AT = 0.8  # What is left also uses the held-out frames.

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
    **options: Unpack[ScanKeywords],
) -> Path:
    """Build the scan at `path` into the scene folder `out`, which appears whole or not at all, and return it.

    `quality` is "draft", "standard" or "high", and `device` is "auto", "cpu" or "cuda". With `hold_out`,
    every eighth colour frame is only measured against. `rasterizer` is "simbridge", or on a GPU "gsplat".
    `splats` is a PLY file to take in place of training. The other options are those of `read_scan`.
    Raises `InputError` for input that cannot be used.
    """
    scan = read_scan(path, **options)
    settings = BuildSettings.checked(quality, device, hold_out, rasterizer, splats)
    with staged_folder(Path(out), "scene") as folder:
        console.print(f"Building on {describe(settings.device)}.")
        manifest = build_scene(scan, folder, settings)
    for warning in manifest.quality.warnings:
        logger.warning(warning)
    return Path(out)


def build_scene(scan: Scan, folder: Path, settings: BuildSettings) -> Manifest:
    """Fill an empty folder with the scene."""
    device, foreign = settings.device, settings.splats
    prepared = prepare(scan, recipe_for(settings.quality).longest_side, hold_out=settings.hold_out)
    scan, frames, depth = prepared.scan, prepared.frames, prepared.typical_depth

    # Fuse the depth, find the support, and carry everything into the scene frame that it defines.
    fused = fuse(frames.training, depth, prepared.mismatch, device, prepared.streamed)
    seen = fused.attention(frames.training)
    ground = find_ground(seen)
    scene_from_local = ground.scene_from_scan
    fused, seen, frames = (
        fused.moved(scene_from_local),
        seen.moved(scene_from_local),
        frames.moved(scene_from_local),
    )
    scene_from_scan, voxel = scene_from_local @ prepared.local_from_scan, fused.resolution.voxel

    layout = lay_out(fused, frames.training, seen, ground.noise, device)
    skins, color = [solid.skin() for solid in layout.solids], mean_color(frames.training)
    warnings = scan.warnings + ground.warnings + layout.warnings

    if foreign is None:
        splats, owners, figures = _trained(fused, frames, skins, depth, settings)
    else:
        console.print(f"Aligning the splats in {foreign.path.name}.")
        separated = separate(
            placed(foreign, frames.training, fused.whole(), scene_from_scan, device), skins, voxel
        )
        splats, owners = separated.splats, separated.owners
        figures = measure(splats, frames.references, color)
        warnings += foreign.warnings

    background, objects = write_parts(folder, layout, splats, owners, color)
    manifest = Manifest(
        scene_from_scan=scene_from_scan.tolist(),
        background=background,
        supports=[layout.support],
        objects=objects,
        workspace=layout.workspace,
        scan_cameras=scan_cameras(frames.training),
        quality=figures.model_copy(update={"splat_count": len(splats), "warnings": warnings}),
        built_from=Provenance(
            scan_name=_printable(scan_name(scan.path)),
            scan_format=scan.format,
            frames=len(scan),
            simbridge_version=version("simbridge"),
            quality=settings.quality,
            device=device.type,
            hold_out=settings.hold_out,
            voxel_size_m=voxel,
            rasterizer=settings.rasterizer.name,
            poses="tracked" if scan.tracked else "given",
            splats=None if foreign is None else _printable(foreign.path.name),
        ),
    )
    write_manifest(folder, manifest)
    return manifest


def _trained(
    fused: Fused, frames: Frames, skins: list[Skin], depth: float, settings: BuildSettings
) -> tuple[Gaussians, np.ndarray, Quality]:
    """The splats, their owners, and their figures on frames that they had not yet seen."""
    recipe, views = recipe_for(settings.quality), frames.training
    seeds, photo_count = (
        first_splats(fused, views, depth, recipe, settings.device),
        sum(v.color is not None for v in views),
    )
    trainer = Trainer(seeds, recipe, photo_count, depth, settings.rasterizer)
    trainer.train(views, SEPARATE_AT)
    separated = separate(trainer.splats, skins, fused.resolution.voxel)
    trainer.go_on_with(separated.splats, separated.frozen)
    trainer.train(views, 1.0 if settings.hold_out else MEASURE_AT, "Refining splats")
    figures = measure(trainer.splats, frames.references, mean_color(views))
    if not settings.hold_out:
        separated = separated.grown_to(cover_gaps(trainer.splats, views + frames.held_out, depth))
        trainer.go_on_with(separated.splats, separated.frozen)
        trainer.train(views + frames.held_out, 1.0, "Adding held-out frames")
    return trainer.splats, separated.owners, figures


def _printable(name: str) -> str:
    return fsencode(name).decode(errors="replace")
