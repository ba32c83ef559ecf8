"""Turn all instances into closed solids that rest on one another and do not overlap.

Objects are completed from the bottom up, so that each can be fitted to the solids beneath it.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.evidence import Evidence
from reconstruct.bodies.shape_completion import Shape, ShapeContext, complete_shape
from reconstruct.bodies.voxel_grid import compute_hull_planes
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull
from reconstruct.fusion.meshes import compute_normals_and_areas
from reconstruct.fusion.raycasting import Raycaster
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.runtime.progress import track
from reconstruct.scene.triangles import Triangles
from reconstruct.segmentation.instances import Instance

TOLERANCE_VOXELS, TOLERANCE_MARGINS = 0.8, 0.7
MAX_HIDDEN_TOP = 0.5  # An object's hidden top may extend this share of its width up to an object on it.
MAX_PROP_M = 0.04  # An object on others may reach this far below its base, to rest on a lower one.
MIN_TIPPING_ANGLE_RAD = np.radians(5)


@dataclass(frozen=True)
class Solid:
    """An object's completed, closed shape and its pose."""

    scene_from_object: np.ndarray
    mesh: Triangles  # In the object's frame, with a vertex in about every voxel of its surface.
    voxel: float
    floor: float | None  # The height of the fixed surface that it stands on, or None if it is on objects.
    is_container: bool = False
    # The center of the contacts that carry the object, in the scene frame.
    balance_point: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(3))
    has_assumed_floor: bool = False  # Whether the floor is a guess, so the object may be an open ring.

    def to_scene_mesh(self) -> Triangles:
        return self.mesh.transform(self.scene_from_object)

    def to_surface_points(self) -> SurfacePoints:
        mesh, height = self.to_scene_mesh(), float(self.scene_from_object[2, 3])
        base = self.floor if self.floor is not None and height < self.floor + self.voxel else height
        return SurfacePoints(mesh.vertices, compute_normals_and_areas(mesh)[0], self.voxel, base)


def complete_solids(
    instances: Sequence[Instance],
    surface: SceneSurface,
    views: Sequence[DepthView],
    device: torch.device,
    existing: Sequence[Triangles] = (),
) -> list[Solid | None]:
    """Return the completed solid of each instance, or None where its surface encloses nothing.

    All arguments are in the scene frame. The new solids may rest on the closed meshes in `existing`, and stay
    outside them. Each object's depth is fused again on `device`.
    """
    free_space = FreeSpace(views, surface.margin)
    tolerance = max(TOLERANCE_VOXELS * surface.voxel, TOLERANCE_MARGINS * surface.margin)
    order = np.argsort([np.quantile(item.points[:, 2], 0.02) for item in instances], kind="stable").tolist()
    solids: list[Solid | None] = [None] * len(instances)
    placed = list(existing)
    for position, number in enumerate(track(order, "Completing shapes")):
        instance, later = instances[number], [instances[other] for other in order[position + 1 :]]
        nearby = [mesh for mesh in placed if _are_near(mesh.vertices, instance.points, MAX_PROP_M, np.inf)]
        below = Raycaster(nearby) if nearby else None
        carrier_top = _find_carrier_top(instance, below, surface)
        is_contained = any(mesh.vertices[:, 2].max() > instance.ledge for mesh in nearby) and carrier_top > 0
        on_objects = is_contained or carrier_top > max(instance.ledge - 2 * surface.voxel, 0)
        base = carrier_top if on_objects else instance.ledge
        floor = max(base - MAX_PROP_M, 0) if on_objects else base
        evidence = Evidence(free_space, instance.silhouettes, base, tolerance)
        ceiling, loads = _find_ceiling(instance, later, evidence), _find_loads(instance, later, tolerance)
        context = ShapeContext(views, surface, device, floor, ceiling, loads)
        shape = complete_shape(instance, evidence, context)
        field = _yield_to_neighbors(shape, instance, later)
        field, balance = _rest_on_contacts(
            shape, field, below, later, evidence, stands_on_floor=not on_objects or floor == 0
        )
        if extracted := shape.grid.extract(field):
            mesh, pose = extracted
            fixed_height = None if on_objects else base
            solids[number] = solid = Solid(
                pose,
                mesh,
                shape.grid.voxel,
                fixed_height,
                shape.is_container,
                balance,
                shape.has_assumed_floor,
            )
            placed.append(solid.to_scene_mesh())
    return solids


def _are_near(first: np.ndarray, second: np.ndarray, horizontal: float, vertical: float) -> bool:
    gaps = np.maximum(first.min(axis=0) - second.max(axis=0), second.min(axis=0) - first.max(axis=0))
    return bool((gaps < (horizontal, horizontal, vertical)).all())


