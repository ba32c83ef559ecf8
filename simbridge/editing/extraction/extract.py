"""Apply an `[[extract]]` correction: select a surface, complete its shape, and store it as an object."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import trimesh
from trimesh.remesh import subdivide_to_size

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.convex_decomposition import make_collision_hull, remove_overlaps
from reconstruct.bodies.evidence import measure_unseen_part
from reconstruct.bodies.mass_prior import MassEstimate
from reconstruct.bodies.rigid_bodies import build_body_from_solid, make_rigid_body
from reconstruct.bodies.solids import Solid, complete_solids
from reconstruct.core.errors import InputError
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import invert, make_pose, rotation_about_z, transform_points
from reconstruct.core.warnings import COARSE_COLLISION, UNSTABLE_OBJECT
from reconstruct.fusion.raycasting import Raycaster
from reconstruct.runtime.devices import choose_device
from reconstruct.scene.manifest import Camera, PhysicalValue, SceneObject
from reconstruct.scene.mass_properties import with_mass
from reconstruct.scene.reader import read_convex_pieces, read_triangles
from reconstruct.scene.splat_operations import select_splats, transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.triangles import Triangles, write_obj
from reconstruct.scene.writer import RigidBody
from reconstruct.segmentation.instances import Instance, make_instance
from reconstruct.splats.object_surface import ObjectSurface
from reconstruct.splats.resurfacing import close_object
from reconstruct.splats.separation import COLUMN_REACH_VOXELS
from simbridge.editing.draft import Draft
from simbridge.editing.extraction import background, remainders, selection
from simbridge.editing.extraction.rescan import (
    BACKGROUND_OWNER,
    MAX_DEPTH_BELOW_SUPPORT_M,
    Rescan,
    read_scene_mesh,
    render_views,
    rescan_around,
)
from simbridge.editing.reshaping import copy_contact_values, copy_second_scans, write_new_object
from simbridge.editing.schema import Extract
from simbridge.editing.values import rename_and_record
from simbridge.reports.viewpoints import list_numbered_cameras, list_picture_cameras

NEIGHBOR_GAP_M = 0.02
MAX_REPEAT_ERROR = 0.3  # How far a repeated extraction's bounds may differ, as a share of its longest side.
MAX_DEPTH_GAP_PIXELS = 8
MIN_FILLED_HEIGHT_M = 0.003


@dataclass(frozen=True)
class _Target:
    rescan: Rescan
    selected: np.ndarray  # A (V,) mask of the vertices that the new object takes.
    shape: Instance | Solid  # A `Solid` if the user gave a box or a cylinder.


def extract_object(
    draft: Draft, request: Extract, expected_bounds: Sequence[Sequence[float]] | None = None
) -> np.ndarray:
    """Make a movable object of the part that `request` selects. An error leaves the draft unchanged.

    Args:
        draft: The scene.
        request: The correction.
        expected_bounds: The bounds from an earlier run of this correction. A different object is refused.

    Returns:
        The (2, 3) bounds of the object in the scene frame.

    Raises:
        InputError: If no object can be made of what is there.
    """
    device = choose_device("auto")
    try:
        draft.require_unused_name(request.name)
        target = _select_target(draft, request, device)
        sources = _find_sources(draft, target)
        if fixture := _find_whole_fixture(draft, request, target, sources):
            bounds = _check_bounds(read_scene_mesh(draft, fixture).vertices, expected_bounds)
            draft.put(fixture, fixed=False)
            rename_and_record(draft, fixture.name, request.name)
            return bounds
        solids = _complete_shapes(draft, request.name, target, sources, device)
        bounds = _check_bounds(solids[request.name].to_scene_mesh().vertices, expected_bounds)
    except InputError as error:
        raise InputError(f"Cannot extract {request.name}: {error}") from error
    _save_solids(draft, solids, list(sources.values()), target)
    return bounds


def _select_target(draft: Draft, request: Extract, device: torch.device) -> _Target:
    cameras = list_picture_cameras(draft.manifest)
    if request.picture is not None and request.pixel is not None:
        number = cameras.index(_find_camera(draft, request.picture, request.pixel))
        views = render_views(draft, cameras, device)
        point = _locate_pixel(views[number], request.pixel)
        rescan = rescan_around(draft, views, point, 0.0, device)
        chosen = selection.select_at_pixel(rescan, views[number], np.array(request.pixel), point, device)
    elif request.box is not None:
        box = np.sort(request.box, axis=0)
        radius = float(np.linalg.norm(box[1] - box[0])) / 2
        rescan = rescan_around(draft, render_views(draft, cameras, device), box.mean(axis=0), radius, device)
        if request.shape is not None:
            selected, corners = selection.fill_box(rescan, box, request.shape)
            solid = _make_primitive(draft, corners, rescan.surface.voxel)
            return _Target(rescan, selected, _mark_floor(draft, solid))
        chosen = selection.select_in_box(rescan, box, device)
    else:
        point = np.array(request.point)
        rescan = rescan_around(draft, render_views(draft, cameras, device), point, 0.0, device)
        chosen = selection.select_at_point(rescan, point, device)
    return _Target(rescan, chosen.selected, chosen.instance)


def _find_camera(draft: Draft, picture: int, pixel: list[int]) -> Camera:
    cameras = list_numbered_cameras(draft.manifest)
    if not 1 <= picture <= len(cameras):
        raise InputError(f"there is no picture {picture}. The report has 1 to {len(cameras)}.")
    camera = cameras[picture - 1]
    if not (0 <= pixel[0] < camera.width and 0 <= pixel[1] < camera.height):
        raise InputError(
            f"the pixel {pixel} is outside picture {picture}, "
            f"which is {camera.width} wide and {camera.height} high."
        )
    return camera


def _locate_pixel(view: DepthView, pixel: list[int]) -> np.ndarray:
    """Back-project a pixel to a 3D point. If it has no depth, use the nearest pixel that has."""
    known = np.argwhere(view.depth > 0)[:, ::-1]
    gaps = np.linalg.norm(known - pixel, axis=1)
    if gaps.min(initial=np.inf) > MAX_DEPTH_GAP_PIXELS:
        raise InputError(f"the picture shows nothing at {pixel}. Point at the object itself.")
    x, y = known[gaps.argmin()]
    ray = np.linalg.solve(view.intrinsics, (x, y, 1))
    point = transform_points(view.world_from_camera, view.depth[y, x] * ray)
    if point[2] < -MAX_DEPTH_BELOW_SUPPORT_M:
        raise InputError("that lies below the main support. Point at something on or above it.")
    return point


def _make_primitive(draft: Draft, corners: np.ndarray, voxel: float) -> Solid:
    """Return the convex solid with these corners, standing on the support if its underside is near one."""
    middle = corners.mean(axis=0)
    sides = np.ptp(corners, axis=0)
    lowest = max(corners[:, 2].min(), 0.0)
    floor = background.snap_to_support(draft, lowest, middle)
    if corners[:, 2].max() < floor + MIN_FILLED_HEIGHT_M:
        raise InputError("the box does not rise above the support. Give its corners in the scene frame.")
    corners = np.column_stack([corners[:, :2], np.where(corners[:, 2] < middle[2], floor, corners[:, 2])])
    pose = make_pose(rotation_about_z(0.0 if sides[0] >= sides[1] else np.pi / 2), (*middle[:2], floor))
    hull = trimesh.convex.convex_hull(transform_points(invert(pose), corners))
    spacing = max(voxel, sides.max() / 60)
    dense = trimesh.Trimesh(*subdivide_to_size(hull.vertices, hull.faces, 1.5 * spacing, max_iter=20))
    return Solid(pose, Triangles(np.array(dense.vertices), np.array(dense.faces)), spacing, None)


def _find_sources(draft: Draft, target: _Target) -> dict[int, SceneObject]:
    """Return the existing objects that overlap the selection, keyed by their index in `rescan.entries`."""
    owners = np.unique(target.rescan.owners[target.selected]).tolist()
    sources = {owner: target.rescan.entries[owner] for owner in owners if owner != BACKGROUND_OWNER}
    for entry in sources.values():
        if entry.kind != "rigid" or entry.name in draft.manifest.edits.added:
            raise InputError(f"that is {entry.name}, which was added, not scanned. Change its model instead.")
    return sources


def _find_whole_fixture(
    draft: Draft, request: Extract, target: _Target, sources: dict[int, SceneObject]
) -> SceneObject | None:
    """Return the fixture that the selection covers entirely, if any. Refuse a whole movable object."""
    if (
        request.shape is not None
        or len(sources) != 1
        or BACKGROUND_OWNER in target.rescan.owners[target.selected]
    ):
        return None
    ((owner, entry),) = sources.items()
    if not selection.covers_whole(target.rescan, target.selected, owner):
        return None
    if draft.is_fixed(entry.name):
        return entry
    raise InputError(
        f"that is the whole of {entry.name}, which is an object already. "
        "Rename it, or give a `box` around the part that you mean."
    )


def _complete_shapes(
    draft: Draft, name: str, target: _Target, sources: dict[int, SceneObject], device: torch.device
) -> dict[str, Solid]:
    """Return closed shapes by name: the new object's, then the remainder of each object it is cut from."""
    rescan, shape, surface = target.rescan, target.shape, target.rescan.surface
    instances = {name: shape} if isinstance(shape, Instance) else {}
    beside = {}
    for owner, entry in sources.items():
        if selection.covers_whole(rescan, target.selected, owner):
            continue
        mesh = read_scene_mesh(draft, entry)
        core, rows = remainders.find_remainder(surface, rescan.owners == owner, target.selected, mesh)
        remainder = make_instance(surface, core, []) if len(core) else None
        if remainder is None:
            raise InputError(f"too little would be left of {entry.name}. Give a smaller `box`.")
        if isinstance(shape, Instance) and remainders.are_stacked(remainder, shape, surface.voxel):
            instances[entry.name] = remainder
        else:
            beside[entry.name] = mesh, rows

    solids = {name: shape} if isinstance(shape, Solid) else {}
    standing = []
    for instance in instances.values():
        ledge = background.snap_to_support(draft, instance.ledge, instance.points.mean(axis=0))
        standing.append(replace(instance, ledge=ledge))
    existing = [read_scene_mesh(draft, entry) for entry in rescan.entries if entry not in sources.values()]
    if standing:
        completed = complete_solids(standing, surface, rescan.views, device, existing=existing)
        solids |= {key: _check_volume(key, solid) for key, solid in zip(instances, completed, strict=True)}
    for solid_name, (mesh, rows) in beside.items():
        floor = background.snap_to_support(draft, mesh.vertices[:, 2].min(), mesh.vertices.mean(axis=0))
        solid = remainders.cut_away(mesh, solids[name].to_scene_mesh(), rows, rescan, floor, device)
        solids[solid_name] = _mark_floor(draft, _check_volume(solid_name, solid))
    return solids


