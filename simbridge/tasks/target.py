"""The object that a task is about: its shape, and the places where it can start."""

import logging

import numpy as np
from scipy.spatial import ConvexHull, QhullError

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, rotation_about_z, transform_points
from reconstruct.scene.manifest import PhysicalValue, SceneObject
from reconstruct.scene.mass_properties import get_mass_range, with_mass
from reconstruct.scene.reader import read_convex_pieces
from reconstruct.scene.supports import find_support_under
from simbridge.sim import clearance
from simbridge.sim.world import World

SURFACE_SPACING_M = 0.0015
MAX_SURFACE_POINTS = 40_000

# Free space around an object at its start, so that it touches nothing but its support.
START_CLEARANCE_M = 0.005
DROP_HEIGHT_M = 0.0003

# An object stays where it is if another rests on it: one this near, with a normal this steep.
MAX_LOAD_GAP_M, MIN_LOAD_NORMAL_Z = 0.002, 0.9

# A hand and forearm need this much free height over the object.
HEADROOM_M = 0.3


class Target:
    """An object of a world. Its `level` frame is its own, turned so that z is up as it stands."""

    def __init__(self, world: World, index: int) -> None:
        self.index = index
        entry = world.manifest.objects[index]
        self.name = entry.name
        self.scanned_pose = np.array(entry.scene_from_object)
        self._center = np.array(entry.center_of_mass.value)
        self._world = world
        self._pieces = read_convex_pieces(world.folder / entry.collision)
        corners = np.vstack(self._pieces)
        self._corners = corners[self._hull(corners).vertices]
        standing = transform_points(self.scanned_pose, self.corners)
        self._height = float(np.ptp(standing[:, 2]))
        bottom = float(standing[:, 2].min())
        self._scene_from_level = make_pose(
            rotation_about_z(np.arctan2(self.scanned_pose[1, 0], self.scanned_pose[0, 0])),
            (*self.center_at(self.scanned_pose)[:2], bottom),
        )
        self.level_from_object = invert(self._scene_from_level) @ self.scanned_pose
        self._support = find_support_under(world.manifest, self._scene_from_level[:3, 3])
        self.ground = world.manifest.supports[self._support].scene_from_support[2][3]  # Its support's height.
        self._stays = entry.anchored or any(
            contact.normal[2] < -MIN_LOAD_NORMAL_Z
            for body in world.objects
            if body != world.objects[index]
            for contact in world.client.find_closest_points(world.objects[index], body, MAX_LOAD_GAP_M)
        )

    @property
    def entry(self) -> SceneObject:
        return self._world.manifest.objects[self.index]

    @property
    def body(self) -> int:
        return self._world.objects[self.index]

    @property
    def scale(self) -> float:
        """In this episode, against its stored size. Its corners, centre and height follow."""
        return self._world.scales[self.index]

    @property
    def corners(self) -> np.ndarray:
        return self.scale * self._corners

    @property
    def height(self) -> float:
        return self.scale * self._height

    def __str__(self) -> str:
        size = " x ".join(f"{100 * side:.1f}" for side in self.entry.size)
        return f"{self.name} ({size} cm, {self.entry.mass.value:.3g} kg)"

    def center_at(self, scene_from_object: np.ndarray) -> np.ndarray:
        return transform_points(scene_from_object, self.scale * self._center)

    def bottom_at(self, scene_from_object: np.ndarray) -> float:
        return float((self.corners @ scene_from_object[2, :3]).min() + scene_from_object[2, 3])

    def bottom_center_at(self, scene_from_object: np.ndarray) -> np.ndarray:
        """Return the point under the object's center, at the height of its lowest point."""
        return np.array([*self.center_at(scene_from_object)[:2], self.bottom_at(scene_from_object)])

    def pose(self) -> np.ndarray:
        return self._world.scene_from_object(self.index)

    def sample_surface(self) -> np.ndarray:
        """(N, 3) points all over the convex pieces, in the level frame."""
        triangles = np.vstack([piece[self._hull(piece).simplices] for piece in self._pieces])
        sides = triangles[:, 1:] - triangles[:, :1]
        areas = np.linalg.norm(np.cross(sides[:, 0], sides[:, 1]), axis=1) / 2
        count = min(MAX_SURFACE_POINTS, int(areas.sum() / SURFACE_SPACING_M**2) + 1)
        rng = np.random.default_rng(0)
        chosen = triangles[rng.choice(len(areas), count, p=areas / areas.sum())]
        points = np.einsum("nc,ncd->nd", rng.dirichlet(np.ones(3), count), chosen)
        return transform_points(self.level_from_object, np.vstack([points, *self._pieces]))

    def place_at_random(self, rng: np.random.Generator, spread: float) -> np.ndarray | None:
        """Put the object at a random free place within `spread` of where it was scanned, at any heading.

        Returns its pose, or None if the place drawn is not free. With no spread it stays as scanned, which
        also serves an object that lies in or on another.
        """
        pose = self.scanned_pose
        if spread > 0 and self._stays:
            return None
        if spread > 0:
            shift = rotation_about_z(rng.uniform(0, 2 * np.pi))[:2, 0] * spread * np.sqrt(rng.uniform())
            position = (*(self._scene_from_level[:2, 3] + shift), self.ground + DROP_HEIGHT_M)
            pose = make_pose(rotation_about_z(rng.uniform(0, 2 * np.pi)), position) @ self.level_from_object
        if not clearance.is_within_reach(self._world, self.center_at(pose)):
            return None
        if spread > 0 and not self.fits(pose):
            return None
        self._world.place_object(self.index, pose)
        return pose

    def fits(self, scene_from_object: np.ndarray, margin: float = START_CLEARANCE_M) -> bool:
        """Whether the object would stand wholly on its support there, with nothing near it or above it."""
        world = self._world
        if clearance.body_overhangs(world.manifest.supports[self._support], scene_from_object, self.corners):
            return False
        center = self.center_at(scene_from_object)
        ground = clearance.measure_static_heights(
            world, center[None, :2], self.ground + self.height + HEADROOM_M
        )
        if ground[0] > self.ground + margin:
            return False
        world.place_object(self.index, scene_from_object)
        others = [
            body
            for body in clearance.list_obstacles(world, self.index)
            if body != world.statics[self._support]
        ]
        return clearance.is_object_clear(world, self.index, others, margin)

    def _hull(self, points: np.ndarray) -> ConvexHull:
        try:
            return ConvexHull(points, qhull_options="QJ")  # Joggled, as a piece may be as flat as a sheet.
        except (QhullError, ValueError) as error:
            path = self._world.folder / self.entry.collision
            raise InputError(f"{path} is damaged. Copy or build the scene again.") from error


