"""Measure the shadows and reflected color around objects that neither the splats nor the light explain.

Inpainting removes them from the support. Each object gets them back as a gain map, which moves with it.
"""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import torch
from scipy import ndimage

from cuda_kernels.contact_shading import FULL_CONTACT_M, UNIT_GAIN, ContactMap, ContactShading
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import CameraImages, Rendering, Views
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import invert, make_pose, transform_points
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import get_view_color
from reconstruct.splats.background_inpainting import group_by_surface
from reconstruct.splats.lighting import scale_splat_colors
from reconstruct.splats.separation import SeparatedSplats
from reconstruct.splats.support_inpainting import choose_stain_margin, measure_foot_distances
from reconstruct.splats.top_view import TopView

MAX_PHOTOS, MAX_MAP_SIDE_PX = 16, 400
FULL_MARGINS, REACH_MARGINS = 0.8, 1.3  # A map fades out between these distances, in stain margins.
NEAR_SIGMA_PX, FAR_SIGMA_PX = 0.8, 4.0  # Shading is sharp only beside the object. Other detail is texture.
BLACK_LEVEL = 0.02  # This is added to both colors of a ratio, which is otherwise noise on a dark surface.
MIN_LOG_GAIN = 0.01  # Less is noise.
PRIOR_WEIGHT = 0.02  # The weight of a gain of 1, relative to that of a pixel that every photo shows.
MIN_GAIN = 0.15


def estimate_contacts(
    separated: SeparatedSplats, bodies: Sequence[SurfacePoints], views: Sequence[DepthView], voxel: float
) -> dict[int, ContactMap]:
    """Return the objects' maps in the scene frame, by owner. `views` must be free of modeled shadows."""
    photos = [view for view in views if view.color is not None]
    if not bodies or not photos:
        return {}
    groups = group_by_surface(bodies, voxel)
    planes = [_choose_plane(group, voxel) for group in groups]
    samples: list[list[np.ndarray]] = [[] for _ in groups]
    for view in (photos[index] for index in sample_indices(len(photos), MAX_PHOTOS)):
        rendering = _render(separated, view)[0]
        for group, plane, ratios in zip(groups, planes, samples, strict=True):
            ratios.append(_warp_log_ratios(view, rendering, plane, group[0].supporting_body))
    owners = {id(body): owner for owner, body in enumerate(bodies, start=1)}
    contacts = {}
    for group, plane, ratios in zip(groups, planes, samples, strict=True):
        distances = np.array([measure_foot_distances(plane, body, voxel) for body in group]).clip(0)
        nearness = distances / np.reshape([choose_stain_margin(body, voxel) for body in group], (-1, 1, 1))
        log_gains = _combine_photos(np.array(ratios), nearness.min(axis=0))
        windows = ((REACH_MARGINS - nearness) / (REACH_MARGINS - FULL_MARGINS)).clip(0, 1)
        # The shares are exponents that sum to 1, so the product of the neighbors' maps is the measured gain.
        shares = windows / (distances + voxel) ** 3
        shares *= windows.max(axis=0) / np.maximum(shares.sum(axis=0), 1e-12)
        for body, share in zip(group, shares, strict=True):
            if (contact := _crop_map(np.exp(share[..., None] * log_gains), plane)) is not None:
                contacts[owners[id(body)]] = contact
    return contacts


def render_contact_gains(separated: SeparatedSplats, view: DepthView) -> np.ndarray:
    """Return the (H, W, 3) factors by which the objects' maps multiply the colors of a view's photo."""
    shape, device = get_view_color(view)[0].shape, separated.splats.device
    if not separated.contacts:
        return np.ones(shape, np.float32)
    rendering, cameras = _render(separated, view)
    gray = torch.full((1, *shape), UNIT_GAIN, dtype=torch.uint8, device=device)
    shading = ContactShading(separated.contacts, [True] * cameras.body_count, device)
    shading.cast_on(CameraImages(gray, rendering.depth, rendering.ids), cameras)
    return np.maximum(gray[0].cpu().numpy() / np.float32(UNIT_GAIN), np.float32(MIN_GAIN))


def bake_contacts(
    splats: Gaussians, owners: np.ndarray, contacts: Mapping[int, ContactMap], scene_from_body: np.ndarray
) -> Gaussians:
    """Multiply the background's splats by the maps of bodies that stay at these poses."""
    if not contacts:
        return splats
    means, gains = splats.means.cpu().numpy(), np.ones((len(splats), 3))
    for body, contact in contacts.items():
        local = transform_points(invert(scene_from_body[body] @ contact.body_from_map), means)
        plane = TopView(np.zeros(3), contact.spacing, (contact.gains.shape[0], contact.gains.shape[1]))
        rows, columns, shaded = plane.locate(local)
        shaded &= (owners == 0) & (np.abs(local[:, 2]) < FULL_CONTACT_M)
        gains[shaded] *= contact.gains[rows[shaded], columns[shaded]] / UNIT_GAIN
    return scale_splat_colors(splats, gains)


