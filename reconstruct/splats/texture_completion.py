"""Continue the colors of an object's seen surface over the rest of it.

Where the shape is symmetric, the seen texture is copied. Elsewhere the locally dominant color is continued
along the surface, and gets the grain of seen patches of that color. The seams are blended as in Poisson
image editing.
"""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.sparse import diags_array
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

from reconstruct.splats.object_surface import ObjectSurface, group_by_cell, normalize_rows
from reconstruct.splats.surface_symmetry import find_symmetries, match_samples

PALETTE_SIZE = 6
COLOR_MODE_WIDTH = 0.2  # Palette colors this close in RGB support each other.
MODE_SHARPNESS = 6
VOTE_WEIGHT = 0.06  # A lower weight lets a wider band of the seen surface vote on the color beyond it.
PRIOR_WEIGHT = 1e-5  # The pull toward the whole palette, which decides for parts with no seen neighbor.

RIM_STEPS = 2  # Samples this near the seen surface only continue it.
MIN_COPY_SHARE = 0.01
COPY_MISMATCH = 0.1  # A copy is worth e times less for each such color difference from what is known.
REFLECTION_WORTH = 0.7  # A reflection reverses any print.

PATCH_SPACINGS, PATCH_CHOICES = 7, 12
MAX_GRAIN_MEDIANS, MAX_GRAIN = 2.5, 0.06  # Stronger detail is print or an edge, and should not be repeated.
SEAM_STEPS, SEAM_DECAY = 12, 0.9


