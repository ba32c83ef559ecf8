"""The splat stage: train or import the splats, assign them to the bodies, and remove scanned shadows."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.depth_repair import color_surface, paint_depth
from reconstruct.bodies.rigid_bodies import RigidBodies
from reconstruct.config import BuildConfig
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.meshes import concatenate_surfaces
from reconstruct.fusion.tsdf import FusedSurface
from reconstruct.runtime.progress import console
from reconstruct.runtime.stage_cache import StageCache
from reconstruct.scans.views import get_view_color
from reconstruct.scene.manifest import Light, Quality
from reconstruct.scene.shadow_casters import fit_shadow_casters
from reconstruct.scene.splat_operations import select_splats
from reconstruct.splats.background_inpainting import inpaint_background
from reconstruct.splats.close_ups import Focus
from reconstruct.splats.contact_shading import estimate_contacts, render_contact_gains
from reconstruct.splats.floaters import FloaterFinder
from reconstruct.splats.guess_pruning import prune_guesses
from reconstruct.splats.importing import align_splats, read_external_ply
from reconstruct.splats.initialization import cover_depth_gaps
from reconstruct.splats.lighting import StaticShadows, estimate_light
from reconstruct.splats.metrics import measure_quality
from reconstruct.splats.occlusion import ScanCamera
from reconstruct.splats.photos import compute_mean_color
from reconstruct.splats.presets import get_quality_preset
from reconstruct.splats.separation import (
    SeparatedSplats,
    confine_objects,
    reassign_stray_splats,
    remove_outline_depth,
    separate_splats,
)
from reconstruct.splats.training import SplatTrainer, choose_rasterizer
from reconstruct.stages.fill import add_fill, make_fill
from reconstruct.stages.fusion import FusedScan
from reconstruct.stages.initial_splats import initialize_splats

# When the objects are separated and the quality is measured, as shares of the training steps.
SEPARATE_AT_SHARE = 0.65  # The remaining steps repair the seams between objects and background.
MEASURE_AT_SHARE = 0.8  # The remaining steps also train on the held-out frames.
INPAINT_AT_SHARE = 0.96  # The remaining steps fit the objects to the inpainted background.

COLOR_BLEEDING_VOXELS = 2.5  # Within this distance, an object's color bleeds into the support's.


@dataclass(frozen=True)
class SplatResult:
    separated: SeparatedSplats
    background_color: list[float]  # The RGB color of pixels that no splat covers.
    light: Light
    quality: Quality
    warnings: list[BuildWarning] = field(default_factory=list)
    fill: Gaussians | None = None  # What continues the background where the scan saw nothing.


def make_splats(
    fusion: FusedScan, layout: RigidBodies, config: BuildConfig, device: torch.device, cache: StageCache
) -> SplatResult:
    """Import the splats that the user gave, or else train splats and cache them."""
    if config.splats is not None:
        return import_splats(Path(config.splats).expanduser(), fusion, layout, device)
    return cache.run("splats", train_splats, fusion, layout, config, device)


def train_splats(
    fusion: FusedScan, layout: RigidBodies, config: BuildConfig, device: torch.device
) -> SplatResult:
    """Train splats on the scan's photos, and separate them into the background and the objects."""
    fused, frames, depth = fusion.fused, fusion.frames, fusion.typical_depth
    preset, voxel = get_quality_preset(config.quality), fused.resolution.voxel
    depthless = [layout.bodies[number] for number in layout.depthless]
    views = paint_depth([*frames.training, *frames.occluded], depthless)
    shadows = _estimate_shadows(fused, layout)
    color = compute_mean_color(views)
    fine = concatenate_surfaces([fused.fine, *(color_surface(body, views) for body in depthless)])
    seeds = initialize_splats(replace(fused, fine=fine), views, depth, preset, device)
    objects = [body.points for body in layout.surface_points]
    focus = Focus(objects, depth) if objects else None
    surfaces = np.concatenate([fused.whole.vertices, *objects])
    floaters = FloaterFinder(views, surfaces, layout.workspace.center(), voxel, depth)
    rasterizer, photo_count = choose_rasterizer(config.rasterizer, device), len(ScanCamera.from_views(views))
    trainer = SplatTrainer(seeds, preset, photo_count, depth, rasterizer, focus, floaters)
    close_ups = focus.crop_photos(views) if focus else {}

    def resume(separated: SeparatedSplats, until: float, description: str) -> SeparatedSplats:
        trainer.replace_splats(separated.splats, separated.frozen, partial(confine_objects, separated))
        trainer.train(views, until, description, close_ups)
        return reassign_stray_splats(replace(separated, splats=trainer.splats), layout.surface_points, voxel)

    def finish(separated: SeparatedSplats) -> SeparatedSplats:
        separated = inpaint_background(separated, layout.surface_points, ScanCamera.from_views(views), voxel)
        posed = [trainer.apply_pose(view, index) for index, view in enumerate(views)]
        separated = prune_guesses(separated, posed)
        contacts = estimate_contacts(separated, layout.surface_points, posed, voxel)
        separated = replace(separated, contacts=contacts)
        views[:] = [_remove_contact_shading(view, separated) for view in posed]
        for index, crop in close_ups.items():
            close_ups[index] = _remove_contact_shading(trainer.apply_pose(crop, index), separated)
        return resume(separated, 1.0, "Fitting the objects' edges")

    def prepare(view: DepthView, index: int) -> DepthView:
        return _prepare_view(trainer.apply_pose(view, index), separated, shadows)

    trainer.train(views, SEPARATE_AT_SHARE, close_ups=close_ups)
    cameras = ScanCamera.from_views([trainer.apply_pose(view, index) for index, view in enumerate(views)])
    separated = separate_splats(trainer.splats, layout.surface_points, voxel, shadows, cameras)
    views = [prepare(view, index) for index, view in enumerate(views)]
    close_ups = {index: prepare(crop, index) for index, crop in close_ups.items()}
    separated = prune_guesses(separated, views)
    separated = resume(
        separated, INPAINT_AT_SHARE if config.hold_out else MEASURE_AT_SHARE, "Refining splats"
    )
    if config.hold_out:
        separated = finish(separated)
    fill = make_fill(separated, views, layout)
    quality = measure_quality(add_fill(separated, fill), shadows, frames, color, layout.workspace)
    if not config.hold_out:
        held_out = paint_depth(frames.held_out, depthless)
        views += [_prepare_view(view, separated, shadows) for view in held_out]
        added = cover_depth_gaps(separated.splats, views, depth)[len(separated.splats) :]
        added = select_splats(added, ~floaters.find(added.means.cpu().numpy()))
        covered = separated.extend_background(concatenate([separated.splats, added]))
        separated = finish(resume(covered, INPAINT_AT_SHARE, "Adding held-out frames"))
        fill = make_fill(separated, views, layout)
    return SplatResult(separated, color, shadows.light, quality, fill=fill)


