"""Bake a texture into vertex colors, splitting triangles only where the texture has detail."""

import numpy as np

MAX_COLOR_ERROR = 0.04
MIN_EDGE_TEXELS = 1.5
MAX_EDGE_TEXELS = 48  # A longer edge may pass over detail between the probes, so it counts as detailed.
MIN_EDGE_FRACTION = 1 / 1000  # Of the mesh's diagonal.
SPLITS_PER_ROUND = 0.3  # A fraction of the triangles. The worst are split first.
PROBE_DIVISIONS = 5
# Barycentric weights of the points at which a triangle's colors are compared with the texture.
PROBES = np.array([(*ij, PROBE_DIVISIONS - sum(ij)) for ij in np.ndindex(PROBE_DIVISIONS, PROBE_DIVISIONS)])
PROBES = PROBES[(PROBES[:, 2] >= 0) & (PROBES[:, 2] < PROBE_DIVISIONS)] / PROBE_DIVISIONS
EDGE_HASH_WEIGHTS = np.sqrt([2.0, 3.0, 5.0])


def bake_texture(
    vertices: np.ndarray, faces: np.ndarray, uv: np.ndarray, image: np.ndarray, max_triangles: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the vertices, faces and (V, 3) colors of the same surface, which stays closed if it was.

    `image` is (H, W, 3) uint8, and the (V, 2) `uv` have v up. Splitting stops near `max_triangles`.
    """
    texels = np.nan_to_num(np.column_stack([uv[:, 0], 1 - uv[:, 1]])) * image.shape[1::-1]
    table = np.hstack([vertices, texels])
    min_edge = MIN_EDGE_FRACTION * float(np.linalg.norm(np.ptp(vertices, axis=0)))
    errors = _measure_errors(table[faces], image, min_edge)
    while errors.any() and len(faces) < 0.95 * max_triangles:
        count = int(min(SPLITS_PER_ROUND * len(faces), (max_triangles - len(faces)) / 3)) + 1
        worst = np.argsort(-errors, kind="stable")[: min(count, np.count_nonzero(errors))]
        keys, lengths = _describe_edges(table[faces[worst], :3])
        marked = keys[np.arange(len(worst)), lengths.argmax(axis=1)]
        table, faces, errors = _split_edges(table, faces, errors, marked)
        is_new = np.isnan(errors)
        errors[is_new] = _measure_errors(table[faces[is_new]], image, min_edge)
    return table[:, :3], faces, _look_up(image, table[:, 3:])


def _look_up(image: np.ndarray, texels: np.ndarray) -> np.ndarray:
    """Return the colors at (..., 2) places. The image repeats, but a place on its border stays inside."""
    size = np.array(image.shape[1::-1])
    x, y = np.moveaxis(np.where(texels == size, size - 1, np.floor(texels) % size).astype(int), -1, 0)
    return np.asarray(image[y, x] / np.float32(255))


def _measure_errors(corners: np.ndarray, image: np.ndarray, min_edge: float) -> np.ndarray:
    """Return how much each triangle would gain by a split, or 0 if it needs none."""
    sides = corners - np.roll(corners, 1, axis=1)
    length = np.linalg.norm(sides[..., :3], axis=2).max(axis=1)
    span = np.linalg.norm(sides[..., 3:], axis=2).max(axis=1)
    texels = corners[..., 3:]
    errors = np.abs(_look_up(image, PROBES @ texels) - PROBES @ _look_up(image, texels)).max(axis=(1, 2))
    errors = np.where(span > MAX_EDGE_TEXELS, errors.clip(2 * MAX_COLOR_ERROR), errors)
    needs_split = (errors > MAX_COLOR_ERROR) & (span > MIN_EDGE_TEXELS) & (length > min_edge)
    return np.where(needs_split, errors * length**2, 0.0)


def _describe_edges(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (F, 3) keys and lengths of edges. A key depends only on place, so it holds across a seam."""
    following = np.roll(corners, -1, axis=1)
    return ((corners + following) * EDGE_HASH_WEIGHTS).sum(axis=2), np.linalg.norm(
        following - corners, axis=2
    )


def _split_edges(
    table: np.ndarray, faces: np.ndarray, errors: np.ndarray, marked: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bisect the `marked` edges in every face that has them. A new face's error is NaN."""
    for round_number in range(3):  # A face may have three marked edges, and then so do only its halves.
        rows = np.flatnonzero(np.isnan(errors)) if round_number else np.arange(len(faces))
        keys, lengths = _describe_edges(table[faces[rows], :3])
        lengths *= np.isin(keys, marked)
        rows, lengths = rows[lengths.any(axis=1)], lengths[lengths.any(axis=1)]
        a, b, c = np.take_along_axis(faces[rows], (lengths.argmax(axis=1)[:, None] + np.arange(3)) % 3, 1).T
        middle = len(table) + np.arange(len(rows))
        table = np.concatenate([table, (table[a] + table[b]) / 2])
        halves = np.column_stack([a, middle, c]), np.column_stack([middle, b, c])
        faces = np.vstack([np.delete(faces, rows, axis=0), *halves])
        errors = np.append(np.delete(errors, rows), np.full(2 * len(rows), np.nan))
    return table, faces, errors