def _mark_floor(draft: Draft, solid: Solid) -> Solid:
    """Return the solid with `floor` set to the height of the support that it stands on, if any."""
    support = background.find_support(draft, solid.scene_from_object[:3, 3])
    return solid if support is None else replace(solid, floor=support.scene_from_support[2][3])


def _check_volume(name: str, solid: Solid | None) -> Solid:
    if solid is None:
        raise InputError(f"{name} would have no volume. Give a `box` around the object.")
    return solid


def _check_bounds(points: np.ndarray, expected: Sequence[Sequence[float]] | None) -> np.ndarray:
    bounds = np.array([points.min(axis=0), points.max(axis=0)])
    if expected and np.abs(bounds - expected).max() > MAX_REPEAT_ERROR * np.ptp(expected, axis=0).max():
        raise InputError("another object is there now.")
    return bounds


def _save_solids(draft: Draft, solids: dict[str, Solid], sources: list[SceneObject], target: _Target) -> None:
    """Store the solids as objects, in place of `sources`. The first solid is the newly extracted object."""
    surface = target.rescan.surface
    voxel = draft.manifest.built_from.voxel_size_m
    clouds = [solid.to_surface_points() for solid in solids.values()]
    neighbors = list_neighbors(draft, clouds, sources)
    bodies = trim_overlaps(draft, [build_body_from_solid(solid) for solid in solids.values()], neighbors)
    splats = _distribute_splats(draft, sources, clouds)
    if not sources or BACKGROUND_OWNER in target.rescan.owners[target.selected]:
        on_objects = next(iter(solids.values())).floor is None and clouds[0].base_height > surface.margin
        taken = background.take_splats(draft, bodies[0], clouds[0], on_objects)
        splats[0].append(taken[~taken.is_inferred()] if sources else taken)  # A guess would hide the sources.
    if sources:
        surfaces = (ObjectSurface.from_body(cloud, voxel) for cloud in clouds)
        splats = [
            [close_object(concatenate(parts), shape)] for parts, shape in zip(splats, surfaces, strict=True)
        ]
    background.drop_shelves_on(draft, clouds[0])
    background.widen_workspace(draft, clouds)

    earlier = {entry.name: entry for entry in sources}
    fixed = {name for name in earlier if draft.is_fixed(name)}
    volumes = [abs(trimesh.Trimesh(*body.mesh, process=False).volume) for body in bodies]
    # A source that remains is still the same object, but its shape is settled and decomposed again.
    outdated = (UNSTABLE_OBJECT, COARSE_COLLISION)
    warnings = [w for w in draft.warnings if w.subject in solids and w.code not in outdated]
    for name in earlier:
        draft.remove(name)
    draft.add_warnings(*warnings)
    draft.record_edits(gone=[name for name in draft.manifest.edits.gone if name not in solids])
    for name, body, cloud, parts, volume in zip(solids, bodies, clouds, splats, volumes, strict=True):
        background.clear_collision(draft, body, cloud)
        if solids[name].floor is not None:
            background.ensure_support(draft, cloud)
        # The renders show the guessed sides of a source as if they had been measured.
        measured = measure_unseen_part(cloud, target.rescan.views, surface.tolerance)
        unseen = max(filter(None, [measured, *(source.unseen for source in sources)]), key=lambda x: x.share)
        local = transform_splats(concatenate(parts), invert(body.scene_from_object))
        entry = write_new_object(draft, name, replace(body, unseen=unseen), local)
        if name in earlier:
            entry = copy_contact_values(entry, earlier[name])
        if len(sources) == 1 and sources[0].mass.source != "assumed":
            mass = sources[0].mass.value * volume / sum(volumes)
            entry = with_mass(entry, PhysicalValue[float](value=mass))
        draft.put(copy_second_scans(entry, sources), fixed=name in fixed)


