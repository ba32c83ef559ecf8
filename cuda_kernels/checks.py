"""A quick check of each kernel, on a case whose answer is known without it. Each gives its largest error."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.adam import VisibleAdam
from cuda_kernels.gaussians import SH_DC, Gaussians, concatenate
from cuda_kernels.loss import color_loss, depth_gradient
from cuda_kernels.rasterize import Gradients, render, render_backward
from cuda_kernels.shadows import Caster, Lighting, Shadows
from cuda_kernels.stage import Stage
from cuda_kernels.tsdf import DepthView, TsdfVolume
from cuda_kernels.views import Views

TOLERANCE = 0.02
SIDE, FOCAL = 41, 100.0
INTRINSICS = np.array([[FOCAL, 0, SIDE // 2], [0, FOCAL, SIDE // 2], [0, 0, 1]])
DEPTH, RADIUS, OPACITY, COLOR = 2.0, 0.1, 0.8, (0.9, 0.5, 0.2)


def _ball(device: torch.device, x: float = 0.0, z: float = DEPTH) -> Gaussians:
    logit, levels = math.log(OPACITY / (1 - OPACITY)), [(level - 0.5) / SH_DC for level in COLOR]
    rows = ([[x, 0.0, z]], [[math.log(RADIUS)] * 3], [[1.0, 0, 0, 0]], [logit], [levels])
    return Gaussians(*(torch.tensor(row) for row in rows), torch.zeros(1, 0, 3)).to(device)  # type: ignore[call-arg]


def _views(bodies: int = 1) -> Views:
    return Views.of(INTRINSICS, np.eye(4), SIDE, SIDE, np.tile(np.eye(4), (bodies, 1, 1)))


def _picture_of_the_ball() -> Tensor:
    offsets = (torch.arange(SIDE) - SIDE // 2) / (FOCAL * RADIUS / DEPTH)
    return torch.tensor(COLOR)[:, None, None] * OPACITY * torch.exp(-(offsets**2 + offsets[:, None] ** 2) / 2)


def _noise(device: torch.device, *shape: int) -> Tensor:
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0)).to(device)


def _apart(found: Tensor, expected: Tensor | float) -> float:
    return float((found.cpu() - torch.as_tensor(expected).cpu()).abs().max())


def rendering(device: torch.device) -> float:
    drawn = render(_ball(device), _views())
    middle = drawn.depth[0, SIDE // 2, SIDE // 2]
    return _apart(drawn.color[0], _picture_of_the_ball()) + _apart(middle, DEPTH)


def gradients(device: torch.device) -> float:
    """Under weights that rise by one a pixel, the sum changes by the splat's own sum times its move."""
    drawn = render(_ball(device), _views())
    weights = torch.arange(SIDE, device=device).float().expand_as(drawn.color).contiguous()
    nothing = torch.zeros_like(drawn.opacity)
    found = render_backward(drawn, weights, nothing, nothing).parameters
    by_x, by_logit = drawn.color.sum() * FOCAL / DEPTH, (drawn.color * weights).sum() * (1 - OPACITY)
    return _apart(found.means[0, 0] / by_x, 1.0) / 2 + _apart(found.opacity_logits / by_logit, 1.0)


def colour_loss(device: torch.device) -> float:
    image, target = _noise(device, 2, 3, SIDE, SIDE)
    plain, (_, slope) = color_loss(image, target, 0.0)[0], color_loss(image, target, 1.0)
    step = 0.01 * slope.sign()
    rise = color_loss(image + step, target, 1.0)[0] - color_loss(image - step, target, 1.0)[0]
    return _apart(plain, (image - target).abs().mean()) + _apart(rise / (2 * (slope * step).sum()), 1.0)


def depth_loss(device: torch.device) -> float:
    drawn = render(_ball(device), _views())
    drawn = replace(drawn, blended_depth=_noise(device, 1, SIDE, SIDE))
    target, knee = torch.full_like(drawn.opacity, DEPTH), 0.1
    slope = ((drawn.blended_depth / target - drawn.opacity) / knee).clamp(-1, 1)
    by_opacity, by_depth = depth_gradient(drawn, target, SIDE * SIDE, knee)
    return _apart(by_opacity, -slope) + _apart(by_depth, slope / target)


def adam(device: torch.device) -> float:
    """The first step is the rate, against the gradient."""
    start, seen = _ball(device), torch.ones(1, device=device)
    optimizer = VisibleAdam(start)
    optimizer.step(Gradients(start.map(lambda tensor: torch.full_like(tensor, 3)), seen, seen), [0.5] * 6)
    return _apart(optimizer.gaussians.means, start.means - 0.5)


def drawing(device: torch.device) -> float:
    one = Stage(_ball(device), torch.zeros(1, dtype=torch.int32), 1, (0, 0, 0)).draw(_views())
    two = Stage(concatenate([_ball(device), _ball(device, 0.1, 1.5)]), torch.arange(2), 2, (0, 0, 0))
    whole, quick = (two.draw(_views(2), backdrop).rgb / 255 for backdrop in (None, two.backdrop(_views(2))))
    return _apart(one.rgb[0].permute(2, 0, 1) / 255, _picture_of_the_ball()) + _apart(quick, whole)


def shadows(device: torch.device) -> float:
    """Under a lamp that is straight above, a box darkens what is below it and nothing else."""
    box = Caster(np.zeros(3), 0.18, 0.1, np.column_stack([np.vstack([np.eye(3), -np.eye(3)]), [0.1] * 6]))
    poses = np.tile(np.eye(4), (2, 1, 1))
    poses[1, 2, 3] = 0.3
    cast = Shadows.of([[], [box]], Lighting((0, 0, 1), 0.05, [0.5] * 3, [0.5] * 3), device)
    hidden = cast.hidden(np.array([(0.0, 0, 0), (0.5, 0, 0)]), np.zeros(2, np.int32), poses)
    return float(np.abs(hidden[:, 0] - (1, 0)).max())


def fusion(device: torch.device) -> float:
    """The error is in voxels."""
    volume, depth = TsdfVolume(0.02, 0.06, device), np.full((SIDE, SIDE), 1.005, np.float32)
    volume.integrate(DepthView(depth, INTRINSICS, np.eye(4), np.ones_like(depth)))
    heights = volume.extract().vertices[:, 2]
    return float(np.abs(heights - 1.005).max() / 0.02) if len(heights) else math.inf


CHECKS: tuple[Callable[[torch.device], float], ...] = (
    rendering,
    gradients,
    colour_loss,
    depth_loss,
    adam,
    drawing,
    shadows,
    fusion,
)
