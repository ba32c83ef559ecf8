"""The splat stage: train or import the splats, assign them to the bodies, and remove scanned shadows."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.depth_repair import color_surface, paint_depth
from reconstruct.bodies.rigid_bodies import RigidBodies
from reconstruct.config import BuildConfig
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.meshes import concatenate_surfaces
from reconstruct.fusion.tsdf import FusedSurface
from reconstruct.runtime.progress import console
from reconstruct.scans.views import get_view_color
from reconstruct.scene.manifest import Light, Quality
from reconstruct.scene.shadow_casters import fit_shadow_casters
from reconstruct.splats.importing import ImportedSplats, align_splats
from reconstruct.splats.initialization import cover_depth_gaps
from reconstruct.splats.lighting import StaticShadows, estimate_light
from reconstruct.splats.metrics import measure_quality
from reconstruct.splats.photos import compute_mean_color
from reconstruct.splats.presets import get_quality_preset
from reconstruct.splats.separation import SeparatedSplats, reassign_stray_splats, separate_splats
from reconstruct.splats.training import SplatTrainer, choose_rasterizer
from reconstruct.stages.fusion import FusedScan
from reconstruct.stages.initial_splats import initialize_splats

# Shares of the training budget.
SEPARATE_AT_SHARE = 0.65  # What is left heals the seams between the objects and the background.
MEASURE_AT_SHARE = 0.8  # What is left also uses the held-out frames.

COLOR_BLEEDING_VOXELS = 2.5  # This near to an object, the support's fused colour is partly the object's.


@dataclass(frozen=True)
class SplatResult:
    separated: SeparatedSplats
    background_color: list[float]  # Of what no splat covers.
    light: Light
    quality: Quality
    warnings: list[BuildWarning] = field(default_factory=list)


def train_splats(
    fusion: FusedScan, layout: RigidBodies, config: BuildConfig, device: torch.device
) -> SplatResult:
    """Train splats on the scan's photos, and separate them into the background and the objects."""
    fused, frames, depth = fusion.fused, fusion.frames, fusion.typical_depth
    recipe, voxel = get_quality_preset(config.quality), fused.resolution.voxel
    depthless = [layout.bodies[number] for number in layout.depthless]
    views, held_out = (paint_depth(group, depthless) for group in (frames.training, frames.held_out))
    shading, color = _estimate_shading(fused, layout), compute_mean_color(views)
    seeded = replace(
        fused, fine=concatenate_surfaces([fused.fine, *(color_surface(body, views) for body in depthless)])
    )
    seeds = initialize_splats(seeded, views, depth, recipe, device)
    rasterizer = choose_rasterizer(config.rasterizer, device)
    trainer = SplatTrainer(seeds, recipe, sum(view.color is not None for view in views), depth, rasterizer)

    def go_on(
        separated: SeparatedSplats, photos: list[DepthView], until: float, description: str
    ) -> SeparatedSplats:
        trainer.replace_splats(separated.splats, separated.frozen)
        trainer.train(photos, until, description)
        return reassign_stray_splats(replace(separated, splats=trainer.splats), layout.surface_points, voxel)

    trainer.train(views, SEPARATE_AT_SHARE)
    separated = separate_splats(trainer.splats, layout.surface_points, voxel, shading)
    views = [_remove_photo_shadows(view, separated, shading) for view in views]
    separated = go_on(separated, views, 1.0 if config.hold_out else MEASURE_AT_SHARE, "Refining splats")
    figures = measure_quality(separated, shading, frames.references, color, layout.workspace)
    if not config.hold_out:
        views += [_remove_photo_shadows(view, separated, shading) for view in held_out]
        covered = separated.extend_background(cover_depth_gaps(separated.splats, views, depth))
        separated = go_on(covered, views, 1.0, "Adding held-out frames")
    return SplatResult(separated, color, shading.light, figures)


def import_splats(path: Path, fusion: FusedScan, layout: RigidBodies, device: torch.device) -> SplatResult:
    """Align splats that were trained elsewhere with the scan, and separate them like our own."""
    fused, frames = fusion.fused, fusion.frames
    foreign = ImportedSplats.read(path.expanduser())
    console.print(f"Aligning the splats in {path.name}.")
    splats = align_splats(foreign, frames.training, fused.whole, fusion.scene_from_scan, device)
    shading, color = _estimate_shading(fused, layout), compute_mean_color(frames.training)
    separated = separate_splats(splats, layout.surface_points, fused.resolution.voxel, shading)
    figures = measure_quality(separated, shading, frames.references, color, layout.workspace)
    return SplatResult(separated, color, shading.light, figures, foreign.warnings)


def _estimate_shading(fused: FusedSurface, layout: RigidBodies) -> StaticShadows:
    casters = [[], *(fit_shadow_casters(body.mesh.vertices) for body in layout.bodies)]
    poses = np.array([np.eye(4), *(body.scene_from_object for body in layout.bodies)])
    rows, surface = layout.support_rows, fused.whole
    for skin in layout.surface_points:
        rows = rows[
            np.isinf(
                skin.footprint_distances(
                    surface.vertices[rows, :2], COLOR_BLEEDING_VOXELS * fused.resolution.voxel
                )
            )
        ]
    return StaticShadows(
        estimate_light(surface.vertices[rows], surface.colors[rows], casters, poses), casters, poses
    )


def _remove_photo_shadows(view: DepthView, separated: SeparatedSplats, shading: StaticShadows) -> DepthView:
    if view.color is None or not any(shading.casters):
        return view
    color, intrinsics = get_view_color(view)
    gains = shading.render_gains(
        separated.splats, separated.owners, intrinsics, view.world_from_camera, color.shape
    )
    return replace(view, color=np.minimum(color / gains + 0.5, 255).astype(np.uint8))
