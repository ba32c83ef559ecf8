"""Stand a robot and its cameras in a scene."""

import logging
from contextlib import closing
from itertools import compress, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reconstruct.core.transforms import about_z, rigid, transform_points
from reconstruct.core.warnings import ROBOT_PLACEMENT, BuildWarning
from reconstruct.scene.manifest import Manifest, Robot, SceneObject, Source
from simbridge.core.poses import pointing_down, raised
from simbridge.rendering.camera_rig import fixed_camera, wrist_camera
from simbridge.robots.model import DEFAULT_ROBOT, RobotModel, robot_model
from simbridge.sim import clearance
from simbridge.sim.world import ROBOT_NAME, World

log = logging.getLogger(__name__)

# The bases that are tried: around the work, facing it. Lengths are for a Panda, and follow the arm's size.
BEARINGS = np.radians(np.arange(0, 360, 15))
DISTANCES = (0.45, 0.52, 0.6, 0.7, 0.85, 1.0, 1.25)
BEST_DISTANCE = 0.52
MAX_PLATFORM_HEIGHT = 0.4  # Of a flat surface above the main support that the robot may stand on.

# The share of the foot that must rest on the main support, or on a platform, for the robot to stand there.
MIN_SUPPORTED_SHARE = 0.5
MIN_PLATFORM_SHARE = 0.75
DEFAULT_STAND_HEIGHT_M = 0.75  # That of a table, for a scan that shows no floor.
# An arm that faces more nearly away from a camera than this cosine stands between it and the work.
MIN_FACING_COSINE = -0.7

# How many bases with room for the arm are compared on what the arm really reaches from them.
FINALISTS = 8

# Room around the objects for starts and goals, in the arm's reach and in the camera's view.
ELBOW_ROOM = 0.1
MAX_VIEW_RADIUS = 0.7

# An object is within reach if the tool gets to one of these heights above it, turned by one of these angles.
HOVER_HEIGHTS = (0.06, 0.025)
HOVER_TURNS = np.radians([0, 90, 45, -45])

NO_ROOM = BuildWarning(
    ROBOT_PLACEMENT,
    "No place has room for the robot, so it touches the scene. Move it with `simbridge edit`.",
)
SHORT_OF_OBJECTS = BuildWarning(
    ROBOT_PLACEMENT, "The robot cannot get above every object from any free place. It stands at the best one."
)
SHORT_OF_THE_MIDDLE = BuildWarning(
    ROBOT_PLACEMENT,
    "The robot cannot get above the middle of the workspace from any free place. It stands at the best one.",
)

# While the fixed camera is chosen the robot stands here, out of every line of sight.
OUT_OF_THE_WAY = rigid(translation=(0.0, 0.0, -100.0))


class Site(NamedTuple):
    """A place for the robot's base."""

    scene_from_base: np.ndarray
    on_support: bool  # Whether it rests on the scanned surface that the objects are on.


def furnish(folder: Path, manifest: Manifest, newcomer: Robot | None = None) -> Manifest:
    """Return the manifest that `plan_placement` gives, and log its warnings."""
    manifest, warnings = plan_placement(folder, manifest, newcomer)
    for warning in warnings:
        log.warning(warning.text)
    return manifest


def plan_placement(
    folder: Path, manifest: Manifest, newcomer: Robot | None = None
) -> tuple[Manifest, list[BuildWarning]]:
    """Return the manifest with a robot and cameras, and any warnings about the robot's place.

    The scene's own robot and cameras are kept, unless there is a `newcomer`. That robot replaces the scene's,
    and is given a place if its own is only assumed. The default cameras are then placed again, unless their
    pose or their colors were calibrated.
    """
    warnings: list[BuildWarning] = []
    if newcomer is None and manifest.robot is not None and manifest.cameras:
        return manifest, warnings
    robot = newcomer or manifest.robot or Robot(model=DEFAULT_ROBOT, scene_from_base=np.eye(4).tolist())
    model = robot_model(folder, robot)
    served = _served_objects(manifest, model)
    # The tool should get to these.
    spots = np.array([_top(entry) for entry in served] or [_middle(manifest)])
    focus = (spots.min(axis=0) + spots.max(axis=0)) / 2 * (1, 1, 0.5)
    with closing(World(folder, manifest, {ROBOT_NAME: standing_at(robot, OUT_OF_THE_WAY)})) as world:
        cameras = manifest.cameras
        if newcomer is not None or not cameras:
            usual = {
                "fixed": fixed_camera(world, focus, _view_radius(served, focus)),
                "wrist": wrist_camera(model),
            }
            cameras = [
                c if c.calibrated or c.color_map else usual.get(c.name, c) for c in cameras or usual.values()
            ]
        eyes = [np.array(camera.mount_from_camera)[:3, 3] for camera in cameras if camera.mount == "scene"]
        if robot is not manifest.robot and robot.source == "assumed":
            base, warnings = _choose_base(world, spots, focus, eyes)
            robot = standing_at(robot, base, stand_height_m=measure_stand(world, base))
    return manifest.model_copy(update={"robot": robot, "cameras": cameras}), warnings


