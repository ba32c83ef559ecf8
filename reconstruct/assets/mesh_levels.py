"""Levels of detail of a mesh, by vertex clustering with quadric error metrics (Lindstrom 2000).

The method needs no connectivity, so it accepts the open and overlapping parts that CAD exports have. Cells
are wider on even surfaces, so most triangles are spent on creases and borders between colors.
"""

import numpy as np

from cuda_kernels.meshes import Corners

CELL_RATIO = 2**0.5  # From one tried cell size to the next.
MAX_CELL_FRACTION = 0.15  # Of the mesh's diagonal.
MAX_KEPT_FRACTION = 0.7  # A level is kept if it has at most this fraction of the last level's triangles.
MIN_SIMPLIFIED_TRIANGLES = 200  # A mesh with fewer is cheap to draw as it is.
# Cells up to this many times as large are used where the surface in them is even, by the limits below.
WIDER_CELLS = (2, 4, 8)
MAX_BULGE_CELLS = 0.08  # The root mean square distance from a plane, in the level's own cells.
MAX_NORMAL_VARIANCE, MAX_COLOR_VARIANCE, MAX_OPENNESS_VARIANCE = 0.04, 0.001, 0.005
CENTERING_WEIGHT = 0.01  # The pull of a cell's mean point, which decides where its planes do not.


def make_levels(corners: Corners, is_exposed: np.ndarray, min_cell: float) -> dict[float, Corners]:
    """Return a mesh and ever coarser versions of it, by the size of the cells that they were clustered in.

    Those have only the faces that `is_exposed` marks. An inner face would otherwise show through its cover.
    """
    levels, last, count = {0.0: corners}, corners.select(is_exposed), len(is_exposed)
    diagonal = float(np.linalg.norm(np.ptp(corners.positions.reshape(-1, 3), axis=0)))
    cell = min_cell
    while cell < MAX_CELL_FRACTION * diagonal and len(last.positions) >= MIN_SIMPLIFIED_TRIANGLES:
        cells, sizes = _assign_cells(last, cell)
        survives = (cells != np.roll(cells, 1, axis=1)).all(axis=1)
        if 0 < survives.sum() <= MAX_KEPT_FRACTION * count:
            levels[cell] = last = _merge_cells(last, cells, sizes, survives, cell)
            count = len(last.positions)
        cell *= CELL_RATIO
    return levels


