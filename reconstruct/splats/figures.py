"""How closely splats match frames that they were not trained on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from reconstruct.poses.alignment import align, pyramid_of
from reconstruct.poses.exposure import gain_between, without_gain
from reconstruct.scans.glances import Glance
from reconstruct.scans.views import color_of, glance_of_view
from reconstruct.scene.manifest import Quality
from reconstruct.splats.photos import drawn, photos_of

ALIGNING_SIDE, ALIGNING_ROUNDS = 320, 2


def measure(splats: Gaussians, references: Sequence[DepthView], background: Sequence[float]) -> Quality:
    """The mean of the whole images' PSNR, and the median error over all pixels that have a scanned depth.

    Views are drawn from the poses as given. Where the splats leave a hole, the error is the whole depth.
    """
    if not references:
        return Quality()
    ratios, errors = zip(*(_errors(splats, view, background) for view in references), strict=True)
    aligned = [_errors(splats, _aligned(splats, view, background), background)[0] for view in references]
    pooled = np.concatenate(errors)
    return Quality(
        held_out_frames=len(references),
        psnr_db=float(np.mean(ratios)),
        aligned_psnr_db=float(np.mean(np.maximum(ratios, aligned))),  # A fit that went astray is not taken.
        median_depth_error_m=float(np.median(pooled)) if len(pooled) else None,
    )


def _errors(splats: Gaussians, view: DepthView, background: Sequence[float]) -> tuple[float, np.ndarray]:
    (photo,) = photos_of([view], splats.device)
    rendering = render(splats, photo.camera, background=background)
    squared = float((rendering.color.clamp(0, 1) - photo.color).square().mean())
    return -10 * np.log10(max(squared, 1e-10)), (rendering.depth - photo.depth).abs()[
        photo.depth > 0
    ].cpu().numpy()


def _aligned(splats: Gaussians, view: DepthView, background: Sequence[float]) -> DepthView:
    """The view at the pose, exposure and white balance that best match its photo to the splats."""
    pose, seen, gain = view.world_from_camera, glance_of_view(view, ALIGNING_SIDE), None
    for _ in range(ALIGNING_ROUNDS):
        ours = drawn(splats, pose, view.intrinsics, view.depth.shape, background).shrunk(ALIGNING_SIDE)
        if not ours.depth.any():
            return view
        source, target = pyramid_of(ours), pyramid_of(Glance(ours.depth, seen.rgba, ours.intrinsics))
        depth = float(np.median(ours.depth[ours.depth > 0]))
        photo_from_drawing = align(source, target, np.eye(4), depth, by_depth=False).target_from_source
        pose, gain = (
            pose @ np.linalg.inv(photo_from_drawing),
            gain_between(source[1], target[1], photo_from_drawing),
        )
    color = color_of(view)[0]
    return replace(view, world_from_camera=pose, color=color if gain is None else without_gain(color, gain))
