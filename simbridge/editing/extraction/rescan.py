"""Render RGB-D views of the splats and fuse them into a local TSDF surface, in place of the original scan."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.fusion.raycasting import Raycaster
from reconstruct.fusion.scene_surface import SceneSurface, analyze_surface
from reconstruct.fusion.tsdf import VOXEL_DEPTH_SHARE, fuse_tsdf
from reconstruct.scene.manifest import Camera, SceneObject
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.triangles import Triangles
from simbridge.editing.draft import Draft
from simbridge.rendering.scene_splats import load_scene_splats
from simbridge.scene import Scene

BACKGROUND_OWNER = -1
FUSED_RADIUS_SHARE = 0.6  # The radius that is fused, as a share of the median distance to the cameras.
MAX_DEPTH_BELOW_SUPPORT_M = 0.03
RELATIVE_DEPTH_NOISE = 0.005  # How far renders from different cameras disagree, as a share of depth.
MESH_SLACK_VOXELS = 2.5
SUPPORT_BAND_VOXELS = 3.0
SIGMAS_PER_MEDIAN = 1.48  # Converts a median absolute deviation to a standard deviation.


@dataclass(frozen=True)
class Rescan:
    """A local surface fused from renders of the scene's splats, with the object that owns each vertex."""

    views: list[DepthView]
    surface: SceneSurface
    entries: list[SceneObject]  # The objects and the fixtures.
    owners: np.ndarray  # (V,): the index in `entries` of what each vertex belongs to, or `BACKGROUND_OWNER`.
    cut_off: np.ndarray  # A (V,) mask of the vertices at the edge of the fused region.


def render_views(draft: Draft, cameras: list[Camera], device: torch.device) -> list[DepthView]:
    """Render the scene as RGB-D frames.

    Splats protrude slightly from an object, which would grow with each extraction. The object's mesh
    therefore gives the depth where the two agree, and the splats' fringe outside its outline gets no depth.
    """
    folder, manifest = draft.folder, draft.manifest.without_fill()
    scene = Scene(folder, manifest, device, load_scene_splats(folder, manifest, device))
    meshes = [read_scene_mesh(draft, entry) for entry in draft.entries.values()]
    raycaster = Raycaster(meshes) if meshes else None
    views = []
    slack = MESH_SLACK_VOXELS * manifest.built_from.voxel_size_m
    for camera in cameras:
        intrinsics, pose = np.array(camera.intrinsics), np.array(camera.mount_from_camera)
        image = scene.render(intrinsics, pose, camera.width, camera.height)
        depth = image.depth
        if raycaster is not None:
            exact = raycaster.render(intrinsics, pose, depth.shape)[0]
            gaps_px = cv2.distanceTransform((exact == 0).astype(np.uint8), cv2.DIST_L2, 3)
            gaps = gaps_px * depth / intrinsics[0, 0]
            fringe = (image.ids > 0) & (exact == 0) & (gaps < slack)
            depth = np.where((exact > 0) & (np.abs(exact - depth) < slack), exact, depth * ~fringe)
        views.append(DepthView(depth, intrinsics, pose, np.ones_like(depth), image.rgb))
    return views


def read_scene_mesh(draft: Draft, entry: SceneObject) -> Triangles:
    """Return an object's mesh in the scene frame."""
    vertices, faces = read_triangles(draft.folder / entry.mesh)
    return Triangles(transform_points(np.array(entry.scene_from_object), vertices), faces)


def rescan_around(
    draft: Draft, views: list[DepthView], center: np.ndarray, radius: float, device: torch.device
) -> Rescan:
    """Fuse the views into a surface that covers `radius` around `center`, and all of any object there.

    Raises:
        InputError: If no view shows a surface there.
    """
    entries = list(draft.entries.values())
    distance = float(np.median([np.linalg.norm(view.world_from_camera[:3, 3] - center) for view in views]))
    reaches = [FUSED_RADIUS_SHARE * distance, 1.2 * radius]
    for entry in entries:
        gap = np.linalg.norm((np.array(entry.scene_from_object)[:3, 3] - center)[:2])
        half_diagonal = np.linalg.norm(entry.size) / 2
        if gap < radius + half_diagonal:
            reaches.append(1.2 * float(gap + half_diagonal))
    reach = max(reaches)
    # The splats hold no detail that the build's voxels did not.
    typical_depth = max(distance, draft.manifest.built_from.voxel_size_m / VOXEL_DEPTH_SHARE)
    cropped = [_crop_depth(view, center, reach) for view in views]
    try:
        fused = fuse_tsdf(cropped, typical_depth, RELATIVE_DEPTH_NOISE, device)
    except InputError as error:
        raise InputError("the scene has no surface there. Point at the object itself.") from error
    voxel = fused.resolution.voxel
    heights = np.abs(fused.whole.vertices[:, 2])
    level = heights[heights < SUPPORT_BAND_VOXELS * voxel]
    noise = SIGMAS_PER_MEDIAN * float(np.median(level)) if len(level) else 0
    surface = analyze_surface(fused, noise, distance)
    cut_off = np.linalg.norm((surface.vertices - center)[:, :2], axis=1) > reach - 3 * voxel
    return Rescan(views, surface, entries, _find_owners(draft, entries, surface.vertices), cut_off)


def _crop_depth(view: DepthView, center: np.ndarray, reach: float) -> DepthView:
    local = make_pixel_rays(view.intrinsics, view.depth.shape) * view.depth[..., None]
    points = transform_points(view.world_from_camera, local)
    near = np.linalg.norm((points - center)[..., :2], axis=-1) < reach
    return replace(view, depth=view.depth * (near & (points[..., 2] > -MAX_DEPTH_BELOW_SUPPORT_M)))


def _find_owners(draft: Draft, entries: list[SceneObject], points: np.ndarray) -> np.ndarray:
    """Return, for each point, the index in `entries` of its nearest splat's object, or `BACKGROUND_OWNER`."""
    means = [read_ply(draft.folder / draft.manifest.background.splats).means.numpy()]
    owners = [BACKGROUND_OWNER]
    for number, entry in enumerate(entries):
        pose = np.array(entry.scene_from_object)
        files = [(entry.splats, pose), *((part.splats, pose @ part.object_from_part) for part in entry.parts)]
        for file, scene_from_part in files:
            means.append(transform_points(scene_from_part, read_ply(draft.folder / file).means.numpy()))
            owners.append(number)
    nearest = KDTree(np.concatenate(means)).query(points)[1]
    return np.repeat(owners, [len(centers) for centers in means])[nearest]
