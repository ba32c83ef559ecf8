"""How closely splats match frames that they were not trained on."""

from collections.abc import Sequence

import numpy as np

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from reconstruct.scene.manifest import Quality
from reconstruct.splats.photos import photos_of


def measure(splats: Gaussians, references: Sequence[DepthView], background: Sequence[float]) -> Quality:
    """The mean of the whole images' PSNR, and the median error over all pixels that have a scanned depth.

    Views are drawn from the poses as given. Where the splats leave a hole, the error is the whole depth.
    """
    if not references:
        return Quality()
    ratios, errors = [], []
    for photo in photos_of(references, splats.device):
        rendering = render(splats, photo.camera, background=background)
        squared = float((rendering.color.clamp(0, 1) - photo.color).square().mean())
        ratios.append(-10 * np.log10(max(squared, 1e-10)))
        errors.append((rendering.depth - photo.depth).abs()[photo.depth > 0].cpu().numpy())
    pooled = np.concatenate(errors)
    return Quality(
        held_out_frames=len(references),
        psnr_db=float(np.mean(ratios)),
        median_depth_error_m=float(np.median(pooled)) if len(pooled) else None,
    )
