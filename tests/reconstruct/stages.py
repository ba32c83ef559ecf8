"""Small generated scans of shapes whose sizes are known."""

import numpy as np
import open3d
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import look_at, make_pose, rotation_about_z

WIDTH, HEIGHT = 240, 180
INTRINSICS = np.array([[210.0, 0, 119.5], [0, 210.0, 89.5], [0, 0, 1]])
# Far from level, so that nothing can be taken from the scan's axes.
SCAN_FROM_STAGE = make_pose(Rotation.from_rotvec((1.9, -0.7, 0.4)).as_matrix(), (3.0, -1.0, 0.5))
TAN, GREY, RED, BLUE = (0.7, 0.55, 0.35), (0.5, 0.5, 0.55), (0.9, 0.1, 0.1), (0.1, 0.2, 0.9)
GREEN = (0.2, 0.7, 0.3)


def block(size, at=(0, 0, 0), color=RED):
    """`at` is the middle of the underside."""
    return trimesh.creation.box(size).apply_translation(np.add(at, (0, 0, size[2] / 2))), color


def cup(at, radius=0.04, height=0.08, wall=0.009, color=BLUE):
    inner = radius - wall
    profile = [(0, 0), (radius, 0), (radius, height), (inner, height), (inner, wall), (0, wall)]
    return trimesh.creation.revolve(profile, sections=48).apply_translation(at), color


def table():
    """Its top is at z = 0, and the floor beneath is far larger."""
    return [block((0.8, 0.6, 0.03), (0, 0, -0.03), TAN), block((6, 6, 0.1), (0, 0, -0.8), GREY)]


def orbit(count=16, distance=0.5, elevations=(35, 70), roll=0.0, target=(0, 0, 0.02)):
    poses = []
    for index in range(count):
        elevation = np.radians(elevations[index % len(elevations)])
        outward = rotation_about_z(2 * np.pi * index / count) @ (np.cos(elevation), 0, np.sin(elevation))
        poses.append(look_at(target + distance * outward, target) @ make_pose(rotation_about_z(roll)))
    return poses


def clutter():
    """Enough shapes that no two sides look alike."""
    return [
        *table(),
        block((0.1, 0.07, 0.06)),
        block((0.06, 0.06, 0.08), (0.14, 0.08, 0), BLUE),
        block((0.05, 0.12, 0.1), (-0.12, -0.06, 0), GREEN),
    ]


def disturb(folder, metres=0.005, degrees=0.5):
    """Move and turn every pose by that much, each in its own direction."""
    random = np.random.default_rng(0)
    for path in sorted(folder.glob("*.pose.txt")):
        turn, shift = (vector / np.linalg.norm(vector) for vector in random.normal(size=(2, 3)))
        jolt = make_pose(Rotation.from_rotvec(np.radians(degrees) * turn).as_matrix(), metres * shift)
        np.savetxt(path, np.loadtxt(path) @ jolt)
    return folder


def trajectory_error(poses, true_poses):
    """The RMS distance between the cameras, once the two paths are laid on each other."""
    ours, theirs = (np.array(each)[:, :3, 3] for each in (poses, true_poses))
    centred = (points - points.mean(axis=0) for points in (ours, theirs))
    return Rotation.align_vectors(*centred)[1] / np.sqrt(len(ours))


def write_scan(folder, things, poses, reach=4.0, blind=lambda points: False, lamp=None):
    """Depth has 0.7 mm of noise, and is missing beyond `reach` and where `blind` says so.

    A `lamp` of (N, 3) points casts shadows, which have 40% of the light.
    """
    random = np.random.default_rng(0)
    caster = open3d.t.geometry.RaycastingScene()
    for mesh, _ in things:
        caster.add_triangles(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32))
    palette = np.array([*(color for _, color in things), (1, 1, 1)])
    pixels = np.dstack([*np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), np.ones((HEIGHT, WIDTH))])
    folder.mkdir(parents=True)
    np.savetxt(folder / "camera-intrinsics.txt", INTRINSICS)
    for index, pose in enumerate(poses):
        rays = pixels @ np.linalg.inv(INTRINSICS).T @ pose[:3, :3].T
        hits = caster.cast_rays(
            np.dstack([np.broadcast_to(pose[:3, 3], rays.shape), rays]).astype(np.float32)
        )
        depth = np.nan_to_num(hits["t_hit"].numpy(), posinf=0)
        points = pose[:3, 3] + rays * depth[..., None]
        pattern = 0.85 + 0.15 * np.sin(points @ (60, 45, 70)) * np.cos(points @ (-35, 55, 20))
        color = palette[np.minimum(hits["geometry_ids"].numpy(), len(things))] * pattern[..., None]
        if lamp is not None:
            to_lamp = (np.dstack([np.add(points, (0, 0, 1e-3)), spot - points]) for spot in lamp)
            hidden = [caster.test_occlusions(each.astype(np.float32), tfar=1.0).numpy() for each in to_lamp]
            color *= np.sqrt(1 - 0.6 * np.mean(hidden, axis=0))[..., None]
        known = (depth > 0) & (depth < reach) & ~np.asarray(blind(points))
        millimetres = known * (1000 * depth + 0.7 * random.standard_normal(depth.shape))
        stem = folder / f"frame-{index:06d}"
        Image.fromarray(np.rint(255 * color).astype(np.uint8)).save(f"{stem}.color.png", compress_level=1)
        Image.fromarray(np.rint(millimetres).astype(np.uint16)).save(f"{stem}.depth.png", compress_level=1)
        np.savetxt(f"{stem}.pose.txt", SCAN_FROM_STAGE @ pose)
    return folder