def list_neighbors(
    draft: Draft, clouds: list[SurfacePoints], apart_from: list[SceneObject]
) -> list[SceneObject]:
    """Return the rigid objects that are near any of the surfaces in `clouds`."""
    others = (entry for entry in draft.entries.values() if entry not in apart_from and entry.kind == "rigid")
    return [entry for entry in others if _is_near(read_scene_mesh(draft, entry), clouds)]


def trim_overlaps(draft: Draft, bodies: list[RigidBody], neighbors: list[SceneObject]) -> list[RigidBody]:
    """Trim overlapping convex pieces of new bodies and their neighbors. Return the trimmed new bodies."""
    standing = [
        make_rigid_body(
            trimesh.Trimesh(*read_triangles(draft.folder / entry.mesh), process=False),
            [make_collision_hull(piece) for piece in read_convex_pieces(draft.folder / entry.collision)],
            np.array(entry.scene_from_object),
            MassEstimate(entry.mass.value, None),
        )
        for entry in neighbors
    ]
    trimmed = remove_overlaps([*bodies, *standing])
    for entry, before, after in zip(neighbors, standing, trimmed[len(bodies) :], strict=True):
        if after is not before:
            write_obj(draft.folder / entry.collision, after.convex_pieces)
    return trimmed[: len(bodies)]


