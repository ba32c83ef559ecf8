"""Drop scanned meshes onto a table in PyBullet, one at a time, to make clutter that is at rest."""

from contextlib import closing
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.plain_bullet import connect, pybullet
from reconstruct.bodies.coacd_process import run_coacd_process
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import (
    make_pose,
    pose_from_xyzw,
    pose_to_xyzw,
    rotation_about_z,
    transform_points,
)
from reconstruct.runtime.atomic_output import replace_file
from reconstruct.runtime.hashing import hash_file
from reconstruct.runtime.process import silence_native_output
from reconstruct.scene.triangles import Triangles

MESH_SUFFIXES = (".ply", ".obj", ".stl", ".glb", ".off")
MIN_OBJECTS, MAX_OBJECTS = 5, 7
MIN_CONVEXITY = 0.92  # A mesh that fills less of its convex hull is decomposed into convex pieces.
MAX_CONCAVITY = 0.08  # The threshold of that decomposition.

DROP_RADIUS_M = 0.11
DROP_HEIGHT_M = 0.004  # The clearance from which an object is dropped.
MAX_PILE_RADIUS_M = 0.19  # No object's center is farther from the middle of the table.
MAX_MOTION_M = 0.0005  # A pile is at rest if no vertex moves farther in `REST_S`.
MAX_PENETRATION_M = 0.001
MAX_CONTACT_GAP_M = 0.001
MIN_TOUCHING_SHARE = 0.6
MIN_SUPPORT_NORMAL_Z = 0.5  # An object leans or lies on another if their contact normal is this upright.
MAX_DROPS, MAX_PILES = 8, 40

# PyBullet pads convex shapes by 0.001 units. In decimeters, that leaves 0.1 mm where meters would leave 1 mm.
UNITS_PER_M = 10.0
DENSITY_KG_M3 = 600.0
FRICTION = 0.8
ROLLING_FRICTION_M = 0.0005
STEP_S, FALL_S, REST_S = 1 / 240, 1.0, 2.0


@dataclass(frozen=True)
class Model:
    """A scanned object, with its origin at its center of mass and its axes along its bounding box."""

    name: str
    mesh: trimesh.Trimesh
    collision: Path  # An OBJ file with one group for each convex piece, in simulation units.


@dataclass(frozen=True)
class Placement:
    """An object at rest. The table's frame has z up and its origin in the middle of the table top."""

    model: Model
    table_from_object: np.ndarray

    def posed_mesh(self) -> trimesh.Trimesh:
        """Return the object's mesh in the table's frame."""
        return self.model.mesh.copy().apply_transform(self.table_from_object)


def load_models(folder: Path, cache: Path) -> list[Model]:
    """Read every mesh in `folder`, in meters. Convex decompositions are kept in `cache`."""
    paths = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in MESH_SUFFIXES]
    if not paths:
        raise InputError(f"{folder} holds no mesh. Give meshes in meters, as {', '.join(MESH_SUFFIXES)}.")
    cache.mkdir(parents=True, exist_ok=True)
    return [_load_model(path, cache) for path in paths]


def drop_pile(models: list[Model], seed: int) -> list[Placement]:
    """Drop five to seven objects close together, and return their poses once they are at rest.

    A pile is sampled again until most of its objects touch another, and one leans or lies on another.
    """
    random = np.random.default_rng([seed, 0])
    count = int(random.integers(MIN_OBJECTS, MAX_OBJECTS + 1))
    chosen = [models[index] for index in random.choice(len(models), count, replace=len(models) < count)]
    chosen.sort(key=lambda model: -model.mesh.volume * random.uniform(0.3, 1))  # Large ones tend to be below.
    for _ in range(MAX_PILES):
        with closing(_Simulation()) as simulation:
            dropped = all(simulation.drop(model, random) for model in chosen)
            if dropped and simulation.is_cluttered() and simulation.stays_at_rest():
                return simulation.placements()
    raise RuntimeError(f"No pile of seed {seed} came to rest in {MAX_PILES} attempts.")


def _load_model(path: Path, cache: Path) -> Model:
    mesh = trimesh.load_mesh(path)
    mesh.apply_transform(trimesh.bounds.oriented_bounds(mesh)[0])
    mesh.apply_translation(-(mesh if mesh.is_volume else mesh.convex_hull).center_mass)
    collision = cache / f"{path.stem}-{hash_file(path)[:12]}.obj"
    if not collision.exists():
        pieces: list[np.ndarray] | None = [mesh.vertices]
        if mesh.volume < MIN_CONVEXITY * mesh.convex_hull.volume:
            pieces = run_coacd_process(Triangles(mesh.vertices, mesh.faces), MAX_CONCAVITY, mesh.is_volume)
        if pieces is None:
            raise RuntimeError(f"The convex decomposition of {path} failed.")
        hulls = [trimesh.convex.convex_hull(UNITS_PER_M * piece) for piece in pieces]
        replace_file(collision, trimesh.Scene(hulls).export(file_type="obj").encode())
    return Model(path.stem, mesh, collision)