def complete_texture(surface: ObjectSurface, colors: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return (N, 3) colors for all samples, given the `colors` of those in the non-empty mask `seen`."""
    if seen.all():
        return colors
    guess, known = _copy_by_symmetry(surface, colors, seen)
    base = _continue_dominant_colors(surface, guess, known)
    guess = np.where(known[:, None], guess, base + _copy_grain(surface, guess - base, base, known))
    return _blend_seams(surface, guess, known).clip(0, 1)


def _copy_by_symmetry(
    surface: ObjectSurface, colors: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Copy seen colors along symmetries, the best first. Return the colors, and a mask of the known ones."""
    copies = []
    for transform in find_symmetries(surface):
        sources, is_match = match_samples(surface, transform, surface.points, surface.normals)
        worth = 1.0 if np.linalg.det(transform) > 0 else REFLECTION_WORTH
        copies.append((colors[sources], surface.erode(is_match & seen[sources]), worth))
    colors, known = colors.copy(), seen.copy()
    while copies:
        wanted = ~surface.dilate(known, RIM_STEPS)
        gains = []
        for copied, is_valid, worth in copies:
            differences = np.abs(copied - colors)[is_valid & known].mean(axis=1)
            mismatch = differences.mean() if len(differences) else COPY_MISMATCH
            area = np.mean(is_valid & wanted)
            gains.append(worth * area * np.exp(-mismatch / COPY_MISMATCH) if area > MIN_COPY_SHARE else 0)
        if not max(gains):
            break
        copied, is_valid, _ = copies.pop(int(np.argmax(gains)))
        rows = is_valid & wanted
        # The two sides were lit differently. A copy that covers the rim takes on the known brightness there.
        rim = is_valid & known & surface.dilate(rows, RIM_STEPS + 3)
        gain = (
            np.median((colors[rim].sum(axis=1) + 0.1) / (copied[rim].sum(axis=1) + 0.1)) if rim.any() else 1
        )
        colors[rows] = np.clip(gain, 0.75, 1.33) * copied[rows]
        known |= rows
    return colors, known


def _continue_dominant_colors(surface: ObjectSurface, colors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return the locally dominant color at every sample, by diffusing a histogram and taking its mode."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A plain object leaves clusters empty.
        palette, labels = kmeans2(colors[known], min(PALETTE_SIZE, known.sum()), minit="points", rng=0)
    votes: np.ndarray = np.zeros((len(surface), len(palette), 4))
    votes[np.flatnonzero(known), labels] = np.column_stack([colors[known], np.ones(len(labels))])
    votes = votes.reshape(len(surface), -1)
    diagonal = surface.adjacency.sum(axis=1) + VOTE_WEIGHT * known + PRIOR_WEIGHT
    system = (diags_array(diagonal) - surface.adjacency).tocsc()
    solver = splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    sums = solver.solve(VOTE_WEIGHT * votes + PRIOR_WEIGHT * votes[known].mean(axis=0))
    sums = sums.reshape(len(surface), -1, 4)
    distances = np.linalg.norm(palette[:, None] - palette, axis=2)
    support = sums[..., 3] @ np.exp(-((distances / COLOR_MODE_WIDTH) ** 2))
    mixed = np.einsum("nk,nkc->nc", (support / support.max(axis=1, keepdims=True)) ** MODE_SHARPNESS, sums)
    return mixed[:, :3] / mixed[:, 3:]


def _copy_grain(
    surface: ObjectSurface, detail: np.ndarray, base: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """Tile the surface with the fine `detail` of known patches whose `base` color is alike."""
    sources = np.flatnonzero(surface.erode(known, PATCH_SPACINGS // 2))
    if len(sources) < PATCH_CHOICES:
        return np.zeros_like(detail)
    random = np.random.default_rng(0)
    sources = random.permutation(sources)[: max(len(sources) // PATCH_SPACINGS, PATCH_CHOICES)]
    cells, means = group_by_cell(surface.points, surface.normals, PATCH_SPACINGS * surface.spacing)
    unlike, choices = KDTree(base[sources]).query(means @ base, PATCH_CHOICES)
    origins = sources[choices[np.arange(len(choices)), random.integers(PATCH_CHOICES, size=len(choices))]]
    offsets = surface.points - (means @ surface.points)[cells]
    local = np.einsum("nij,nj->ni", _make_tangents(means @ surface.normals)[cells], offsets)
    moved = np.einsum("nij,ni->nj", _make_tangents(surface.normals[origins])[cells], local)
    rows = surface.tree.query(surface.points[origins[cells]] + moved, eps=0.2)[1]

    detail = detail * known[:, None]
    broad = np.column_stack([detail, known])
    for _ in range(PATCH_SPACINGS // 2):  # Shading that is broader than a patch would show the tiles.
        broad = surface.smooth(broad)
    detail = (detail - broad[:, :3] / np.maximum(broad[:, 3:], 1e-6)) * known[:, None]
    strengths = np.linalg.norm(detail, axis=1) + 1e-9
    limits = MAX_GRAIN_MEDIANS * np.median(strengths[sources[choices]], axis=1)
    limits = np.minimum(limits, min(MAX_GRAIN_MEDIANS * np.median(strengths[known]), MAX_GRAIN))
    limits *= np.exp(-unlike.mean(axis=1) / COLOR_MODE_WIDTH)
    return detail[rows] * np.minimum(limits[cells] / strengths[rows], 1)[:, None]


def _make_tangents(normals: np.ndarray) -> np.ndarray:
    """Return (N, 2, 3) tangents, of which the first is level, so that copied grain keeps its direction."""
    normals = normalize_rows(normals)
    first = normalize_rows(np.cross(np.where(np.abs(normals[:, 2:]) < 0.9, (0, 0, 1), (0, 1, 0)), normals))
    return np.stack([first, np.cross(normals, first)], axis=1)


def _blend_seams(surface: ObjectSurface, colors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Spread the step in color at the edge of the `known` samples a short way into the others."""
    own = surface.smooth(np.column_stack([colors, np.ones(len(colors))]) * ~known[:, None])
    steps = (colors - own[:, :3] / np.maximum(own[:, 3:], 1e-9)) * (own[:, 3:] > 0)
    offsets = np.zeros_like(colors)
    for _ in range(SEAM_STEPS):
        offsets = SEAM_DECAY * surface.smooth(np.where(known[:, None], steps, offsets))
    return colors + offsets * ~known[:, None]
