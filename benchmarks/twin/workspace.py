"""Sample the stand-in's workspace from a seed. Every value here is hidden from simbridge.

Poses are in the table's frame, whose origin is the middle of the table top. The robot stands toward -x.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import shapely
from numpy.random import Generator
from scipy import ndimage

from benchmarks.ycb.textures import draw_label, sample_color
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z, transform_points
from simbridge.demo import assets
from simbridge.demo.ray_casting import TexturedSurface, make_cuboid, revolve_profile
from simbridge.demo.tabletop import TABLE_HEIGHT_M, make_table

TARGET = "box"
# The objects of a group touch each other.
CLUTTER_GROUPS = (("carton", "can"), ("bottle", "carton"), ("can",), ("book",))
MAX_CLUTTER_RADIUS_M = 0.27  # From the middle of the table.
MIN_TARGET_CLEARANCE_M = 0.1  # From the target's center to any other object.
MIN_GROUP_GAP_M, TOUCHING_GAP_M = 0.02, 0.0002

CEILING_HEIGHT_M = 1.7
WALL_PIXELS_PER_M, POSTERS_PER_WALL = 250, 6
TOP_FACE = 4  # The index of a cuboid's upper face.

# The arm's joint stiffnesses in N m / rad and its friction in N m vary around these.
TYPICAL_STIFFNESS = np.array([2500.0, 2500, 2000, 2000, 600, 500, 300])
TYPICAL_JOINT_FRICTION = np.array([1.2, 1.5, 1.0, 1.2, 0.4, 0.3, 0.2])


class Solid(NamedTuple):
    """An upright collision shape, centered on its object's z axis."""

    kind: Literal["box", "cylinder"]
    size: tuple[float, float, float]
    bottom: float = 0.0


@dataclass(frozen=True)
class Item:
    """An object. Its frame has the origin in the middle of its underside, and x along its length."""

    surfaces: list[TexturedSurface]
    solids: list[Solid]  # The lowest is the first, and the widest.
    mass: float
    pose: np.ndarray  # As scanned.

    @property
    def size(self) -> np.ndarray:
        return np.array([*self.solids[0].size[:2], sum(solid.size[2] for solid in self.solids)])

    @property
    def footprint(self) -> shapely.Polygon:
        corners = np.array([(1, 1, 0), (-1, 1, 0), (-1, -1, 0), (1, -1, 0)]) * self.size / 2
        return shapely.Polygon(transform_points(self.pose, corners)[:, :2])


@dataclass(frozen=True)
class Camera:
    mount_from_camera: np.ndarray
    field_of_view: float  # From top to bottom, in degrees.
    gains: np.ndarray  # On the light in each color channel.
    gamma: float


@dataclass(frozen=True)
class Motors:
    stiffness: np.ndarray
    lags: np.ndarray  # Damping over stiffness, in seconds.
    friction: np.ndarray
    gravity_compensation: float  # The fraction of the arm's weight that its controller cancels.
    delay: float


@dataclass(frozen=True)
class Lighting:
    """A dim room with a warm lamp, which casts the shadows, and cool light from a window opposite."""

    lamp_position: np.ndarray
    lamp_color: np.ndarray
    window_direction: np.ndarray
    window_color: np.ndarray
    ambient: float


@dataclass(frozen=True)
class Workspace:
    scenery: list[TexturedSurface]  # The table and the room.
    items: dict[str, Item]
    lighting: Lighting
    cameras: dict[str, Camera]
    table_from_base: np.ndarray
    robot_tint: np.ndarray  # It multiplies the colors of the robot's meshes.
    motors: Motors
    table_friction: float
    finger_friction: float


def sample_workspace(seed: int) -> Workspace:
    rng = np.random.default_rng(seed)
    base_position = rng.uniform((-0.49, -0.05, 0), (-0.45, 0.05, 0))
    return Workspace(
        scenery=_make_table(rng) + _make_room(rng),
        items=_place_items(rng),
        lighting=_sample_lighting(rng),
        cameras=_sample_cameras(rng),
        table_from_base=make_pose(rotation_about_z(rng.uniform(-0.1, 0.1)), base_position),
        robot_tint=rng.uniform(0.8, 0.95) * rng.uniform(0.93, 1, 3),
        motors=Motors(
            stiffness=TYPICAL_STIFFNESS * rng.uniform(0.75, 1.25, 7),
            lags=rng.uniform(0.025, 0.055, 7),
            friction=TYPICAL_JOINT_FRICTION * rng.uniform(0.7, 1.3, 7),
            gravity_compensation=rng.uniform(0.96, 0.99),
            delay=rng.uniform(0.02, 0.05),
        ),
        table_friction=rng.uniform(0.25, 0.5),
        finger_friction=rng.uniform(0.6, 1.1),
    )


