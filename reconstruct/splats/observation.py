"""Decide which parts of an object's surface were really seen, and read their colors from the splats."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.rasterize import render_backward
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.splat_operations import compute_splat_axes, get_splat_colors, make_disc_splats
from reconstruct.splats.object_surface import ObjectSurface, normalize_rows
from reconstruct.splats.occlusion import ScanCamera

MAX_VIEWS, MAX_VIEW_SIDE_PX = 32, 640
MIN_SEEN_COSINE = 0.2
MAX_SPLAT_GAP_VOXELS = 3.0  # Splats that are farther from a sample, along its normal, show something else.
MAX_OCCLUSION_VOXELS = 1.0
OUTLINE_VOXELS = 1.2  # This near an object's outline, a pixel is a blend with what lies behind.
BLEEDING_VOXELS = 5.0  # The shape may be too large by this much, and then shows what lies behind.
# A color is the backdrop's if it is this near it in RGB, apart from a shadow, and this far from the object's.
MAX_BACKDROP_DISTANCE, MIN_OBJECT_DISTANCE = 0.14, 0.07
BACKDROP_SHADE_RANGE = (0.7, 1.1)
BACKDROP_VIEWS = 4
# The foot of a wall shows the contact shadow and the support's reflection.
FOOT_VOXELS, MIN_TOP_COSINE = 1.5, 0.8
INSET_STEPS_VOXELS = np.array([0.0, 0.6, 1.2, 1.8, 2.5, 3.3])
DISC_REACH_VOXELS = 0.5  # A disc shows this far outside its plane, after it is blurred and tilted.
MAX_CONTRADICTING_SHARE = 0.2  # Poses have errors, so some views may show a true point beyond the outline.
COVERING_SPLATS = 16


class Observation(NamedTuple):
    colors: np.ndarray  # (N, 3), valid where `seen`
    seen: np.ndarray  # (N,) bool: a photo shows the sample's own color.
    insets: np.ndarray  # (N,): how far the sample must move inward to lie within the silhouettes, or inf.
    backdrops: np.ndarray  # (N, K, 3): colors that photos show beside the outline there, or NaN.


class Coverage(NamedTuple):
    """The splats at each sample, blended along its normal."""

    colors: np.ndarray  # (N, 3), without view dependence
    opacities: np.ndarray  # (N,)
    heights: np.ndarray  # (N,): the splats' mean offset along the normal.


def observe_from_cameras(
    splats: Gaussians, owners: np.ndarray, surfaces: Sequence[ObjectSurface], cameras: Sequence[ScanCamera]
) -> tuple[list[Observation], np.ndarray]:
    """Return what the cameras saw of each surface, and how visible each splat is.

    A splat's visibility is its total weight in all views, in units of one whole, frontal view of it.
    `splats` are the whole scene's, and `owners` is i + 1 for those on surface i. Renders of these splats are
    used instead of the photos, because the renders share one exposure and agree with the splats that stay.
    """
    discs = [make_disc_splats(s.points, s.normals, 0 * s.points, 0.6 * s.spacing) for s in surfaces]
    labels = np.repeat(np.arange(1, len(discs) + 1), [len(part) for part in discs])
    shapes = concatenate(discs).to(splats.device)
    tallies, shown = [_Tally(surface) for surface in surfaces], np.zeros(len(splats))
    means = splats.means.cpu().numpy()
    for camera in _choose_cameras(cameras):
        camera = camera.resize(min(MAX_VIEW_SIDE_PX, max(camera.shape)))
        intrinsics, pose = camera.intrinsics, camera.world_from_camera
        outlines, scene = camera.render(shapes, labels), camera.render(splats, owners)
        zeros = torch.zeros_like(scene.opacity)
        weights = render_backward(scene, torch.zeros_like(scene.color), zeros, zeros).weights.cpu().numpy()
        shown += weights * ((means - pose[:3, 3]) @ pose[:3, 2] / intrinsics[0, 0]) ** 2
        color = (scene.color[0] / scene.opacity[0].clamp(min=0.5)).permute(1, 2, 0).cpu().numpy().clip(0, 1)
        depth, shape_depth, ids = (x[0].cpu().numpy() for x in (scene.depth, outlines.depth, outlines.ids))
        # Where a shape is too small, the object's splats reach beyond it.
        ids = np.where(ids > 0, ids, scene.ids[0].cpu().numpy())
        for owner, tally in enumerate(tallies, start=1):
            tally.add_view(_Images(color, depth, shape_depth, ids == owner), intrinsics, pose)
    areas = 2 * np.pi * (splats.log_scales.sum(dim=1) - splats.log_scales.amin(dim=1)).exp()
    visibilities = shown / ((areas * splats.opacity_logits.sigmoid()).cpu().numpy() + 1e-20)
    return [tally.summarize() for tally in tallies], visibilities


def measure_shaded_distances(
    colors: np.ndarray, others: np.ndarray, shades: tuple[float, float]
) -> np.ndarray:
    """Return the distances from (..., 3) colors to `others`, each scaled by its best factor in `shades`."""
    factors = np.sum(colors * others, axis=-1) / (np.sum(others * others, axis=-1) + 1e-6)
    return np.linalg.norm(colors - factors.clip(*shades)[..., None] * others, axis=-1)


def measure_backdrop_distances(colors: np.ndarray, backdrops: np.ndarray) -> np.ndarray:
    """Return the distance from each of (N, 3) colors to the nearest of its (N, K, 3) backdrops, or inf."""
    distances = measure_shaded_distances(colors[:, None], backdrops, BACKDROP_SHADE_RANGE)
    return np.fmin.reduce(distances, axis=1, initial=np.inf)


def resembles_backdrop(colors: np.ndarray, object_colors: np.ndarray, backdrops: np.ndarray) -> np.ndarray:
    """Return a mask of the (N, 3) colors that are those of what lies behind an object, and not its own."""
    to_backdrop = measure_backdrop_distances(colors, backdrops)
    to_object = np.linalg.norm(colors - object_colors, axis=1)
    return (to_backdrop < MAX_BACKDROP_DISTANCE) & (
        to_object > np.maximum(1.5 * to_backdrop, MIN_OBJECT_DISTANCE)
    )


def measure_coverage(splats: Gaussians, surface: ObjectSurface) -> Coverage:
    """Blend the splats that are nearest to each sample, from the outside in along its normal."""
    if not len(splats):
        return Coverage(np.full((len(surface), 3), 0.5), *np.zeros((2, len(surface))))
    means, normals = splats.means.numpy(), surface.normals.astype(np.float32)
    nearest = KDTree(means).query(surface.points, range(1, min(COVERING_SPLATS, len(means)) + 1), eps=0.2)[1]
    offsets = means[nearest] - surface.points.astype(np.float32)[:, None]
    order = np.argsort(-np.einsum("nki,ni->nk", offsets, normals), axis=1, kind="stable")
    nearest = np.take_along_axis(nearest, order, 1)
    offsets = np.take_along_axis(offsets, order[..., None], 1)
    heights = np.einsum("nki,ni->nk", offsets, normals)
    # In a splat's own units, the power is that of the point where the normal passes nearest to its center.
    whitening = (compute_splat_axes(splats) / splats.log_scales.exp()[:, None]).numpy()[nearest]
    starts = np.einsum("nki,nkij->nkj", offsets, whitening)
    directions = normalize_rows(np.einsum("ni,nkij->nkj", normals, whitening))
    powers = np.square(np.cross(starts, directions)).sum(axis=2) / 2
    is_near = heights > -1.2 * surface.clearances[:, None]
    is_near &= heights < MAX_SPLAT_GAP_VOXELS * surface.voxel
    alphas = np.minimum(splats.opacity_logits.sigmoid().numpy()[nearest] * np.exp(-powers), 0.99) * is_near
    weights = alphas / (1 - alphas) * np.cumprod(1 - alphas, axis=1)
    shares = (weights + 1e-9) / (weights + 1e-9).sum(axis=1, keepdims=True)
    colors = np.einsum("nk,nkc->nc", shares, get_splat_colors(splats)[nearest])
    return Coverage(colors, weights.sum(axis=1), (shares * heights).sum(axis=1))


class _Images(NamedTuple):
    color: np.ndarray  # (H, W, 3), of the scene's splats
    depth: np.ndarray  # (H, W), of the scene's splats
    shape_depth: np.ndarray  # (H, W), of all objects' surfaces
    mask: np.ndarray  # (H, W) bool: where this object's surface is the nearest of those, or its splats show


def _choose_cameras(cameras: Sequence[ScanCamera]) -> list[ScanCamera]:
    """Choose cameras that are far apart, by farthest point sampling."""
    if len(cameras) <= MAX_VIEWS:
        return list(cameras)
    poses = np.array([camera.world_from_camera for camera in cameras])
    places = np.hstack([poses[:, :3, 3] / (poses[:, :3, 3].std(axis=0).max() + 1e-6), poses[:, :3, 2]])
    chosen, gaps = [], np.full(len(cameras), np.inf)
    for _ in range(MAX_VIEWS):
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return [cameras[index] for index in chosen]


class _Tally:
    """Running totals of the views' observations of one surface."""

    def __init__(self, surface: ObjectSurface) -> None:
        self._surface = surface
        self._colors, self._weights = np.zeros((len(surface), 3)), np.zeros(len(surface))
        self._near_outline = np.zeros(len(surface), int)
        self._backdrops = np.full((len(surface), BACKDROP_VIEWS, 2, 3), np.nan, np.float32)
        self._beyond_outline = np.zeros((len(INSET_STEPS_VOXELS), len(surface)))

    def add_view(self, images: _Images, intrinsics: np.ndarray, pose: np.ndarray) -> None:
        surface = self._surface
        local, normals = transform_points(invert(pose), surface.points), surface.normals @ pose[:3, :3]
        inset = local - (INSET_STEPS_VOXELS * surface.voxel)[:, None, None] * normals
        pixels = np.rint(inset / np.maximum(inset[..., 2:], 1e-6) @ intrinsics[:2].T).astype(int)
        in_image = ((pixels >= 0) & (pixels < images.mask.shape[::-1])).all(axis=(0, 2)) & (local[:, 2] > 0)
        rows = np.flatnonzero(in_image)
        rows = rows[images.mask[pixels[0, rows, 1], pixels[0, rows, 0]]]
        if not len(rows):
            return
        x, y, depths = pixels[:, rows, 0], pixels[:, rows, 1], local[rows, 2]
        regions = _classify_pixels(images, max(surface.voxel * intrinsics[0, 0] / np.median(depths), 1.0))
        # Where a part of the background hides the object, the pixel says nothing of its outline.
        is_open = (
            images.depth[y[0], x[0]] > images.shape_depth[y[0], x[0]] - MAX_SPLAT_GAP_VOXELS * surface.voxel
        )
        self._beyond_outline[:, rows] += is_open & regions.beyond[y, x]
        x, y = x[0], y[0]
        is_near = is_open & regions.band[y, x]
        slots = self._near_outline[rows[is_near]] % BACKDROP_VIEWS
        self._backdrops[rows[is_near], slots] = regions.backdrops[y[is_near], x[is_near]]
        self._near_outline[rows] += is_near

        cosines = -np.einsum("ij,ij->i", normalize_rows(local[rows]), normals[rows])
        slack = surface.voxel / np.maximum(cosines, MIN_SEEN_COSINE)
        is_seen = (cosines > MIN_SEEN_COSINE) & regions.own[y, x]
        is_seen &= depths - images.shape_depth[y, x] < MAX_OCCLUSION_VOXELS * slack
        is_seen &= np.abs(depths - images.depth[y, x]) < MAX_SPLAT_GAP_VOXELS * slack
        weights = is_seen * (cosines / depths) ** 4  # The sharpest views count most.
        self._colors[rows] += weights[:, None] * images.color[y, x]
        self._weights[rows] += weights

    def summarize(self) -> Observation:
        surface = self._surface
        heights = surface.points[:, 2] - surface.points[:, 2].min()
        at_foot = (heights < FOOT_VOXELS * surface.voxel) & (surface.normals[:, 2] < MIN_TOP_COSINE)
        is_beyond = self._beyond_outline > MAX_CONTRADICTING_SHARE * self._near_outline
        steps = np.logical_and.accumulate(is_beyond).sum(axis=0)
        insets = INSET_STEPS_VOXELS[steps.clip(max=len(is_beyond) - 1)] + DISC_REACH_VOXELS * (steps > 0)
        insets = surface.smooth(surface.voxel * insets[:, None])[:, 0]
        # Moving along the normal does not bring a top or an underside that is too wide into the silhouettes.
        insets[(steps > len(is_beyond) // 2) & (np.abs(surface.normals[:, 2]) > MIN_TOP_COSINE)] = np.inf
        colors = self._colors / np.maximum(self._weights, 1e-12)[:, None]
        seen = (self._weights > 0) & ~at_foot & (steps < 3)
        return Observation(colors, seen, insets, self._backdrops.reshape(len(surface), -1, 3))


class _Regions(NamedTuple):
    """Parts of an object's mask, each (H, W) bool, and the colors beside it."""

    band: np.ndarray  # Near the outline.
    own: np.ndarray  # Showing only the object.
    beyond: np.ndarray  # Showing what lies behind the object, because its shape is too large.
    backdrops: np.ndarray  # (H, W, 2, 3), in the band: the mean color outside, and the nearest one.


def _classify_pixels(images: _Images, voxel_px: float) -> _Regions:
    """Compare the pixels near an object's outline with the colors farther inside and outside it."""
    reach = BLEEDING_VOXELS * voxel_px
    margin = int(reach) + 1
    rows, columns = (np.flatnonzero(images.mask.any(axis=axis)) for axis in (1, 0))
    window = tuple(slice(max(ends[0] - margin, 0), ends[-1] + margin + 1) for ends in (rows, columns))
    mask, color = images.mask[window], images.color[window]
    band, own, beyond = np.zeros((3, *images.mask.shape), bool)
    backdrops = np.zeros((*band.shape, 2, 3), np.float32)
    outside = ndimage.distance_transform_edt(~mask) > OUTLINE_VOXELS * voxel_px
    if not outside.any():
        return _Regions(band, images.mask, beyond, backdrops)
    depths, nearest = ndimage.distance_transform_edt(~outside, return_indices=True)
    depths -= OUTLINE_VOXELS * voxel_px
    band[window] = is_near = mask & (depths < reach)

    def average_near(region: np.ndarray) -> np.ndarray:
        layers = np.dstack([color, np.ones_like(color[..., 0])]) * region[..., None]
        sums = ndimage.uniform_filter(layers, (4 * margin + 1, 4 * margin + 1, 1), mode="constant")[is_near]
        return sums[:, :3] / np.maximum(sums[:, 3:], 1e-6)

    backdrops[band] = np.stack([average_near(outside), color[*nearest[:, is_near]]], axis=1)
    # A thin part has no pixels beyond the band, so its middle stands for it.
    inner = mask & (depths >= np.minimum(reach, 0.7 * ndimage.maximum_filter(depths, 2 * margin + 1)))
    beyond[band] = resembles_backdrop(color[is_near], average_near(inner), backdrops[band])
    # Within the object, a part in the backdrop's color is only that.
    beyond[window] = ndimage.binary_propagation(~mask, mask=beyond[window] | ~mask) & mask
    blurred = ndimage.binary_dilation(beyond[window], iterations=max(round(OUTLINE_VOXELS * voxel_px / 2), 1))
    own[window] = mask & (depths > OUTLINE_VOXELS * voxel_px) & ~blurred
    return _Regions(band, own, beyond, backdrops)