def _render(separated: SeparatedSplats, view: DepthView) -> tuple[Rendering, Views]:
    color, intrinsics = get_view_color(view)
    unmoved = np.tile(np.eye(4), (max([separated.owners.max(), *separated.contacts]) + 1, 1, 1))
    cameras = Views.from_poses(intrinsics, view.world_from_camera, color.shape[1], color.shape[0], unmoved)
    return render(separated.splats, cameras, torch.from_numpy(separated.owners)), cameras


def _choose_plane(bodies: Sequence[SurfacePoints], voxel: float) -> TopView:
    places = np.concatenate([body.points[:, :2] for body in bodies])
    reach = REACH_MARGINS * max(choose_stain_margin(body, voxel) for body in bodies)
    low, high = places.min(axis=0) - reach, places.max(axis=0) + reach
    level = float(np.mean([body.base_height for body in bodies]))
    return TopView.around(low, high, level, max(voxel / 2, float((high - low).max()) / MAX_MAP_SIDE_PX))


def _warp_log_ratios(view: DepthView, rendering: Rendering, plane: TopView, owner: int) -> np.ndarray:
    """Return the log of photo over render at the plane's pixels, or NaN where `owner` is not seen there."""
    photo, intrinsics = get_view_color(view)
    rendered = rendering.color[0].permute(1, 2, 0).cpu().numpy().clip(0, 1)
    ratios = np.log((photo / np.float32(255) + BLACK_LEVEL) / (rendered + BLACK_LEVEL))
    is_opaque = rendering.opacity[0].cpu().numpy() > 0.9
    if is_opaque.any():
        ratios -= np.median(ratios[is_opaque][::7], axis=0)  # This removes the photo's exposure.
    shown = ndimage.binary_erosion(is_opaque & (rendering.ids[0].cpu().numpy() == owner))
    local = transform_points(invert(view.world_from_camera), plane.points) @ intrinsics.T
    z = np.maximum(local[..., 2], 1e-6)
    x, y = ((local[..., axis] / z).astype(np.float32) for axis in range(2))
    depth = cv2.remap(rendering.depth[0].cpu().numpy() * shown, x, y, cv2.INTER_NEAREST)
    heights = (view.world_from_camera[2, 3] - plane.center[2]) * (1 - depth / z)
    seen = (depth > 0) & (np.abs(heights) < FULL_CONTACT_M)
    return np.where(seen[..., None], cv2.remap(ratios, x, y, cv2.INTER_LINEAR), np.nan)


def _combine_photos(ratios: np.ndarray, nearness: np.ndarray) -> np.ndarray:
    """Return the smoothed median of (V, H, W, 3) log ratios, which ignores gloss and passing occluders."""
    counts = np.isfinite(ratios[..., :1]).sum(axis=0)
    middle = np.take_along_axis(np.sort(ratios, axis=0), np.array([(counts - 1) // 2, counts // 2]), axis=0)
    median, weights = np.nan_to_num(middle.mean(axis=0)), counts / max(counts.max(), 1)

    def smooth(sigma: float) -> np.ndarray:
        sums, total = (ndimage.gaussian_filter(x, (sigma, sigma, 0)) for x in (weights * median, weights))
        return np.asarray(sums / (total + PRIOR_WEIGHT))

    far = (2 * nearness[..., None]).clip(0, 1)
    log_gains = (1 - far) * smooth(NEAR_SIGMA_PX) + far * smooth(FAR_SIGMA_PX)
    return np.asarray(log_gains - far * log_gains.clip(-MIN_LOG_GAIN, MIN_LOG_GAIN))


def _crop_map(gains: np.ndarray, plane: TopView) -> ContactMap | None:
    """Return the part of a plane's gains that changes anything, with a border that does not."""
    levels = np.rint(UNIT_GAIN * gains.clip(MIN_GAIN)).clip(0, 255).astype(np.uint8)
    rows, columns = np.nonzero(ndimage.binary_dilation((levels != UNIT_GAIN).any(axis=2)))
    if not len(rows):
        return None
    window = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    center = plane.points[window].mean(axis=(0, 1))
    return ContactMap(levels[window].copy(), plane.spacing, make_pose(None, center))
