"""Check the rasterizer, its gradients and the batch renderer against a plain PyTorch rasterizer.

For speed the reference renders only a lattice: every STRIDE_PX-th row and column. The Gaussians must be in
front of the camera, with their centers in or near the image.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cuda_kernels.batch_renderer import BatchRenderer
from cuda_kernels.gaussians import SH_DC, SH_REST_COUNTS, Gaussians
from cuda_kernels.known_answers.meshes import ILLUMINATION
from cuda_kernels.known_answers.workload import (
    Workload,
    measure_error_without_outliers,
    measure_max_error,
    measure_relative_error,
)
from cuda_kernels.pixel_filter import FILTER_VARIANCE_PX2, MIN_ALPHA, filter_opacities
from cuda_kernels.rasterize import render, render_backward
from cuda_kernels.views import Views

BACKGROUND = (0.2, 0.4, 0.6)
# Where the moving bodies are, as fractions of the image. The first overlaps the cluster.
BODY_CENTERS = ((0.45, 0.45), (0.8, 0.3), (0.2, 0.85))
BODY_RADIUS = 0.12
BODY_COUNT = 1 + len(BODY_CENTERS)
CLUSTER_SIDE_PX = 12
TILE_PX = 16


# The stride is coprime to TILE_PX, so the lattice samples every tile and every position within a tile.
STRIDE_PX = 5

# These constants must match those in csrc/common/splat.h.
MAX_ALPHA = 0.99
MIN_TRANSMITTANCE = 1e-3
MAX_RADIUS_SIGMAS = 3.33  # Beyond this, alpha is below MIN_ALPHA.


class LatticeImages(NamedTuple):
    """The images of a `Rendering` of one view, at every STRIDE_PX-th row and column."""

    color: Tensor
    opacity: Tensor
    blended_depth: Tensor
    depth: Tensor
    ids: Tensor


def sample_lattice(images: Tensor) -> Tensor:
    """Return every STRIDE_PX-th row and column of (..., H, W) images, without copying."""
    return images[..., ::STRIDE_PX, ::STRIDE_PX]


def render_lattice(gaussians: Gaussians, bodies: Tensor, view: Views, background: Tensor) -> LatticeImages:
    """Render the lattice's pixels of one view in plain PyTorch on the CPU. The SH degree must be 3."""
    centers_px, depths, covariances, colors = _project(gaussians, bodies, view)
    shape = sample_lattice(torch.empty(view.height, view.width)).shape
    splats, cells = _list_overlaps(centers_px.detach(), covariances.detach(), depths.detach(), shape)
    pixels = cells[:, 1] * shape[1] + cells[:, 0]

    offsets = STRIDE_PX * cells - centers_px[splats]
    conics = torch.linalg.inv(covariances[:, :2, :2] + FILTER_VARIANCE_PX2 * torch.eye(2))
    area_ratios = (covariances[:, :2, :2].det() * conics.det()).sqrt()
    opacities = filter_opacities(gaussians.opacity_logits.sigmoid(), area_ratios)
    whitened = (conics[splats] * offsets[:, None]).sum(2)
    alphas = opacities[splats] * torch.exp(-0.5 * (whitened * offsets).sum(1))
    alphas = torch.where(alphas >= MIN_ALPHA, alphas.clamp(max=MAX_ALPHA), 0)
    plane_depths = depths[splats] + (whitened * covariances[:, :2, 2][splats]).sum(1)

    # One running sum serves all pixels. Each subtracts the sum at its own first splat.
    log_passed = torch.log1p(-alphas).double()
    log_before = log_passed.cumsum(0) - log_passed
    transmittances = (log_before - log_before[torch.searchsorted(pixels, pixels)]).exp().float()
    weights = torch.where(transmittances > MIN_TRANSMITTANCE, alphas * transmittances, 0)
    is_median = (transmittances > 0.5) & (transmittances * (1 - alphas) <= 0.5)

    def accumulate(values: Tensor) -> Tensor:
        return values.new_zeros(shape.numel()).index_add(0, pixels, values).reshape(shape)

    opacity = accumulate(weights)
    color = torch.stack([accumulate(weights * channel[splats]) for channel in colors.T])
    return LatticeImages(
        color + background[:, None, None] * (1 - opacity),
        opacity,
        accumulate(weights * plane_depths),
        accumulate(is_median * plane_depths),
        accumulate(is_median * bodies[splats]),
    )


def _project(gaussians: Gaussians, bodies: Tensor, view: Views) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each splat's center in pixels, its depth, its covariance in (u, v, depth) and its color."""
    fx, fy, cx, cy = view.pinholes[0].tolist()
    poses = view.camera_from_body[0, bodies.long()]
    rotations = poses[:, :, :3]
    centers = (rotations * gaussians.means[:, None]).sum(2) + poses[:, :, 3]
    x, y, z = centers.unbind(1)
    axes = rotations @ _to_rotation_matrices(gaussians.wxyz) * gaussians.log_scales.exp()[:, None]
    zero = torch.zeros_like(z)
    jacobians = [fx / z, zero, -fx * x / z**2, zero, fy / z, -fy * y / z**2, zero, zero, zero + 1]
    projected = torch.stack(jacobians, dim=1).reshape(-1, 3, 3) @ axes
    directions = functional.normalize((rotations * centers[:, :, None]).sum(1), dim=1)
    view_dependent = (_evaluate_harmonics(directions)[:, :, None] * gaussians.sh_rest).sum(1)
    colors = (0.5 + SH_DC * gaussians.sh_dc + view_dependent).clamp(min=0)
    return torch.stack([fx * x / z + cx, fy * y / z + cy], dim=1), z, projected @ projected.mT, colors