def _make_table(rng: Generator) -> list[TexturedSurface]:
    """Make a table of stained planks, with dark specks."""
    top = assets.paint_wood(rng, 1000, 700, planks=int(rng.choice([4, 8, 10]))).transpose(1, 0, 2)
    top = top ** rng.uniform(1.3, 1.8)
    specks = ndimage.gaussian_filter(rng.standard_normal(top.shape[:2]), 2.5)
    shade = 1 - 0.5 * np.clip(specks / specks.std() - 2, 0, 1)
    surfaces = make_table(rng)
    surfaces[TOP_FACE] = replace(surfaces[TOP_FACE], texture=top * shade[..., None])
    stain = rng.uniform((0.7, 0.8, 0.9), (0.95, 1, 1.3))
    return [replace(surface, texture=surface.texture * stain) for surface in surfaces]


def _make_room(rng: Generator) -> list[TexturedSurface]:
    low = (-rng.uniform(1.45, 1.7), -rng.uniform(1.05, 1.3), -TABLE_HEIGHT_M)
    high = (rng.uniform(1.05, 1.5), rng.uniform(1.05, 1.3), CEILING_HEIGHT_M)
    length, width, height = np.subtract(high, low)
    paint = 0.55 + 0.35 * np.divide(sample_color(rng), 255)
    walls = [_paint_wall(rng, side, height, paint) for side in (length, width, length, width)]
    faces = [*walls, assets.paint_solid(assets.CREAM), assets.paint_tiles(rng) * rng.uniform(0.6, 1.1, 3)]
    return [replace(face, grid=face.grid[:, ::-1]) for face in make_cuboid(low, high, faces)]


