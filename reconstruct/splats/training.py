"""Fit splats to the photos' colour and depth, in a fixed number of steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from cuda_kernels import rasterize
from cuda_kernels.adam import VisibleAdam
from cuda_kernels.backends.interface import BackendUnavailableError
from cuda_kernels.gaussians import SH_DC, Gaussians
from cuda_kernels.loss import compute_color_loss, compute_depth_gradient
from cuda_kernels.morton import compute_morton_order
from cuda_kernels.rasterize import Gradients
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Rendering
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.progress import track
from reconstruct.splats.densification import DensificationStats, densify_and_prune
from reconstruct.splats.photos import Photo, PhotoCache
from reconstruct.splats.presets import QualityPreset


@dataclass(frozen=True)
class Rasterizer:
    name: str
    render: Callable[..., Rendering]
    render_backward: Callable[..., rasterize.Gradients]


DEFAULT_RASTERIZER = Rasterizer("simbridge", rasterize.render, rasterize.render_backward)
RASTERIZER_NAMES = (DEFAULT_RASTERIZER.name, "gsplat")


def choose_rasterizer(name: str, device: torch.device) -> Rasterizer:
    if name not in RASTERIZER_NAMES:
        raise unknown_name_error("rasterizer", name, RASTERIZER_NAMES)
    if name == DEFAULT_RASTERIZER.name:
        return DEFAULT_RASTERIZER
    try:
        if device.type != "cuda":
            raise BackendUnavailableError("It needs an NVIDIA GPU, and this build is on the CPU.")
        from cuda_kernels import gsplat_rasterizer as through_gsplat

        through_gsplat.check_compiled()
    except BackendUnavailableError as error:
        raise InputError(f"Rasterizer 'gsplat' cannot be used. {error} Or leave --rasterizer out.") from error
    return Rasterizer(name, through_gsplat.render, through_gsplat.render_backward)


MAX_ELONGATION = 4.0  # The longest axis against the middle one.
MAX_THICKNESS_RATIO = 0.2  # The shortest axis against the middle one.

# Adam moves a harmonic by about its rate in a step, so none can outgrow 1 / fading. An orbit pins harmonics
# down by itself, and strong fading cost one 1.3 dB. Photos from one side do not.
SH_DECAY_TIMES_SPREAD = 0.4
SH_DECAY_RANGE = (1.0, 15.0)


def choose_sh_decay(views: Sequence[DepthView]) -> float:
    forward = np.mean([view.world_from_camera[:3, 2] for view in views], axis=0)
    spread = max(1 - np.linalg.norm(forward), 1e-6)
    return float(np.clip(SH_DECAY_TIMES_SPREAD / spread, *SH_DECAY_RANGE))


def regularize_splats(splats: Gaussians, faded: float) -> None:
    """Change `splats` in place. `faded` is the fading times the harmonics' rates since the last call."""
    scales, order = splats.log_scales.sort(dim=1)
    thin, middle, long = scales.unbind(dim=1)
    excess = (long - middle - math.log(MAX_ELONGATION)).clamp(min=0) / 2
    limited = (torch.minimum(thin, middle + math.log(MAX_THICKNESS_RATIO)), middle + excess, long - excess)
    splats.log_scales.scatter_(1, order, torch.stack(limited, dim=1))
    splats.sh_dc.clamp_(-0.5 / SH_DC, 0.5 / SH_DC)
    splats.sh_rest.mul_(math.exp(-faded))


# Shares of the whole budget.
HALF_RESOLUTION_SHARE = 0.5
DENSIFY_AT_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)

REGULARIZE_EVERY_STEPS = 20  # Steps.

# Means (in units of the typical depth), scales, rotations, opacities, colours and higher harmonics.
INITIAL_LEARNING_RATES = np.array([1.5e-4, 1e-2, 1.5e-3, 5e-2, 1e-2, 3e-3])
FINAL_LEARNING_RATES = np.array([1e-5, 2e-3, 2e-4, 1e-2, 2e-3, 1e-3])

# From 1 to 10, the depth error of a phone's scan fell from 3.3 to 1.9 mm, at a cost of 0.6 dB.
DEPTH_WEIGHT = 8.0
DEPTH_KNEE = 0.005
SSIM_SHARE = 0.2