def _distribute_splats(
    draft: Draft, sources: list[SceneObject], clouds: list[SurfacePoints]
) -> list[list[Gaussians]]:
    """Assign each splat of `sources` to the nearest surface in `clouds`, and drop splats in empty space."""
    voxel = draft.manifest.built_from.voxel_size_m
    shares: list[list[Gaussians]] = [[] for _ in clouds]
    for entry in sources:
        splats = transform_splats(read_ply(draft.folder / entry.splats), np.array(entry.scene_from_object))
        means = splats.means.numpy()
        before = Raycaster([read_scene_mesh(draft, entry)]).signed_distances(means)
        distances = np.array([cloud.signed_distances(means, COLUMN_REACH_VOXELS * voxel) for cloud in clouds])
        kept = distances.min(axis=0) < before.clip(0) + remainders.SURFACE_SLACK_VOXELS * voxel
        for number, share in enumerate(shares):
            share.append(select_splats(splats, kept & (distances.argmin(axis=0) == number)))
    return shares


def _is_near(mesh: Triangles, clouds: list[SurfacePoints]) -> bool:
    low, high = mesh.vertices.min(axis=0) - NEIGHBOR_GAP_M, mesh.vertices.max(axis=0) + NEIGHBOR_GAP_M
    return any(((cloud.points > low) & (cloud.points < high)).all(axis=1).any() for cloud in clouds)