def compute_face_normals(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (F, 3) unit normals and the (F,) areas of triangles with (F, 3, 3) corners."""
    products = np.cross(positions[:, 1] - positions[:, 0], positions[:, 2] - positions[:, 0])
    lengths = np.linalg.norm(products, axis=1)
    return products / lengths[:, None].clip(1e-30), lengths / 2


def sum_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum the rows of (N, K) `values` by their (N,) `groups`."""
    return np.column_stack([np.bincount(groups, column) for column in values.T])


def _assign_cells(corners: Corners, cell: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (F, 3) number of each corner's cell in an octree, and the size of each cell."""
    points = corners.positions.reshape(-1, 3)
    indices = np.floor((points - points.min(axis=0)) / cell).astype(np.int64)
    _, first, leaves = np.unique(_ravel(indices), return_index=True, return_inverse=True)
    attributes = np.dstack([corners.normals, corners.colors, corners.openness]).reshape(-1, 7)
    products = (points[:, :, None] * points[:, None]).reshape(-1, 9)
    moments = sum_by_group(
        leaves, np.column_stack([np.ones(len(points)), points, products, attributes, attributes**2])
    )
    labels, sizes = np.arange(len(first)), np.full(len(first), cell)
    for factor in WIDER_CELLS:
        parents = np.unique(_ravel(indices[first] // factor), return_inverse=True)[1]
        sums = sum_by_group(parents, moments)
        center, spread, means, squares = np.hsplit(sums[:, 1:] / sums[:, :1], [3, 12, 19])
        normals, variances = means[:, :3], squares - means**2
        bulges = (
            np.einsum("ni,nij,nj->n", normals, spread.reshape(-1, 3, 3), normals)
            - (normals * center).sum(1) ** 2
        )
        is_even = (bulges < (MAX_BULGE_CELLS * cell) ** 2) & (variances[:, :3].sum(1) < MAX_NORMAL_VARIANCE)
        is_even &= (variances[:, 3:6].max(axis=1) < MAX_COLOR_VARIANCE) & (
            variances[:, 6] < MAX_OPENNESS_VARIANCE
        )
        labels = np.where(is_even[parents], factor * len(first) + parents, labels)
        sizes[is_even[parents]] = factor * cell
    _, first, labels = np.unique(labels, return_index=True, return_inverse=True)
    return labels[leaves].reshape(-1, 3), sizes[first]


def _ravel(indices: np.ndarray) -> np.ndarray:
    return np.asarray(np.ravel_multi_index(tuple(indices.T), indices.max(axis=0) + 1))


def _merge_cells(
    fine: Corners, cells: np.ndarray, sizes: np.ndarray, survives: np.ndarray, cell: float
) -> Corners:
    """Merge the corners that share a cell, and keep the triangles that `survives` marks."""
    normals, areas = compute_face_normals(fine.positions)
    positions = _place_vertices(fine.positions, cells, normals, areas, sizes)[cells[survives]]
    kept = fine.select(survives)
    # A long triangle keeps its own attributes. A small one, or one on an even surface, takes its cells'.
    sides = np.linalg.norm(kept.positions - np.roll(kept.positions, 1, axis=1), axis=2)
    is_shared = ((sides.max(axis=1, keepdims=True) < cell) | (sizes[cells[survives]] > cell))[..., None]
    means = _average_attributes(fine, cells, areas, cells[survives], compute_face_normals(positions)[0])
    mean_normals = means[..., :3] / np.linalg.norm(means[..., :3], axis=-1, keepdims=True).clip(1e-9)
    return kept._replace(
        positions=positions,
        normals=np.where(is_shared, mean_normals, kept.normals),
        colors=np.where(is_shared, means[..., 3:6], kept.colors),
        openness=np.where(is_shared[..., 0], means[..., 6], kept.openness),
    )


def _place_vertices(
    positions: np.ndarray, cells: np.ndarray, normals: np.ndarray, areas: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Return the point of each cell that is nearest to its triangles' planes, which keeps creases sharp."""
    groups, points = cells.ravel(), positions.reshape(-1, 3)
    means = sum_by_group(groups, points) / np.bincount(groups)[:, None]
    normals, weights = np.repeat(normals, 3, axis=0), np.repeat(areas, 3).clip(1e-20, sizes[groups] ** 2)
    weighted = normals * (weights / np.bincount(groups, weights)[groups])[:, None]
    quadrics = sum_by_group(groups, (weighted[:, :, None] * normals[:, None]).reshape(-1, 9))
    pulls = sum_by_group(groups, weighted * (normals * (points - means[groups])).sum(axis=1, keepdims=True))
    shifts = np.linalg.solve(quadrics.reshape(-1, 3, 3) + CENTERING_WEIGHT * np.eye(3), pulls[..., None])
    return np.asarray(means + shifts[..., 0].clip(-sizes[:, None] / 2, sizes[:, None] / 2))


def _average_attributes(
    fine: Corners, cells: np.ndarray, areas: np.ndarray, new_cells: np.ndarray, new_normals: np.ndarray
) -> np.ndarray:
    """Return each new corner's normal, color and openness: the mean of its cell's corners that face alike."""
    table = np.dstack([fine.normals, fine.colors, fine.openness, np.ones(cells.shape)]).reshape(-1, 8)
    sides = np.hstack([table[:, :3], -table[:, :3]]).argmax(axis=1)
    sums = np.zeros((6 * (cells.max() + 1), 8))
    found = sum_by_group(6 * cells.ravel() + sides, table * np.repeat(areas + 1e-20, 3)[:, None])
    sums[: len(found)] = found
    weights = np.hstack([new_normals, -new_normals]).clip(0) ** 2 + 1e-6
    totals = np.einsum("fs,fcsk->fck", weights, sums.reshape(-1, 6, 8)[new_cells])
    return np.asarray(totals[..., :7] / totals[..., 7:])
