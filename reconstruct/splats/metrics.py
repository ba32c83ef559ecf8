"""Measure the PSNR and the depth error of splats on held-out frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.scans.pyramid import Thumbnail
from reconstruct.scans.views import get_view_color, make_view_thumbnail
from reconstruct.scene.manifest import Quality, Workspace
from reconstruct.splats.lighting import StaticShadows
from reconstruct.splats.photos import render_thumbnail
from reconstruct.splats.separation import SeparatedSplats
from reconstruct.tracking.exposure import measure_relative_gain, remove_gain
from reconstruct.tracking.icp_odometry import align_rgbd, build_pyramid

POSE_FIT_SIDE_PIXELS, POSE_FIT_ROUNDS = 320, 2
WORKSPACE_MARGIN = 0.05  # The workspace is enlarged by this share of its diagonal.


class _Errors(NamedTuple):
    squared: np.ndarray  # (H, W): the squared color error.
    depth: np.ndarray  # (H, W): the absolute depth error, or NaN where the frame has no depth.
    inside: np.ndarray  # (H, W): whether the pixel shows the workspace


def measure_quality(
    separated: SeparatedSplats,
    shadows: StaticShadows,
    references: Sequence[DepthView],
    background: Sequence[float],
    workspace: Workspace,
) -> Quality:
    """Return the splats' mean PSNR and median depth error on the held-out views `references`.

    Views are rendered from their given poses. `aligned_psnr_db` and `workspace_psnr_db` use a refined pose
    and exposure where that scores better. Where the splats leave a hole, the depth error is the whole depth.
    """
    if not references:
        return Quality()
    splats = separated.splats
    given, best, inside = [], [], []
    shaded = shadows.cast_on(splats, separated.owners)

    def measure_errors(view: DepthView) -> _Errors:
        color, intrinsics = get_view_color(view)
        pose, (height, width, _) = view.world_from_camera, color.shape
        rendering = render(splats, Views.from_poses(intrinsics, pose, width, height), background=background)
        rendered = rendering.color[0].permute(1, 2, 0).cpu().numpy().clip(0, 1)
        depth = rendering.depth[0].cpu().numpy()
        rendered = rendered * shadows.render_gains(splats, separated.owners, intrinsics, pose, color.shape)
        known = view.depth > 0
        local = make_pixel_rays(intrinsics, color.shape) * np.where(known, view.depth, depth)[..., None]
        in_workspace = _is_in_workspace(workspace, transform_points(pose, local))
        squared = np.square(rendered - color / np.float32(255)).mean(axis=2)
        return _Errors(squared, np.where(known, np.abs(depth - view.depth), np.nan), in_workspace)

    for view in references:
        given.append(measure_errors(view))
        aligned = measure_errors(_align_view(shaded, view, background))
        best.append(min(given[-1], aligned, key=lambda errors: errors.squared.mean()))  # The fit may diverge.
        inside.append(min(given[-1], aligned, key=_mean_in_workspace))
    return Quality(
        held_out_frames=len(references),
        psnr_db=_compute_psnr([errors.squared for errors in given]),
        aligned_psnr_db=_compute_psnr([errors.squared for errors in best]),
        median_depth_error_m=_compute_median([errors.depth.ravel() for errors in given]),
        workspace_psnr_db=_compute_psnr([errors.squared[errors.inside] for errors in inside]),
        workspace_depth_error_m=_compute_median([errors.depth[errors.inside] for errors in given]),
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


def _align_view(splats: Gaussians, view: DepthView, background: Sequence[float]) -> DepthView:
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
