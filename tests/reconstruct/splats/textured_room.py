"""A table with grain in front of a striped wall, as splats, and what a scan of it would have seen."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from cuda_kernels.gaussians import concatenate
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import look_at
from reconstruct.scene.splat_operations import make_disc_splats, select_splats
from reconstruct.splats.occlusion import Occlusion, ScanCamera
from reconstruct.splats.separation import SeparatedSplats

VOXEL, HALF_SIDE, WALL_Y = 0.003, 0.2, 0.2
LENS = make_centered_intrinsics(170, 160, 120)
CAMERAS = [ScanCamera(LENS, look_at((x, -0.4, 0.35), (0, 0.05, 0.03)), (120, 160)) for x in (-0.05, 0, 0.05)]


def sample_rectangle(corner, first, second, spacing=VOXEL):
    """Return a grid of points on the rectangle with the sides `first` and `second`, and their normals."""
    u, v = (np.linspace(0, 1, round(np.linalg.norm(side) / spacing) + 1) for side in (first, second))
    points = (corner + u[:, None, None] * first + v[:, None] * second).reshape(-1, 3)
    normal = np.cross(first, second)
    return points, np.tile(normal / np.linalg.norm(normal), (len(points), 1))


def make_box(low, size, **fields):
    low, (x, y, z) = np.array(low, float), np.diag(size)
    faces = [(low, y, x), (low + z, x, y), (low, x, z), (low + y, z, x), (low, z, y), (low + x, y, z)]
    points, normals = map(np.concatenate, zip(*(sample_rectangle(*face) for face in faces), strict=True))
    return SurfacePoints(points, normals, VOXEL, low[2], **fields)


def paint_grain(points):
    """Stripes at a slant, under light that falls off along x."""
    stripes = 0.12 * np.sin(2 * np.pi * (points[:, :2] @ (0.6, 0.8)) / 0.024)
    return (0.55 + 0.4 * points[:, 0] + stripes)[:, None] * (1.0, 0.8, 0.6)


def paint_mottle(points, seed=0):
    """Blotches that do not repeat, so that no copy of the surface predicts another part of it."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(200, 200)), 2.5)
    values = ndimage.map_coordinates(noise / noise.std(), points[:, :2].T / VOXEL + 100, order=1)
    return (0.5 + 0.08 * values)[:, None] * (1.0, 0.8, 0.6)


def make_room(paint=paint_grain):
    side = 2 * HALF_SIDE
    table = sample_rectangle((-HALF_SIDE, -HALF_SIDE, 0), np.array([side, 0, 0]), np.array([0, side, 0]))
    wall = sample_rectangle((-0.3, WALL_Y, 0), np.array([0.6, 0, 0]), np.array([0, 0, 0.25]), 2 * VOXEL)
    bands = (0.6 + 0.15 * np.sin(2 * np.pi * wall[0][:, 2] / 0.04))[:, None] * (0.5, 0.7, 1.0)
    parts = [
        make_disc_splats(*table, paint(table[0]), 0.7 * VOXEL),
        make_disc_splats(*wall, bands, 1.4 * VOXEL),
    ]
    return concatenate(parts)


def scan_room(room, bodies, paint_body=lambda points: np.tile((0.9, 0.1, 0.1), (len(points), 1))):
    """Return the splats of the room and the bodies, without those that the bodies hide from the cameras."""
    parts = [make_disc_splats(b.points, b.normals, paint_body(b.points), 0.7 * VOXEL) for b in bodies]
    owners = np.repeat(np.arange(len(parts) + 1), [len(part) for part in (room, *parts)])
    splats = concatenate([room, *parts])
    hidden = Occlusion(splats, owners, CAMERAS).count_sightings(splats.means.numpy()).hidden & (owners == 0)
    unmarked = np.zeros((~hidden).sum(), bool)
    return SeparatedSplats(select_splats(splats, ~hidden), owners[~hidden], unmarked, unmarked)


def guess_under(room, *places):
    """Return the room with a gray, inferred square of table at each (x, y) place."""
    offsets = room.means[:, None, :2] - torch.tensor(places).reshape(-1, 2)
    is_guess = (offsets.abs().amax(dim=2) < 0.03).any(dim=1)
    return replace(room, sh_dc=room.sh_dc * ~is_guess[:, None]).mark_inferred(is_guess)


def draw(splats, camera):
    """Return the color, the opacity and the depth of a view."""
    rendering = camera.render(splats)
    return (
        rendering.color[0].permute(1, 2, 0).numpy(),
        rendering.opacity[0].numpy(),
        rendering.depth[0].numpy(),
    )


def look_down_on(x, y, z=0.0, distance=0.12):
    """Return a camera as close as a wrist camera, which sees about 11 by 8 cm."""
    return ScanCamera(LENS, look_at((x, y - 0.2 * distance, z + distance), (x, y, z)), (120, 160))
