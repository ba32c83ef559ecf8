"""Take a robot that was scanned with the scene out of it, and give its splats to its links."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.assets.mesh_splats import MeshSamples
from reconstruct.bodies.background_collision import remove_faces_in_hulls
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.manifest import Robot, Support
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.shadow_casters import fit_shadow_casters
from reconstruct.scene.splat_operations import (
    interpolate_colors,
    make_disc_splats,
    select_splats,
    transform_splats,
)
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.scene.supports import get_top_corners
from reconstruct.scene.triangles import write_obj
from reconstruct.splats.inpainting import LINING_DEPTH_VOXELS, SupportInpainting
from reconstruct.splats.lighting import StaticShadows
from reconstruct.splats.separation import FOOT_HEIGHT_VOXELS, RIM_WIDTH_VOXELS, SPLAT_REACH_VOXELS
from simbridge.calibration.joint_angles import Posture
from simbridge.editing.draft import Draft
from simbridge.rendering.robot_splats import get_link_samples
from simbridge.robots.importing import ROBOT_SPLATS_FOLDER
from simbridge.robots.model import load_robot_model

ROBOT_MARGIN_VOXELS = (
    2 * SPLAT_REACH_VOXELS
)  # In fusion's voxels. A real arm has cables and covers that its model lacks.
MIN_ROBOT_PART_SHARE = 0.5  # An object with this share of its surface on the robot was a part of that.
MIN_LINK_SPLATS = 20  # Splats of a link.


def extract_scanned_robot(draft: Draft, robot: Robot, posture: Posture) -> Robot:
    model, voxel = load_robot_model(draft.folder, robot), draft.manifest.built_from.voxel_size_m
    dots = {link: own for link, own in get_link_samples(model).items() if len(own.points)}
    in_base, base = model.tree.base_from_links(posture), np.array(robot.scene_from_base)
    poses = np.array([base @ in_base[link] for link in dots])
    placed = [transform_points(pose, own.points) for pose, own in zip(poses, dots.values(), strict=True)]
    surface, links = KDTree(np.concatenate(placed)), np.repeat(np.arange(len(placed)), [*map(len, placed)])

    path = draft.folder / draft.manifest.background.splats
    absorbed, background = _remove_robot_parts(draft, surface, ROBOT_MARGIN_VOXELS * voxel), read_ply(path)
    light = draft.manifest.light
    if (
        not absorbed and light is not None and light.source == "identified"
    ):  # An object's shadow is gone already.
        casters = [[], *(fit_shadow_casters(own.points, cuts=0) for own in dots.values())]
        clear = surface.query(background.means.numpy())[0] > SPLAT_REACH_VOXELS * voxel
        lit = StaticShadows(light, casters, np.concatenate([[np.eye(4)], poses]))
        background = concatenate(
            [
                lit.remove_from(select_splats(background, clear), np.zeros(clear.sum(), np.int32)),
                select_splats(background, ~clear),
            ]
        )
    splats = concatenate([background, *absorbed])
    gaps, nearest = surface.query(splats.means.numpy())
    heights = splats.means.numpy()[:, 2] - base[2, 3]
    off_ground = np.abs(heights) > np.maximum(gaps, FOOT_HEIGHT_VOXELS * voxel)
    own = (
        (gaps < ROBOT_MARGIN_VOXELS * voxel)
        & off_ground
        & ((heights > 0) | (gaps < FOOT_HEIGHT_VOXELS * voxel))
    )
    own[len(background) :] = True

    skin = SurfacePoints(surface.data, np.zeros_like(surface.data), voxel, float(base[2, 3]))
    skin = replace(
        skin, points=skin.points[skin.points[:, 2] < skin.base_height + 4 * SPLAT_REACH_VOXELS * voxel]
    )
    level = ~own & (np.abs(heights) < SPLAT_REACH_VOXELS * voxel)
    at_foot = level & (
        skin.footprint_distances(splats.means.numpy()[:, :2], SPLAT_REACH_VOXELS * voxel)
        < RIM_WIDTH_VOXELS * voxel
    )
    patch = SupportInpainting(
        skin, select_splats(splats, level & ~at_foot), voxel, SPLAT_REACH_VOXELS * voxel
    )
    write_ply(
        path,
        concatenate(
            [
                select_splats(splats, ~own & ~at_foot),
                *[patch.splats(RIM_WIDTH_VOXELS * voxel)] * bool(level.any()),
            ]
        ),
    )
    _clear_collision(draft, placed, ROBOT_MARGIN_VOXELS * voxel)
    main, *others = draft.manifest.supports
    draft.update_manifest(
        supports=[
            main,
            *(each for each in others if not _lies_on(each, surface, ROBOT_MARGIN_VOXELS * voxel)),
        ]
    )

    (draft.folder / ROBOT_SPLATS_FOLDER).mkdir(parents=True, exist_ok=True)
    files = {}
    for number, (link, pose) in enumerate(zip(dots, poses, strict=True)):
        rows = own & (links[nearest] == number)
        if rows.sum() >= MIN_LINK_SPLATS:
            files[link] = f"{ROBOT_SPLATS_FOLDER}/{number}.ply"
            write_ply(
                draft.folder / files[link],
                _add_lining(transform_splats(select_splats(splats, rows), invert(pose)), dots[link], voxel),
            )
    return robot.model_copy(update={"splats": files, "scanned_posture": dict(posture)})


def _remove_robot_parts(draft: Draft, surface: KDTree, reach: float) -> list[Gaussians]:
    """Remove the objects that were the robot, and return their splats in the scene frame."""
    found = []
    for entry in draft.entries.values():
        pose = np.array(entry.scene_from_object)
        vertices = transform_points(pose, read_triangles(draft.folder / entry.mesh).vertices)
        if entry.unseen is not None and np.mean(surface.query(vertices)[0] < reach) > MIN_ROBOT_PART_SHARE:
            found.append(transform_splats(read_ply(draft.folder / entry.splats), pose))
            draft.remove(entry.name)
    return found


def _lies_on(support: Support, surface: KDTree, reach: float) -> bool:
    return bool((surface.query(get_top_corners(support))[0] < reach).all())


def _clear_collision(draft: Draft, links: list[np.ndarray], margin: float) -> None:
    background = draft.manifest.background
    if background.collision is None:
        return
    path = draft.folder / background.collision
    rest = remove_faces_in_hulls(links, read_triangles(path), margin)
    if len(rest.faces):
        write_obj(path, [rest])
    else:
        path.unlink()
        draft.update_manifest(background=background.model_copy(update={"collision": None}))


def _add_lining(scanned: Gaussians, dots: MeshSamples, voxel: float) -> Gaussians:
    """With its model just beneath, for the sides that the scan did not see."""
    inset = dots.points - LINING_DEPTH_VOXELS * voxel * dots.normals
    return concatenate(
        [
            scanned,
            make_disc_splats(
                inset, dots.normals, interpolate_colors(scanned, dots.points), 0.62 * dots.spacing
            ),
        ]
    )