def standing_at(
    robot: Robot, scene_from_base: np.ndarray, source: Source = "assumed", stand_height_m: float | None = None
) -> Robot:
    place = {"scene_from_base": scene_from_base.tolist(), "stand_height_m": stand_height_m}
    return robot.model_copy(update={**place, "source": source, "residual_m": None})


def out_of_reach(world: World) -> list[str]:
    """The names of the objects that the tool cannot get above."""
    ready = clearance.ready_joints(world)
    return [
        entry.name
        for entry in world.manifest.objects
        if ready is None or not _reaches(world, _top(entry), ready)
    ]


def _served_objects(manifest: Manifest, model: RobotModel) -> list[SceneObject]:
    """Objects may be spread over a room. These are the largest group that one arm could work on."""
    light = [
        entry
        for entry in manifest.objects
        if entry.mass.source == "assumed" or entry.mass.value <= 2 * model.payload
    ]
    entries = light or manifest.objects
    if not entries:
        return []
    tops = np.array([_top(entry) for entry in entries])
    near = np.linalg.norm(tops[:, None, :2] - tops[None, :, :2], axis=2) < np.ptp(model.reach)
    best = np.argmax(near.sum(axis=1) - 0.01 * np.linalg.norm(tops - _middle(manifest), axis=1))
    return list(compress(entries, near[best]))


def _middle(manifest: Manifest) -> np.ndarray:
    return manifest.workspace.center() * (1, 1, 0)


def _view_radius(served: list[SceneObject], focus: np.ndarray) -> float:
    ends = [np.linalg.norm(_top(entry) - focus) + max(entry.size[:2]) / 2 for entry in served]
    return float(min(MAX_VIEW_RADIUS, max([ELBOW_ROOM, *ends]) + 1.5 * ELBOW_ROOM))


def _top(entry: SceneObject) -> np.ndarray:
    return transform_points(np.array(entry.scene_from_object), np.array([0.0, 0.0, entry.size[2]]))


def _choose_base(
    world: World, spots: np.ndarray, focus: np.ndarray, eyes: list[np.ndarray]
) -> tuple[np.ndarray, list[BuildWarning]]:
    """Stand the robot on the main support if it can work from there.

    Otherwise it stands on a higher surface, or beside the support and level with it, on a stand.
    """
    model = world.robot.model
    height = 0.0 - model.foot_height  # Not -0.0, which would be stored and shown.
    bases = [
        rigid(about_z(bearing), (*(focus - about_z(bearing)[:, 0] * distance)[:2], height))
        for distance, bearing in product(model.reach_scale * np.array(DISTANCES), BEARINGS)
    ]
    sites = [site for base in bases if (site := _find_footing(world, base)) is not None]
    sites.sort(key=lambda site: -_merit(model, site, spots, focus, eyes))
    most_in_range = max((_count_in_range(model, site, spots) for site in sites), default=0)
    preferred: list[Site] = []
    others: list[Site] = []
    for site in sites:
        can_work = _count_in_range(model, site, spots) == most_in_range
        can_be_seen = _facing_cosine(site, focus, eyes) > MIN_FACING_COSINE
        (preferred if site.on_support and can_work and can_be_seen else others).append(site)
    reached, base = _try_sites(world, preferred, spots)
    if reached < 1:
        reached, base = max((reached, base), _try_sites(world, others, spots), key=lambda tried: tried[0])
    if base is None:
        return max(bases, key=lambda base: _merit(model, Site(base, False), spots, focus, eyes)), [NO_ROOM]
    if reached < 1:
        return base, [SHORT_OF_OBJECTS if world.manifest.objects else SHORT_OF_THE_MIDDLE]
    return base, []


