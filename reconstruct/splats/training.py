"""Train splats on the photos' color and depth for a fixed number of steps, with regularization."""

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

MAX_ELONGATION = 4.0  # A splat's longest axis over its middle one.
MAX_THICKNESS_RATIO = 0.2  # A splat's shortest axis over its middle one.

# Adam moves a spherical harmonic by about its learning rate per step, so weight decay bounds it at 1 / decay.
# Photos from one side need strong decay. An orbit does not, and strong decay cost one 1.3 dB PSNR.
SH_DECAY_TIMES_SPREAD = 0.4
SH_DECAY_RANGE = (1.0, 15.0)

# Training starts at half resolution and densifies at these points, given as shares of all steps.
HALF_RESOLUTION_SHARE = 0.5
DENSIFY_AT_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)

REGULARIZE_EVERY_STEPS = 20
CONSTRAIN_EVERY_STEPS = 50

# The rates are for means (in typical depths), scales, rotations, opacities, colors and higher harmonics.
INITIAL_LEARNING_RATES = np.array([1.5e-4, 1e-2, 1.5e-3, 5e-2, 1e-2, 3e-3])
FINAL_LEARNING_RATES = np.array([1e-5, 2e-3, 2e-4, 1e-2, 2e-3, 1e-3])

# Raising this weight from 1 to 10 cut a phone scan's depth error from 3.3 to 1.9 mm, and cost 0.6 dB PSNR.
DEPTH_WEIGHT = 8.0
DEPTH_KNEE = 0.005
SSIM_SHARE = 0.2


@dataclass(frozen=True)
class Rasterizer:
    name: str
    render: Callable[..., Rendering]
    render_backward: Callable[..., Gradients]


DEFAULT_RASTERIZER = Rasterizer("simbridge", rasterize.render, rasterize.render_backward)
RASTERIZER_NAMES = (DEFAULT_RASTERIZER.name, "gsplat")


class SplatTrainer:
    """A training run that can pause partway, and then continue with other splats or more views."""

    def __init__(
        self,
        seeds: Gaussians,
        preset: QualityPreset,
        photo_count: int,
        typical_depth: float,
        rasterizer: Rasterizer = DEFAULT_RASTERIZER,
    ) -> None:
        self._adam = VisibleAdam(seeds[compute_morton_order(seeds.means)].with_degree(preset.sh_degree))
        self._preset, self._typical_depth, self._rasterizer = preset, typical_depth, rasterizer
        self._photos = PhotoCache(seeds.device)
        self._total = min(preset.steps, preset.max_epochs * photo_count)
        self._random = np.random.default_rng(0)
        self._stats = DensificationStats(self.splats)
        self._frozen = torch.zeros(0, dtype=torch.int64, device=seeds.device)
        self._constrain: Callable[[Gaussians], None] | None = None
        self._steps = 0

    @property
    def splats(self) -> Gaussians:
        return self._adam.gaussians

    def replace_splats(
        self, splats: Gaussians, frozen: np.ndarray, constrain: Callable[[Gaussians], None] | None = None
    ) -> None:
        """Continue training with `splats`, holding those in the mask `frozen` fixed.

        `constrain` is called regularly, and changes the splats in place.
        Call this only after the last densification, which reorders the splats.
        """
        self._frozen = torch.from_numpy(np.flatnonzero(frozen)).to(splats.device)
        self._adam, self._constrain = VisibleAdam(splats), constrain

    def train(self, views: Sequence[DepthView], until: float, description: str = "Training splats") -> None:
        """Train on `views` until the fraction `until` of the run's total steps is done."""
        total, decay = self._total, choose_sh_decay(views)
        steps = range(self._steps, round(until * total))
        densify_at = {round(share * total) for share in DENSIFY_AT_SHARES}
        for photo in track(self._shuffle_photos(views, steps), description, len(steps)):
            # Against a changing background, only an opaque surface matches the photo.
            background = self._random.random(3).tolist()
            gradients = compute_gradients(self.splats, photo, background, self._rasterizer)
            progress = self._steps / total
            rates = INITIAL_LEARNING_RATES * (FINAL_LEARNING_RATES / INITIAL_LEARNING_RATES) ** progress
            rates[0] *= self._typical_depth
            if len(self._frozen):
                gradients.weights.index_fill_(0, self._frozen, 0)  # Adam skips splats of zero weight.
            self._adam.step(gradients, rates.tolist())
            if self._steps < max(densify_at):
                self._stats.add(gradients)
            if self._steps % REGULARIZE_EVERY_STEPS == 0:
                regularize_splats(self.splats, decay * REGULARIZE_EVERY_STEPS * rates[-1])
            self._steps += 1
            if self._constrain and (self._steps % CONSTRAIN_EVERY_STEPS == 0 or self._steps == steps.stop):
                self._constrain(self.splats)
            # A splat can be judged only once every photo has been tried.
            if self._steps in densify_at and self._stats.steps >= 2 * len(views):
                rounds_left = sum(step >= self._steps for step in densify_at)
                count = len(self.splats) + (self._preset.max_splats - len(self.splats)) // rounds_left
                self._adam.rebuild(*densify_and_prune(self.splats, self._stats, count))
                self._adam.reorder(compute_morton_order(self.splats.means))
                self._stats = DensificationStats(self.splats)

    def _shuffle_photos(self, views: Sequence[DepthView], steps: range) -> Iterator[Photo]:
        """Yield a photo for each step, in shuffled epochs."""
        for early, run in groupby(steps, lambda step: step < HALF_RESOLUTION_SHARE * self._total):
            photos = self._photos.get_photos(views, 0.5 if early else 1.0)
            order: list[int] = []
            for _ in run:
                order = order or self._random.permutation(len(photos)).tolist()
                yield photos[order.pop()]


