"""A generated RGB-D scan of a table, whose true shapes are known."""

from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z
from reconstruct.runtime.progress import track
from simbridge.demo import assets as pictures
from simbridge.demo import assets as shapes
from simbridge.demo.assets import CREAM, paint_solid
from simbridge.demo.ray_casting import RayCaster, TexturedSurface, make_cuboid, merge_surfaces

TABLE_SIZE_M = (1.0, 0.7)
TABLE_HEIGHT_M = 0.74
ROOM_WIDTH_M = 3.6
PLACEMENT_RADIUS_M = 0.19  # Every object stands wholly within this distance of the table's middle.
MIN_OBJECT_GAP_M = 0.07

CAMERA_DISTANCE_M = 0.55
ELEVATIONS_DEGREES = (28, 48, 72)  # From the last, a camera sees the bottom of the cup.
FOCAL_LENGTH_WIDTHS = 0.88  # In image widths.
# Colour is the mean of rays at these offsets from a pixel's centre. Depth comes from the first.
SUBPIXEL_OFFSETS = ((0.0, 0.0), (0.39, 0.1), (-0.28, 0.29), (-0.11, -0.39))
COLOR_NOISE_LEVELS = 1.2  # In levels out of 255.


@dataclass(frozen=True)
class TrueObject:
    name: str
    mesh: trimesh.Trimesh  # Closed, in the table's frame: z is up, and 0 on the table top.
    hollow: bool
    surfaces: list[TexturedSurface]


@dataclass(frozen=True)
class Tabletop:
    objects: list[TrueObject]
    scan_from_table: np.ndarray  # Tilted and shifted, so the scan's frame says nothing of gravity.
    seed: int


def make_tabletop(seed: int = 0) -> Tabletop:
    """A box, a can, a cup and a bowl, at places drawn from `seed`."""
    random = np.random.default_rng(seed)
    things = {
        "box": shapes.make_box(),
        "can": shapes.make_can(),
        "cup": shapes.make_cup(),
        "bowl": shapes.make_bowl(),
    }
    radii = [max(np.linalg.norm(s.grid[..., :2], axis=2).max() for s in shape) for shape in things.values()]
    objects = []
    for (name, shape), place in zip(things.items(), _sample_positions(np.array(radii), random), strict=True):
        table_from_object = make_pose(rotation_about_z(random.uniform(0, 2 * np.pi)), (*place, 0))
        surfaces = [surface.transform(table_from_object) for surface in shape]
        objects.append(TrueObject(name, merge_surfaces(surfaces), name in ("cup", "bowl"), surfaces))
    return Tabletop(objects, sample_tilted_frame(random), seed)


def sample_tilted_frame(random: np.random.Generator) -> np.ndarray:
    angles = random.uniform((0, 25, 0), (360, 65, 360))
    return make_pose(Rotation.from_euler("zxz", angles, degrees=True).as_matrix(), random.uniform(-1, 1, 3))


def write_scan(
    tabletop: Tabletop, folder: Path, frames: int = 40, width: int = 640, height: int = 480
) -> None:
    """Photograph the table from an orbit, with a depth camera's faults, in the frame-files format."""
    random = np.random.default_rng([tabletop.seed, 1])
    studio = make_ray_caster(tabletop, random)
    intrinsics = make_centered_intrinsics(FOCAL_LENGTH_WIDTHS * width, width, height)
    folder.mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / "camera-intrinsics.txt", intrinsics, fmt="%.6f")
    pixels = np.dstack([*np.meshgrid(np.arange(width), np.arange(height)), np.ones((height, width))])
    for index in track(range(frames), "Generating the scan"):
        table_from_camera = compute_orbit_pose(index / frames)
        color, depth = _render_rgbd(studio, pixels.astype(np.float32), intrinsics, table_from_camera, random)
        stem = f"frame-{index:06d}"
        Image.fromarray(color).save(folder / f"{stem}.color.jpg", quality=95, subsampling=0)
        Image.fromarray(depth).save(folder / f"{stem}.depth.png", compress_level=1)
        np.savetxt(folder / f"{stem}.pose.txt", tabletop.scan_from_table @ table_from_camera, fmt="%.9f")


