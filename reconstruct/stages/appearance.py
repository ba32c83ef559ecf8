"""The splat stage: train or import the splats, assign them to the bodies, and remove scanned shadows."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.depth_repair import color_surface, paint_depth
from reconstruct.bodies.layout import Layout
from reconstruct.config import BuildConfig
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.meshes import joined
from reconstruct.fusion.tsdf import Fused
from reconstruct.runtime.progress import console
from reconstruct.scans.views import color_of
from reconstruct.scene.manifest import Light, Quality
from reconstruct.scene.shadow_casters import casters_of
from reconstruct.splats.alignment import Foreign, placed
from reconstruct.splats.coverage import cover_gaps
from reconstruct.splats.light_estimation import estimate_light
from reconstruct.splats.metrics import measure
from reconstruct.splats.photos import mean_color
from reconstruct.splats.presets import recipe_for
from reconstruct.splats.rasterizers import choose_rasterizer
from reconstruct.splats.separation import Separated, separate, tidied
from reconstruct.splats.shadow_removal import Shading
from reconstruct.splats.training import Trainer
from reconstruct.stages.fusion import FusedScan
from reconstruct.stages.initial_splats import initialize_splats

# Shares of the training budget.
SEPARATE_AT = 0.65  # What is left heals the seams between the objects and the background.
MEASURE_AT = 0.8  # What is left also uses the held-out frames.

BLEEDING_VOXELS = 2.5  # This near to an object, the support's fused colour is partly the object's.


@dataclass(frozen=True)
class Appearance:
    separated: Separated
    background_color: list[float]  # Of what no splat covers.
    light: Light
    quality: Quality
    warnings: list[BuildWarning] = field(default_factory=list)


def train_splats(fusion: FusedScan, layout: Layout, config: BuildConfig, device: torch.device) -> Appearance:
    """Train splats on the scan's photos, and separate them into the background and the objects."""
    fused, frames, depth = fusion.fused, fusion.frames, fusion.typical_depth
    recipe, voxel = recipe_for(config.quality), fused.resolution.voxel
    depthless = [layout.bodies[number] for number in layout.depthless]
    views, held_out = (paint_depth(group, depthless) for group in (frames.training, frames.held_out))
    shading, color = _shading(fused, layout), mean_color(views)
    seeded = replace(fused, fine=joined([fused.fine, *(color_surface(body, views) for body in depthless)]))
    seeds = initialize_splats(seeded, views, depth, recipe, device)
    rasterizer = choose_rasterizer(config.rasterizer, device)
    trainer = Trainer(seeds, recipe, sum(view.color is not None for view in views), depth, rasterizer)

    def go_on(separated: Separated, photos: list[DepthView], until: float, description: str) -> Separated:
        trainer.replace_splats(separated.splats, separated.frozen)
        trainer.train(photos, until, description)
        return tidied(replace(separated, splats=trainer.splats), layout.surface_points, voxel)

    trainer.train(views, SEPARATE_AT)
    separated = separate(trainer.splats, layout.surface_points, voxel, shading)
    views = [_unshaded(view, separated, shading) for view in views]
    separated = go_on(separated, views, 1.0 if config.hold_out else MEASURE_AT, "Refining splats")
    figures = measure(separated, shading, frames.references, color, layout.workspace)
    if not config.hold_out:
        views += [_unshaded(view, separated, shading) for view in held_out]
        covered = separated.extend_background(cover_gaps(separated.splats, views, depth))
        separated = go_on(covered, views, 1.0, "Adding held-out frames")
    return Appearance(separated, color, shading.light, figures)


def import_splats(path: Path, fusion: FusedScan, layout: Layout, device: torch.device) -> Appearance:
    """Align splats that were trained elsewhere with the scan, and separate them like our own."""
    fused, frames = fusion.fused, fusion.frames
    foreign = Foreign.read(path.expanduser())
    console.print(f"Aligning the splats in {path.name}.")
    splats = placed(foreign, frames.training, fused.whole, fusion.scene_from_scan, device)
    shading, color = _shading(fused, layout), mean_color(frames.training)
    separated = separate(splats, layout.surface_points, fused.resolution.voxel, shading)
    figures = measure(separated, shading, frames.references, color, layout.workspace)
    return Appearance(separated, color, shading.light, figures, foreign.warnings)


def _shading(fused: Fused, layout: Layout) -> Shading:
    casters = [[], *(casters_of(body.mesh.vertices) for body in layout.bodies)]
    poses = np.array([np.eye(4), *(body.scene_from_object for body in layout.bodies)])
    rows, surface = layout.support_rows, fused.whole
    for skin in layout.surface_points:
        rows = rows[
            np.isinf(
                skin.footprint_distances(surface.vertices[rows, :2], BLEEDING_VOXELS * fused.resolution.voxel)
            )
        ]
    return Shading(
        estimate_light(surface.vertices[rows], surface.colors[rows], casters, poses), casters, poses
    )


def _unshaded(view: DepthView, separated: Separated, shading: Shading) -> DepthView:
    if view.color is None or not any(shading.casters):
        return view
    color, intrinsics = color_of(view)
    gains = shading.render_gains(
        separated.splats, separated.owners, intrinsics, view.world_from_camera, color.shape
    )
    return replace(view, color=np.minimum(color / gains + 0.5, 255).astype(np.uint8))
