"""Assign splats to the objects and the background, and inpaint what moving an object will reveal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from cuda_kernels.contact_shading import ContactMap
from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.tsdf import DepthView
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.scene.splat_operations import find_nearest_colors, get_splat_colors, select_splats
from reconstruct.splats.confinement import Appearance, confine_splats
from reconstruct.splats.inpainting import SupportInpainting
from reconstruct.splats.lighting import StaticShadows
from reconstruct.splats.object_surface import ObjectSurface
from reconstruct.splats.observation import observe_from_cameras
from reconstruct.splats.occlusion import ScanCamera
from reconstruct.splats.resurfacing import (
    MIN_CLEAR_VISIBILITY,
    complete_appearance,
    cover_surface,
    find_hidden_guesses,
    find_own_splats,
    has_own_colors,
)

SPLAT_REACH_VOXELS = 4.0  # Training moves splats up to this far from the fused surface.
COLUMN_REACH_VOXELS = 12.0  # Splats move this far along the line of sight if all photos are from above.
FOOT_HEIGHT_VOXELS = 1.5  # A lower splat may belong to the support, however near the object it is.
RIM_WIDTH_VOXELS = 2.0  # The support's splats this close to an object are replaced by inpainted ones.

MIN_RESIDUAL_SHADE = 0.6  # After shadow removal, the support may still be darkened by this factor.
DROPPED = -1


@dataclass(frozen=True)
class SeparatedSplats:
    splats: Gaussians
    owners: np.ndarray  # (N,): 0 for the background, and i + 1 for object i.
    frozen: np.ndarray  # (N,) bool: splats that training would discolor or disturb.
    inpainted: np.ndarray  # (N,) bool: the inpainted splats, which are also frozen.
    appearances: Sequence[Appearance] = ()  # One for each object, to which training confines it.
    contacts: Mapping[int, ContactMap] = field(default_factory=dict)  # By owner, in the scene frame.

    def select(self, mask: np.ndarray) -> "SeparatedSplats":
        """Return a copy that holds only the splats in `mask`."""
        return replace(
            self,
            splats=select_splats(self.splats, mask),
            owners=self.owners[mask],
            frozen=self.frozen[mask],
            inpainted=self.inpainted[mask],
        )

    def extend_background(self, splats: Gaussians) -> "SeparatedSplats":
        """Return a copy that holds `splats`: the current splats, followed by new ones for the background."""
        added = (0, len(splats) - len(self.owners))
        owners, frozen, inpainted = (
            np.pad(values, added) for values in (self.owners, self.frozen, self.inpainted)
        )
        return SeparatedSplats(splats, owners, frozen, inpainted, self.appearances, self.contacts)


def separate_splats(
    splats: Gaussians,
    bodies: Sequence[SurfacePoints],
    voxel: float,
    shadows: StaticShadows,
    cameras: Sequence[ScanCamera],
) -> SeparatedSplats:
    """Assign each splat to a body, remove shadows, and inpaint objects' unseen sides and the support."""
    device, means = splats.device, splats.means.cpu().numpy()
    owners, feet = _assign_by_position(means, bodies, voxel)
    splats = shadows.remove_from(splats, owners).to("cpu")
    frozen = np.zeros(len(owners), bool)
    patches = []
    for owner, body in enumerate(bodies, start=1):
        level = np.abs(means[:, 2] - body.base_height) < SPLAT_REACH_VOXELS * voxel
        body_splats = select_splats(splats, owners == owner)
        ground = select_splats(splats, (owners == body.supporting_body) & level & (feet != owner))
        patch = SupportInpainting(body, ground, voxel, SPLAT_REACH_VOXELS * voxel)

        # Geometry cannot tell where the object ends and the support begins, so color decides.
        ambiguous = np.flatnonzero((feet == owner) & (owners == body.supporting_body))
        colors = get_splat_colors(splats)[ambiguous]
        support_colors = patch.colors[KDTree(patch.places).query(means[ambiguous, :2])[1]]
        unlike_support = _measure_shaded_difference(colors, support_colors)
        object_colors = find_nearest_colors(body_splats, means[ambiguous])[0]
        unlike_object = np.abs(colors[:, None] - object_colors).sum(axis=2)
        gaps = body.footprint_distances(means[ambiguous, :2], SPLAT_REACH_VOXELS * voxel)
        replaced = gaps < RIM_WIDTH_VOXELS * voxel
        owners[ambiguous[replaced & (level[ambiguous] | (body.supporting_body == 0))]] = DROPPED
        owners[ambiguous[(np.median(unlike_object, axis=1) < unlike_support) & level[ambiguous]]] = owner
        frozen[ambiguous] = owners[ambiguous] == body.supporting_body
        if not body.supporting_body:  # Another object has guessed discs there, and a patch could overhang it.
            patches.append(patch.splats(RIM_WIDTH_VOXELS * voxel))
    kept = owners != DROPPED
    joined = concatenate([select_splats(splats, kept), *patches]).to(device)
    added = (0, len(joined) - kept.sum())
    inpainted = np.arange(len(joined)) >= kept.sum()
    assigned = SeparatedSplats(
        joined, np.pad(owners[kept], added), np.pad(frozen[kept], added) | inpainted, inpainted
    )
    return _resurface_objects(assigned, bodies, voxel, cameras)


