"""How closely splats match frames that they were not trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Views
from reconstruct.core.pinhole import rays
from reconstruct.core.transforms import transform_points
from reconstruct.scans.thumbnails import Glance
from reconstruct.scans.views import color_of, glance_of_view
from reconstruct.scene.manifest import Quality, Workspace
from reconstruct.splats.photos import drawn
from reconstruct.splats.separation import Separated
from reconstruct.splats.shadow_removal import Shading
from reconstruct.tracking.exposure import gain_between, without_gain
from reconstruct.tracking.rgbd_odometry import align, pyramid_of

ALIGNING_SIDE, ALIGNING_ROUNDS = 320, 2
WORKSPACE_MARGIN = 0.05  # Of its diagonal.


class _Errors(NamedTuple):
    squared: np.ndarray  # (H, W), of colour
    depth: np.ndarray  # (H, W); NaN where the frame has none
    inside: np.ndarray  # (H, W): whether the pixel shows the workspace


def measure(
    separated: Separated,
    shading: Shading,
    references: Sequence[DepthView],
    background: Sequence[float],
    workspace: Workspace,
) -> Quality:
    """The mean of the whole images' PSNR, and the median error over all pixels that have a scanned depth.

    Views are drawn from the poses as given. Where the splats leave a hole, the error is the whole depth.
    """
    if not references:
        return Quality()
    splats, given, best, inside = separated.splats, [], [], []
    shaded = shading.cast_on(splats, separated.owners)

    def errors_in(view: DepthView) -> _Errors:
        color, intrinsics = color_of(view)
        pose, (height, width, _) = view.world_from_camera, color.shape
        drawing = render(splats, Views.from_poses(intrinsics, pose, width, height), background=background)
        ours = drawing.color[0].permute(1, 2, 0).cpu().numpy().clip(0, 1)
        depth = drawing.depth[0].cpu().numpy()
        ours = ours * shading.render_gains(splats, separated.owners, intrinsics, pose, color.shape)
        known = view.depth > 0
        points = transform_points(
            pose, rays(intrinsics, color.shape) * np.where(known, view.depth, depth)[..., None]
        )
        squared = np.square(ours - color / np.float32(255)).mean(axis=2)
        return _Errors(
            squared, np.where(known, np.abs(depth - view.depth), np.nan), _within(workspace, points)
        )

    for view in references:
        given.append(errors_in(view))
        aligned = errors_in(_aligned(shaded, view, background))
        best.append(min(given[-1], aligned, key=lambda errors: errors.squared.mean()))  # A fit may go astray.
        inside.append(min(given[-1], aligned, key=_mean_in_workspace))
    return Quality(
        held_out_frames=len(references),
        psnr_db=_psnr([errors.squared for errors in given]),
        aligned_psnr_db=_psnr([errors.squared for errors in best]),
        median_depth_error_m=_median([errors.depth.ravel() for errors in given]),
        workspace_psnr_db=_psnr([errors.squared[errors.inside] for errors in inside]),
        workspace_depth_error_m=_median([errors.depth[errors.inside] for errors in given]),
    )


def _mean_in_workspace(errors: _Errors) -> float:
    return float(errors.squared[errors.inside].mean()) if errors.inside.any() else np.inf


def _within(workspace: Workspace, points: np.ndarray) -> np.ndarray:
    low, high = np.array([workspace.low, workspace.high])
    margin = WORKSPACE_MARGIN * np.linalg.norm(high - low)
    return ((points > low - margin) & (points < high + margin)).all(axis=-1)


def _psnr(images: list[np.ndarray]) -> float | None:
    ratios = [-10 * np.log10(max(float(squared.mean()), 1e-10)) for squared in images if squared.size]
    return float(np.mean(ratios)) if ratios else None


def _median(parts: list[np.ndarray]) -> float | None:
    errors = np.concatenate([part[np.isfinite(part)] for part in parts])
    return float(np.median(errors)) if len(errors) else None


def _aligned(splats: Gaussians, view: DepthView, background: Sequence[float]) -> DepthView:
    """The view at the pose, exposure and white balance that best match its photo to the splats."""
    pose, seen, gain = view.world_from_camera, glance_of_view(view, ALIGNING_SIDE), None
    for _ in range(ALIGNING_ROUNDS):
        ours = drawn(splats, pose, view.intrinsics, view.depth.shape, background).downsample(ALIGNING_SIDE)
        if not ours.depth.any():
            return view
        source, target = pyramid_of(ours), pyramid_of(Glance(ours.depth, seen.rgba, ours.intrinsics))
        depth = float(np.median(ours.depth[ours.depth > 0]))
        photo_from_drawing = align(source, target, np.eye(4), depth, by_depth=False).target_from_source
        pose = pose @ np.linalg.inv(photo_from_drawing)
        gain = gain_between(source[1], target[1], photo_from_drawing)
    color = color_of(view)[0]
    return replace(view, world_from_camera=pose, color=color if gain is None else without_gain(color, gain))
