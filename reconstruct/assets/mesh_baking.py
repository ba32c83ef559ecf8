"""Prepare meshes for drawing: materials, smooth normals, two-sided faces and ambient occlusion."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.spatial import ConvexHull, KDTree

from cuda_kernels.illumination import EVEN_ILLUMINATION
from cuda_kernels.meshes import Corners, Mesh, MeshRenderer, make_empty_images
from cuda_kernels.views import Views
from reconstruct.assets.mesh_levels import compute_face_normals, make_levels

MATERIAL_RADIUS = 0.13  # Colors that differ by less than this in every channel are one material.
MAX_PALETTE_SIZE = 24
MIN_SMOOTH_COSINE = np.cos(np.radians(35))  # Faces that meet at a wider angle keep their crease.
WELD_DISTANCE_M = 1e-5
MAX_FAN_CORNERS = 64  # Corners at one vertex are compared in pairs, so a larger fan is taken in parts.

# Visibility is tested against depth images from all around the mesh.
DEPTH_VIEWS = 48
DEPTH_VIEW_PX = 160
DEPTH_VIEW_DISTANCE_RADII = 20
DEPTH_BIAS_PX = 1.5
MIN_BACK_COSINE = 0.3
MIN_OPENNESS = 0.15


def find_materials(positions: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return the (M, 3) main colors of triangles with (F, 3, 3) corners and colors, largest area first."""
    levels = np.rint(255 * colors.reshape(-1, 3)) @ (1, 256, 65536)
    _, first, groups = np.unique(levels, return_index=True, return_inverse=True)
    areas = np.bincount(groups, np.repeat(compute_face_normals(positions)[1], 3))
    remaining = colors.reshape(-1, 3)[first[np.argsort(-areas, kind="stable")]]
    palette: list[np.ndarray] = []
    while len(remaining) and len(palette) < MAX_PALETTE_SIZE:
        palette.append(remaining[0])
        remaining = remaining[np.abs(remaining - remaining[0]).max(axis=1) > MATERIAL_RADIUS]
    return np.reshape(palette, (-1, 3))


def bake_mesh(positions: np.ndarray, colors: np.ndarray, palette: np.ndarray, gloss: float) -> Mesh:
    """Return the drawable form of triangles with (F, 3, 3) corners and colors. `palette` names materials."""
    has_area = compute_face_normals(positions)[1] > 0
    positions, colors = positions[has_area], colors[has_area]
    both_sides = _DepthViews(*(np.concatenate([each, each[:, ::-1]]) for each in (positions, colors)))
    backs = _find_visible_backs(positions, _DepthViews(positions, colors), both_sides)
    positions, colors = (np.concatenate([each, each[backs, ::-1]]) for each in (positions, colors))
    normals, areas = compute_face_normals(positions)
    smoothing = _make_smoothing_matrix(positions, normals, areas)
    smooth_normals = _smooth_normals(normals, smoothing)
    openness = (smoothing @ _measure_openness(positions, normals, both_sides)).reshape(-1, 3)
    materials = KDTree(palette).query(colors, p=np.inf)[1]
    corners = Corners(positions, smooth_normals, colors, openness, np.full_like(openness, gloss), materials)
    return Mesh.from_levels(
        make_levels(corners, _find_exposed_faces(corners, both_sides), both_sides.pixel_m)
    )


def make_convex_mesh(points: np.ndarray, color: Sequence[float], gloss: float) -> Mesh:
    """Return the drawable form of the convex hull of a few (N, 3) points, in one color."""
    hull = ConvexHull(points)
    positions, normals = hull.points[hull.simplices], hull.equations[:, :3]
    windings, areas = compute_face_normals(positions)
    is_inward = (windings * normals).sum(axis=1) < 0
    positions[is_inward] = positions[is_inward, ::-1]
    smooth_normals = _smooth_normals(normals, _make_smoothing_matrix(positions, normals, areas))
    return _make_plain_mesh(positions, smooth_normals, color, gloss)


def _make_plain_mesh(positions: np.ndarray, normals: np.ndarray, color: ArrayLike, gloss: float) -> Mesh:
    ones = np.ones(positions.shape[:2])
    corners = Corners(positions, normals, ones[..., None] * np.asarray(color), ones, gloss * ones, 0 * ones)
    return Mesh.from_levels({0.0: corners})


def _smooth_normals(face_normals: np.ndarray, smoothing: csr_array) -> np.ndarray:
    normals = (smoothing @ np.repeat(face_normals, 3, axis=0)).reshape(-1, 3, 3)
    return np.asarray(normals / np.linalg.norm(normals, axis=-1, keepdims=True))