class SplatTrainer:
    """Training that can stop part of the way, and go on with more views."""

    def __init__(
        self,
        seeds: Gaussians,
        recipe: QualityPreset,
        photo_count: int,
        typical_depth: float,
        rasterizer: Rasterizer = DEFAULT_RASTERIZER,
    ) -> None:
        self._adam = VisibleAdam(seeds[compute_morton_order(seeds.means)].with_degree(recipe.sh_degree))
        self._recipe, self._typical_depth, self._rasterizer = recipe, typical_depth, rasterizer
        self._album = PhotoCache(seeds.device)
        self._total = min(recipe.steps, recipe.max_epochs * photo_count)
        self._random = np.random.default_rng(0)
        self._usage = DensificationStats(self.splats)
        self._frozen = torch.zeros(0, dtype=torch.int64, device=seeds.device)
        self._steps = 0

    @property
    def splats(self) -> Gaussians:
        return self._adam.gaussians

    def replace_splats(self, splats: Gaussians, frozen: np.ndarray) -> None:
        """Train these, but for the mask `frozen`. Call it after the last of `DENSIFY_AT_SHARES`: rows must stay."""
        self._frozen = torch.from_numpy(np.flatnonzero(frozen)).to(splats.device)
        self._adam = VisibleAdam(splats)

    def train(self, views: Sequence[DepthView], until: float, description: str = "Training splats") -> None:
        """Go on to the share `until` of the budget."""
        total, fading = self._total, choose_sh_decay(views)
        steps = range(self._steps, round(until * total))
        regrow_at = {round(share * total) for share in DENSIFY_AT_SHARES}
        for photo in track(self._shuffled(views, steps), description, len(steps)):
            # Against a changing background, only an opaque surface matches the photo.
            gradients = compute_gradients(
                self.splats, photo, self._random.random(3).tolist(), self._rasterizer
            )
            rates = INITIAL_LEARNING_RATES * (FINAL_LEARNING_RATES / INITIAL_LEARNING_RATES) ** (
                self._steps / total
            )
            rates[0] *= self._typical_depth
            if len(self._frozen):
                gradients.weights.index_fill_(0, self._frozen, 0)  # Adam passes over what was not seen.
            self._adam.step(gradients, rates.tolist())
            if self._steps < max(regrow_at):
                self._usage.add(gradients)
            if self._steps % REGULARIZE_EVERY_STEPS == 0:
                regularize_splats(self.splats, fading * REGULARIZE_EVERY_STEPS * rates[-1])
            self._steps += 1
            # A splat can be judged only once every photo has been tried.
            if self._steps in regrow_at and self._usage.steps >= 2 * len(views):
                rounds_left = sum(step >= self._steps for step in regrow_at)
                count = len(self.splats) + (self._recipe.max_splats - len(self.splats)) // rounds_left
                self._adam.rebuild(*densify_and_prune(self.splats, self._usage, count))
                self._adam.reorder(compute_morton_order(self.splats.means))
                self._usage = DensificationStats(self.splats)

    def _shuffled(self, views: Sequence[DepthView], steps: range) -> Iterator[Photo]:
        """A photo for each step, each as often as the others."""
        for early, run in groupby(steps, lambda step: step < HALF_RESOLUTION_SHARE * self._total):
            photos = self._album.get_photos(views, 0.5 if early else 1.0)
            order: list[int] = []
            for _ in run:
                order = order or self._random.permutation(len(photos)).tolist()
                yield photos[order.pop()]


def compute_gradients(
    splats: Gaussians, photo: Photo, background: Sequence[float], rasterizer: Rasterizer
) -> Gradients:
    rendering = rasterizer.render(splats, photo.camera, background=background)
    _, d_color = compute_color_loss(rendering.color, photo.color, SSIM_SHARE)
    d_opacity, d_depth = compute_depth_gradient(rendering, photo.depth, DEPTH_WEIGHT, DEPTH_KNEE)
    return rasterizer.render_backward(rendering, d_color, d_opacity, d_depth)