def reassign_stray_splats(
    separated: SeparatedSplats, bodies: Sequence[SurfacePoints], voxel: float
) -> SeparatedSplats:
    """Give each object the background splats that training moved onto it, or drop them if they differ."""
    splats, owners = separated.splats.to("cpu"), separated.owners.copy()
    by_place = _assign_by_position(splats.means.numpy(), bodies, voxel)[0] * (
        (owners == 0) & ~separated.frozen
    )
    for owner, appearance in enumerate(separated.appearances, start=1):
        strays = select_splats(splats, by_place == owner)
        owners[by_place == owner] = np.where(find_own_splats(strays, appearance), owner, DROPPED)
    result = replace(separated, owners=owners).select(owners != DROPPED)
    confine_objects(result, result.splats)
    return result


def _resurface_objects(
    separated: SeparatedSplats, bodies: Sequence[SurfacePoints], voxel: float, cameras: Sequence[ScanCamera]
) -> SeparatedSplats:
    """Keep the objects' splats that the cameras support, and fill the sides that they did not see."""
    if not bodies:
        return separated
    surfaces = [ObjectSurface.from_body(body, voxel) for body in bodies]
    observations, visibilities = observe_from_cameras(separated.splats, separated.owners, surfaces, cameras)
    splats, is_background = separated.splats.to("cpu"), separated.owners == 0
    parts, frozen = [select_splats(splats, is_background)], [separated.frozen[is_background]]
    appearances, owners = [], np.where(is_background, 0, DROPPED)
    for owner, (surface, observation) in enumerate(zip(surfaces, observations, strict=True), start=1):
        rows = separated.owners == owner
        appearances.append(complete_appearance(select_splats(splats, rows), surface, observation))
        is_own = find_own_splats(select_splats(splats, rows), appearances[-1], visibilities[rows])
        owners[rows] = np.where(is_own, owner, DROPPED)
    for owner, (appearance, observation) in enumerate(zip(appearances, observations, strict=True), start=1):
        # Where objects touch, a splat that does not suit the nearer one may show the other.
        rows = (owners == DROPPED) & (separated.owners != owner) & (visibilities > MIN_CLEAR_VISIBILITY)
        rows[rows] = np.isfinite(
            bodies[owner - 1].signed_distances(splats.means.numpy()[rows], 2 * SPLAT_REACH_VOXELS * voxel)
        )
        rows[rows] = has_own_colors(select_splats(splats, rows), appearance)
        owners[rows] = np.where(find_own_splats(select_splats(splats, rows), appearance), owner, DROPPED)
        parts.append(cover_surface(select_splats(splats, owners == owner), appearance, observation.insets))
        frozen.append(find_hidden_guesses(parts[-1], appearance))
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    inpainted = np.pad(separated.inpainted[is_background], (0, len(owners) - len(parts[0])))
    joined = concatenate(parts).to(separated.splats.device)
    return SeparatedSplats(joined, owners, np.concatenate(frozen), inpainted, appearances)


