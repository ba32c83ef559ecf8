"""Take a robot that was scanned with the scene out of it, and give its splats to its links."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.assets.mesh_splats import Dots
from reconstruct.bodies.background_collision import clear_of
from reconstruct.core.surface_points import Skin
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.discs import discs
from reconstruct.scene.manifest import Robot, Support
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.shadow_casters import casters_of
from reconstruct.scene.splat_colors import colors_at, rows_of
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.scene.splat_transforms import moved
from reconstruct.scene.supports import top_corners
from reconstruct.scene.triangles import write_obj
from reconstruct.splats.inpainting import Patch
from reconstruct.splats.interior import DEPTH
from reconstruct.splats.separation import FOOT, REACH, RIM
from reconstruct.splats.shadow_removal import Shading
from simbridge.calibration.joints import Posture
from simbridge.editing.draft import Draft
from simbridge.rendering.robot_splats import link_dots
from simbridge.robots.importing import SPLATS_FOLDER
from simbridge.robots.model import robot_model

ROBOT_REACH = 2 * REACH  # In fusion's voxels. A real arm has cables and covers that its model lacks.
PART_OF_ROBOT = 0.5  # An object with this share of its surface on the robot was a part of that.
LEAST_SCANNED = 20  # Splats of a link.


def take_out(draft: Draft, robot: Robot, posture: Posture) -> Robot:
    model, voxel = robot_model(draft.folder, robot), draft.manifest.built_from.voxel_size_m
    dots = {link: own for link, own in link_dots(model).items() if len(own.points)}
    in_base, base = model.tree.base_from_links(posture), np.array(robot.scene_from_base)
    poses = np.array([base @ in_base[link] for link in dots])
    placed = [transform_points(pose, own.points) for pose, own in zip(poses, dots.values(), strict=True)]
    surface, links = KDTree(np.concatenate(placed)), np.repeat(np.arange(len(placed)), [*map(len, placed)])

    path = draft.folder / draft.manifest.background.splats
    absorbed, background = _absorbed(draft, surface, ROBOT_REACH * voxel), read_ply(path)
    light = draft.manifest.light
    if (
        not absorbed and light is not None and light.source == "identified"
    ):  # An object's shadow is gone already.
        casters = [[], *(casters_of(own.points, cuts=0) for own in dots.values())]
        clear = surface.query(background.means.numpy())[0] > REACH * voxel
        lit = Shading(light, casters, np.concatenate([[np.eye(4)], poses]))
        background = concatenate(
            [
                lit.remove_from(rows_of(background, clear), np.zeros(clear.sum(), np.int32)),
                rows_of(background, ~clear),
            ]
        )
    splats = concatenate([background, *absorbed])
    gaps, nearest = surface.query(splats.means.numpy())
    heights = splats.means.numpy()[:, 2] - base[2, 3]
    off_ground = np.abs(heights) > np.maximum(gaps, FOOT * voxel)
    own = (gaps < ROBOT_REACH * voxel) & off_ground & ((heights > 0) | (gaps < FOOT * voxel))
    own[len(background) :] = True

    skin = Skin(surface.data, np.zeros_like(surface.data), voxel, float(base[2, 3]))
    skin = replace(skin, points=skin.points[skin.points[:, 2] < skin.base_height + 4 * REACH * voxel])
    level = ~own & (np.abs(heights) < REACH * voxel)
    at_foot = level & (skin.footprint_distances(splats.means.numpy()[:, :2], REACH * voxel) < RIM * voxel)
    patch = Patch(skin, rows_of(splats, level & ~at_foot), voxel, REACH * voxel)
    write_ply(
        path,
        concatenate([rows_of(splats, ~own & ~at_foot), *[patch.splats(RIM * voxel)] * bool(level.any())]),
    )
    _clear_collision(draft, placed, ROBOT_REACH * voxel)
    main, *others = draft.manifest.supports
    draft.update_manifest(
        supports=[main, *(each for each in others if not _lies_on(each, surface, ROBOT_REACH * voxel))]
    )

    (draft.folder / SPLATS_FOLDER).mkdir(parents=True, exist_ok=True)
    files = {}
    for number, (link, pose) in enumerate(zip(dots, poses, strict=True)):
        rows = own & (links[nearest] == number)
        if rows.sum() >= LEAST_SCANNED:
            files[link] = f"{SPLATS_FOLDER}/{number}.ply"
            write_ply(
                draft.folder / files[link],
                _lined(moved(rows_of(splats, rows), invert(pose)), dots[link], voxel),
            )
    return robot.model_copy(update={"splats": files, "scanned_posture": dict(posture)})


def _absorbed(draft: Draft, surface: KDTree, reach: float) -> list[Gaussians]:
    """Remove the objects that were the robot, and return their splats in the scene frame."""
    found = []
    for entry in draft.entries.values():
        pose = np.array(entry.scene_from_object)
        vertices = transform_points(pose, read_triangles(draft.folder / entry.mesh).vertices)
        if entry.unseen is not None and np.mean(surface.query(vertices)[0] < reach) > PART_OF_ROBOT:
            found.append(moved(read_ply(draft.folder / entry.splats), pose))
            draft.remove(entry.name)
    return found


def _lies_on(support: Support, surface: KDTree, reach: float) -> bool:
    return bool((surface.query(top_corners(support))[0] < reach).all())


def _clear_collision(draft: Draft, links: list[np.ndarray], margin: float) -> None:
    background = draft.manifest.background
    if background.collision is None:
        return
    path = draft.folder / background.collision
    rest = clear_of(links, read_triangles(path), margin)
    if len(rest.faces):
        write_obj(path, [rest])
    else:
        path.unlink()
        draft.update_manifest(background=background.model_copy(update={"collision": None}))


def _lined(scanned: Gaussians, dots: Dots, voxel: float) -> Gaussians:
    """With its model just beneath, for the sides that the scan did not see."""
    inset = dots.points - DEPTH * voxel * dots.normals
    return concatenate(
        [scanned, discs(inset, dots.normals, colors_at(scanned, dots.points), 0.62 * dots.spacing)]
    )