def import_splats(path: Path, fusion: FusedScan, layout: RigidBodies, device: torch.device) -> SplatResult:
    """Align splats trained elsewhere with the scan, and separate them into background and objects."""
    fused, frames = fusion.fused, fusion.frames
    imported, warnings = read_external_ply(path)
    console.print(f"Aligning the splats in {path.name}.")
    splats = align_splats(imported, path, frames.training, fused.whole, fusion.scene_from_scan, device)
    shadows, color = _estimate_shadows(fused, layout), compute_mean_color(frames.training)
    cameras = ScanCamera.from_views(frames.training)
    separated = separate_splats(splats, layout.surface_points, fused.resolution.voxel, shadows, cameras)
    separated = inpaint_background(separated, layout.surface_points, cameras, fused.resolution.voxel)
    views = [_remove_photo_shadows(view, separated, shadows) for view in frames.training]
    separated = prune_guesses(separated, views)
    contacts = estimate_contacts(separated, layout.surface_points, views, fused.resolution.voxel)
    separated = replace(separated, contacts=contacts)
    fill = make_fill(separated, frames.training, layout)
    quality = measure_quality(add_fill(separated, fill), shadows, frames, color, layout.workspace)
    return SplatResult(separated, color, shadows.light, quality, warnings, fill)


def _estimate_shadows(fused: FusedSurface, layout: RigidBodies) -> StaticShadows:
    """Estimate the light from the support's colors, leaving out the vertices right beside an object."""
    casters = [[], *(fit_shadow_casters(body.mesh.vertices) for body in layout.bodies)]
    poses = np.array([np.eye(4), *(body.scene_from_object for body in layout.bodies)])
    points, colors = fused.whole.vertices[layout.support_rows], fused.whole.colors[layout.support_rows]
    reach = COLOR_BLEEDING_VOXELS * fused.resolution.voxel
    for body in layout.surface_points:
        is_far = np.isinf(body.footprint_distances(points[:, :2], reach))
        points, colors = points[is_far], colors[is_far]
    return StaticShadows(estimate_light(points, colors, casters, poses), casters, poses)


def _prepare_view(view: DepthView, separated: SeparatedSplats, shadows: StaticShadows) -> DepthView:
    """Return the view as the separated splats should reproduce it."""
    return remove_outline_depth(_remove_photo_shadows(view, separated, shadows), separated)


def _remove_photo_shadows(view: DepthView, separated: SeparatedSplats, shadows: StaticShadows) -> DepthView:
    if view.color is None or not any(shadows.casters):
        return view
    color, intrinsics = get_view_color(view)
    pose = view.world_from_camera
    gains = shadows.render_gains(separated.splats, separated.owners, intrinsics, pose, color.shape)
    return _divide_photo(view, gains)


def _remove_contact_shading(view: DepthView, separated: SeparatedSplats) -> DepthView:
    if view.color is None or not separated.contacts:
        return view
    return _divide_photo(view, render_contact_gains(separated, view))


def _divide_photo(view: DepthView, gains: np.ndarray) -> DepthView:
    return replace(view, color=np.minimum(get_view_color(view)[0] / gains + 0.5, 255).astype(np.uint8))