def _find_carrier_top(instance: Instance, below: Raycaster | None, surface: SceneSurface) -> float:
    """Return the height of the top of the solids under an instance, or 0 if it stands on the support."""
    points = instance.points[:: len(instance.points) // 1000 + 1]
    lowest = np.quantile(points[:, 2], 0.02)
    if below is None or instance.normals is None:
        return 0.0
    inner = distance_outside_hull(convex_hull_2d(points[:, :2]), points[:, :2]) < -surface.voxel
    origins = points[inner] if inner.mean() > 0.2 else points
    heights = origins[:, 2] - below.cast(origins, np.array([0, 0, -1.0]))[0]
    heights = np.where(heights < lowest + 2 * surface.voxel, heights, 0).clip(0)
    return float(min(np.quantile(heights, 0.75), lowest))


def _find_loads(instance: Instance, others: Sequence[Instance], tolerance: float) -> list[np.ndarray]:
    """Return the surface points of each object that is stacked on `instance`, directly or indirectly."""
    stack = [instance.points]
    loads = []
    for other in others:
        for lower in stack:
            rests = abs(np.quantile(other.points[:, 2], 0.02) - lower[:, 2].max()) < 4 * tolerance
            if rests and _are_near(lower, other.points, -2 * tolerance, np.inf):
                stack.append(other.points)
                loads.append(other.points)
                break
    return loads


def _find_ceiling(instance: Instance, others: Sequence[Instance], evidence: Evidence) -> float | None:
    """Return the underside height of an object that stands on `instance` and hides its top, or None."""
    if instance.normals is None or np.mean(instance.normals[:, 2] > 0.8) > 0.05:
        return None
    top, footprint = instance.points[:, 2].max(), convex_hull_2d(instance.points[:, :2])
    middle = footprint.points[footprint.vertices].mean(axis=0)
    for other in others:
        underside = float(other.points[:, 2].min())
        covers = distance_outside_hull(convex_hull_2d(other.points[:, :2]), middle[None])[0] < 0
        if covers and top < underside < top + MAX_HIDDEN_TOP * np.sqrt(footprint.volume):
            between = np.array([[*middle, (top + underside) / 2]])
            return None if evidence.free_space.contains(between)[0] else underside
    return None


def _yield_to_neighbors(shape: Shape, instance: Instance, others: Sequence[Instance]) -> np.ndarray:
    """Return the shape's SDF without voxels that lie in a neighbor's hull and nearer to that neighbor."""
    field, grid = shape.field.copy(), shape.grid
    own_tree = KDTree(instance.points)
    for other in others:
        low, high = other.points.min(axis=0) - grid.voxel, other.points.max(axis=0) + grid.voxel
        contested = (field < grid.voxel) & ((grid.positions > low) & (grid.positions < high)).all(axis=-1)
        if not contested.any():
            continue
        planes, positions = compute_hull_planes(other.points), grid.positions[contested]
        normals, offsets = planes[:, :3].T.astype(np.float32), planes[:, 3].astype(np.float32)
        depths = -(positions @ normals + offsets).max(axis=1)
        inside = depths > -grid.voxel
        contested[contested] = inside
        contains_this = (planes @ (*instance.points.mean(axis=0), 1)).max() < 0
        reach = 2 * grid.voxel if contains_this else np.inf
        gaps = KDTree(other.points).query(positions[inside], eps=0.2, distance_upper_bound=reach)[0]
        lost = gaps < own_tree.query(positions[inside], eps=0.2)[0]
        field[contested] = np.where(lost, np.maximum(field[contested], depths[inside]), field[contested])
    return field


def _rest_on_contacts(
    shape: Shape,
    field: np.ndarray,
    below: Raycaster | None,
    others: Sequence[Instance],
    evidence: Evidence,
    *,
    stands_on_floor: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract the solids `below` from a shape, and fill unseen gaps beneath it until it is stable.

    The object was at rest when it was scanned, so its center of mass lay over its contacts. Return the new
    signed distance field and the center of those contacts.
    """
    grid, layers = shape.grid, np.arange(field.shape[2])
    clearances = np.full(field.shape, 1.0, np.float32)
    if below is not None:
        beneath = np.flip(np.logical_or.accumulate(np.flip(field < 2 * grid.voxel, 2), 2), 2)
        clearances[beneath] = below.signed_distances(grid.positions[beneath])
    field = np.maximum(field, -clearances)
    field[:, :, : grid.floor_layer] = grid.voxel
    solid = field < 0
    if not solid.any():
        return field, np.zeros(3)
    center = grid.positions[solid].mean(axis=0)
    ground = (clearances < 0) | (stands_on_floor & (layers < grid.floor_layer))
    undersides = solid.argmax(axis=2)
    tops = np.where(ground & (layers < undersides[..., None]), layers, -1).max(axis=2)
    columns = solid.any(axis=2) & (tops >= 0)
    between = columns[..., None] & (layers > tops[..., None]) & (layers < undersides[..., None])
    seen_empty = np.zeros(field.shape, bool)
    seen_empty[between] = evidence.rules_out(grid.positions[between])
    gaps = np.where(columns & ~seen_empty.any(axis=2), undersides - tops - 1, np.inf)

    rim = grid.positions[solid & ~ndimage.binary_erosion(solid)]
    touching = [rim[grid.sample(clearances, rim) < 1.5 * grid.voxel]]
    for other in (other for other in others if _are_near(other.points, rim, grid.voxel, grid.voxel)):
        contact = KDTree(other.points).query(rim, distance_upper_bound=2 * grid.voxel)[0]
        is_low = (other.points[:, 2].min() < rim[:, 2]) & (rim[:, 2] < center[2])
        touching.append(rim[np.isfinite(contact) & is_low])
    margin = np.tan(MIN_TIPPING_ANGLE_RAD) * (center[2] - rim[:, 2].min())
    for gap in np.unique(gaps[np.isfinite(gaps)]):
        feet = np.vstack([grid.positions[:, :, 0][gaps <= gap], *touching])[:, :2]
        if distance_outside_hull(convex_hull_2d(feet), center[None, :2])[0] < -margin:
            break
    else:
        gap = gaps.min() if np.isfinite(gaps).any() else -1
    props = (gaps <= gap)[..., None] & (layers >= tops[..., None]) & (layers <= undersides[..., None])
    feet = np.vstack([grid.positions[props], *touching])
    field = np.maximum(np.where(props, np.minimum(field, -grid.voxel / 2), field), -clearances)
    return field, feet.mean(axis=0) if len(feet) else center
