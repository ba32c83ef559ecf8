"""Generate an RGB-D scan of a table with objects of known shape."""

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
from simbridge.demo import assets
from simbridge.demo.ray_casting import RayCaster, TexturedSurface, make_cuboid, merge_surfaces

TABLE_SIZE_M = (1.0, 0.7)
TABLE_HEIGHT_M = 0.74
ROOM_WIDTH_M = 3.6
PLACEMENT_RADIUS_M = 0.19  # Every object stands wholly within this distance of the table's middle.
MIN_OBJECT_GAP_M = 0.07

CAMERA_DISTANCE_M = 0.55
ELEVATIONS_DEGREES = (28, 48, 72)  # The highest orbit sees the bottom of the cup.
FOCAL_LENGTH_WIDTHS = 0.88  # The focal length as a multiple of the image width.
# Color is the mean of rays at these offsets from a pixel's center. Depth comes from the first.
SUBPIXEL_OFFSETS = ((0.0, 0.0), (0.39, 0.1), (-0.28, 0.29), (-0.11, -0.39))
COLOR_NOISE_LEVELS = 1.2  # The standard deviation, in 8-bit levels.


@dataclass(frozen=True)
class TrueObject:
    name: str
    mesh: trimesh.Trimesh  # Watertight, in the table's frame, where z points up from the table top.
    hollow: bool
    surfaces: list[TexturedSurface]


@dataclass(frozen=True)
class Tabletop:
    objects: list[TrueObject]
    scan_from_table: np.ndarray  # A tilt and a shift, so that the scan's frame does not reveal gravity.
    seed: int


def make_tabletop(seed: int = 0) -> Tabletop:
    """Place a box, a can, a cup and a bowl at random poses drawn from `seed`."""
    rng = np.random.default_rng(seed)
    names = ("box", "can", "cup", "bowl")
    shapes = (assets.make_box(), assets.make_can(), assets.make_cup(), assets.make_bowl())
    radii = [max(np.linalg.norm(s.grid[..., :2], axis=2).max() for s in shape) for shape in shapes]
    objects = []
    for name, shape, position in zip(names, shapes, _sample_positions(np.array(radii), rng), strict=True):
        table_from_object = make_pose(rotation_about_z(rng.uniform(0, 2 * np.pi)), (*position, 0))
        surfaces = [surface.transform(table_from_object) for surface in shape]
        objects.append(TrueObject(name, merge_surfaces(surfaces), name in ("cup", "bowl"), surfaces))
    return Tabletop(objects, sample_tilted_frame(rng), seed)


def sample_tilted_frame(rng: np.random.Generator) -> np.ndarray:
    angles = rng.uniform((0, 25, 0), (360, 65, 360))
    return make_pose(Rotation.from_euler("zxz", angles, degrees=True).as_matrix(), rng.uniform(-1, 1, 3))


def write_scan(
    tabletop: Tabletop, folder: Path, frames: int = 40, width: int = 640, height: int = 480
) -> None:
    """Render the table from an orbit with depth sensor noise, and write it in the frame-files format."""
    rng = np.random.default_rng([tabletop.seed, 1])
    caster = make_ray_caster(tabletop, rng)
    intrinsics = make_centered_intrinsics(FOCAL_LENGTH_WIDTHS * width, width, height)
    folder.mkdir(parents=True, exist_ok=True)
    np.savetxt(folder / "camera-intrinsics.txt", intrinsics, fmt="%.6f")
    pixels = np.dstack([*np.meshgrid(np.arange(width), np.arange(height)), np.ones((height, width))])
    for index in track(range(frames), "Generating the scan"):
        table_from_camera = compute_orbit_pose(index / frames)
        color, depth = _render_rgbd(caster, pixels.astype(np.float32), intrinsics, table_from_camera, rng)
        stem = f"frame-{index:06d}"
        Image.fromarray(color).save(folder / f"{stem}.color.jpg", quality=95, subsampling=0)
        Image.fromarray(depth).save(folder / f"{stem}.depth.png", compress_level=1)
        np.savetxt(folder / f"{stem}.pose.txt", tabletop.scan_from_table @ table_from_camera, fmt="%.9f")


