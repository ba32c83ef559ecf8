"""Remove an extracted object from the background's splats, collision mesh and supports."""

from collections.abc import Sequence

import numpy as np
import shapely

from cuda_kernels.gaussians import Gaussians
from reconstruct.bodies.background_collision import remove_faces_in_hulls
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import make_pose, transform_points
from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.supports import SHELF_THICKNESS_M
from reconstruct.scene.manifest import Light, Support, Workspace
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.shadow_casters import fit_shadow_casters
from reconstruct.scene.splat_operations import select_splats
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.scene.supports import distance_outside_support, get_top_corners
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody
from reconstruct.splats.background_inpainting import inpaint_background
from reconstruct.splats.lighting import StaticShadows
from reconstruct.splats.occlusion import ScanCamera
from reconstruct.splats.separation import separate_splats
from simbridge.editing.draft import Draft
from simbridge.reports.viewpoints import list_picture_cameras

CLEARANCE_VOXELS = 2.0
FRAGMENT_RADIUS_VOXELS = 6.0  # A fragment entirely this near the object is part of it, and would block it.
SUPPORT_SNAP_VOXELS = 3.0  # A measured height this near a support is that support's height.
SHADOWLESS_LIGHT = Light(to_lamp=[0, 0, 1], lamp_radius=1, lamp_share=[0, 0, 0], sky_share=[1, 1, 1])


def take_splats(draft: Draft, body: RigidBody, cloud: SurfacePoints, on_objects: bool) -> Gaussians:
    """Cut an object and its shadow out of the background, inpaint the hole, and return its splats."""
    manifest, voxel = draft.manifest, draft.manifest.built_from.voxel_size_m
    path = draft.folder / manifest.background.splats
    casters = fit_shadow_casters(body.mesh.vertices) if manifest.light else []
    poses = np.array([np.eye(4), body.scene_from_object])
    shading = StaticShadows(manifest.light or SHADOWLESS_LIGHT, [[], casters], poses)
    cameras = ScanCamera.from_stored(list_picture_cameras(manifest))
    separated = separate_splats(read_ply(path), [cloud], voxel, shading, cameras)
    # Do not inpaint under an object that stands on another: the patch would float when that one moves.
    separated = inpaint_background(separated, [] if on_objects else [cloud], cameras, voxel)
    write_ply(path, select_splats(separated.splats, separated.owners == 0))
    return select_splats(separated.splats, separated.owners == 1)


def clear_collision(draft: Draft, body: RigidBody, cloud: SurfacePoints) -> None:
    """Remove the faces of the background's collision mesh that belong to an object or would touch it."""
    background, voxel = draft.manifest.background, draft.manifest.built_from.voxel_size_m
    if background.collision is None:
        return
    path = draft.folder / background.collision
    pieces = [transform_points(body.scene_from_object, piece.vertices) for piece in body.convex_pieces]
    vertices, faces = remove_faces_in_hulls(pieces, read_triangles(path), CLEARANCE_VOXELS * voxel)
    if len(faces):
        labels = label_components(faces, np.ones(len(vertices), bool))
        radius = FRAGMENT_RADIUS_VOXELS * voxel
        distant = cloud.signed_distances(vertices, radius) > radius
        faces = faces[np.isin(labels, labels[distant])[faces[:, 0]]]
    used, renumbered = np.unique(faces, return_inverse=True)
    draft.write_background_collision(Triangles(vertices[used], renumbered.reshape(-1, 3)))


def drop_shelves_on(draft: Draft, cloud: SurfacePoints) -> None:
    """Remove the secondary support surfaces that are really horizontal faces of the extracted object."""
    reach = FRAGMENT_RADIUS_VOXELS * draft.manifest.built_from.voxel_size_m
    footprint = shapely.multipoints(cloud.points[:, :2]).convex_hull.buffer(reach)

    def lies_on_object(shelf: Support) -> bool:
        corners = get_top_corners(shelf)
        within = shapely.contains_xy(footprint, corners[:, 0], corners[:, 1]).all()
        top = cloud.points[:, 2].max()
        return bool(within and cloud.base_height + reach / 2 < corners[0, 2] < top + reach / 2)

    main, *shelves = draft.manifest.supports
    draft.update_manifest(supports=[main, *(shelf for shelf in shelves if not lies_on_object(shelf))])


def snap_to_support(draft: Draft, height: float, place: np.ndarray) -> float:
    """Return the height of a support near `height` at the (x, y) `place`, or else `height` unchanged."""
    support = find_support(draft, np.array([*place[:2], height]))
    return height if support is None else support.scene_from_support[2][3]


def ensure_support(draft: Draft, cloud: SurfacePoints) -> None:
    """Add a support under an object that hid the surface beneath it from the scan."""
    foot = cloud.project_underside()
    supports = draft.manifest.supports
    if not len(foot) or find_support(draft, foot.mean(axis=0)) is not None:
        return
    margin = 2 * CLEARANCE_VOXELS * draft.manifest.built_from.voxel_size_m
    low, high = foot.min(axis=0) - margin, foot.max(axis=0) + margin
    names = {support.name for support in supports}
    name = next(name for n in range(2, len(supports) + 3) if (name := f"support_{n}") not in names)
    added = Support(
        name=name,
        scene_from_support=make_pose(None, (low + high) / 2).tolist(),
        size=[*(high - low)[:2], SHELF_THICKNESS_M],
        friction=supports[0].friction.model_copy(update={"source": "assumed", "uncertainty": None}),
        restitution=supports[0].restitution.model_copy(update={"source": "assumed", "uncertainty": None}),
    )
    draft.update_manifest(supports=[*supports, added])


def widen_workspace(draft: Draft, clouds: Sequence[SurfacePoints]) -> None:
    workspace = draft.manifest.workspace
    points = np.vstack([workspace.low, workspace.high, *(cloud.points for cloud in clouds)])
    low = [*points.min(axis=0)[:2], workspace.low[2]]
    draft.update_manifest(workspace=Workspace(low=low, high=points.max(axis=0).tolist()))


def find_support(draft: Draft, point: np.ndarray) -> Support | None:
    tolerance = SUPPORT_SNAP_VOXELS * draft.manifest.built_from.voxel_size_m
    for support in draft.manifest.supports:
        is_level = abs(support.scene_from_support[2][3] - point[2]) < tolerance
        if is_level and distance_outside_support(support, point) < 0:
            return support
    return None
