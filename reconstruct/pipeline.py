"""The whole build, from a scan to a scene folder."""

import logging
from importlib.metadata import version
from os import PathLike, fsencode
from pathlib import Path

import numpy as np
import torch

from reconstruct.devices import choose_device, describe
from reconstruct.geometry.attention import sample_attention
from reconstruct.geometry.fusion import fuse
from reconstruct.geometry.layout import lay_out
from reconstruct.geometry.meshes import normals_and_areas
from reconstruct.geometry.support import find_ground
from reconstruct.packaging import scan_cameras, write_parts
from reconstruct.progress import console
from reconstruct.scans.checks import check_buildable, summarize
from reconstruct.scans.formats import read_scan
from reconstruct.scans.keyframes import HELD_OUT, load_keyframes, moved
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest, Provenance
from reconstruct.scene.writer import write_manifest
from reconstruct.splats.coverage import cover_gaps
from reconstruct.splats.figures import measure
from reconstruct.splats.photos import mean_color
from reconstruct.splats.rasterizers import OURS, Rasterizer, choose_rasterizer
from reconstruct.splats.recipes import recipe_for
from reconstruct.splats.seeds import seed_surface
from reconstruct.splats.separation import separate
from reconstruct.splats.training import Trainer
from reconstruct.staging import staged_folder
from reconstruct.transforms import rigid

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
) -> Path:
    """Build the scan at `path` into the scene folder `out`, which appears whole or not at all, and return it.

    `quality` is "draft", "standard" or "high", and `device` is "auto", "cpu" or "cuda". With `hold_out`,
    every eighth colour frame is only measured against. `rasterizer` is "simbridge", or on a GPU "gsplat".
    Raises `InputError` for input that cannot be used.
    """
    scan, chosen = read_scan(path), choose_device(device)
    drawing = choose_rasterizer(rasterizer, chosen)
    with staged_folder(Path(out), "scene") as folder:
        console.print(f"Building on {describe(chosen)}.")
        manifest = build_scene(
            scan, folder, quality=quality, device=chosen, hold_out=hold_out, rasterizer=drawing
        )
    for warning in manifest.quality.warnings:
        logger.warning(warning)
    return Path(out)


def build_scene(
    scan: Scan,
    folder: Path,
    *,
    quality: str,
    device: torch.device,
    hold_out: bool,
    rasterizer: Rasterizer = OURS,
) -> Manifest:
    """Fill an empty folder with the scene."""
    recipe, poses = recipe_for(quality), check_buildable(scan)
    summary = summarize(scan.leaving_out(scan.color_frames[HELD_OUT]))
    for warning in summary.warnings:  # Now, since they may be a reason not to wait for the rest.
        console.print(f"Check the scan: {warning}")
    depth = summary.median_depth_m
    local_from_scan = rigid(None, -poses[0, :3, 3])  # A scan's origin may be too far away for float32.
    frames = load_keyframes(scan, local_from_scan @ poses, depth, recipe.longest_side)

    # Fuse the depth, find the support, and carry everything into the scene frame that it defines.
    fused = fuse(frames.training, depth, summary.depth_mismatch or 0.0, device)
    seen = sample_attention(fused.whole(), frames.training)
    ground = find_ground(seen)
    scene_from_local, voxel = ground.scene_from_scan, fused.resolution.voxel
    fused, seen = fused.moved(scene_from_local), seen.moved(scene_from_local)
    views, held_out, references = (
        moved(group, scene_from_local) for group in (frames.training, frames.held_out, frames.references)
    )

    layout = lay_out(fused, views, seen, ground.noise, device)

    # Seed splats on the surface and in the gaps of the depth, train them, and share them out.
    surface, eyes = fused.whole(), np.array([view.world_from_camera[:3, 3] for view in views])
    normals = normals_and_areas(surface)[0]
    seeds = seed_surface(surface.vertices, normals, surface.colors, eyes, voxel, recipe.most_splats // 2)
    photo_count = sum(view.color is not None for view in views)
    trainer = Trainer(cover_gaps(seeds.to(device), views, depth), recipe, photo_count, depth, rasterizer)
    trainer.train(views, SEPARATE_AT)
    separated = separate(trainer.splats, [solid.skin() for solid in layout.solids], voxel)
    trainer.go_on_with(separated.splats, separated.frozen)
    trainer.train(views, 1.0 if hold_out else MEASURE_AT, "Refining splats")
    color = mean_color(views)
    figures = measure(trainer.splats, references, color)
    if not hold_out:
        separated = separated.grown_to(cover_gaps(trainer.splats, views + held_out, depth))
        trainer.go_on_with(separated.splats, separated.frozen)
        trainer.train(views + held_out, 1.0, "Adding held-out frames")

    background, objects = write_parts(folder, layout, trainer.splats, separated.owners, color)
    warnings = summary.warnings + ground.warnings + layout.warnings
    manifest = Manifest(
        scene_from_scan=(scene_from_local @ local_from_scan).tolist(),
        background=background,
        supports=[layout.support],
        objects=objects,
        workspace=layout.workspace,
        scan_cameras=scan_cameras(views),
        quality=figures.model_copy(update={"splat_count": len(trainer.splats), "warnings": warnings}),
        built_from=Provenance(
            scan_name=fsencode(scan.path.resolve().name).decode(errors="replace"),
            scan_format=scan.format,
            frames=len(scan),
            simbridge_version=version("simbridge"),
            quality=quality,
            device=device.type,
            hold_out=hold_out,
            voxel_size_m=voxel,
            rasterizer=rasterizer.name,
        ),
    )
    write_manifest(folder, manifest)
    return manifest
