"""Remove a robot that was scanned with the scene, and attach its splats to its links."""

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.assets.mesh_splats import MeshSamples, sample_meshes
from reconstruct.bodies.background_collision import remove_faces_in_hulls
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene import splat_operations
from reconstruct.scene.manifest import Robot
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.shadow_casters import fit_shadow_casters
from reconstruct.scene.splat_operations import select_splats, transform_splats
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.scene.supports import get_top_corners
from reconstruct.splats.background_inpainting import inpaint_background
from reconstruct.splats.lighting import StaticShadows
from reconstruct.splats.occlusion import ScanCamera
from reconstruct.splats.resurfacing import LINING_DEPTH_VOXELS
from reconstruct.splats.separation import FOOT_HEIGHT_VOXELS, SPLAT_REACH_VOXELS, SeparatedSplats
from simbridge.calibration.joint_angles import Posture
from simbridge.editing.draft import Draft
from simbridge.robots.importing import ROBOT_SPLATS_FOLDER
from simbridge.robots.model import load_robot_model

ROBOT_MARGIN_VOXELS = 2 * SPLAT_REACH_VOXELS  # A real arm has cables and covers that its model lacks.
MIN_ROBOT_PART_SHARE = 0.5  # An object with this share of its surface on the robot is part of the robot.
MIN_LINK_SPLATS = 20
SAMPLES_PER_LINK, MIN_SAMPLES_PER_ROBOT = 2400, 26_000
BASE_HEIGHT_VOXELS = 16  # The part of the robot up to this height shades the table around its base.


def extract_scanned_robot(draft: Draft, robot: Robot, posture: Posture) -> Robot:
    """Cut the robot and its shadow out of the scene, inpaint beneath it, and return its entry with splats."""
    model = load_robot_model(draft.folder, robot)
    voxel = draft.manifest.built_from.voxel_size_m
    margin = ROBOT_MARGIN_VOXELS * voxel
    meshes = {link: found for link in model.tree.links if (found := read_link_meshes(model.tree, link))}
    count = max(SAMPLES_PER_LINK, MIN_SAMPLES_PER_ROBOT // max(len(meshes), 1))
    samples = {link: sample_meshes(found, count) for link, found in meshes.items()}
    base_from_links = model.tree.base_from_links(posture)
    base = np.array(robot.scene_from_base)
    poses = np.array([base @ base_from_links[link] for link in samples])
    placed = [transform_points(pose, samples[link].points) for link, pose in zip(samples, poses, strict=True)]
    surface = KDTree(np.concatenate(placed))

    path = draft.folder / draft.manifest.background.splats
    parts = _remove_robot_parts(draft, surface, margin)
    background = read_ply(path)
    light = draft.manifest.light
    # If the build took the robot for objects, it has already removed their shadows.
    if not parts and light is not None and light.source == "identified":
        casters = [[], *(fit_shadow_casters(sample.points, cuts=0) for sample in samples.values())]
        clear = surface.query(background.means.numpy())[0] > SPLAT_REACH_VOXELS * voxel
        shadows = StaticShadows(light, casters, np.concatenate([[np.eye(4)], poses]))
        unshadowed = shadows.remove_from(select_splats(background, clear), np.zeros(clear.sum(), np.int32))
        background = concatenate([unshadowed, select_splats(background, ~clear)])
    splats = concatenate([background, *parts])
    gaps, nearest = surface.query(splats.means.numpy())
    heights = splats.means.numpy()[:, 2] - base[2, 3]
    off_ground = np.abs(heights) > np.maximum(gaps, FOOT_HEIGHT_VOXELS * voxel)
    is_robot = (gaps < margin) & off_ground & ((heights > 0) | (gaps < FOOT_HEIGHT_VOXELS * voxel))
    is_robot[len(background) :] = True

    write_ply(path, _inpaint_behind_robot(draft, splats, is_robot, surface.data, base[2, 3]))
    if collision := draft.manifest.background.collision:
        mesh = read_triangles(draft.folder / collision)
        draft.write_background_collision(remove_faces_in_hulls(placed, mesh, margin))
    main, *shelves = draft.manifest.supports
    shelves = [shelf for shelf in shelves if not (surface.query(get_top_corners(shelf))[0] < margin).all()]
    draft.update_manifest(supports=[main, *shelves])

    (draft.folder / ROBOT_SPLATS_FOLDER).mkdir(parents=True, exist_ok=True)
    nearest_links = np.repeat(np.arange(len(placed)), [len(points) for points in placed])[nearest]
    files = {}
    for number, (link, pose) in enumerate(zip(samples, poses, strict=True)):
        rows = is_robot & (nearest_links == number)
        if rows.sum() >= MIN_LINK_SPLATS:
            files[link] = f"{ROBOT_SPLATS_FOLDER}/{number}.ply"
            scanned = transform_splats(select_splats(splats, rows), invert(pose))
            write_ply(draft.folder / files[link], _add_lining(scanned, samples[link], voxel))
    return robot.model_copy(update={"splats": files, "scanned_posture": dict(posture)})


def _inpaint_behind_robot(
    draft: Draft, splats: Gaussians, is_robot: np.ndarray, points: np.ndarray, height: float
) -> Gaussians:
    """Return the background, inpainted around a robot with surface `points` and its base at `height`."""
    voxel = draft.manifest.built_from.voxel_size_m
    points = points[points[:, 2] < height + BASE_HEIGHT_VOXELS * voxel]
    base = SurfacePoints(points, np.zeros_like(points), voxel, float(height))
    unmarked = np.zeros(len(splats), bool)
    separated = SeparatedSplats(splats, is_robot.astype(int), unmarked, unmarked)
    cameras = ScanCamera.from_stored(draft.manifest.scan_cameras)
    separated = inpaint_background(separated, [base], cameras, voxel)
    return select_splats(separated.splats, separated.owners == 0)


def _remove_robot_parts(draft: Draft, surface: KDTree, margin: float) -> list[Gaussians]:
    """Remove the objects that were really parts of the robot, and return their splats in the scene frame."""
    splats = []
    for entry in draft.entries.values():
        pose = np.array(entry.scene_from_object)
        vertices = transform_points(pose, read_triangles(draft.folder / entry.mesh).vertices)
        if entry.unseen is not None and np.mean(surface.query(vertices)[0] < margin) > MIN_ROBOT_PART_SHARE:
            splats.append(transform_splats(read_ply(draft.folder / entry.splats), pose))
            draft.remove(entry.name)
    return splats


def _add_lining(scanned: Gaussians, model: MeshSamples, voxel: float) -> Gaussians:
    """Add splats from a link's model just beneath its scanned splats, to cover its unseen sides."""
    inset = model.points - LINING_DEPTH_VOXELS * voxel * model.normals
    colors = splat_operations.interpolate_colors(scanned, model.points)
    lining = splat_operations.make_disc_splats(inset, model.normals, colors, 0.62 * model.spacing)
    return concatenate([scanned, lining])
