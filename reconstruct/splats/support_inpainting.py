"""Inpaint the level surface that objects stand on, wherever they hide or stain it."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from cuda_kernels.gaussians import SH_DC, Gaussians, concatenate
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.scene.splat_operations import select_splats
from reconstruct.splats.occlusion import Occlusion, Sightings
from reconstruct.splats.orthophoto import MIN_OPACITY, Orthophoto
from reconstruct.splats.quilting import fill_smoothly, inpaint_image
from reconstruct.splats.stains import find_stains
from reconstruct.splats.textured_patch import make_textured_patch
from reconstruct.splats.top_view import TopView

SLAB_VOXELS = 4.0  # The surface's splats lie within this distance of its plane.
OBSTACLE_VOXELS = 12.0  # Whatever is fixed and lower than this stands on the surface.
RIM_VOXELS = 2.5  # The surface is always replaced this close to an object.
MIN_TOP_NORMAL_Z = 0.8
MAX_IMAGE_SIDE_PX = 448
CONTEXT_VOXELS, CONTEXT_MARGINS = 60.0, 3.0  # Texture is taken from the larger of these distances.

# Shadows and reflected color are sought within a margin: the larger of a distance and a share of the height.
STAIN_MARGIN_VOXELS, STAIN_MARGIN_HEIGHTS = 14.0, 0.4
MAX_STAIN_MARGIN_VOXELS = 30.0
MIN_STRIP_PX = 4


def inpaint_support(
    splats: Gaussians,
    bodies: Sequence[SurfacePoints],
    occlusion: Occlusion,
    voxel: float,
    carrier: SurfacePoints | None = None,
) -> tuple[np.ndarray, Gaussians]:
    """Inpaint a level surface wherever `bodies`, which stand on it, hide or stain it.

    Args:
        splats: The splats of the background, or of the `carrier`.
        bodies: Objects with the same `supporting_body`, and about the same `base_height`.
        occlusion: The scan's views of the whole scene.
        voxel: The voxel size in meters.
        carrier: The object that the bodies stand on, if any. Only its flat top changes.

    Returns:
        An (N,) mask of the splats that are replaced, and the splats that replace them.
    """
    unchanged = np.zeros(len(splats), bool), splats[:0]
    level, means = float(np.mean([body.base_height for body in bodies])), splats.means.numpy()
    heights = (means[:, 2] - level) / voxel
    in_slab = np.abs(heights) < SLAB_VOXELS
    margins = [choose_stain_margin(body, voxel) for body in bodies]
    view = _choose_view(select_splats(splats, in_slab), bodies, level, max(margins), voxel)
    rows, columns, in_view = view.locate(means)
    in_slab &= in_view
    if carrier is None:
        low = select_splats(splats, (heights > SLAB_VOXELS) & (heights < OBSTACLE_VOXELS))
        is_free = view.render(low).opacity < 0.5
    else:
        is_free = _find_flat_top(view, carrier, voxel)
        in_slab[in_slab] = (
            carrier.normals[KDTree(carrier.points).query(means[in_slab])[1], 2] > MIN_TOP_NORMAL_Z
        )
    ground, owner = select_splats(splats, in_slab), bodies[0].supporting_body
    top = view.render(ground)

    distances = np.array([measure_foot_distances(view, body, voxel) for body in bodies])
    feet = (distances.min(axis=0) < RIM_VOXELS * voxel) & (is_free | (carrier is None))
    sightings = occlusion.count_sightings(view.points, owner)
    covered = (top.opacity > MIN_OPACITY) & ~feet & ~sightings.hidden
    extent = _find_extent(covered, feet, sightings) & (is_free | feet)
    hole = _find_hole(covered, feet, extent, sightings)
    known = covered & is_free & ~hole
    if not known.any() or not (hole & extent).any():
        return unchanged
    photo = Orthophoto(view, ground, top, known, occlusion, owner)
    nearness = (distances / np.reshape(margins, (-1, 1, 1))).min(axis=0)
    stains = find_stains(
        photo.color, known, hole, nearness, min(margins) / view.spacing, voxel / view.spacing
    )
    hole |= stains.strong
    known &= ~hole
    if not known.any():
        return unchanged

    image = inpaint_image(photo.color - stains.tints, known, hole & extent)
    sh_count = splats.sh_rest.shape[1]
    patch = make_textured_patch(photo, image, known, hole & extent, view.spacing, sh_count, carrier is None)
    cleaned = replace(splats, sh_dc=splats.sh_dc - torch.from_numpy(stains.tints[rows, columns]) / SH_DC)
    replaced = in_slab & hole[rows, columns]
    recolored = in_slab & ~replaced & np.asarray(stains.tints.any(axis=2))[rows, columns]
    return replaced | recolored, concatenate([select_splats(cleaned, recolored), patch.mark_inferred()])


def _find_flat_top(view: TopView, body: SurfacePoints, voxel: float) -> np.ndarray:
    """Return a mask of the pixels where a body has a level face in the view's plane."""
    is_level = np.abs(body.points[:, 2] - view.center[2]) < RIM_VOXELS * voxel
    top = view.rasterize(body.points[is_level & (body.normals[:, 2] > MIN_TOP_NORMAL_Z)])
    side = 2 * int(body.spacing / view.spacing) + 3
    return ndimage.minimum_filter(ndimage.maximum_filter(top, side), side + 2)