def _try_sites(world: World, sites: list[Site], spots: np.ndarray) -> tuple[float, np.ndarray | None]:
    """Return the greatest share of `spots` reached from the first sites with room, and the base for it."""
    finalists: list[tuple[float, np.ndarray | None]] = []
    for site in sites:
        world.move_base(site.scene_from_base)
        ready = clearance.ready_joints(world)
        if ready is None:
            continue
        reached = float(np.mean([_reaches(world, spot, ready) for spot in spots]))
        finalists.append((reached, site.scene_from_base))
        if reached == 1 or len(finalists) == FINALISTS:
            break
    return max(finalists, key=lambda finalist: finalist[0], default=(-1.0, None))


def _merit(
    model: RobotModel, site: Site, spots: np.ndarray, focus: np.ndarray, eyes: list[np.ndarray]
) -> float:
    """How good a site looks before any collision test: reach first, then the view, then looks."""
    position = site.scene_from_base[:3, 3]
    reach = np.clip(_reach_margins(model, site, spots) / (ELBOW_ROOM * model.reach_scale), -1, 1).mean()
    view = min(0.7, _facing_cosine(site, focus, eyes))
    stretch = abs(np.linalg.norm((focus - position)[:2]) / model.reach_scale - BEST_DISTANCE)
    height = (position[2] + model.foot_height) / model.reach_scale
    return float(2 * reach + 0.5 * view + 0.1 * site.on_support - stretch - 4 * height)


def _reach_margins(model: RobotModel, site: Site, spots: np.ndarray) -> np.ndarray:
    """How far each spot lies inside the ring in which the arm works. It is negative outside the ring."""
    near, far = model.reach
    distances = np.linalg.norm((spots - site.scene_from_base[:3, 3])[:, :2], axis=1)
    return np.asarray(np.minimum(distances - near, far - distances))


def _count_in_range(model: RobotModel, site: Site, spots: np.ndarray) -> int:
    return int((_reach_margins(model, site, spots) > 0).sum())


def _facing_cosine(site: Site, focus: np.ndarray, eyes: list[np.ndarray]) -> float:
    """1 if the arm faces every camera, and so is behind what it handles. -1 if it hides that from one."""
    ways = [(eye - focus)[:2] for eye in eyes]
    ahead = site.scene_from_base[:2, 0]
    return min((float(ahead @ way / max(np.linalg.norm(way), 0.1)) for way in ways), default=1.0)


def _find_footing(world: World, base: np.ndarray) -> Site | None:
    """Put a base on what lies under it, or return None if that rises through it and is not flat."""
    model, heights = world.robot.model, _measure_ground(world, base)
    top = heights.max()
    if top < clearance.FOOT_ROOM:
        resting = heights > -clearance.FOOT_ROOM
        return Site(base, bool(resting[0] and resting.mean() >= MIN_SUPPORTED_SHARE))
    resting = heights > top - clearance.FOOT_ROOM / 2
    if top > MAX_PLATFORM_HEIGHT * model.reach_scale or resting.mean() < MIN_PLATFORM_SHARE:
        return None
    return Site(raised(base, top), False)


def measure_stand(world: World, base: np.ndarray) -> float | None:
    """Return the height of a stand from the scanned ground up to a base, or None if the base needs none.

    The world's robot is moved away, since it would hide the ground.
    """
    world.move_base(OUT_OF_THE_WAY)
    drops = base[2, 3] + world.robot.model.foot_height - _measure_ground(world, base)
    if (drops < clearance.FOOT_ROOM).mean() >= MIN_SUPPORTED_SHARE:
        return None
    drop = float(np.median(drops))
    return drop if np.isfinite(drop) else DEFAULT_STAND_HEIGHT_M


def _measure_ground(world: World, base: np.ndarray) -> np.ndarray:
    """Return the heights of fixed surfaces at points of the robot's foot, of which the middle is first.

    It casts rays, since a test of distance would pass a base inside a hollow mesh.
    """
    angles = np.radians(np.arange(0, 360, 30))
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * world.robot.model.base_radius
    return clearance.static_heights(world, base[:2, 3] + np.vstack([(0, 0), ring, ring / 2]), ceiling=1.0)


def _reaches(world: World, spot: np.ndarray, ready: np.ndarray) -> bool:
    arm, bodies = world.robot, clearance.obstacles(world)
    ground = clearance.static_heights(world, spot[None, :2], ceiling=spot[2] + 0.6)[0]
    for hover, turn in product(HOVER_HEIGHTS, HOVER_TURNS):
        above = (spot[0], spot[1], max(spot[2], ground) + hover * arm.model.reach_scale)
        yaw = clearance.choose_grasp_yaw(arm, spot, clearance.resting_yaw(arm, spot) + turn)
        if clearance.stand(world, pointing_down(above, yaw), ready, 0.0, bodies) is not None:
            return True
    return False