def _list_overlaps(
    centers_px: Tensor, covariances: Tensor, depths: Tensor, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Return every splat index and lattice (column, row) that overlap, sorted by pixel and then depth."""
    radii_px = MAX_RADIUS_SIGMAS * (covariances.diagonal(dim1=1, dim2=2)[:, :2] + FILTER_VARIANCE_PX2).sqrt()
    first = ((centers_px - radii_px) / STRIDE_PX).ceil().long().clamp(min=0)
    last = ((centers_px + radii_px) / STRIDE_PX).floor().long().minimum(torch.tensor(shape[::-1]) - 1)
    sides = (last - first + 1).clamp(min=0)
    by_depth = depths.argsort()
    counts = sides.prod(1)[by_depth]
    splats = by_depth.repeat_interleave(counts)
    within = torch.arange(len(splats)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    cells = first[splats] + torch.stack([within % sides[splats, 0], within // sides[splats, 0]], dim=1)
    by_pixel = (cells[:, 1] * shape[1] + cells[:, 0]).argsort(stable=True)
    return splats[by_pixel], cells[by_pixel]


def _to_rotation_matrices(wxyz: Tensor) -> Tensor:
    unit = functional.normalize(wxyz, dim=1)
    skew = torch.linalg.cross(torch.eye(3)[None], unit[:, None, 1:])
    return torch.eye(3) + 2 * unit[:, 0, None, None] * skew + 2 * skew @ skew


def _evaluate_harmonics(directions: Tensor) -> Tensor:
    """Return the 15 real spherical harmonics of degrees 1 to 3, in the order and with the signs of 3DGS."""
    x, y, z = directions.unbind(1)
    basis = [
        -0.48860251 * y,
        0.48860251 * z,
        -0.48860251 * x,
        1.09254843 * x * y,
        -1.09254843 * y * z,
        0.31539157 * (3 * z * z - 1),
        -1.09254843 * x * z,
        0.54627422 * (x * x - y * y),
        -0.59004359 * y * (3 * x * x - y * y),
        2.89061144 * x * y * z,
        -0.45704580 * y * (5 * z * z - 1),
        0.37317633 * z * (5 * z * z - 3),
        -0.45704580 * x * (5 * z * z - 1),
        1.44530572 * z * (x * x - y * y),
        -0.59004359 * x * (x * x - 3 * y * y),
    ]
    return torch.stack(basis, dim=1)


class SplatScene(NamedTuple):
    gaussians: Gaussians
    bodies: Tensor
    views: Views


def check_rendering(device: torch.device, workload: Workload) -> float:
    gaussians, bodies, views = generate_scene(workload, view_count=2)
    actual = render(gaussians.to(device), views, bodies, BACKGROUND)
    expected = render_lattice(gaussians, bodies, views[1:], torch.tensor(BACKGROUND))
    return max(
        measure_max_error(sample_lattice(actual.color[1]), expected.color),
        measure_max_error(sample_lattice(actual.opacity[1]), expected.opacity),
        measure_error_without_outliers(sample_lattice(actual.blended_depth[1]), expected.blended_depth),
        measure_error_without_outliers(sample_lattice(actual.depth[1]), expected.depth),
        measure_error_without_outliers(sample_lattice(actual.ids[1]), expected.ids),
    )


def check_gradients(device: torch.device, workload: Workload) -> float:
    """Return the backward pass's relative error against autograd, for random image gradients."""
    gaussians, bodies, view = generate_scene(workload, view_count=1)
    rendering = render(gaussians.to(device), view, bodies, BACKGROUND)
    generator = torch.Generator().manual_seed(0)
    d_images = [torch.zeros(each.shape) for each in (rendering.color, rendering.opacity, rendering.depth)]
    d_lattices = [sample_lattice(d_image[0]).normal_(generator=generator) for d_image in d_images]
    actual = render_backward(rendering, *d_images).parameters

    leaves = gaussians.map(lambda tensor: tensor.clone().requires_grad_())
    images = render_lattice(leaves, bodies, view, torch.tensor(BACKGROUND))
    expected = torch.autograd.grad(images[:3], leaves.tensors(), d_lattices)
    return max(map(measure_relative_error, actual.tensors(), expected))


def check_drawing(device: torch.device, workload: Workload) -> float:
    """Return the batch renderer's largest error: against the reference, or between cached and uncached."""
    workload = replace(workload, width=workload.width // 2, height=workload.height // 2)
    gaussians, bodies, views = generate_scene(workload, workload.environments)
    surfaces, relit = _relight(gaussians, bodies, views[-1:])
    renderer = BatchRenderer(gaussians.to(device), bodies, BODY_COUNT, BACKGROUND, surfaces)
    actual = renderer.render(views, None, ILLUMINATION)
    cached = renderer.render(views, renderer.cache_static_layer(views[:1]), ILLUMINATION)
    expected = render_lattice(relit, bodies, views[-1:], torch.tensor(BACKGROUND))
    return max(
        measure_max_error(sample_lattice(actual.rgb[-1].permute(2, 0, 1)) / 255, expected.color.clamp(max=1)),
        measure_error_without_outliers(sample_lattice(actual.depth[-1]), expected.depth),
        measure_error_without_outliers(sample_lattice(actual.ids[-1]), expected.ids),
        measure_max_error(cached.rgb, actual.rgb),
        measure_max_error(cached.depth, actual.depth),
        measure_max_error(cached.ids, actual.ids),
    )


def _relight(gaussians: Gaussians, bodies: Tensor, view: Views) -> tuple[Tensor, Gaussians]:
    """Return random surfaces that were scanned upside down, and the Gaussians as `view` then shades them."""
    normals = np.random.default_rng(0).normal(size=(len(gaussians), 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    scanned = ILLUMINATION.describe_surfaces(normals, np.diag([1, -1, -1, 1]))
    scanned[bodies.numpy() == 0] = 0
    rotations = view.camera_from_body[0, :, :, :3].numpy()
    turned = np.einsum("nij,nj->ni", (rotations[0].T @ rotations)[bodies.numpy()], normals)
    ratios = scanned[:, 3] / ILLUMINATION.describe_surfaces(turned, np.eye(4))[:, 3]
    gains, middle = torch.from_numpy(np.where(ratios > 0, np.sqrt(ratios), 1))[:, None], 0.5 / SH_DC
    sh_dc, sh_rest = (gaussians.sh_dc + middle) * gains - middle, gaussians.sh_rest * gains[:, None]
    return torch.from_numpy(scanned), replace(gaussians, sh_dc=sh_dc, sh_rest=sh_rest)


def generate_scene(workload: Workload, view_count: int) -> SplatScene:
    """Return random Gaussians that fill a fixed camera's image, with three bodies that move between views.

    Depths are evenly spaced and bodies move parallel to the image, so no rounding changes the depth order.
    """
    random = np.random.default_rng(0)
    count, clustered = workload.gaussians, workload.clustered_gaussians
    image_size = np.array([workload.width, workload.height])
    fractions = random.uniform(-0.02, 1.02, (count, 2))
    bodies = np.zeros(count, np.int32)
    for body, center in enumerate(BODY_CENTERS, start=1):
        is_near = np.linalg.norm(fractions - center, axis=1) < BODY_RADIUS
        bodies[is_near & (random.random(count) < 0.5)] = body
    pixels = fractions * image_size
    # Most splats are about as wide as their spacing, and a few cover many tiles.
    sigmas_px = 0.6 * np.sqrt(image_size.prod() / count) * random.lognormal(0, 0.3, count)
    sigmas_px[random.random(count) < 0.001] *= 10
    opacity_logits = random.normal(0, 2, count)

    cluster_corner = image_size // 2 // TILE_PX * TILE_PX + (TILE_PX - CLUSTER_SIDE_PX) / 2
    pixels[:clustered] = cluster_corner + random.uniform(0, CLUSTER_SIDE_PX, (clustered, 2))
    sigmas_px[:clustered] = 0.4
    opacity_logits[:clustered] = -3  # They are faint, so that the end of the list still shows.
    bodies[:clustered] = 0

    depths = random.permutation(np.linspace(1, 2, count))
    rays = np.column_stack([pixels, np.ones(count)]) @ np.linalg.inv(workload.intrinsics).T
    rotations = np.linalg.qr(random.normal(size=(BODY_COUNT, 3, 3))).Q
    rotations *= np.linalg.det(rotations)[:, None, None]
    sigmas_m = sigmas_px * depths / workload.intrinsics[0, 0]
    columns = (
        np.einsum("nij,ni->nj", rotations[bodies], rays * depths[:, None]),
        np.log(sigmas_m)[:, None] + random.normal(0, 0.3, (count, 3)),
        random.normal(size=(count, 4)),
        opacity_logits,
        random.normal(size=(count, 3)),
        random.uniform(-0.2, 0.2, (count, SH_REST_COUNTS[3], 3)),
    )
    camera_from_body = np.tile(np.eye(4), (view_count, BODY_COUNT, 1, 1))
    camera_from_body[..., :3, :3] = rotations
    camera_from_body[:, 1:, :2, 3] = random.uniform(-0.05, 0.05, (view_count, BODY_COUNT - 1, 2))
    return SplatScene(
        Gaussians(*(torch.tensor(column, dtype=torch.float32) for column in columns)),
        torch.from_numpy(bodies),
        Views.from_poses(workload.intrinsics, np.eye(4), workload.width, workload.height, camera_from_body),
    )
