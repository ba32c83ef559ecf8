"""Check the rasterizer, its gradients and the simulator's batched drawing against the sparse rasterizer."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.gaussians import SH_REST_COUNTS, Gaussians
from cuda_kernels.known_answers.sparse_rasterizer import render_lattice, sample_lattice
from cuda_kernels.known_answers.workload import (
    Workload,
    measure_error_without_outliers,
    measure_max_error,
    measure_relative_error,
)
from cuda_kernels.rasterize import render, render_backward
from cuda_kernels.stage import BatchRenderer
from cuda_kernels.views import Views

BACKGROUND = (0.2, 0.4, 0.6)
# Where the moving bodies are, as fractions of the image. The first overlaps the cluster.
BODY_CENTERS = ((0.45, 0.45), (0.8, 0.3), (0.2, 0.85))
BODY_RADIUS = 0.12
BODY_COUNT = 1 + len(BODY_CENTERS)
CLUSTER_SIDE_PX = 12
TILE_PX = 16


class SplatScene(NamedTuple):
    gaussians: Gaussians
    bodies: Tensor
    views: Views


def check_rendering(device: torch.device, workload: Workload) -> float:
    gaussians, bodies, views = generate_scene(workload, view_count=2)
    found = render(gaussians.to(device), views, bodies, BACKGROUND)
    expected = render_lattice(gaussians, bodies, views[1:], torch.tensor(BACKGROUND))
    return max(
        measure_max_error(sample_lattice(found.color[1]), expected.color),
        measure_max_error(sample_lattice(found.opacity[1]), expected.opacity),
        measure_error_without_outliers(sample_lattice(found.blended_depth[1]), expected.blended_depth),
        measure_error_without_outliers(sample_lattice(found.depth[1]), expected.depth),
        measure_error_without_outliers(sample_lattice(found.ids[1]), expected.ids),
    )


def check_gradients(device: torch.device, workload: Workload) -> float:
    """Compare with autograd, for a loss that weighs the lattice's pixels at random."""
    gaussians, bodies, view = generate_scene(workload, view_count=1)
    rendering = render(gaussians.to(device), view, bodies, BACKGROUND)
    generator = torch.Generator().manual_seed(0)
    d_images = [torch.zeros(each.shape) for each in (rendering.color, rendering.opacity, rendering.depth)]
    d_lattices = [sample_lattice(d_image[0]).normal_(generator=generator) for d_image in d_images]
    found = render_backward(rendering, *d_images).parameters

    leaves = gaussians.map(lambda tensor: tensor.clone().requires_grad_())
    images = render_lattice(leaves, bodies, view, torch.tensor(BACKGROUND))
    expected = torch.autograd.grad(images[:3], leaves.tensors(), d_lattices)
    return max(map(measure_relative_error, found.tensors(), expected))


def check_drawing(device: torch.device, workload: Workload) -> float:
    """Draw a batch of environments at half size, whole and over a backdrop. The two must be equal."""
    workload = replace(workload, width=workload.width // 2, height=workload.height // 2)
    gaussians, bodies, views = generate_scene(workload, workload.environments)
    stage = BatchRenderer(gaussians.to(device), bodies, BODY_COUNT, BACKGROUND)
    found = stage.render(views)
    over_backdrop = stage.render(views, stage.cache_static_layer(views[:1]))
    expected = render_lattice(gaussians, bodies, views[-1:], torch.tensor(BACKGROUND))
    return max(
        measure_max_error(sample_lattice(found.rgb[-1].permute(2, 0, 1)) / 255, expected.color.clamp(max=1)),
        measure_error_without_outliers(sample_lattice(found.depth[-1]), expected.depth),
        measure_error_without_outliers(sample_lattice(found.ids[-1]), expected.ids),
        measure_max_error(over_backdrop.rgb, found.rgb),
        measure_max_error(over_backdrop.depth, found.depth),
        measure_max_error(over_backdrop.ids, found.ids),
    )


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
        bodies[(np.linalg.norm(fractions - center, axis=1) < BODY_RADIUS) & (random.random(count) < 0.5)] = (
            body
        )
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
    in_camera = (
        np.column_stack([pixels, np.ones(count)]) @ np.linalg.inv(workload.intrinsics).T * depths[:, None]
    )
    rotations = np.linalg.qr(random.normal(size=(BODY_COUNT, 3, 3))).Q
    rotations *= np.linalg.det(rotations)[:, None, None]
    sigmas_m = sigmas_px * depths / workload.intrinsics[0, 0]
    columns = (
        np.einsum("nij,ni->nj", rotations[bodies], in_camera),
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
