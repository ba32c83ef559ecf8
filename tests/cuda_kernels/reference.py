"""Each kernel again in plain PyTorch, in double precision. Gradients come from autograd."""

import math

import numpy as np
import torch
from scipy.special import sph_harm_y
from torch.nn import functional


def real_harmonics(directions, degree):
    """(N, (degree + 1)^2), as polynomials fitted to SciPy's harmonics, so that autograd can follow them."""
    samples = np.random.default_rng(0).normal(size=(200, 3))
    samples /= np.linalg.norm(samples, axis=1, keepdims=True)
    polar, azimuth = np.arccos(samples[:, 2]), np.arctan2(samples[:, 1], samples[:, 0])
    columns = []
    for n in range(degree + 1):
        powers = [(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)]

        def monomials(d, powers=powers):
            return torch.stack([d[:, 0] ** a * d[:, 1] ** b * d[:, 2] ** c for a, b, c in powers], dim=1)

        for m in range(-n, n + 1):
            value = sph_harm_y(n, abs(m), polar, azimuth) * (math.sqrt(2) if m else 1)
            wanted = value.imag if m < 0 else value.real
            factors = np.linalg.lstsq(monomials(torch.tensor(samples)).numpy(), wanted)[0]
            columns.append(monomials(directions) @ torch.tensor(factors))
    return torch.stack(columns, dim=1)


def rotation_matrices(wxyz):
    unit = functional.normalize(wxyz, dim=1)
    w, skew = unit[:, 0, None, None], torch.linalg.cross(torch.eye(3).double()[None], unit[:, None, 1:])
    return torch.eye(3) + 2 * w * skew + 2 * skew @ skew


def render(parameters, bodies, pinhole, camera_from_body, width, height, background):
    """One view: colour, opacity, blended depth, depth, ids, and each Gaussian's total weight."""
    means, log_scales, wxyz, opacity_logits, sh_dc, sh_rest = parameters
    fx, fy, cx, cy = pinhole.tolist()
    pose = camera_from_body.double()[bodies.long()]
    turn = pose[:, :, :3]
    centre = (turn @ means[:, :, None])[..., 0] + pose[:, :, 3]
    x, y, z = centre.unbind(1)
    axes = turn @ rotation_matrices(wxyz) * log_scales.exp()[:, None]
    held_x = (x / z).clamp((-0.5 - cx - 0.15 * width) / fx, (-0.5 - cx + 1.15 * width) / fx)
    held_y = (y / z).clamp((-0.5 - cy - 0.15 * height) / fy, (-0.5 - cy + 1.15 * height) / fy)
    zero = torch.zeros_like(z)
    rows = [fx / z, zero, -fx * held_x / z, zero, fy / z, -fy * held_y / z, zero, zero, zero + 1]
    projected = torch.stack(rows, dim=1).reshape(-1, 3, 3) @ axes
    covariance = projected @ projected.mT  # of (u, v, depth)
    conic = torch.linalg.inv(covariance[:, :2, :2] + 0.1 * torch.eye(2).double())
    ratio, own = (covariance[:, :2, :2].det() * conic.det()).sqrt(), opacity_logits.sigmoid()
    peak = 1 / 255 + (own - 1 / 255) * ratio * (1 + 0.6 * own**2 * (1 - ratio))

    direction = functional.normalize((turn.mT @ centre[:, :, None])[..., 0], dim=1)
    basis = real_harmonics(direction, math.isqrt(sh_rest.shape[1] + 1) - 1)
    colors = (0.5 + (basis[:, :, None] * torch.cat([sh_dc[:, None], sh_rest], dim=1)).sum(1)).clamp(min=0)

    v, u = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    pixels = torch.stack([u.flatten(), v.flatten()], dim=1)
    offset = pixels[None] - torch.stack([fx * x / z + cx, fy * y / z + cy], dim=1)[:, None]
    alpha = peak[:, None] * torch.exp(-0.5 * ((offset @ conic) * offset).sum(2))
    alpha = torch.where((alpha >= 1 / 255) & (z > 0.01)[:, None], alpha.clamp(max=0.99), 0)
    depth = z[:, None] + (offset @ conic @ covariance[:, :2, 2:])[..., 0]

    order = z.argsort(stable=True)
    alpha, depth = alpha[order], depth[order]
    after = torch.cumprod(1 - alpha, dim=0)
    before = torch.cat([torch.ones_like(after[:1]), after[:-1]])
    weight = torch.where(before > 1e-3, alpha * before, 0)
    opacity = weight.sum(0)
    color = colors[order].T @ weight + torch.tensor(background)[:, None] * (1 - opacity)
    solid, median = after[-1] <= 0.5, (after <= 0.5).int().argmax(0)
    half_depth = torch.where(solid, depth.gather(0, median[None])[0].clamp(min=0.01), 0)
    ids = torch.where(solid, bodies[order][median], 0)
    planes = [image.reshape(height, width) for image in (opacity, (weight * depth).sum(0), half_depth, ids)]
    return color.reshape(3, height, width), *planes, weight.sum(1)[order.argsort()]