def _find_hole(covered: np.ndarray, feet: np.ndarray, extent: np.ndarray, sightings: Sightings) -> np.ndarray:
    """Return a mask of the objects' footprints, and of the adjoining surface that they hid."""
    unseen = ndimage.binary_dilation(sightings.hidden, iterations=2) | (~covered & (sightings.covered > 0))
    hole = ndimage.binary_propagation(feet, mask=feet | (unseen & extent))
    # A narrow strip between two objects is all shadow, and mostly their color.
    return hole | (extent & ~ndimage.binary_opening(~hole, iterations=MIN_STRIP_PX, border_value=1))


def choose_stain_margin(body: SurfacePoints, voxel: float) -> float:
    margin = STAIN_MARGIN_HEIGHTS * float(np.ptp(body.points[:, 2]))
    return min(max(margin, STAIN_MARGIN_VOXELS * voxel), MAX_STAIN_MARGIN_VOXELS * voxel)


def _choose_view(
    ground: Gaussians, bodies: Sequence[SurfacePoints], level: float, margin: float, voxel: float
) -> TopView:
    """Return a view of the bodies' surroundings, with pixels about as large as the splats there."""
    places = np.concatenate([body.points[:, :2] for body in bodies])
    context = max(CONTEXT_VOXELS * voxel, CONTEXT_MARGINS * margin)
    low, high = places.min(axis=0) - context, places.max(axis=0) + context
    near = ((ground.means.numpy()[:, :2] > low) & (ground.means.numpy()[:, :2] < high)).all(axis=1)
    sigmas = np.exp(np.median(ground.log_scales.numpy()[near], axis=1))
    spacing = min(float(np.quantile(sigmas, 0.25)), voxel) if len(sigmas) else voxel
    return TopView.around(low, high, level, max(spacing, (high - low).max() / MAX_IMAGE_SIDE_PX))


def measure_foot_distances(view: TopView, body: SurfacePoints, voxel: float) -> np.ndarray:
    """Return each pixel's distance in meters from the part of a body that is close above the surface."""
    is_low = body.points[:, 2] < body.base_height + max(SLAB_VOXELS * voxel, body.spacing)
    foot = view.rasterize(body.points[is_low])
    return view.spacing * ndimage.distance_transform_edt(~foot) - body.spacing / 2


def _find_extent(covered: np.ndarray, feet: np.ndarray, sightings: Sightings) -> np.ndarray:
    """Return a mask of where the surface is, which continues its edges under the objects."""
    solid = ndimage.binary_opening(covered, iterations=2)  # This removes stray splats.
    beyond = ndimage.binary_opening(~covered & ~feet & (sightings.passed > sightings.seen), iterations=2)
    hull = np.zeros(covered.shape, np.uint8)
    if solid.any():
        cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(solid.astype(np.uint8))), 1)
    share = fill_smoothly(solid[..., None], solid | beyond)[..., 0]
    return covered | ((share > 0.5) & (feet | (hull > 0)))
