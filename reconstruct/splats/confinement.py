"""Keep an object's splats on its surface and in its colors, so that its outline is clean from any side.

The limits leave room for the errors of the shape, which are a few voxels at thin parts.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import SH_DC, Gaussians
from reconstruct.scene.splat_operations import get_splat_colors
from reconstruct.splats.object_surface import ObjectSurface, normalize_rows
from reconstruct.splats.observation import FOOT_VOXELS, MIN_TOP_COSINE, resembles_backdrop

MAX_GAP_VOXELS = 4.0  # How far from the surface a splat's center may lie.
MAX_OVERHANG_VOXELS, RIM_SIGMAS = 1.0, 2.0  # How much farther its rim may.
MAX_TILT_RAD, MAX_TILTED_GAP_VOXELS = np.radians(45), 1.5
MIN_TRAINED_HEIGHT_VOXELS = 0.7  # A lower splat would show through the guessed underside.
MAX_THICKNESS_RATIO = 0.5
SHRINK_ROUNDS, SHRINK_FACTOR = 8, 0.75

MAX_SEEN_GAP_VOXELS, RIM_STEPS = 2.5, 1
# A blend is 0 at the object's color and 1 at the backdrop's. The spread is its angle off that line.
MIN_BLEND, MAX_BLEND, BLEND_SPREAD = 0.4, 2.5, 0.3
FADE_LOGITS, RETREAT_VOXELS = 2.5, 0.6
MIN_EXCESS = 1e-4  # A color that was clamped before exceeds its limit by less, through rounding.
MAX_VIEW_DEPENDENCE = 0.25  # The RMS change in color over all directions. A glossy top needs this much.
# How far in RGB a guess may stray, and a trained splat at the foot or on its way to the backdrop's color.
MAX_TRAINED_MISMATCH, MAX_GUESSED_MISMATCH = 0.12, 0.05


@dataclass(frozen=True)
class Appearance:
    """An object's surface, with a color for every sample."""

    surface: ObjectSurface
    colors: np.ndarray  # (N, 3)
    seen: np.ndarray  # (N,) bool: the color was seen, and not guessed.
    backdrops: np.ndarray  # As in `Observation`.
    oversized: np.ndarray  # (N,) bool: the shape sticks out past the photos' silhouettes near the sample.

    @cached_property
    def _inner_rows(self) -> np.ndarray:
        return np.flatnonzero(self.surface.erode(self.seen, RIM_STEPS))

    def is_foreign(self, colors: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the splat `colors`, at the samples `rows`, that show what lies behind the object.

        The test covers the line from the object's color through that backdrop's and beyond it, because a
        translucent splat must overshoot the backdrop's color to reproduce it.
        """
        own, backdrops = self.colors[rows], self.backdrops[rows]
        changes, contrasts = (colors - own)[:, None], backdrops - own[:, None]
        blends = np.sum(changes * contrasts, axis=2) / (np.square(contrasts).sum(axis=2) + 1e-6)
        misses = np.linalg.norm(changes - blends[..., None] * contrasts, axis=2)
        is_blend = (blends > np.where(self.oversized[rows, None], 0, MIN_BLEND)) & (blends < MAX_BLEND)
        is_blend = (is_blend & (misses < BLEND_SPREAD * np.linalg.norm(changes, axis=2))).any(axis=1)
        return is_blend | resembles_backdrop(colors, own, backdrops)

    def is_on_seen_side(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the (N, 3) points just over or under the seen surface, and not at its rim."""
        surface, rows = self.surface, self._inner_rows
        if not len(rows):
            return np.zeros(len(points), bool)
        _, heights, sideways = surface.locate(
            points, rows[KDTree(surface.points[rows]).query(points, eps=0.1)[1]]
        )
        is_near = np.abs(heights) < MAX_SEEN_GAP_VOXELS * surface.voxel
        return is_near & (np.linalg.norm(sideways, axis=1) < surface.spacing)


def confine_splats(splats: Gaussians, appearance: Appearance) -> Gaussians:
    """Return CPU splats whose shapes follow an object's surface, and whose colors follow its guessed ones."""
    splats = confine_shapes(splats, appearance.surface)
    rows = appearance.surface.locate(splats.means.numpy()).rows
    colors, is_guess = get_splat_colors(splats), splats.is_inferred().numpy()
    errors = colors - appearance.colors[rows]
    is_foreign, is_low = (
        appearance.is_foreign(colors, rows),
        is_at_foot(splats.means.numpy(), appearance.surface),
    )
    is_limited = is_foreign | is_low
    is_limited[is_limited] = ~appearance.is_on_seen_side(splats.means.numpy()[is_limited])
    limits = np.select([is_guess, is_limited], [MAX_GUESSED_MISMATCH, MAX_TRAINED_MISMATCH], np.inf)
    excess = (1 - limits / (np.linalg.norm(errors, axis=1) + 1e-9)).clip(0)
    # Photos from one side say nothing of the harmonics' values on the other.
    variations = splats.sh_rest.square().sum(dim=1).amax(dim=1).sqrt().numpy() / np.sqrt(4 * np.pi)
    factors = np.minimum(np.minimum(limits / 4, MAX_VIEW_DEPENDENCE) / (variations + 1e-9), 1)
    tensor = splats.means.new_tensor
    sh_dc = splats.sh_dc - tensor(excess[:, None] * errors / SH_DC)
    # A splat that training pulls toward the backdrop's color stands in front of the backdrop. It fades,
    # except that a guessed wall moves inward, which leaves no hole.
    is_stray, normals = is_foreign & (excess > MIN_EXCESS), appearance.surface.normals[rows]
    retreats = is_stray & is_guess & (np.abs(normals[:, 2]) < MIN_TOP_COSINE)
    return replace(
        splats,
        means=splats.means - tensor(RETREAT_VOXELS * appearance.surface.voxel * retreats[:, None] * normals),
        opacity_logits=splats.opacity_logits - tensor(FADE_LOGITS * (is_stray & ~retreats)),
        sh_dc=sh_dc,
        sh_rest=splats.sh_rest * tensor(factors)[:, None, None],
    )


def is_at_foot(points: np.ndarray, surface: ObjectSurface) -> np.ndarray:
    return points[:, 2] < surface.points[:, 2].min() + FOOT_VOXELS * surface.voxel


def confine_shapes(splats: Gaussians, surface: ObjectSurface) -> Gaussians:
    """Return CPU splats that are moved, turned and shrunk to lie along a surface, and not below it."""
    if not len(splats):
        return splats
    means = splats.means.numpy().astype(float)
    min_heights = np.where(splats.is_inferred().numpy(), 0, MIN_TRAINED_HEIGHT_VOXELS * surface.voxel)
    means[:, 2] = np.maximum(means[:, 2], surface.points[:, 2].min() + min_heights)
    gaps, rows = surface.tree.query(means, eps=0.1)
    excess = (1 - MAX_GAP_VOXELS * surface.voxel / (gaps + 1e-12)).clip(0)
    means -= excess[:, None] * (means - surface.points[rows])
    gaps *= 1 - excess

    scales = splats.log_scales.exp().numpy()
    thin = scales.argmin(axis=1)
    # Away from the surface, a splat shows a part that the shape lacks, and the normal does not apply.
    normals = surface.normals[rows] * (gaps < MAX_TILTED_GAP_VOXELS * surface.voxel)[:, None]
    rotations = _limit_tilt(Rotation.from_quat(splats.wxyz.numpy(), scalar_first=True), thin, normals)
    is_thin = np.arange(3) == thin[:, None]
    axes = rotations.as_matrix().mT[~is_thin]
    widths = _shrink_to_fit(surface, means.repeat(2, axis=0), gaps.repeat(2), axes, scales[~is_thin])
    scales[~is_thin] = widths
    scales[is_thin] = np.minimum(scales[is_thin], MAX_THICKNESS_RATIO * widths.reshape(-1, 2).min(axis=1))
    tensor = splats.means.new_tensor
    wxyz = tensor(rotations.as_quat(scalar_first=True))
    return replace(splats, means=tensor(means), log_scales=torch.log(tensor(scales)), wxyz=wxyz)


def _limit_tilt(rotations: Rotation, thin: np.ndarray, normals: np.ndarray) -> Rotation:
    """Turn each splat as little as brings its axis number `thin` near its normal."""
    axes = rotations.apply(np.eye(3)[thin])
    cosines = np.einsum("ij,ij->i", axes, normals)
    excess = (np.arccos(np.abs(cosines).clip(max=1)) - MAX_TILT_RAD).clip(0)
    pivots = normalize_rows(np.cross(axes, normals))
    return Rotation.from_rotvec(pivots * np.copysign(excess, cosines)[:, None]) * rotations


def _shrink_to_fit(
    surface: ObjectSurface, centers: np.ndarray, gaps: np.ndarray, axes: np.ndarray, sigmas: np.ndarray
) -> np.ndarray:
    """Return the `sigmas` along unit `axes`, reduced until both ends lie near the surface, not below it."""
    overhang = MAX_OVERHANG_VOXELS * surface.voxel
    headroom = centers[:, 2] - surface.points[:, 2].min() + overhang
    sigmas = np.minimum(sigmas, headroom / (RIM_SIGMAS * np.abs(axes[:, 2]) + 1e-9))
    sigmas = np.minimum(sigmas, max(np.ptp(surface.points, axis=0).max() / 8, surface.spacing))
    limits = np.hypot(np.maximum(overhang, gaps + overhang), surface.spacing / 2)
    rows = np.arange(len(sigmas))
    for _ in range(SHRINK_ROUNDS):
        rows = rows[RIM_SIGMAS * sigmas[rows] > 1.5 * overhang]
        reaches = RIM_SIGMAS * sigmas[rows, None] * axes[rows]
        ends = np.stack([centers[rows] + reaches, centers[rows] - reaches])
        rows = rows[(surface.tree.query(ends, eps=0.1)[0] > limits[rows]).any(axis=0)]
        sigmas[rows] *= SHRINK_FACTOR
    return sigmas