def color_loss(image, target, ssim_share):
    line = torch.exp(-((torch.arange(11).double() - 5) ** 2) / (2 * 1.5**2))
    window = torch.outer(line, line)[None, None] / line.sum() ** 2

    def blur(planes):
        return functional.conv2d(planes[:, None], window, padding=5)

    x, y = blur(image), blur(target)
    variances = blur(image * image) - x * x + blur(target * target) - y * y
    covariance = blur(image * target) - x * y
    ssim = (2 * x * y + 1e-4) * (2 * covariance + 9e-4) / ((x * x + y * y + 1e-4) * (variances + 9e-4))
    return (1 - ssim_share) * (image - target).abs().mean() + ssim_share * (1 - ssim.mean())


def depth_loss(opacity, blended_depth, target, weight, knee):
    known = target > 0
    residual = blended_depth[known] / target[known] - opacity[known]
    total = functional.smooth_l1_loss(residual, torch.zeros_like(residual), beta=knee, reduction="sum")
    return weight * total / target.numel()


def adam(values, first, second, gradient, visible, rate, step):
    """Changes the first three in place."""
    first[visible] = 0.9 * first[visible] + 0.1 * gradient[visible]
    second[visible] = 0.999 * second[visible] + 0.001 * gradient[visible] ** 2
    update = first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-15)
    values[visible] -= rate * update[visible]


def _nearest(points, intrinsics, image):
    pixel = (points @ torch.tensor(intrinsics).T)[:, :2] / points[:, 2:]
    column, row = (pixel + 0.5).floor().long().unbind(1)
    height, width = image.shape[:2]
    inside = (points[:, 2] > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
    return torch.tensor(image).double()[row * inside, column * inside], inside


def fuse(positions, views, truncation):
    """(N, 6): distance, confidence, colour and its confidence, at (N, 3) positions."""
    sums = torch.zeros(len(positions), 6).double()
    for view in views:
        camera_from_world = torch.tensor(np.linalg.inv(view.world_from_camera))
        points = positions.double() @ camera_from_world[:3, :3].T + camera_from_world[:3, 3]
        depth, inside = _nearest(points, view.intrinsics, view.depth)
        distance = ((depth - points[:, 2]) / truncation).nan_to_num()
        weight = _nearest(points, view.intrinsics, view.confidence)[0] * (2 + 2 * distance).clamp(0, 1)
        weight = weight * (inside & (depth > 0))
        sums[:, :2] += torch.stack([weight * distance.clamp(max=1), weight], dim=1)
        if view.color is not None:
            color, inside = _nearest(points, view.color_intrinsics, view.color)
            weight = (weight * (inside & (distance < 1)))[:, None]
            sums[:, 2:] += torch.cat([weight * color / 255, weight], dim=1)
    sums[:, :1] /= sums[:, 1:2].clamp(min=1e-30)
    sums[:, 2:5] /= sums[:, 5:].clamp(min=1e-30)
    return sums


def surface_vertices(field):
    """Where a dense field, indexed (x, y, z), crosses zero along the grid's edges; in voxels."""
    found = []
    for axis in range(3):
        start, end = (field.narrow(axis, offset, field.shape[axis] - 1).double() for offset in (0, 1))
        crossed = (start < 0) != (end < 0)
        share = (start / (start - end))[crossed].clamp(0.01, 0.99)
        found.append(crossed.nonzero() + share[:, None] * torch.eye(3)[axis])
    return torch.cat(found)


def hidden_light(points, casters, poses, light):
    """For points of body 0. The angle by which a ray misses a hull is found by trying many distances."""

    def beyond(x):
        t = (0.5 - 0.5 * x / light.lamp_radius).clamp(0, 1)
        return t * t * (3 - 2 * t)

    total, near = torch.zeros(len(points), 2, dtype=torch.float64), 1 / torch.logspace(-4.5, 1, 2000).double()
    ways = torch.nn.functional.normalize(torch.tensor(light.to_lamp - light.inverse_lamp_distance * points))
    for own, pose in zip(casters, torch.tensor(poses), strict=True):
        for caster in own:
            normals, offsets = (
                torch.tensor(caster.planes[:, :3]) @ pose[:3, :3].T,
                torch.tensor(caster.planes[:, 3]),
            )
            gaps = (torch.tensor(points) - pose[:3, 3]) @ normals.T - offsets
            deepest, slopes = gaps.amax(1, keepdim=True), ways @ normals.T
            lifted = gaps + (1e-4 - deepest).clamp(min=0)
            miss, at = torch.stack([(lifted * u + slopes).amax(1) for u in near]).min(0)
            lamp = beyond(miss) - beyond(torch.maximum(miss + 2 * caster.inner_radius * near[at], -miss))
            heights = [caster.radius * share for share in (0.15, 0.5, 1.3)]
            sky = sum((1 - (gaps + h * normals[:, 2]).amax(1) / h).clamp(0, 1) ** 2 for h in heights) / 3
            above = torch.where(normals[:, 2] < -0.9, -gaps, 1.0).amin(1, keepdim=True)
            inset = torch.where(normals[:, 2] < -0.9, 1.0, -gaps).amin(1, keepdim=True)
            close = (1.5 - deepest / 0.006).clamp(0, 1)
            raised = torch.maximum(above / 0.004 - 0.5, inset / 0.004).clamp(0, 1)
            total += torch.stack([lamp.clamp(min=0), sky], 1) * (1 - close * raised)
    return total.clamp(max=1).numpy()
