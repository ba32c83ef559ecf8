"""The whole build, from a scan to a scene folder."""

import logging
from importlib.metadata import version
from os import PathLike, fsencode
from pathlib import Path
from typing import Unpack

from reconstruct.appearance import brought, trained
from reconstruct.devices import describe
from reconstruct.geometry.fusion import fuse
from reconstruct.geometry.layout import lay_out
from reconstruct.geometry.pieces import coarse_warning
from reconstruct.geometry.support import find_ground
from reconstruct.packaging import scan_cameras, write_parts, write_photos
from reconstruct.physics.settling import settled
from reconstruct.preparation import prepare
from reconstruct.progress import console
from reconstruct.scans.formats import read_scan, scan_name
from reconstruct.scans.options import ScanKeywords
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest, Provenance
from reconstruct.scene.writer import write_manifest
from reconstruct.settings import BuildSettings
from reconstruct.splats.recipes import recipe_for
from reconstruct.staging import staged_folder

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
    prepared = prepare(scan, recipe_for(settings.quality).longest_side, hold_out=settings.hold_out)
    scan, frames, depth = prepared.scan, prepared.frames, prepared.typical_depth

    # Fuse the depth, find the support, and carry everything into the scene frame that it defines.
    fused = fuse(frames.training, depth, prepared.mismatch, settings.device, prepared.streamed)
    seen = fused.attention(frames.training)
    ground = find_ground(seen)
    scene_from_local = ground.scene_from_scan
    scene_from_scan = scene_from_local @ prepared.local_from_scan
    fused, frames = fused.moved(scene_from_local), frames.moved(scene_from_local)

    layout = lay_out(fused, frames.training, seen.moved(scene_from_local), ground.noise, settings.device)
    warnings = scan.warnings + ground.warnings + layout.warnings
    if settings.splats is None:
        look = trained(fused, layout, frames, depth, settings)
    else:
        look = brought(settings.splats, fused, layout, frames, scene_from_scan, settings)
        warnings += settings.splats.warnings

    background, objects = write_parts(folder, layout, look.separated, look.color)
    warnings += [
        coarse_warning(entry.name) for entry, body in zip(objects, layout.bodies, strict=True) if body.coarse
    ]
    manifest = Manifest(
        scene_from_scan=scene_from_scan.tolist(),
        background=background,
        supports=layout.supports,
        objects=objects,
        light=look.light,
        workspace=layout.workspace,
        scan_cameras=scan_cameras(frames.training),
        held_out_cameras=write_photos(folder, frames.references),
        quality=look.figures.model_copy(
            update={"splat_count": len(look.separated.splats), "warnings": warnings}
        ),
        built_from=_provenance(scan, settings, fused.resolution.voxel),
    )
    manifest = settled(folder, manifest)
    write_manifest(folder, manifest)
    return manifest


def _provenance(scan: Scan, settings: BuildSettings, voxel: float) -> Provenance:
    return Provenance(
        scan_name=_printable(scan_name(scan.path)),
        scan_format=scan.format,
        frames=len(scan),
        simbridge_version=version("simbridge"),
        quality=settings.quality,
        device=settings.device.type,
        hold_out=settings.hold_out,
        voxel_size_m=voxel,
        rasterizer=settings.rasterizer.name,
        poses="tracked" if scan.tracked else "given",
        splats=None if settings.splats is None else _printable(settings.splats.path.name),
    )


def _printable(name: str) -> str:
    return fsencode(name).decode(errors="replace")