def make_ray_caster(tabletop: Tabletop, rng: np.random.Generator | None = None) -> RayCaster:
    """Return a ray caster for the tabletop. The table's and room's textures do not depend on the objects."""
    rng = rng or np.random.default_rng([tabletop.seed, 1])
    furniture = make_table(rng) + [surface for entry in tabletop.objects for surface in entry.surfaces]
    return RayCaster(furniture, make_room(rng), rng)


def compute_orbit_pose(share: float) -> np.ndarray:
    """Return `table_from_camera` at the fraction `share` of the scan, which orbits once per elevation."""
    turns = share * len(ELEVATIONS_DEGREES)
    azimuth, elevation = 2 * np.pi * turns - np.pi / 2, np.radians(ELEVATIONS_DEGREES[int(turns)])
    target = np.array([0.0, 0.0, 0.03])
    outward = rotation_about_z(azimuth) @ (np.cos(elevation), 0, np.sin(elevation))
    return look_at(target + CAMERA_DISTANCE_M * outward, target)


def _render_rgbd(
    caster: RayCaster,
    pixels: np.ndarray,
    intrinsics: np.ndarray,
    table_from_camera: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Render a noisy frame, as uint8 color and uint16 depth in millimeters."""
    ray_from_pixel = (table_from_camera[:3, :3] @ np.linalg.inv(intrinsics)).astype(np.float32)
    rays = (pixels.reshape(-1, 3) @ ray_from_pixel.T).reshape(pixels.shape)
    offsets = np.array(SUBPIXEL_OFFSETS, np.float32) @ ray_from_pixel[:, :2].T
    hits = [caster.cast(table_from_camera[:3, 3], rays + offset) for offset in offsets]
    colors, depths, normals = zip(*hits, strict=True)
    noise = COLOR_NOISE_LEVELS * rng.standard_normal(pixels.shape, np.float32)
    color = 255 / len(colors) * sum(colors) + noise
    samples = np.nan_to_num(depths, posinf=0)  # A ray can slip between two walls.
    depth = samples[0]
    facing = np.abs(np.einsum("ijk,ijk->ij", normals[0], rays)) / np.linalg.norm(rays, axis=2)
    on_edge = np.ptp(samples, axis=0) > 0.02 * depth
    grazing = facing < rng.uniform(0.08, 0.22, depth.shape)
    noisy = depth + (0.0005 + 0.002 * depth**2) * rng.standard_normal(depth.shape)  # 1 mm at 0.5 m.
    millimeters = np.where(on_edge | grazing, 0, 1000 * noisy)
    return color.round().clip(0, 255).astype(np.uint8), millimeters.round().astype(np.uint16)


def _sample_positions(radii: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    while True:
        angles = rng.uniform(0, 2 * np.pi, len(radii))
        distances = (PLACEMENT_RADIUS_M - radii) * np.sqrt(rng.random(len(radii)))
        centers = distances[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        pairs = combinations(range(len(radii)), 2)
        if all(
            np.linalg.norm(centers[a] - centers[b]) > radii[a] + radii[b] + MIN_OBJECT_GAP_M for a, b in pairs
        ):
            return centers


def make_table(rng: np.random.Generator) -> list[TexturedSurface]:
    x, y = np.divide(TABLE_SIZE_M, 2)
    top, edge = assets.paint_wood(rng, 700, 1000, planks=5), assets.paint_wood(rng, 30, 700)
    surfaces = make_cuboid((-x, -y, -0.03), (x, y, 0), [edge] * 4 + [top, edge])
    leg = edge[:, ::8].transpose(1, 0, 2)
    for foot in np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)]) * (x - 0.06, y - 0.06):
        surfaces += make_cuboid((*(foot - 0.025), -TABLE_HEIGHT_M), (*(foot + 0.025), -0.03), [leg] * 6)[:4]
    return surfaces


def make_room(rng: np.random.Generator) -> list[TexturedSurface]:
    half, wall = ROOM_WIDTH_M / 2, assets.paint_wall(rng)
    faces = [wall] * 4 + [assets.paint_solid(assets.CREAM), assets.paint_tiles(rng)]
    outside = make_cuboid((-half, -half, -TABLE_HEIGHT_M), (half, half, 1.7), faces)
    return [TexturedSurface(surface.grid[:, ::-1], surface.texture) for surface in outside]
