"""Measure the PSNR, the perceptual distance and the depth error of splats on held-out frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.core.warnings import NO_PERCEPTUAL_DISTANCE, BuildWarning
from reconstruct.runtime.weights import WeightsUnavailableError
from reconstruct.scans.pyramid import Thumbnail
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import get_view_color, make_view_thumbnail
from reconstruct.scene.manifest import Quality, Workspace
from reconstruct.splats.contact_shading import bake_contacts, render_contact_gains
from reconstruct.splats.lighting import StaticShadows
from reconstruct.splats.perceptual import average_patches, compute_patch_distances
from reconstruct.splats.photos import render_thumbnail
from reconstruct.splats.separation import SeparatedSplats
from reconstruct.tracking.exposure import measure_relative_gain, remove_gain
from reconstruct.tracking.icp_odometry import align_rgbd, build_pyramid
from reconstruct.tracking.preparation import FrameSet

POSE_FIT_SIDE_PIXELS, POSE_FIT_ROUNDS = 320, 2
WORKSPACE_MARGIN = 0.05  # The workspace is enlarged by this share of its diagonal.
MAX_PERCEPTUAL_FRAMES = 6  # Each takes about a second on two cores.
PERCEPTUAL_DECIMALS = 4  # Further digits depend on the number of threads.


class _Errors(NamedTuple):
    squared: np.ndarray  # (H, W): the squared color error.
    depth: np.ndarray  # (H, W): the absolute depth error, or NaN where the frame has no depth.
    inside: np.ndarray  # (H, W): whether the pixel shows the workspace
    rendered: np.ndarray  # (H, W, 3) uint8
    photo: np.ndarray  # (H, W, 3) uint8


def measure_quality(
    separated: SeparatedSplats,
    shadows: StaticShadows,
    frames: FrameSet,
    background: Sequence[float],
    workspace: Workspace,
) -> Quality:
    """Return the splats' mean PSNR, perceptual distance and median depth error on `frames.references`.

    Views are rendered from their given poses. `aligned_psnr_db`, `workspace_psnr_db` and the perceptual
    distances use a refined pose and exposure where that raises the PSNR. Where the splats leave a hole, the
    depth error is the whole depth.
    """
    references = frames.references
    if not references:
        return Quality()
    splats = separated.splats
    given, best, inside = [], [], []
    unmoved = np.tile(np.eye(4), (len(shadows.casters), 1, 1))
    shaded = shadows.cast_on(splats, separated.owners)
    shaded = bake_contacts(shaded, separated.owners, separated.contacts, unmoved)

    def measure_errors(view: DepthView) -> _Errors:
        color, intrinsics = get_view_color(view)
        pose, (height, width, _) = view.world_from_camera, color.shape
        rendering = render(splats, Views.from_poses(intrinsics, pose, width, height), background=background)
        rendered = rendering.color[0].permute(1, 2, 0).cpu().numpy().clip(0, 1)
        depth = rendering.depth[0].cpu().numpy()
        rendered = rendered * shadows.render_gains(splats, separated.owners, intrinsics, pose, color.shape)
        rendered = np.minimum(rendered * render_contact_gains(separated, view), 1)
        known = view.depth > 0
        local = make_pixel_rays(intrinsics, color.shape) * np.where(known, view.depth, depth)[..., None]
        in_workspace = _is_in_workspace(workspace, transform_points(pose, local))
        squared = np.square(rendered - color / np.float32(255)).mean(axis=2)
        depth_errors = np.where(known, np.abs(depth - view.depth), np.nan)
        return _Errors(squared, depth_errors, in_workspace, np.rint(255 * rendered).astype(np.uint8), color)

    for view in references:
        given.append(measure_errors(view))
        aligned = measure_errors(align_view(shaded, view, background))
        best.append(min(given[-1], aligned, key=lambda errors: errors.squared.mean()))  # The fit may diverge.
        inside.append(min(given[-1], aligned, key=_mean_in_workspace))
    quality = Quality(
        held_out_frames=len(references),
        psnr_db=_compute_psnr([errors.squared for errors in given]),
        aligned_psnr_db=_compute_psnr([errors.squared for errors in best]),
        median_depth_error_m=_compute_median([errors.depth.ravel() for errors in given]),
        workspace_psnr_db=_compute_psnr([errors.squared[errors.inside] for errors in inside]),
        workspace_depth_error_m=_compute_median([errors.depth[errors.inside] for errors in given]),
    )
    photo_side = max(max(view.color.shape) for view in frames.training if view.color is not None)
    return _add_perceptual_distances(quality, best, photo_side, splats.device)


def _add_perceptual_distances(
    quality: Quality, views: Sequence[_Errors], photo_side: int, device: torch.device
) -> Quality:
    """Add the distances over some of the views, or else a warning that says why they are missing.

    A small photo was enlarged to make its reference view, so it is reduced to `photo_side` pixels again.
    """
    whole, inside = [], []
    for view in (views[index] for index in sample_indices(len(views), MAX_PERCEPTUAL_FRAMES)):
        scale = min(photo_side / max(view.photo.shape), 1.0)
        rendered, photo = (
            cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            for image in (view.rendered, view.photo)
        )
        try:
            distances = compute_patch_distances(rendered, photo, device)
        except WeightsUnavailableError as error:
            text = (
                f"The perceptual distance was not measured, which does not change the scene. DINOv2 was not "
                f"used because {error}. Then build with --force."
            )
            return quality.model_copy(
                update={"warning_records": [BuildWarning(NO_PERCEPTUAL_DISTANCE, text)]}
            )
        whole.append(average_patches(distances))
        if view.inside.any():
            inside.append(average_patches(distances, view.inside))
    means = [round(float(np.mean(part)), PERCEPTUAL_DECIMALS) if part else None for part in (whole, inside)]
    return quality.model_copy(
        update={"perceptual_distance": means[0], "workspace_perceptual_distance": means[1]}
    )


def _mean_in_workspace(errors: _Errors) -> float:
    return float(errors.squared[errors.inside].mean()) if errors.inside.any() else np.inf


def _is_in_workspace(workspace: Workspace, points: np.ndarray) -> np.ndarray:
    low, high = np.array([workspace.low, workspace.high])
    margin = WORKSPACE_MARGIN * np.linalg.norm(high - low)
    return ((points > low - margin) & (points < high + margin)).all(axis=-1)


def _compute_psnr(images: list[np.ndarray]) -> float | None:
    ratios = [-10 * np.log10(max(float(squared.mean()), 1e-10)) for squared in images if squared.size]
    return float(np.mean(ratios)) if ratios else None


def _compute_median(parts: list[np.ndarray]) -> float | None:
    errors = np.concatenate([part[np.isfinite(part)] for part in parts])
    return float(np.median(errors)) if len(errors) else None


def align_view(splats: Gaussians, view: DepthView, background: Sequence[float]) -> DepthView:
    """Return the view with the pose, exposure and white balance that best match its photo to the splats."""
    photo = make_view_thumbnail(view, POSE_FIT_SIDE_PIXELS)
    pose, gain = view.world_from_camera, None
    for _ in range(POSE_FIT_ROUNDS):
        rendered = render_thumbnail(splats, pose, view.intrinsics, view.depth.shape, background)
        rendered = rendered.downsample(POSE_FIT_SIDE_PIXELS)
        if not rendered.depth.any():
            return view
        source = build_pyramid(rendered)
        target = build_pyramid(Thumbnail(rendered.depth, photo.rgba, rendered.intrinsics))
        depth = float(np.median(rendered.depth[rendered.depth > 0]))
        photo_from_render = align_rgbd(source, target, np.eye(4), depth, by_depth=False).target_from_source
        pose = pose @ np.linalg.inv(photo_from_render)
        gain = measure_relative_gain(source[1], target[1], photo_from_render)
    color = get_view_color(view)[0]
    return replace(view, world_from_camera=pose, color=color if gain is None else remove_gain(color, gain))
