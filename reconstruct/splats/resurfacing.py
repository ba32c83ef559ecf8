"""Make an object look right from every side: keep the splats that photos support, and guess the rest."""

import numpy as np

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.scene.splat_operations import get_splat_colors, make_disc_splats, select_splats
from reconstruct.splats.confinement import (
    MAX_GAP_VOXELS,
    MAX_TRAINED_MISMATCH,
    Appearance,
    confine_shapes,
    confine_splats,
    is_at_foot,
)
from reconstruct.splats.object_surface import ObjectSurface, group_by_cell, normalize_rows
from reconstruct.splats.observation import (
    MAX_BACKDROP_DISTANCE,
    Observation,
    measure_backdrop_distances,
    measure_coverage,
    measure_shaded_distances,
)
from reconstruct.splats.texture_completion import complete_texture

MIN_SEEN_OPACITY, MIN_OPAQUE = 0.8, 0.95
MIN_SEEN_SHARE, MIN_SEEN_NEIGHBORS = 0.01, 3
MIN_VISIBILITY, MIN_CLEAR_VISIBILITY = 0.1, 0.6  # In whole views of a splat.
MAX_CLOSE_GAP_VOXELS = 1.5
SHADE_RANGE = (0.8, 1.15)
RIM_STEPS = 2

GUESS_DEPTH_VOXELS, LINING_DEPTH_VOXELS = 0.3, 0.75
SIGMA_PER_SPACING, DISC_OPACITY = 0.7, 0.98
MERGED_SPACINGS = 2  # Where the surface is flat and plain, one disc covers this many samples each way.
MIN_FLAT_COSINE, MAX_PLAIN_DEVIATION = 0.97, 0.015


def complete_appearance(splats: Gaussians, surface: ObjectSurface, observation: Observation) -> Appearance:
    """Return the colors of an object's whole surface. Its `splats` stand in if no part was seen clearly."""
    colors, seen, insets, backdrops = observation
    seen = seen & (surface.adjacency @ seen >= MIN_SEEN_NEIGHBORS)  # Specks of seen surface are mistakes.
    if seen.mean() < MIN_SEEN_SHARE:  # The object is too thin or too far away to have pixels of its own.
        colors, opacities, _ = measure_coverage(splats, surface)
        seen = opacities >= min(MIN_SEEN_OPACITY, opacities.max())
    oversized = surface.dilate(insets > GUESS_DEPTH_VOXELS * surface.voxel, RIM_STEPS)
    return Appearance(surface, complete_texture(surface, colors, seen), seen, backdrops, oversized)


def resurface_object(
    splats: Gaussians,
    surface: ObjectSurface,
    observation: Observation,
    visibilities: np.ndarray | float = np.inf,
) -> Gaussians:
    """Make an object opaque, clean its outline, and fill its unseen sides.

    Args:
        splats: The object's splats, on the CPU. Those marked as inferred are dropped.
        surface: The object's closed surface, in the same frame.
        observation: What was seen of that surface.
        visibilities: How much the cameras saw of each splat, as from `observe_from_cameras`.
    """
    appearance = complete_appearance(splats, surface, observation)
    own = select_splats(splats, find_own_splats(splats, appearance, visibilities))
    return cover_surface(own, appearance, observation.insets)


def cover_surface(splats: Gaussians, appearance: Appearance, insets: np.ndarray) -> Gaussians:
    """Return an object's own splats, discs under the gaps between them, and discs on its unseen surface.

    The discs on the unseen surface are marked as inferred. Each disc lies at least `insets` under its sample.
    """
    surface, seen, kept = appearance.surface, appearance.seen, confine_splats(splats, appearance)
    coverage = measure_coverage(kept, surface)
    beneath = (LINING_DEPTH_VOXELS * surface.voxel - coverage.heights) * coverage.opacities
    depths = np.maximum(np.minimum(beneath, surface.clearances), insets)
    gaps = seen & (coverage.opacities < MIN_OPAQUE)
    lining = _make_discs(surface, gaps, seen, appearance.colors, depths)
    guess = _make_guessed_discs(surface, ~seen, appearance.colors, depths)
    return concatenate([kept, lining, guess])


def has_own_colors(splats: Gaussians, appearance: Appearance) -> np.ndarray:
    """Return a mask of the splats whose colors are those of the nearest surface, apart from their shade."""
    expected = appearance.colors[appearance.surface.locate(splats.means.numpy()).rows]
    return measure_shaded_distances(get_splat_colors(splats), expected, SHADE_RANGE) < MAX_TRAINED_MISMATCH


