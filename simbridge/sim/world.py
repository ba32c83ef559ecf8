"""One simulation: a scene, a robot in it, and the passing of time."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from reconstruct.core.transforms import from_xyzw, invert, to_xyzw
from reconstruct.physics.bodies import (
    add_objects,
    add_static_geometry,
    add_support,
    inertial_frame,
    joint_numbers,
    link_poses,
)
from reconstruct.physics.bullet import BASE_LINK, Client, pybullet
from reconstruct.physics.settling import GRAVITY
from reconstruct.scene.manifest import Manifest, Robot
from simbridge.randomization.domain_params import AS_STORED, Conditions
from simbridge.randomization.physical_values import base_offset, with_materials
from simbridge.robots.control_modes import Control
from simbridge.robots.model import robot_model
from simbridge.robots.stands import make_stand
from simbridge.sim.actions import actions_of
from simbridge.sim.arm import Arm
from simbridge.sim.grip_friction import FingerFriction
from simbridge.sim.motors import Motors

PHYSICS_RATE = 240  # Or the next higher one that is a multiple of the control rate.

# Contact points live on for a while after bodies part. Those wider than this do not count as touching.
TOUCHING = 1e-3

# Bullet builds up a grip's force anew in every step, and the lighter the object the more iterations that
# takes. With its default of 50, the fingers sank 9 mm into a pen of 10 g; with 200, 0.5 mm.
ITERATION_KILOGRAMS = 3.0
ITERATION_RANGE = (50, 2000)
RECKONED_EVERY, WITHIN_REACH = 16, 0.04  # Steps of physics, and how far the arm may get in them.


def substeps_at(control_rate: float) -> int:
    return math.ceil(PHYSICS_RATE / control_rate - 1e-9)


def bare(manifest: Manifest, **contents: object) -> Manifest:
    """With nothing in it but `contents`."""
    background = manifest.background.model_copy(update={"collision": None})
    return manifest.model_copy(
        update={"supports": [], "fixtures": [], "objects": [], "background": background, **contents}
    )


class World:
    """`manifest` and `robot` are as stored. An episode's `conditions` say how it differs from them."""

    def __init__(self, folder: Path, manifest: Manifest, robot: Robot) -> None:
        self.folder = folder
        self.manifest = manifest
        self.robot, self._model = robot, robot_model(folder, robot)
        self.stand = make_stand(robot, self._model)
        self.client = client = Client.connect()
        self.control = Control()
        self.rebuild()
        self._parts = [
            [joint_numbers(client, body)[1][part.link] for part in entry.parts]
            for body, entry in zip(self.objects, manifest.objects, strict=True)
        ]
        self.rest_posture = dict(zip(self.arm.links, self.arm.scene_from_links(), strict=True))

    def rebuild(self, conditions: Conditions = AS_STORED) -> None:
        """Start again from the scene as scanned. Restoring a saved state would not repeat bit for bit."""
        client, manifest = self.client, with_materials(self.manifest, conditions)
        self.conditions, self._substeps = conditions, substeps_at(self.control.rate)
        client.resetSimulation()
        client.setGravity(0, 0, -GRAVITY)
        time_step = 1 / (self.control.rate * self._substeps)
        client.setPhysicsEngineParameter(fixedTimeStep=time_step, deterministicOverlappingPairs=1)
        self.scales = [conditions.get("scale", entry.name, 1.0) for entry in manifest.objects]
        self.statics = add_static_geometry(client, self.folder, manifest, visible=False)
        self.fixtures = self.statics[len(self.statics) - len(manifest.fixtures) :]
        if self.stand is not None:
            self.statics.append(add_support(client, self.stand))
        self.objects = add_objects(client, self.folder, manifest, visible=False, scales=self.scales)
        self.distractors: dict[int, int] = {}  # From the number of a shape to its body.
        self._masses = [entry.mass.value for entry in manifest.objects]
        self._object_from_principal = [inertial_frame(client, body) for body in self.objects]
        self._principal_from_object = np.array([invert(pose) for pose in self._object_from_principal])
        # A rigid object that has been still for two seconds costs nothing until something touches it.
        for body, entry in zip(self.objects, self.manifest.objects, strict=True):
            if entry.kind == "rigid":
                client.changeDynamics(
                    body, BASE_LINK, activationState=pybullet.ACTIVATION_STATE_ENABLE_SLEEPING
                )
        self._mount(np.array(self.robot.scene_from_base) @ base_offset(conditions))

    def close(self) -> None:
        self.client.close()

    def move_base(self, scene_from_base: np.ndarray) -> None:
        self.client.removeBody(self.arm.body)
        self._mount(scene_from_base)

    def start_motors(self) -> None:
        """Give the motors the episode's flaws, from the arm's present posture on. Until now they had none."""
        self._motors = Motors(self.arm, self.conditions, self.control.rate, self._substeps, self.robot.motors)

    def scene_from_object(self, index: int) -> np.ndarray:
        scene_from_principal = from_xyzw(*self.client.getBasePositionAndOrientation(self.objects[index]))
        return scene_from_principal @ self._principal_from_object[index]

    def bodies_by_name(self) -> dict[str, int]:
        """PyBullet's number for each object and fixture."""
        entries = self.manifest.objects + self.manifest.fixtures
        return {entry.name: body for entry, body in zip(entries, self.objects + self.fixtures, strict=True)}

    def scene_from_body(self, body: int) -> np.ndarray:
        """Of an object, a fixture or a distractor, by its number in PyBullet."""
        if body in self.objects:
            return self.scene_from_object(self.objects.index(body))
        return from_xyzw(*self.client.getBasePositionAndOrientation(body))

    def scene_from_objects(self) -> np.ndarray:
        """(objects, 4, 4)."""
        if not self.objects:
            return np.zeros((0, 4, 4))
        positions, xyzws = zip(*map(self.client.getBasePositionAndOrientation, self.objects), strict=True)
        return from_xyzw(positions, xyzws) @ self._principal_from_object

    def scene_from_bodies(self) -> np.ndarray:
        """The background, the objects, the parts of those that have joints, and then the robot's links."""
        parts = (
            link_poses(self.client, *pair) for pair in zip(self.objects, self._parts, strict=True) if pair[1]
        )
        return np.concatenate(
            [np.eye(4)[None], self.scene_from_objects(), *parts, self.arm.scene_from_links()]
        )

    def place_object(self, index: int, scene_from_object: np.ndarray) -> None:
        pose = to_xyzw(scene_from_object @ self._object_from_principal[index])
        self.client.resetBasePositionAndOrientation(self.objects[index], *pose)

    def let_sleep(self, but: int | None) -> None:
        """Spare the objects their first two seconds awake. One that is still moving wakes again at once."""
        for index, body in enumerate(self.objects):
            if index != but and self.manifest.objects[index].kind == "rigid":
                self.client.changeDynamics(body, BASE_LINK, activationState=pybullet.ACTIVATION_STATE_SLEEP)
        for body in self.distractors.values():
            for state in (pybullet.ACTIVATION_STATE_ENABLE_SLEEPING, pybullet.ACTIVATION_STATE_SLEEP):
                self.client.changeDynamics(body, BASE_LINK, activationState=state)

    def wake(self) -> None:
        """Needed after an object was placed in a world that has been running."""
        for body in self.objects:
            self.client.changeDynamics(body, BASE_LINK, activationState=pybullet.ACTIVATION_STATE_WAKE_UP)

    def links_touching(self, index: int) -> set[int]:
        """The robot's links that are in contact with an object."""
        contacts = self.client.getContactPoints(self.arm.body, self.objects[index])
        return {contact[3] for contact in contacts if contact[8] < TOUCHING}

    def touch(self, one: int, other: int) -> bool:
        """Whether two bodies are in contact, asleep or not."""
        return bool(self.client.getClosestPoints(one, other, TOUCHING))

    def act(self, action: np.ndarray, watch: Callable[[], None] | None = None) -> None:
        """Run one control step, with an action in the space of `control`."""
        self.advance(*self.actions.decode(action, self.arm.encoders()), watch)

    def advance(self, angles: np.ndarray, opening: float, watch: Callable[[], None] | None = None) -> None:
        """Run one control step, moving the joints evenly towards `angles` within their speed limits.

        `watch` is called after each step of physics.
        """
        self._motors.send(angles, opening)
        for substep in range(self._substeps):
            if substep % RECKONED_EVERY == 0:
                self.client.setPhysicsEngineParameter(numSolverIterations=self._solver_iterations())
                self._finger_friction.update(WITHIN_REACH)
            self._motors.tick()
            self.client.stepSimulation()
            if watch is not None:
                watch()

    def _mount(self, scene_from_base: np.ndarray) -> None:
        self.arm = Arm(self.client, self._model, scene_from_base)
        self._finger_friction = FingerFriction(self.client, self.arm, self.objects, self.manifest.objects)
        self.actions = actions_of(self._model, self.arm.kinematics, self.control)
        self._motors = Motors(self.arm, AS_STORED, self.control.rate, self._substeps)

    def _solver_iterations(self) -> int:
        """Enough for the lightest object that the robot may touch before this is next asked."""
        needed, most = ITERATION_RANGE
        for body, mass in zip(self.objects, self._masses, strict=True):
            wanted = min(most, int(ITERATION_KILOGRAMS / mass))
            if wanted > needed and self.client.getClosestPoints(self.arm.body, body, WITHIN_REACH):
                needed = wanted
        return needed
