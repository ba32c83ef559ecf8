"""Measure the time and peak memory of one training step on a GPU, against gsplat."""

from functools import partial
from itertools import cycle, product
from pathlib import Path

import gsplat
import torch

from benchmarks.gsplat_model import GsplatModel
from benchmarks.splat_scenes import SplatScene, compute_psnr, load_gpu_scenes
from benchmarks.timing import (
    COMPARISON_COLUMNS,
    Rows,
    choose_fastest,
    format_comparison,
    require_agreement,
    time_alternately,
)
from benchmarks.training_step import LEARNING_RATE, TrainingStep, measure_gpu_peak
from cuda_kernels import gsplat_rasterizer
from cuda_kernels.adam import ADAM_BETAS, ADAM_EPSILON
from cuda_kernels.loss import compute_color_loss, compute_depth_gradient
from cuda_kernels.rasterize import render, render_backward
from cuda_kernels.views import Rendering
from reconstruct.splats.photo_model import SSIM_SHARE
from reconstruct.splats.training import DEPTH_KNEE, DEPTH_WEIGHT


class GsplatStep:
    """A training step with gsplat, which has no losses of its own and so uses simbridge's fused ones."""

    def __init__(self, splats: SplatScene, packed: bool, selective: bool) -> None:
        self._model, self._degree = GsplatModel(splats.gaussians, splats.photos), splats.gaussians.degree
        self._numbers, self._packed, self._selective = cycle(range(len(splats.photos))), packed, selective
        groups = [{"params": [tensor], "lr": LEARNING_RATE} for tensor in self._model.parameters.values()]
        kind = gsplat.SelectiveAdam if selective else partial(torch.optim.Adam, fused=True)
        self._adam = kind(groups, eps=ADAM_EPSILON, betas=ADAM_BETAS)

    def __call__(self) -> None:
        number = next(self._numbers)
        image, opacity, metadata = self._model.draw(
            number, self._degree, packed=self._packed, render_mode="RGB+D"
        )
        photo, planes = self._model.photos[number], image.detach().permute(0, 3, 1, 2).contiguous()
        color, depth = planes[:, :3], planes[:, 3]
        drawn = Rendering(color, opacity.detach()[..., 0], depth, depth, depth)
        d_opacity, d_depth = compute_depth_gradient(drawn, photo.depth, DEPTH_WEIGHT, DEPTH_KNEE)
        d_image = torch.cat([compute_color_loss(color, photo.color, SSIM_SHARE)[1], d_depth[:, None]], dim=1)
        torch.autograd.backward([image, opacity], [d_image.permute(0, 2, 3, 1), d_opacity[..., None]])
        if not self._selective:
            self._adam.step()
        elif self._packed:
            visible = torch.zeros_like(self._model.parameters["opacities"], dtype=torch.bool)
            self._adam.step(visible.index_fill_(0, metadata["gaussian_ids"], True))
        else:
            self._adam.step((metadata["radii"][0] > 0).all(dim=1))
        self._adam.zero_grad()


def gpu_step(data: Path, out: Path) -> Rows:
    yield [
        "Gaussians",
        "Image",
        *COMPARISON_COLUMNS,
        "Our memory",
        "The peer's least",
        "The peer's fastest settings",
    ]
    for splats in load_gpu_scenes(data):
        finding = _compare_with_gsplat(splats)
        peers = {
            f"{'packed' if packed else 'unpacked'}, {'selective' if selective else 'fused'} Adam": partial(
                GsplatStep, splats, packed, selective
            )
            for packed, selective in product((False, True), repeat=2)
        }
        memory = (
            measure_gpu_peak(partial(TrainingStep, splats)),
            min(measure_gpu_peak(make) for make in peers.values()),
        )
        settings, peer = choose_fastest(peers, calls=len(splats.photos))
        ours, theirs = time_alternately(TrainingStep(splats), peer, calls=len(splats.photos))
        size = f"{splats.photos[0].camera.width} x {splats.photos[0].camera.height}"
        yield [
            str(splats),
            size,
            *format_comparison(ours, theirs, finding),
            *(f"{m / 1e6:.0f} MB" for m in memory),
            settings,
        ]


def _compare_with_gsplat(splats: SplatScene) -> str:
    """Check that color and gradients agree with those of gsplat's kernels, given the same pixel filter.

    gsplat clamps alpha at 0.999, and simbridge at 0.99.
    """
    photo = splats.photos[0]
    ours, theirs = (draw(splats.gaussians, photo.camera) for draw in (render, gsplat_rasterizer.render))
    d_color, zeros = compute_color_loss(ours.color, photo.color)[1], torch.zeros_like(ours.opacity)
    gradients = render_backward(ours, d_color, zeros, zeros).parameters.tensors()
    expected = gsplat_rasterizer.render_backward(theirs, d_color, zeros, zeros).parameters.tensors()
    error = max(float((a - b).norm() / b.norm()) for a, b in zip(gradients, expected, strict=True))
    psnr = compute_psnr(ours.color, theirs.color)
    return require_agreement(psnr > 45 and error < 0.05, f"{psnr:.0f} dB, gradients within {error:.1%}")
