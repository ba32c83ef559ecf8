"""Train splats on the photos' color and depth for a fixed number of steps, with regularization."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch

from cuda_kernels import rasterize
from cuda_kernels.adam import VisibleAdam
from cuda_kernels.backends.interface import BackendUnavailableError
from cuda_kernels.gaussians import SH_DC, Gaussians
from cuda_kernels.loss import compute_depth_gradient
from cuda_kernels.morton import compute_morton_order
from cuda_kernels.rasterize import Gradients
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Rendering, Views
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.progress import track
from reconstruct.scans.views import get_view_color
from reconstruct.splats.close_ups import Focus
from reconstruct.splats.densification import DensificationStats, densify_and_prune
from reconstruct.splats.floaters import FloaterFinder
from reconstruct.splats.photo_model import PhotoModel, center_models, mask_attached_occluders
from reconstruct.splats.photos import Photo, PhotoCache, make_photo
from reconstruct.splats.presets import QualityPreset
from reconstruct.splats.view_dependence import damp_unseen_directions

MAX_ELONGATION = 4.0  # A splat's longest axis over its middle one.
MAX_THICKNESS_RATIO = 0.2  # A splat's shortest axis over its middle one.

SH_DECAY = 0.2  # Adam moves a harmonic by about its learning rate per step, so this bounds it at 1 / decay.

# Training starts at half resolution and densifies at these points, given as shares of all steps.
HALF_RESOLUTION_SHARE = 0.5
DENSIFY_AT_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)

REGULARIZE_EVERY_STEPS = 20
CONSTRAIN_EVERY_STEPS = 50
DAMP_EVERY_STEPS = 100

# From this share of the steps on, some steps are followed by an extra one on a close-up of the objects.
CLOSE_UPS_FROM_SHARE, CLOSE_UP_EVERY_STEPS = 0.25, 3
CLOSE_UP_WEIGHT = 2.0  # A surface's weight in a close-up, relative to its weight in the whole photo.

# A photo's model is fitted again after the photo has been used this many times.
FIT_AT_VISITS = frozenset([0, 1, 2, 3, 5, 7, 10, 14, 18, 23, 28, 34, 40, *range(50, 200, 15)])

# The rates are for means (in typical depths), scales, rotations, opacities, colors and higher harmonics.
INITIAL_LEARNING_RATES = np.array([3e-4, 1e-2, 1.5e-3, 5e-2, 1e-2, 3e-3])
FINAL_LEARNING_RATES = np.array([1e-5, 2e-3, 2e-4, 1e-2, 2e-3, 1e-3])

# A larger weight makes rendered depth more accurate, and costs PSNR.
DEPTH_WEIGHT = 3.0
DEPTH_KNEE = 0.005


@dataclass(frozen=True)
class Rasterizer:
    name: str
    render: Callable[..., Rendering]
    render_backward: Callable[..., Gradients]


DEFAULT_RASTERIZER = Rasterizer("simbridge", rasterize.render, rasterize.render_backward)
RASTERIZER_NAMES = (DEFAULT_RASTERIZER.name, "gsplat")


class SplatTrainer:
    """A training run that can pause partway, and then continue with other splats or more views.

    Each photo has a `PhotoModel` under its index in the views, so later calls must keep the views' order.
    """

    def __init__(
        self,
        seeds: Gaussians,
        preset: QualityPreset,
        photo_count: int,
        typical_depth: float,
        rasterizer: Rasterizer = DEFAULT_RASTERIZER,
        focus: Focus | None = None,
        floaters: FloaterFinder | None = None,
    ) -> None:
        self._adam = VisibleAdam(seeds[compute_morton_order(seeds.means)].with_degree(preset.sh_degree))
        self._preset, self._typical_depth, self._rasterizer = preset, typical_depth, rasterizer
        self._focus, self._floaters = focus, floaters
        self._photos = PhotoCache(seeds.device)
        self._models: dict[int, PhotoModel] = {}
        self._visits = Counter[int]()
        self._total = min(preset.steps, preset.max_epochs * photo_count)
        self._random = np.random.default_rng(0)
        self._stats: DensificationStats | None = DensificationStats(self.splats)
        self._frozen = torch.zeros(0, dtype=torch.int64, device=seeds.device)
        self._constrain: Callable[[Gaussians], None] | None = None
        self._steps = self._densified_at = 0

    @property
    def splats(self) -> Gaussians:
        return self._adam.gaussians

    def replace_splats(
        self, splats: Gaussians, frozen: np.ndarray, constrain: Callable[[Gaussians], None] | None = None
    ) -> None:
        """Continue training with `splats`, holding those in the mask `frozen` fixed. Densification ends.

        `constrain` is called regularly, and changes the splats in place.
        """
        self._frozen = torch.from_numpy(np.flatnonzero(frozen)).to(splats.device)
        self._adam, self._constrain, self._stats = VisibleAdam(splats), constrain, None

    def apply_pose(self, view: DepthView, index: int) -> DepthView:
        """Return the view with the pose that training has fitted to the photo at `index`, if it has."""
        model = self._models.get(index)
        return view if model is None else replace(view, world_from_camera=model.world_from_camera)

    def train(
        self,
        views: Sequence[DepthView],
        until: float,
        description: str = "Training splats",
        close_ups: Mapping[int, DepthView] | None = None,
    ) -> None:
        """Train on `views` until the fraction `until` of the run's total steps is done.

        `close_ups` comes from `Focus.crop_photos`.
        """
        steps = range(self._steps, round(until * self._total))
        indices = [index for index, view in enumerate(views) if view.color is not None]
        for index in indices:
            self._models.setdefault(index, PhotoModel(views[index].world_from_camera, self._typical_depth))
        for photos, number in track(self._shuffle_photos(views, steps), description, len(steps)):
            self._train_on_photo(photos[number], indices[number])
            is_late = self._steps >= CLOSE_UPS_FROM_SHARE * self._total
            if close_ups and is_late and self._steps % CLOSE_UP_EVERY_STEPS == 0:
                index = int(self._random.choice(list(close_ups)))
                self._train_on_close_up(close_ups[index], views[index], self._models[index])
            if self._steps % REGULARIZE_EVERY_STEPS == 0:
                regularize_splats(self.splats, SH_DECAY * REGULARIZE_EVERY_STEPS * self._compute_rates()[-1])
            self._steps += 1
            if self._steps % DAMP_EVERY_STEPS == 0 or self._steps == steps.stop:
                damp_unseen_directions(self.splats, photos, self._random)
            if self._constrain and (self._steps % CONSTRAIN_EVERY_STEPS == 0 or self._steps == steps.stop):
                self._constrain(self.splats)
            self._densify_if_due(len(photos))

    def _train_on_photo(self, photo: Photo, index: int) -> None:
        model = self._models[index]
        rendering = self._render(photo, model)
        if self._visits[index] in FIT_AT_VISITS:
            model.fit(photo, rendering)
        self._update(compute_gradients(rendering, photo, model, self._rasterizer))
        self._visits[index] += 1
        if self._visits.total() % len(self._models) == 0:
            center_models(list(self._models.values()))
            mask_attached_occluders(list(self._models.values()))

    def _train_on_close_up(self, crop: DepthView, whole: DepthView, model: PhotoModel) -> None:
        assert self._focus is not None
        photo = make_photo(self._focus.choose_window(crop, whole, self._random), self.splats.device)
        color, intrinsics = get_view_color(whole)
        area_share = photo.color.numel() / color.size * (intrinsics[0, 0] / photo.intrinsics[0, 0]) ** 2
        rendering = self._render(photo, model)
        self._update(
            compute_gradients(rendering, photo, model, self._rasterizer, CLOSE_UP_WEIGHT * area_share)
        )

    def _render(self, photo: Photo, model: PhotoModel) -> Rendering:
        size = photo.camera.width, photo.camera.height
        camera = Views.from_poses(photo.intrinsics, model.world_from_camera, *size).to(self.splats.device)
        # Against a changing background, only an opaque surface matches the photo.
        return self._rasterizer.render(self.splats, camera, background=self._random.random(3).tolist())

    def _update(self, gradients: Gradients) -> None:
        if len(self._frozen):
            gradients.weights.index_fill_(0, self._frozen, 0)  # Adam skips splats of zero weight.
        self._adam.step(gradients, self._compute_rates())
        if self._stats is not None:
            self._stats.add(gradients)

    def _compute_rates(self) -> list[float]:
        progress = self._steps / self._total
        rates = INITIAL_LEARNING_RATES * (FINAL_LEARNING_RATES / INITIAL_LEARNING_RATES) ** progress
        return [rates[0] * self._typical_depth, *rates[1:]]

    def _densify_if_due(self, photo_count: int) -> None:
        rounds = [step for share in DENSIFY_AT_SHARES if (step := round(share * self._total)) >= self._steps]
        # A splat can be judged only once every photo has been tried.
        is_due = self._steps in rounds and self._steps - self._densified_at >= 2 * photo_count
        if self._stats is None or not is_due:
            return
        means = self.splats.means.cpu().numpy()
        if self._focus:
            self._stats.scale_scores(self._focus.compute_priorities(means))
        if self._floaters:
            self._stats.reject(self._floaters.find(means))
        count = len(self.splats) + (self._preset.max_splats - len(self.splats)) // len(rounds)
        self._adam.rebuild(*densify_and_prune(self.splats, self._stats, count))
        self._adam.reorder(compute_morton_order(self.splats.means))
        self._stats, self._densified_at = DensificationStats(self.splats), self._steps

    def _shuffle_photos(self, views: Sequence[DepthView], steps: range) -> Iterator[tuple[list[Photo], int]]:
        """Yield for each step the photos at its resolution, and which to use. Epochs are shuffled."""
        for early, run in groupby(steps, lambda step: step < HALF_RESOLUTION_SHARE * self._total):
            photos = self._photos.get_photos(views, 0.5 if early else 1.0)
            order: list[int] = []
            for _ in run:
                order = order or self._random.permutation(len(photos)).tolist()
                yield photos, order.pop()


def compute_gradients(
    rendering: Rendering, photo: Photo, model: PhotoModel, rasterizer: Rasterizer, weight: float = 1.0
) -> Gradients:
    """Backpropagate `weight` times the color and depth losses of a render from the photo's camera."""
    d_color = model.compute_color_gradient(photo, rendering.color, weight)
    d_opacity, d_depth = compute_depth_gradient(rendering, photo.depth, weight * DEPTH_WEIGHT, DEPTH_KNEE)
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