def find_own_splats(
    splats: Gaussians, appearance: Appearance, visibilities: np.ndarray | float = np.inf
) -> np.ndarray:
    """Return a mask of the splats that show the object, and not its shadow, its backdrop or nothing."""
    surface, means, colors = appearance.surface, splats.means.numpy(), get_splat_colors(splats)
    gaps, rows = surface.tree.query(means, eps=0.1)
    gaps, backdrops = gaps / surface.voxel, appearance.backdrops[rows]
    agrees = has_own_colors(splats, appearance)
    is_close, is_low = gaps < MAX_CLOSE_GAP_VOXELS, is_at_foot(means, surface)
    is_plausible = appearance.is_on_seen_side(means) | (agrees & is_close)
    # A label on a side that was only glimpsed, or a part that the shape lacks, needs better evidence.
    is_distinct = (agrees | ~appearance.is_foreign(colors, rows)) & (gaps < 1.5 * MAX_GAP_VOXELS)
    is_distinct &= is_close | (measure_backdrop_distances(colors, backdrops) > MAX_BACKDROP_DISTANCE / 2)
    is_distinct &= ~is_low | (agrees & (means[:, 2] > surface.points[:, 2].min() + surface.voxel / 2))
    is_distinct &= visibilities > MIN_CLEAR_VISIBILITY
    return (is_distinct | (is_plausible & (visibilities > MIN_VISIBILITY))) & ~splats.is_inferred().numpy()


def find_hidden_guesses(splats: Gaussians, appearance: Appearance) -> np.ndarray:
    """Return a mask of the guessed discs that no photo constrains, which training would only disturb.

    The others adjoin the seen surface or stick out past a silhouette, so training may move or fade them.
    """
    surface = appearance.surface
    is_constrained = surface.dilate(appearance.seen, RIM_STEPS) | appearance.oversized
    return splats.is_inferred().numpy() & ~is_constrained[surface.locate(splats.means.numpy()).rows]


def observe_stored_splats(splats: Gaussians, surface: ObjectSurface) -> Observation:
    """Return what was seen of an object that has been resurfaced before, which needs no cameras."""
    real, guessed = (
        measure_coverage(splats[splats.is_inferred() == flag], surface) for flag in (False, True)
    )
    seen = (real.opacities > MIN_SEEN_OPACITY) & (guessed.opacities < MIN_SEEN_OPACITY)
    insets = (-guessed.heights * guessed.opacities).clip(0) * ~seen
    return Observation(real.colors, seen, insets, np.zeros((len(surface), 0, 3)))


def close_object(splats: Gaussians, surface: ObjectSurface) -> Gaussians:
    """Return splats that were cut from a larger object, trimmed to `surface`, with new faces filled."""
    splats = confine_shapes(splats, surface)
    colors, opacities, _ = measure_coverage(splats, surface)
    covered = opacities > MIN_SEEN_OPACITY
    if covered.any():
        colors = complete_texture(surface, colors, covered)
    return concatenate([splats, _make_guessed_discs(surface, ~covered, colors, np.zeros(len(surface)))])


def _make_guessed_discs(
    surface: ObjectSurface, mask: np.ndarray, colors: np.ndarray, depths: np.ndarray
) -> Gaussians:
    is_plain = np.abs(colors - surface.smooth(colors)).max(axis=1) < MAX_PLAIN_DEVIATION
    return _make_discs(surface, mask, mask & is_plain, colors, depths).mark_inferred()


def _make_discs(
    surface: ObjectSurface, mask: np.ndarray, may_merge: np.ndarray, colors: np.ndarray, depths: np.ndarray
) -> Gaussians:
    """Return opaque discs at `depths` under the samples in `mask`. Flat cells within `may_merge` get one."""
    depths = np.maximum(depths, GUESS_DEPTH_VOXELS * surface.voxel)
    mask = mask & np.isfinite(depths)
    depths = np.where(mask, depths, 0)
    deep = np.flatnonzero(depths > surface.clearances)
    below = surface.points[deep] - depths[deep, None] * surface.normals[deep]
    emerged = deep[surface.locate(below).heights > -GUESS_DEPTH_VOXELS * surface.voxel]
    depths[emerged] = surface.clearances[emerged]  # These would come out on the other side of a thin wall.
    centers, normals = surface.points - depths[:, None] * surface.normals, surface.normals
    cells, means = group_by_cell(surface.points, normals, MERGED_SPACINGS * surface.spacing)
    # A large disc near an edge would stick out past it.
    is_flat = surface.erode(np.linalg.norm(surface.smooth(normals), axis=1) > MIN_FLAT_COSINE)
    is_merged = (means @ ~(is_flat & may_merge) == 0) & (means @ mask > 0)
    single, means = mask & ~is_merged[cells], means[np.flatnonzero(is_merged)]
    points, directions, tints = (np.vstack([x[single], means @ x]) for x in (centers, normals, colors))
    spacings = surface.spacing * np.repeat([1, MERGED_SPACINGS], [single.sum(), is_merged.sum()])
    sigmas = SIGMA_PER_SPACING * spacings
    return make_disc_splats(points, normalize_rows(directions), tints, sigmas, DISC_OPACITY)