def confine_objects(separated: SeparatedSplats, splats: Gaussians) -> None:
    """Move the objects in `splats`, a trained copy of `separated`, back to their surfaces and colors."""
    for owner, appearance in enumerate(separated.appearances, start=1):
        rows = torch.from_numpy(np.flatnonzero((separated.owners == owner) & ~separated.frozen)).to(
            splats.device
        )
        confined = confine_splats(splats[rows].to("cpu"), appearance).to(splats.device)
        for tensor, values in zip(splats.tensors(), confined.tensors(), strict=True):
            tensor[rows] = values


def remove_outline_depth(view: DepthView, separated: SeparatedSplats) -> DepthView:
    """Return the view without its depth near the objects' outlines, so that color alone fits them.

    A sensor's outline is wider than the photo's. Its depth would hold up a fringe in the backdrop's color.
    """
    is_object = separated.owners > 0
    if not is_object.any():
        return view
    camera = ScanCamera(view.intrinsics, view.world_from_camera, view.depth.shape)
    rendering = camera.render(select_splats(separated.splats, is_object), separated.owners[is_object])
    ids, depth = rendering.ids[0].cpu().numpy(), rendering.depth[0].cpu().numpy()
    if not ids.any():
        return view
    voxel_px = separated.appearances[0].surface.voxel * view.intrinsics[0, 0] / np.median(depth[ids > 0])
    size = 2 * round(SPLAT_REACH_VOXELS * voxel_px) + 1
    is_uniform = ndimage.maximum_filter(ids, size) == ndimage.minimum_filter(ids, size)
    return replace(view, depth=view.depth * is_uniform)


def _assign_by_position(
    means: np.ndarray, bodies: Sequence[SurfacePoints], voxel: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return, per splat, the object that it lies on and the object whose base it is near, or 0 for none."""
    owners, feet = np.zeros((2, len(means)), int)
    best, best_gaps = np.full((2, len(means)), np.inf)
    for owner, body in enumerate(bodies, start=1):
        heights = means[:, 2] - body.base_height
        distances = body.signed_distances(means, COLUMN_REACH_VOXELS * voxel)
        gaps = body.footprint_distances(means[:, :2], SPLAT_REACH_VOXELS * voxel)
        near = distances < np.where(gaps < voxel, COLUMN_REACH_VOXELS, SPLAT_REACH_VOXELS) * voxel
        is_owned = near & (distances < best) & (heights > np.maximum(distances, FOOT_HEIGHT_VOXELS * voxel))
        owners[is_owned], best[is_owned] = owner, distances[is_owned]
        lowest = -(SPLAT_REACH_VOXELS if body.base_height else COLUMN_REACH_VOXELS) * voxel
        at_foot = (gaps < best_gaps) & (heights > lowest) & (heights < SPLAT_REACH_VOXELS * voxel)
        feet[at_foot], best_gaps[at_foot] = owner, gaps[at_foot]
    return owners, feet


def _measure_shaded_difference(colors: np.ndarray, lit: np.ndarray) -> np.ndarray:
    """Return the L1 distance from each RGB color to its counterpart in `lit`, after fitting brightness."""
    shade = np.einsum("ij,ij->i", colors, lit) / (np.einsum("ij,ij->i", lit, lit) + 1e-6)
    return np.abs(colors - shade.clip(MIN_RESIDUAL_SHADE, 1.2)[:, None] * lit).sum(axis=1)