class _DepthViews:
    """Depth and gray images of the fronts of triangles, from distant cameras on a Fibonacci sphere."""

    def __init__(self, positions: np.ndarray, colors: np.ndarray) -> None:
        low, high = positions.min(axis=(0, 1)), positions.max(axis=(0, 1))
        radius = 1.05 * float(np.linalg.norm(high - low)) / 2
        self.pixel_m = 2 * radius / DEPTH_VIEW_PX
        heights, turns = 1 - (2 * np.arange(DEPTH_VIEWS) + 1) / DEPTH_VIEWS, 2.4 * np.arange(DEPTH_VIEWS)
        right = np.column_stack([np.cos(turns), np.sin(turns), np.zeros(DEPTH_VIEWS)])
        self.to_cameras = np.cross(right, (0, 0, 1)) * np.sqrt(1 - heights**2)[:, None]
        self.to_cameras[:, 2] = heights
        distance = max(DEPTH_VIEW_DISTANCE_RADII * radius, 0.1)
        poses = np.tile(np.eye(4), (DEPTH_VIEWS, 1, 1))
        poses[:, :3, :3] = np.dstack([right, np.cross(right, self.to_cameras), -self.to_cameras])
        poses[:, :3, 3] = (low + high) / 2 + distance * self.to_cameras
        focal, center = distance / self.pixel_m, (DEPTH_VIEW_PX - 1) / 2
        intrinsics = np.array([[focal, 0, center], [0, focal, center], [0, 0, 1]])
        self._projections = (intrinsics @ np.linalg.inv(poses)[:, :3]).astype(np.float32)
        views, cpu = Views.from_poses(intrinsics, poses, DEPTH_VIEW_PX, DEPTH_VIEW_PX), torch.device("cpu")
        images = make_empty_images(views, cpu)
        renderer = MeshRenderer([(0, _make_plain_mesh(positions, np.ones_like(positions), colors, 0))], cpu)
        renderer.draw_on(images, views, EVEN_ILLUMINATION)
        self.grays = images.rgb.numpy().reshape(DEPTH_VIEWS, -1, 3) @ np.full(3, 1 / 765, np.float32)
        depths = images.depth.numpy().reshape(DEPTH_VIEWS, -1)
        self.depths = np.where(depths > 0, depths, np.float32(2 * distance))

    def project(self, points: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each view's flat pixel indices and depths of (N, 3) points."""
        columns = np.vstack([points.T, np.ones(len(points))]).astype(np.float32)
        for projection in self._projections:
            projected = projection @ columns
            x, y = (projected[:2] / projected[2] + 0.5).astype(np.int32).clip(0, DEPTH_VIEW_PX - 1)
            yield y * DEPTH_VIEW_PX + x, projected[2]


def _find_visible_backs(positions: np.ndarray, fronts: _DepthViews, both_sides: _DepthViews) -> np.ndarray:
    """Return a mask of the faces whose back can be seen, as on a sheet or where the winding is reversed."""
    normals, bias = compute_face_normals(positions)[0], DEPTH_BIAS_PX * fronts.pixel_m
    visible = np.zeros(len(positions), bool)
    for view, (pixels, depths) in enumerate(fronts.project(positions.mean(axis=1))):
        nearest = both_sides.depths[view, pixels]
        shows_back = nearest < fronts.depths[view, pixels] - 0.1 * bias
        is_turned_away = normals @ fronts.to_cameras[view] < -MIN_BACK_COSINE
        visible |= shows_back & is_turned_away & (depths < nearest + bias)
    return visible


def _find_exposed_faces(corners: Corners, views: _DepthViews) -> np.ndarray:
    """Return a mask of the faces that some view shows. Color tells a face from a cover just above it."""
    points, colors = (_move_inward(each).reshape(-1, 3) for each in (corners.positions, corners.colors))
    grays, exposed = colors.mean(axis=1), np.zeros(len(points), bool)
    for view, (pixels, depths) in enumerate(views.project(points)):
        is_near = depths < views.depths[view, pixels] + DEPTH_BIAS_PX * views.pixel_m
        exposed |= is_near & (np.abs(views.grays[view, pixels] - grays) < 2 * MATERIAL_RADIUS)
    return np.asarray(exposed.reshape(-1, 3).any(axis=1))


def _move_inward(corners: np.ndarray) -> np.ndarray:
    """Take (F, 3, 3) values halfway to the center, since an open face often ends in a crevice."""
    return np.asarray((corners + corners.mean(axis=1, keepdims=True)) / 2)


def _measure_openness(positions: np.ndarray, normals: np.ndarray, views: _DepthViews) -> np.ndarray:
    """Return the cosine-weighted share of the sky that each corner sees."""
    lift = DEPTH_BIAS_PX * views.pixel_m * normals[:, None]
    points = _move_inward(positions) + lift
    seen, total = np.zeros((len(positions), 3)), np.zeros((len(positions), 1))
    for view, (pixels, depths) in enumerate(views.project(points.reshape(-1, 3))):
        cosines = (normals @ views.to_cameras[view]).clip(0)[:, None]
        seen += cosines * (depths < views.depths[view, pixels] + views.pixel_m).reshape(-1, 3)
        total += cosines
    return np.asarray((seen / total).clip(MIN_OPENNESS).ravel())


def _make_smoothing_matrix(positions: np.ndarray, normals: np.ndarray, areas: np.ndarray) -> csr_array:
    """Return the (3 F, 3 F) matrix that averages over the corners at one vertex, but not across a crease."""
    cells = np.rint(positions.reshape(-1, 3) / WELD_DISTANCE_M)
    order = np.lexsort(cells.T)
    is_first = np.append(True, (np.diff(cells[order], axis=0) != 0).any(axis=1))
    ranks = np.arange(len(order)) - np.flatnonzero(is_first)[is_first.cumsum() - 1]
    fans = (ranks % MAX_FAN_CORNERS == 0).cumsum() - 1
    members = csr_array((np.ones(len(order), bool), (order, fans)))
    rows, columns = (members @ members.T).nonzero()
    normals = normals.astype(np.float32)
    is_smooth = np.einsum("ij,ij->i", normals[rows // 3], normals[columns // 3]) > MIN_SMOOTH_COSINE
    rows, columns = rows[is_smooth], columns[is_smooth]
    sides = np.roll(positions, -1, axis=1) - positions
    angles = np.arctan2(2 * areas[:, None], -(sides * np.roll(sides, 1, axis=1)).sum(axis=2))
    weights = (angles * areas[:, None]).ravel()[columns]  # A flat face then stays flat beside its fillet.
    return csr_array((weights / np.bincount(rows, weights)[rows], (rows, columns)))
