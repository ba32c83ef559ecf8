"""Inpaint the walls, floor and other background that objects hid from all of a scan's views.

In each view, planes are fitted to the background around an object's silhouette and continued behind it. Each
plane's part of the hole is quilted from that plane's own pixels.
"""

from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.scans.validation import sample_indices
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.splats.occlusion import RELATIVE_DEPTH_MARGIN, Occlusion, RenderedView
from reconstruct.splats.quilting import fill_smoothly, inpaint_image
from reconstruct.splats.textured_patch import average_blocks, choose_blocks

MAX_FILLED_VIEWS = 12
MIN_OPACITY = 0.9
MIN_HOLE_PX = 6
CONTEXT_PX = 40  # Planes and texture are taken from this far around a hole.

MAX_PLANES, PLANE_TRIALS, PLANE_POINTS = 5, 150, 1500
PLANE_TOLERANCE = 0.02  # An inlier's largest error, as a share of its depth.
MIN_PLANE_SHARE = 0.05
MAX_EXTRAPOLATION = 1.5  # A plane is not continued to more than this multiple of its inliers' depth.

MAX_DISCS_PER_HOLE = 3000
DISC_SIGMA_PX = 0.7
MAX_DISC_STRETCH = 4.0


class _Surface(NamedTuple):
    depth: np.ndarray  # (H, W): its depth if it went on, or 0 where it cannot.
    normal: np.ndarray  # (3,)
    known: np.ndarray  # (H, W) bool: the pixels that show it.


def inpaint_walls(background: Gaussians, occlusion: Occlusion) -> Gaussians:
    """Return disc splats for the holes that the `background` has within the objects' silhouettes."""
    added = background[:0]
    views = sorted(occlusion.views, key=lambda view: -np.count_nonzero(view.owners))
    for index in sample_indices(len(views), MAX_FILLED_VIEWS) if views else ():
        added = concatenate(
            [added, *_inpaint_view(concatenate([background, added]), views[index], occlusion)]
        )
    return added.mark_inferred()


def _inpaint_view(background: Gaussians, view: RenderedView, occlusion: Occlusion) -> list[Gaussians]:
    rendering = view.camera.render(background)
    opacity, depth = rendering.opacity[0].numpy(), rendering.depth[0].numpy()
    color = rendering.color[0].permute(1, 2, 0).numpy() / np.maximum(opacity, 1e-3)[..., None]
    bare = (opacity < MIN_OPACITY) & ndimage.binary_dilation(view.owners > 0)
    labels = ndimage.label(bare)[0]
    hole = ndimage.binary_dilation(bare & (np.bincount(labels.ravel())[labels] >= MIN_HOLE_PX))
    if not hole.any():
        return []
    context = (opacity >= MIN_OPACITY) & ~hole & (ndimage.distance_transform_edt(~hole) < CONTEXT_PX)
    if context.sum() < MIN_HOLE_PX:
        return []
    rays, eye = view.camera.make_rays(), view.world_from_camera[:3, 3]
    planes = _fit_planes(rays, depth, context)
    # Where no plane fits, the depth is interpolated, or else it is that of the farthest context.
    smooth = 1 / fill_smoothly(1 / np.maximum(depth, 1e-6)[..., None], context)[..., 0]
    guesses = smooth, np.maximum(smooth, np.quantile(depth[context], 0.9))
    surfaces = [*planes, *(_Surface(guess, view.world_from_camera[:3, 2], context) for guess in guesses)]

    depths = np.array([surface.depth[hole] for surface in surfaces])
    fits = (depths > (1 - RELATIVE_DEPTH_MARGIN) * view.depth[hole]) & (depths > 0)
    fits &= occlusion.count_sightings(eye + rays[hole] * depths[..., None]).passed == 0
    for first, second in permutations(range(len(planes)), 2):
        if _is_bounded_by(planes[first], planes[second]):
            fits[first] &= ~(fits[second] & (depths[second] < depths[first]))
    gaps = [ndimage.distance_transform_edt(~plane.known)[hole] for plane in planes]
    costs = np.where(fits, [*gaps, *np.full((len(guesses), hole.sum()), hole.size)], np.inf)
    choices = np.full(hole.shape, -1)
    choices[hole] = np.where(np.isfinite(costs.min(axis=0)), costs.argmin(axis=0), -1)
    parts = []
    for number in np.unique(choices[choices >= 0]).tolist():
        surface, mask = surfaces[number], choices == number
        image = _quilt_colors(color, surface.known, mask)
        points = eye + rays * surface.depth[..., None]
        for side, corners in choose_blocks(image, mask, MAX_DISCS_PER_HOLE).items():
            if len(corners):
                centers, colors = (average_blocks(values, corners, side) for values in (points, image))
                parts.append(_make_discs(view, centers, side, surface.normal, colors))
    return parts