def make_ray_caster(tabletop: Tabletop, random: np.random.Generator | None = None) -> RayCaster:
    """The table and the room are drawn from the seed alone, so they are the same without the objects."""
    random = random or np.random.default_rng([tabletop.seed, 1])
    furniture = make_table(random) + [surface for entry in tabletop.objects for surface in entry.surfaces]
    return RayCaster(furniture, make_room(random), random)


def compute_orbit_pose(share: float) -> np.ndarray:
    """`table_from_camera`, `share` of the way through one turn at each elevation."""
    turns = share * len(ELEVATIONS_DEGREES)
    azimuth, elevation = 2 * np.pi * turns - np.pi / 2, np.radians(ELEVATIONS_DEGREES[int(turns)])
    target = np.array([0.0, 0.0, 0.03])
    outward = rotation_about_z(azimuth) @ (np.cos(elevation), 0, np.sin(elevation))
    return look_at(target + CAMERA_DISTANCE_M * outward, target)


def _render_rgbd(
    studio: RayCaster,
    pixels: np.ndarray,
    intrinsics: np.ndarray,
    table_from_camera: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """uint8 colour, and uint16 depth in millimetres."""
    ray_from_pixel = (table_from_camera[:3, :3] @ np.linalg.inv(intrinsics)).astype(np.float32)
    rays = (pixels.reshape(-1, 3) @ ray_from_pixel.T).reshape(pixels.shape)
    offsets = np.array(SUBPIXEL_OFFSETS, np.float32) @ ray_from_pixel[:, :2].T
    colors, depths, normals = zip(
        *(studio.cast(table_from_camera[:3, 3], rays + offset) for offset in offsets), strict=True
    )
    color = 255 / len(colors) * sum(colors) + COLOR_NOISE_LEVELS * random.standard_normal(
        pixels.shape, np.float32
    )
    samples = np.nan_to_num(depths, posinf=0)  # A ray can slip between two walls.
    depth = samples[0]
    facing = np.abs(np.einsum("ijk,ijk->ij", normals[0], rays)) / np.linalg.norm(rays, axis=2)
    on_edge = np.ptp(samples, axis=0) > 0.02 * depth
    grazing = facing < random.uniform(0.08, 0.22, depth.shape)
    noisy = depth + (0.0005 + 0.002 * depth**2) * random.standard_normal(depth.shape)  # 1 mm at 0.5 m.
    millimetres = np.where(on_edge | grazing, 0, 1000 * noisy)
    return color.round().clip(0, 255).astype(np.uint8), millimetres.round().astype(np.uint16)


def _sample_positions(radii: np.ndarray, random: np.random.Generator) -> np.ndarray:
    while True:
        angles = random.uniform(0, 2 * np.pi, len(radii))
        distances = (PLACEMENT_RADIUS_M - radii) * np.sqrt(random.random(len(radii)))
        places = distances[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        pairs = combinations(range(len(radii)), 2)
        if all(
            np.linalg.norm(places[a] - places[b]) > radii[a] + radii[b] + MIN_OBJECT_GAP_M for a, b in pairs
        ):
            return places


def make_table(random: np.random.Generator) -> list[TexturedSurface]:
    x, y = np.divide(TABLE_SIZE_M, 2)
    top, edge = pictures.paint_wood(random, 700, 1000, planks=5), pictures.paint_wood(random, 30, 700)
    surfaces = make_cuboid((-x, -y, -0.03), (x, y, 0), [edge] * 4 + [top, edge])
    leg = edge[:, ::8].transpose(1, 0, 2)
    for foot in np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)]) * (x - 0.06, y - 0.06):
        surfaces += make_cuboid((*(foot - 0.025), -TABLE_HEIGHT_M), (*(foot + 0.025), -0.03), [leg] * 6)[:4]
    return surfaces


def make_room(random: np.random.Generator) -> list[TexturedSurface]:
    half, wall = ROOM_WIDTH_M / 2, pictures.paint_wall(random)
    faces = [wall] * 4 + [paint_solid(CREAM), pictures.paint_tiles(random)]
    outside = make_cuboid((-half, -half, -TABLE_HEIGHT_M), (half, half, 1.7), faces)
    return [TexturedSurface(surface.grid[:, ::-1], surface.picture) for surface in outside]