logger = logging.getLogger(__name__)

TRIAL_MASS_COUNT = 3
# As shares of the robot's limit: the mass of a target that was assumed to exceed it, and a mass so light
# that a grasp which still slips does so because of the shape.
LIGHTENED_SHARE = 0.5
LIGHT_SHARE = 0.1


def list_trial_masses(target: Target, limit: float) -> list[float]:
    """List the masses at which to try a task, heaviest first.

    Args:
        target: The object to be moved.
        limit: The most that the robot can move, in kilograms.

    Returns:
        A known mass alone, or nothing if it exceeds the limit. An assumed mass is followed by lighter ones.
    """
    mass = target.entry.mass
    if mass.source != "assumed":
        return [mass.value] if mass.value <= limit else []
    low = get_mass_range(mass)[0]
    heaviest = mass.value if mass.value <= limit else min(max(LIGHTENED_SHARE * limit, low), limit)
    lightest = min(low, LIGHT_SHARE * limit)
    masses = {heaviest, min(low, heaviest), *np.geomspace(heaviest, lightest, TRIAL_MASS_COUNT)[1:].tolist()}
    return sorted(masses, reverse=True)


def limit_assumed_mass(world: World, target: Target, feasible: float, limit: float) -> None:
    """Keep an assumed mass to what the robot can move, as far as its range allows. The scene's files stay.

    Args:
        world: The world whose manifest is changed.
        target: The object to be moved. One whose mass is known is left alone.
        feasible: A mass at which the task can be done. The target becomes no heavier than this.
        limit: The most that randomization may then draw.
    """
    entry = target.entry
    low, high = get_mass_range(entry.mass)
    if entry.mass.source != "assumed" or (high <= limit and entry.mass.value <= feasible):
        return
    value = max(min(entry.mass.value, feasible), low)
    mass = PhysicalValue[float](value=value, range=[low, max(min(high, limit), value)])
    objects = [with_mass(each, mass) if each is entry else each for each in world.manifest.objects]
    world.manifest = world.manifest.model_copy(update={"objects": objects})
    if value < entry.mass.value or value > feasible:
        world.rebuild()
        outlook = "which is probably still too heavy" if value > feasible else "which is within its range"
        logger.warning(
            "The robot cannot move %s at its assumed %.2g kg, so it is simulated at %.2g kg, %s. "
            "Weigh it, and give `mass` to `simbridge edit`.",
            entry.name,
            entry.mass.value,
            value,
            outlook,
        )