def _paint_wall(rng: Generator, width: float, height: float, paint: np.ndarray) -> np.ndarray:
    """Paint striped wallpaper with posters, which hang low enough for the cameras to see."""
    rows, columns = round(WALL_PIXELS_PER_M * height), round(WALL_PIXELS_PER_M * width)
    stripes = 1 - 0.12 * (np.arange(columns) // rng.integers(12, 30) % 2)
    texture = np.ones((rows, 1, 1)) * stripes[:, None] * paint
    for _ in range(POSTERS_PER_WALL):
        poster_width, poster_height = rng.uniform(0.06, 0.11, 2)
        poster = draw_label(poster_width, poster_height, sample_color(rng), rng)
        top = rng.integers(rows // 2, rows - poster.shape[0])
        left = rng.integers(columns - poster.shape[1])
        texture[top : top + poster.shape[0], left : left + poster.shape[1]] = poster
    return texture


def _place_items(rng: Generator) -> dict[str, Item]:
    """Stand the target near the middle of the table, and the groups of other objects around it."""
    target = _make_item(rng, TARGET)
    position = rng.uniform((-0.02, -0.03, 0), (0.03, 0.03, 0))
    items = {TARGET: replace(target, pose=make_pose(rotation_about_z(rng.uniform(0, np.pi)), position))}
    groups = [[_make_item(rng, kind) for kind in kinds] for kinds in CLUTTER_GROUPS]
    taken = shapely.Point(position[:2]).buffer(MIN_TARGET_CLEARANCE_M)
    allowed = shapely.Point(0, 0).buffer(MAX_CLUTTER_RADIUS_M)
    for kinds, group in zip(CLUTTER_GROUPS, groups, strict=True):
        while True:
            placed = _line_up(rng, group)
            footprint = shapely.union_all([item.footprint for item in placed])
            if allowed.contains(footprint) and not taken.intersects(footprint):
                break
        taken = taken.union(footprint.buffer(MIN_GROUP_GAP_M))
        for kind, item in zip(kinds, placed, strict=True):
            items[f"{kind}_{len(items)}"] = item
    return items


def _line_up(rng: Generator, group: list[Item]) -> list[Item]:
    """Stand the items side by side, at a random place."""
    position = (*rng.uniform(-MAX_CLUTTER_RADIUS_M, MAX_CLUTTER_RADIUS_M, 2), 0)
    table_from_group = make_pose(rotation_about_z(rng.uniform(0, 2 * np.pi)), position)
    widths = np.array([item.size[1] + TOUCHING_GAP_M for item in group])
    return [
        replace(item, pose=table_from_group @ make_pose(translation=(0, y, 0)))
        for item, y in zip(group, widths.cumsum() - widths / 2, strict=True)
    ]


def _make_item(rng: Generator, kind: str) -> Item:
    if kind in ("can", "bottle"):
        return _make_round_item(rng, has_neck=kind == "bottle")
    smallest, largest = {
        TARGET: ((0.07, 0.042, 0.1), (0.085, 0.052, 0.115)),
        "carton": ((0.06, 0.035, 0.05), (0.1, 0.055, 0.11)),
        "book": ((0.1, 0.07, 0.02), (0.13, 0.09, 0.035)),
    }[kind]
    length, width, height = rng.uniform(smallest, largest).tolist()
    color = sample_color(rng)
    sides = [(length, height), (width, height)] * 2 + [(length, width)] * 2
    labels = [draw_label(*side, color, rng) for side in sides]
    surfaces = make_cuboid((-length / 2, -width / 2, 0), (length / 2, width / 2, height), labels)
    mass = rng.uniform(350, 750) * length * width * height
    return Item(surfaces, [Solid("box", (length, width, height))], mass, np.eye(4))


def _make_round_item(rng: Generator, has_neck: bool) -> Item:
    radius, height = rng.uniform((0.024, 0.06), (0.034, 0.1)).tolist()
    color = sample_color(rng)
    label = np.hstack([draw_label(np.pi * radius, height, color, rng) for _ in range(2)])
    surfaces = [
        revolve_profile([(0, height), (radius, height)], assets.paint_can_lid()),
        revolve_profile([(radius, height), (radius, 0)], label),
        revolve_profile([(radius, 0), (0, 0)], assets.paint_solid(assets.STEEL)),
    ]
    solids = [Solid("cylinder", (2 * radius, 2 * radius, height))]
    if has_neck:
        neck, top = radius / 2, height + 0.03
        cap = assets.paint_solid((color[0], color[1], color[2]))
        surfaces[0] = revolve_profile([(neck, height), (radius, height)], cap)
        surfaces.append(revolve_profile([(neck, top), (neck, height)], cap))
        surfaces.append(revolve_profile([(0, top), (neck, top)], assets.paint_can_lid()))
        solids.append(Solid("cylinder", (2 * neck, 2 * neck, top - height), height))
    return Item(surfaces, solids, rng.uniform(0.15, 0.35), np.eye(4))


def _sample_lighting(rng: Generator) -> Lighting:
    azimuth, elevation = rng.uniform((-70, 46), (110, 58))
    return Lighting(
        lamp_position=rng.uniform(1.3, 1.45) * _make_direction(azimuth, elevation),
        lamp_color=rng.uniform(0.6, 0.75) * np.array([1, rng.uniform(0.86, 0.94), rng.uniform(0.68, 0.8)]),
        window_direction=-_make_direction(azimuth + rng.uniform(120, 240), 25),
        window_color=rng.uniform(0.12, 0.22) * np.array([0.75, 0.87, 1]),
        ambient=rng.uniform(0.28, 0.38),
    )


def _sample_cameras(rng: Generator) -> dict[str, Camera]:
    """Return the policies' cameras `fixed` and `wrist`, and the `scanner`, which is posed for each frame."""
    focus = rng.uniform((-0.09, -0.02, 0.14), (-0.06, 0.02, 0.17))
    outward = _make_direction(rng.choice([-1, 1]) * rng.uniform(35, 60), rng.uniform(28, 36))
    wrist = rng.uniform((0.068, -0.005, -0.068), (0.08, 0.005, -0.056))
    mounts = {
        "fixed": (look_at(focus + rng.uniform(0.75, 0.85) * outward, focus), rng.uniform(44, 50)),
        "wrist": (look_at(wrist, (0, 0, rng.uniform(0.06, 0.09)), up=(1, 0, 0)), rng.uniform(58, 70)),
    }
    cameras = {
        name: Camera(pose, field_of_view, rng.uniform(0.6, 1.2, 3), rng.uniform(1.9, 2.5))
        for name, (pose, field_of_view) in mounts.items()
    }
    return cameras | {"scanner": Camera(np.eye(4), 46.0, np.ones(3), 2.2)}


def _make_direction(azimuth_degrees: float, elevation_degrees: float) -> np.ndarray:
    azimuth, elevation = np.radians([azimuth_degrees, elevation_degrees])
    return np.asarray(rotation_about_z(azimuth) @ (np.cos(elevation), 0, np.sin(elevation)))
