"""Fill a hole in a level surface with copies of the surface's own splats.

Quilting an image of the surface from above tells which splats to copy where. The copies are as sharp, as
dense and as glossy as their surroundings, from any distance.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from cuda_kernels.gaussians import SH_DC, Gaussians, concatenate
from cuda_kernels.rasterize import render, render_backward
from reconstruct.scene.splat_operations import make_disc_splats, select_splats
from reconstruct.splats.quilting import Quilt, blur_known, inpaint_image
from reconstruct.splats.top_view import TopView

MIN_OPACITY = 0.8  # A pixel with less is not covered.
TREND_SIGMA_PX = 8.0  # Height and gloss are carried over from the hole's border at scales above this.
MIN_COPY_WEIGHT_PX = 0.5  # A copy that shows less than this is not worth rendering.
COLOR_FIT_STEPS = 3
GAP_DISC_PX, COARSE_DISC_PX = 2, 4
BACKING_DEPTH_PX = 6


def make_textured_patch(
    view: TopView, ground: Gaussians, image: np.ndarray, known: np.ndarray, hole: np.ndarray, is_thick: bool
) -> Gaussians:
    """Return splats for the pixels of `hole`, copied from those of `ground` that lie over `known` pixels.

    `image` shows the surface in `view`. If the surface `is_thick`, there is room for splats beneath it.
    """
    quilt = inpaint_image(image, known, hole)
    trends = _measure_trends(view, ground, quilt.texture)
    copies = _copy_splats(view, ground, trends, quilt)
    weights = _backproject(view, concatenate([ground, copies]), quilt.image, hole)[1]
    parts = [select_splats(copies, weights[len(ground) :] > MIN_COPY_WEIGHT_PX)]
    parts.append(_make_discs(view, quilt.bridged, 1, trends[..., 0], quilt.image))
    step = GAP_DISC_PX if quilt.copied.any() else COARSE_DISC_PX
    gaps = ndimage.maximum_filter(view.render(concatenate([ground, *parts])).opacity < MIN_OPACITY, step)
    parts.append(_make_discs(view, gaps & hole, step, trends[..., 0], quilt.image))
    if is_thick:  # A slanted ray can pass between the copies. Discs stop it, from too deep to blur them.
        inner = ndimage.binary_erosion(hole | known, iterations=COARSE_DISC_PX)
        heights = trends[..., 0] - BACKING_DEPTH_PX * view.spacing
        colors = blur_known(quilt.image, hole | known, COARSE_DISC_PX / 2)
        backed = inner & ndimage.binary_dilation(hole, iterations=COARSE_DISC_PX)
        parts.append(_make_discs(view, backed, COARSE_DISC_PX, heights, colors))
    return _fit_colors(view, ground, concatenate(parts), quilt.image, hole | known)


def _copy_splats(view: TopView, ground: Gaussians, trends: np.ndarray, quilt: Quilt) -> Gaussians:
    """Copy splats by the quilt's shift map, and give them the height, color and gloss of their new place."""
    rows, columns, _ = view.locate(ground.means.numpy())
    pixels = np.ravel_multi_index((rows, columns), view.shape)
    order = np.argsort(pixels, kind="stable")
    targets = np.argwhere(quilt.copied)
    wanted = np.ravel_multi_index(tuple((targets + quilt.shifts[quilt.copied]).T), view.shape)
    firsts = np.searchsorted(pixels[order], wanted)
    counts = np.searchsorted(pixels[order], wanted, "right") - firsts
    chosen = order[np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(counts.sum())]
    rank = np.argsort(chosen, kind="stable")  # Splats at one depth are drawn in the order of their rows.
    chosen = chosen[rank]
    new, old = tuple(np.repeat(targets, counts, axis=0)[rank].T), (rows[chosen], columns[chosen])

    def measure_change(field: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((field[new] - field[old]).astype(np.float32))

    copies = ground[torch.from_numpy(chosen)]
    return replace(
        copies,
        means=copies.means + measure_change(view.points + trends[..., :1] * (0, 0, 1)),
        sh_dc=copies.sh_dc + measure_change(quilt.image) / SH_DC,
        sh_rest=copies.sh_rest + measure_change(trends[..., 1:]).reshape(copies.sh_rest.shape),
    )


def _measure_trends(view: TopView, ground: Gaussians, known: np.ndarray) -> np.ndarray:
    """Return an image of the splats' mean height and higher harmonics, interpolated from `known` pixels."""
    weights = _backproject(view, ground, np.zeros((*view.shape, 3)), known)[1]
    rows, columns, _ = view.locate(ground.means.numpy())
    weights = weights * known[rows, columns]
    pixels = np.ravel_multi_index((rows, columns), view.shape)
    totals = np.bincount(pixels, weights, known.size)
    values = [ground.means[:, 2].numpy() - view.center[2], *ground.sh_rest.flatten(1).numpy().T]
    means = [np.bincount(pixels, weights * column, known.size) / (totals + 1e-9) for column in values]
    return blur_known(np.dstack(means).reshape(*view.shape, -1), totals.reshape(view.shape), TREND_SIGMA_PX)


def _make_discs(
    view: TopView, mask: np.ndarray, step: int, heights: np.ndarray, colors: np.ndarray
) -> Gaussians:
    """Return discs, `step` pixels apart, that cover a mask. `heights` and `colors` are images."""
    pixels = tuple(step * np.argwhere(mask[::step, ::step]).T)
    points = view.points[pixels] + heights[pixels][:, None] * (0, 0, 1)
    normals = np.tile((0.0, 0.0, 1.0), (len(points), 1))
    return make_disc_splats(points, normals, colors[pixels].clip(0, 1), 0.7 * step * view.spacing)


def _fit_colors(
    view: TopView, ground: Gaussians, copies: Gaussians, target: np.ndarray, mask: np.ndarray
) -> Gaussians:
    """Adjust the copies' colors so that, together with `ground`, they render as `target` within `mask`."""
    for _ in range(COLOR_FIT_STEPS):
        errors, weights = _backproject(view, concatenate([ground, copies]), target, mask)
        steps = (errors / (weights[:, None] + 0.1))[len(ground) :]
        copies = replace(copies, sh_dc=copies.sh_dc + torch.from_numpy(steps) / SH_DC)
    return copies


def _backproject(
    view: TopView, splats: Gaussians, target: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each splat's (N, 3) weighted sum of the color that its pixels lack, and its total weight."""
    rendering = render(splats.with_degree(0), view.camera)
    wanted = torch.from_numpy(target.astype(np.float32)).permute(2, 0, 1) * rendering.opacity
    zeros = torch.zeros_like(rendering.opacity)
    gradients = render_backward(rendering, (wanted - rendering.color) * torch.from_numpy(mask), zeros, zeros)
    return gradients.parameters.sh_dc.numpy() / np.float32(SH_DC), gradients.weights.numpy()