def compute_gradients(
    splats: Gaussians, photo: Photo, background: Sequence[float], rasterizer: Rasterizer
) -> Gradients:
    """Render the splats into a photo's camera, and backpropagate the color and depth losses."""
    rendering = rasterizer.render(splats, photo.camera, background=background)
    _, d_color = compute_color_loss(rendering.color, photo.color, SSIM_SHARE)
    d_opacity, d_depth = compute_depth_gradient(rendering, photo.depth, DEPTH_WEIGHT, DEPTH_KNEE)
    return rasterizer.render_backward(rendering, d_color, d_opacity, d_depth)


def choose_rasterizer(name: str, device: torch.device) -> Rasterizer:
    """Return the rasterizer that `--rasterizer` names. Raise `InputError` if it cannot run on `device`."""
    if name not in RASTERIZER_NAMES:
        raise unknown_name_error("rasterizer", name, RASTERIZER_NAMES)
    if name == DEFAULT_RASTERIZER.name:
        return DEFAULT_RASTERIZER
    try:
        if device.type != "cuda":
            raise BackendUnavailableError("It needs an NVIDIA GPU, and this build is on the CPU.")
        from cuda_kernels import gsplat_rasterizer

        gsplat_rasterizer.check_compiled()
    except BackendUnavailableError as error:
        raise InputError(f"Rasterizer 'gsplat' cannot be used. {error} Or leave --rasterizer out.") from error
    return Rasterizer(name, gsplat_rasterizer.render, gsplat_rasterizer.render_backward)


def choose_sh_decay(views: Sequence[DepthView]) -> float:
    """Return the spherical harmonics' weight decay, which is strongest if all views look the same way."""
    forward = np.mean([view.world_from_camera[:3, 2] for view in views], axis=0)
    spread = max(1 - np.linalg.norm(forward), 1e-6)
    return float(np.clip(SH_DECAY_TIMES_SPREAD / spread, *SH_DECAY_RANGE))


def regularize_splats(splats: Gaussians, decay: float) -> None:
    """Clamp the splats' shapes and colors in place, and scale their higher harmonics by exp(-decay).

    Otherwise training explains a few similar photos with needles, haze and extreme harmonics, which look
    wrong from a new viewpoint such as a wrist camera's.
    """
    scales, order = splats.log_scales.sort(dim=1)
    thin, middle, long = scales.unbind(dim=1)
    excess = (long - middle - math.log(MAX_ELONGATION)).clamp(min=0) / 2
    limited = (torch.minimum(thin, middle + math.log(MAX_THICKNESS_RATIO)), middle + excess, long - excess)
    splats.log_scales.scatter_(1, order, torch.stack(limited, dim=1))
    splats.sh_dc.clamp_(-0.5 / SH_DC, 0.5 / SH_DC)
    splats.sh_rest.mul_(math.exp(-decay))