def _fit_planes(rays: np.ndarray, depth: np.ndarray, context: np.ndarray) -> list[_Surface]:
    """Fit planes to the `context` pixels by sequential RANSAC. Each is a vector p with p @ point = 1."""
    random, remaining, planes = np.random.default_rng(0), context.copy(), list[_Surface]()
    while len(planes) < MAX_PLANES and remaining.sum() > max(MIN_PLANE_SHARE * context.sum(), 3):
        points = random.permutation(rays[remaining] * depth[remaining, None])[:PLANE_POINTS]
        trials = np.linalg.pinv(points[random.integers(len(points), size=(PLANE_TRIALS, 3))]).sum(axis=2)
        votes = np.abs(trials @ points.T - 1) < PLANE_TOLERANCE
        inliers = points[votes[votes.sum(axis=1).argmax()]]
        plane = np.linalg.lstsq(inliers, np.ones(len(inliers)))[0]
        nearness = rays @ plane
        on_plane = remaining & (np.abs(nearness * depth - 1) < PLANE_TOLERANCE)
        remaining &= ~on_plane
        known = ndimage.binary_opening(
            on_plane, iterations=2
        )  # Any plane cuts a strip out of other surfaces.
        if known.sum() < MIN_PLANE_SHARE * context.sum():
            break
        reachable = nearness * MAX_EXTRAPOLATION * depth[known].max() > 1
        planes.append(_Surface(reachable / np.maximum(nearness, 1e-9), plane / np.linalg.norm(plane), known))
    return planes


def _is_bounded_by(plane: _Surface, other: _Surface) -> bool:
    """Tell whether a plane was seen only in front of another, as a table is in front of a wall."""
    limits = (1 + PLANE_TOLERANCE) * other.depth[plane.known]
    return bool(np.mean((limits > 0) & (plane.depth[plane.known] > limits)) < MIN_PLANE_SHARE)


def _quilt_colors(color: np.ndarray, known: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Return a copy of an image with its `hole` inpainted."""
    left, top, width, height = cv2.boundingRect((known | hole).astype(np.uint8))
    crop = np.s_[top : top + height, left : left + width]
    image = color.copy()
    image[crop] = inpaint_image(color[crop], known[crop], hole[crop]).clip(0, 1)
    return image


def _make_discs(
    view: RenderedView, points: np.ndarray, side: int, normal: np.ndarray, colors: np.ndarray
) -> Gaussians:
    """Return a splat in the plane of `normal` at each point, stretched to cover `side` by `side` pixels."""
    rays = points - view.world_from_camera[:3, 3]
    depths = rays @ view.world_from_camera[:3, 2]
    normals = np.broadcast_to(normal, points.shape)
    discs = make_disc_splats(points, normals, colors, DISC_SIGMA_PX * side * depths / view.intrinsics[0, 0])
    across = np.cross(normal, rays + 1e-6 * np.arange(3))
    across /= np.linalg.norm(across, axis=1, keepdims=True)
    axes = Rotation.from_matrix(np.stack([np.cross(across, normal), across, normals], axis=2))
    facing = np.abs(rays @ normal) / np.linalg.norm(rays, axis=1)
    discs.log_scales[:, 0] -= torch.from_numpy(np.log(np.maximum(facing, 1 / MAX_DISC_STRETCH)))
    return replace(discs, wxyz=discs.wxyz.new_tensor(axes.as_quat(scalar_first=True)))
