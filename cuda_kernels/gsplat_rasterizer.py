"""`render` and `render_backward` through gsplat, as an alternative to our kernels for one body on a GPU.

gsplat blends arbitrary channels. Besides color, it is given the three coefficients of each splat's depth
plane, and a channel of zeros whose gradient is the splat's total blending weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cuda_kernels.backends.interface import BackendUnavailableError, ceil_divide
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.installation import format_install_command
from cuda_kernels.pixel_filter import FILTER_VARIANCE_PX2, filter_opacities
from cuda_kernels.rasterize import Gradients
from cuda_kernels.views import Rendering, Views

try:
    import gsplat
except ImportError as error:
    # Unlike the `gsplat` extra, the `export` extra leaves the installed CUDA libraries as they are.
    _ADVICE = f"gsplat is not installed. Run: {format_install_command('export')}"
    raise BackendUnavailableError(_ADVICE) from error

TILE_PX = 16
FRUSTUM_MARGIN = 0.15  # As in csrc/common/splat.h, and in gsplat.


@dataclass(frozen=True)
class _SavedForBackward:
    leaves: Gaussians
    images: tuple[Tensor, ...]  # Color, opacity, blended depth and the zeros, with their graph.
    rows: Tensor  # The Gaussian of each splat.
    centers: Tensor
    radii: Tensor
    zeros: Tensor


def check_compiled() -> None:
    """Raise if gsplat has no kernels. Its compilation at first use fails silently without a CUDA toolkit."""
    from gsplat.cuda._backend import _C

    if _C is None:
        raise BackendUnavailableError("gsplat cannot compile its kernels. Install the CUDA toolkit.")


def to_gsplat_cameras(views: Views, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return (V, 4, 4) camera_from_body of body 0, and (V, 3, 3) intrinsics in gsplat's convention."""
    views = views.to(device)
    poses, intrinsics = (torch.eye(side, device=device).repeat(len(views), 1, 1) for side in (4, 3))
    poses[:, :3] = views.camera_from_body[:, 0]
    intrinsics[:, 0, 0], intrinsics[:, 1, 1] = views.pinholes[:, :2].T
    intrinsics[:, :2, 2] = views.pinholes[:, 2:] + 0.5
    return poses, intrinsics


@torch.enable_grad()
def render(gaussians: Gaussians, views: Views, *, background: Sequence[float] = (0.0, 0.0, 0.0)) -> Rendering:
    """Render every view. gsplat has no median depth, so `depth` is the mean depth along each ray."""
    leaves, device = gaussians.map(lambda tensor: tensor.detach().requires_grad_()), gaussians.device
    poses, intrinsics = to_gsplat_cameras(views, device)
    size = (views.width, views.height)
    shape = (leaves.wxyz, leaves.log_scales.exp())
    # Given the opacities, gsplat would cull by its own compensation, which is lower than ours.
    options = {"eps2d": FILTER_VARIANCE_PX2, "calc_compensations": True, "packed": True}
    _, cameras, rows, radii, centers, depths, conics, area_ratios = gsplat.fully_fused_projection(
        leaves.means, None, *shape, poses, intrinsics, *size, **options
    )
    opacities = filter_opacities(leaves.opacity_logits.sigmoid()[rows], area_ratios)
    rotations, eyes = poses[cameras, :3, :3], -(poses[:, :3, :3] * poses[:, :3, 3:]).sum(1)[cameras]
    harmonics = torch.cat([leaves.sh_dc[:, None], leaves.sh_rest], dim=1)[rows]
    colors = gsplat.spherical_harmonics(leaves.degree, leaves.means[rows] - eyes, harmonics) + 0.5
    covariances = gsplat.quat_scale_to_covar_preci(*shape, compute_preci=False)[0][rows]
    slopes = _compute_depth_slopes(covariances, rotations, intrinsics[cameras], centers, depths, conics, size)
    zeros = torch.zeros(len(rows), 2, device=device, requires_grad=True)  # gsplat takes 8 channels, not 7.
    channels = [colors.clamp(min=0), slopes, (depths - (slopes * centers).sum(1))[:, None], zeros]

    grid = (ceil_divide(views.width, TILE_PX), ceil_divide(views.height, TILE_PX))
    packing = {"packed": True, "n_images": len(views), "image_ids": cameras, "gaussian_ids": rows}
    _, keys, order = gsplat.isect_tiles(centers, radii, depths, TILE_PX, *grid, **packing)
    lists = (gsplat.isect_offset_encode(keys, len(views), *grid), order)
    splats = (centers, conics, torch.cat(channels, dim=1), opacities)
    blended, opacity = gsplat.rasterize_to_pixels(*splats, *size, TILE_PX, *lists, packed=True, absgrad=True)
    color = (blended[..., :3] + (1 - opacity) * opacity.new_tensor(background)).permute(0, 3, 1, 2)
    u, v = (torch.arange(side, device=device) + 0.5 for side in size)
    blended_depth = blended[..., 3] * u + blended[..., 4] * v[:, None] + blended[..., 5]
    images = (color, opacity[..., 0], blended_depth, blended[..., 6])
    color, opacity, blended_depth = (image.detach().contiguous() for image in images[:3])
    depth = torch.where(opacity >= 0.5, blended_depth / opacity, 0)
    saved = _SavedForBackward(leaves, images, rows, centers, radii, zeros)
    return Rendering(color, opacity, blended_depth, depth, torch.zeros_like(depth, dtype=torch.int32), saved)


def render_backward(
    rendering: Rendering, d_color: Tensor, d_opacity: Tensor, d_blended_depth: Tensor
) -> Gradients:
    """Backpropagate by autograd. A splat's densification score is the sum of |dL / d center| * radius."""
    saved: _SavedForBackward = rendering.saved
    d_outputs = (d_color, d_opacity, d_blended_depth, torch.ones_like(d_opacity))
    d_images = [gradient.to(rendering.color) for gradient in d_outputs]
    *parameters, d_zeros = torch.autograd.grad(saved.images, (*saved.leaves.tensors(), saved.zeros), d_images)
    scores = (saved.centers.absgrad * saved.radii).norm(dim=1)  # type: ignore[attr-defined]
    zeros = scores.new_zeros(len(saved.leaves))
    sums = (zeros.index_add(0, saved.rows, values) for values in (d_zeros[:, 0], scores))
    return Gradients(Gaussians(*(tensor.contiguous() for tensor in parameters)), *sums)


def _compute_depth_slopes(
    covariances: Tensor,
    rotations: Tensor,
    intrinsics: Tensor,
    centers: Tensor,
    depths: Tensor,
    conics: Tensor,
    size: tuple[int, int],
) -> Tensor:
    """Return the (N, 2) change in each splat's expected depth per pixel, as in csrc/common/project.h."""
    with_depth = (rotations * (covariances * rotations[:, 2:]).sum(2)[:, None]).sum(2)  # cov(xyz, z)
    sides = centers.new_tensor(size)
    clamped = centers.clamp(-FRUSTUM_MARGIN * sides, (1 + FRUSTUM_MARGIN) * sides) - intrinsics[:, :2, 2]
    focals = intrinsics.diagonal(dim1=1, dim2=2)[:, :2]
    zu, zv = ((focals * with_depth[:, :2] - clamped * with_depth[:, 2:]) / depths[:, None]).T
    uu, uv, vv = conics.T
    return torch.stack([uu * zu + uv * zv, uv * zu + vv * zv], dim=1)