def _sample_orientation(model: Model, random: np.random.Generator) -> np.ndarray:
    """Turn one side of the bounding box down, a large side more often than a small one, at any heading."""
    areas = 1 / model.mesh.extents
    up = np.eye(3)[random.choice(3, p=areas / areas.sum())] * random.choice([-1, 1])
    return (
        rotation_about_z(random.uniform(0, 2 * np.pi)) @ trimesh.geometry.align_vectors(up, (0, 0, 1))[:3, :3]
    )


class _Simulation:
    """A table and the objects that have been dropped on it."""

    def __init__(self) -> None:
        self._client = client = connect()
        client.setGravity(0, 0, -9.81 * UNITS_PER_M)
        client.setPhysicsEngineParameter(fixedTimeStep=STEP_S, deterministicOverlappingPairs=1)
        slab = client.createCollisionShape(pybullet.GEOM_BOX, halfExtents=(UNITS_PER_M, UNITS_PER_M, 1))
        self._table = client.createMultiBody(0, slab, -1, (0, 0, -1))
        client.changeDynamics(self._table, -1, lateralFriction=FRICTION)
        self._models: dict[int, Model] = {}

    def close(self) -> None:
        self._client.disconnect()

    def placements(self) -> list[Placement]:
        poses = (self._client.getBasePositionAndOrientation(body) for body in self._models)
        return [
            Placement(model, pose_from_xyzw(np.divide(position, UNITS_PER_M), xyzw))
            for model, (position, xyzw) in zip(self._models.values(), poses, strict=True)
        ]

    def drop(self, model: Model, random: np.random.Generator) -> bool:
        """Add an object, trying again if it scatters the pile. Return whether an attempt succeeded."""
        before = dict(zip(self._models, self.placements(), strict=True))
        body = self._add_body(model)
        for _ in range(MAX_DROPS):
            for other, placement in before.items():
                self._move(other, placement.table_from_object)
            place = (
                DROP_RADIUS_M
                * np.sqrt(random.random())
                * rotation_about_z(random.uniform(0, 2 * np.pi))[:, 0]
            )
            self._lower(body, make_pose(_sample_orientation(model, random), place + np.array([0, 0, 0.6])))
            self._run(FALL_S)
            centers = np.array([each.table_from_object[:2, 3] for each in self.placements()])
            if np.linalg.norm(centers, axis=1).max() < MAX_PILE_RADIUS_M:
                return True
        return False

    def is_cluttered(self) -> bool:
        """Return whether most objects touch another, and at least one leans or lies on another."""
        contacts = self._contacts(list(self._models))
        touching = {body for contact in contacts for body in contact[1:3]}
        is_stacked = any(abs(contact[7][2]) > MIN_SUPPORT_NORMAL_Z for contact in contacts)
        return is_stacked and len(touching) >= MIN_TOUCHING_SHARE * len(self._models)

    def stays_at_rest(self) -> bool:
        """Let the pile settle, and return whether it then stays still, with no object sunk into another."""
        self._run(REST_S)
        before = self._vertices()
        self._run(REST_S)
        motion = np.linalg.norm(self._vertices() - before, axis=1).max()
        gaps = [contact[8] / UNITS_PER_M for contact in self._contacts([self._table, *self._models])]
        return motion < MAX_MOTION_M and min(gaps) > -MAX_PENETRATION_M and self.is_cluttered()

    def _add_body(self, model: Model) -> int:
        client = self._client
        with silence_native_output():
            shape = client.createCollisionShape(pybullet.GEOM_MESH, fileName=str(model.collision))
        body = client.createMultiBody(DENSITY_KG_M3 * abs(model.mesh.volume), shape)
        rolling = ROLLING_FRICTION_M * UNITS_PER_M
        client.changeDynamics(
            body, -1, lateralFriction=FRICTION, rollingFriction=rolling, spinningFriction=rolling
        )
        self._models[body] = model
        return body

    def _lower(self, body: int, table_from_object: np.ndarray) -> None:
        """Move a body straight down until it is `DROP_HEIGHT_M` from the table or from another body."""
        others = [other for other in (self._table, *self._models) if other != body]
        while True:
            self._move(body, table_from_object)
            nearest = (self._client.getClosestPoints(body, other, UNITS_PER_M) for other in others)
            gap = min(point[8] for points in nearest for point in points) / UNITS_PER_M
            if gap < DROP_HEIGHT_M:
                return
            table_from_object[2, 3] -= gap - DROP_HEIGHT_M / 2

    def _move(self, body: int, table_from_object: np.ndarray) -> None:
        position, xyzw = pose_to_xyzw(table_from_object)
        self._client.resetBasePositionAndOrientation(body, np.multiply(position, UNITS_PER_M), xyzw)

    def _run(self, seconds: float) -> None:
        for _ in range(round(seconds / STEP_S)):
            self._client.stepSimulation()

    def _contacts(self, bodies: list[int]) -> list[tuple]:
        reach = MAX_CONTACT_GAP_M * UNITS_PER_M
        pairs = combinations(bodies, 2)
        return [point for a, b in pairs for point in self._client.getClosestPoints(a, b, reach)]

    def _vertices(self) -> np.ndarray:
        return np.concatenate(
            [transform_points(each.table_from_object, each.model.mesh.vertices) for each in self.placements()]
        )
