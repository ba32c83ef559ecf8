"""One simulation: a scene, a robot in it, and the passing of time."""

from pathlib import Path

import numpy as np

from reconstruct.physics.bodies import (
    add_objects,
    add_static_geometry,
    inertial_frame,
    joint_numbers,
    link_poses,
)
from reconstruct.physics.bullet import BASE_LINK, Client, pybullet
from reconstruct.physics.settling import GRAVITY
from reconstruct.scene.manifest import Manifest, Robot
from reconstruct.transforms import from_xyzw, invert, to_xyzw
from simbridge.physics.actions import CONTROL_RATE, decode
from simbridge.physics.arm import Arm
from simbridge.robots.model import robot_model

SUBSTEPS = 16
TIME_STEP = 1 / (CONTROL_RATE * SUBSTEPS)

# Contact points live on for a while after bodies part. Those wider than this do not count as touching.
TOUCHING = 1e-3

# Bullet builds up a grip's force anew in every step, and the lighter the object the more iterations that
# takes. With its default of 50, the fingers sank 9 mm into a pen of 10 g; with 200, 0.5 mm.
ITERATION_KILOGRAMS = 3.0
ITERATION_RANGE = (50, 2000)
WITHIN_ONE_STEP = 0.04


class World:
    def __init__(self, folder: Path, manifest: Manifest, robot: Robot) -> None:
        self.folder = folder
        self.manifest = manifest
        self.robot, self._model = robot, robot_model(folder, robot)
        self.client = client = Client.connect()
        self.rebuild()
        self._object_from_principal = [inertial_frame(client, body) for body in self.objects]
        self._principal_from_object = np.array([invert(pose) for pose in self._object_from_principal])
        self._parts = [
            [joint_numbers(client, body)[1][part.link] for part in entry.parts]
            for body, entry in zip(self.objects, manifest.objects, strict=True)
        ]
        self.rest_posture = dict(zip(self.arm.links, self.arm.scene_from_links(), strict=True))

    def rebuild(self) -> None:
        """Start again from the scene as scanned. Restoring a saved state would not repeat bit for bit."""
        client = self.client
        client.resetSimulation()
        client.setGravity(0, 0, -GRAVITY)
        client.setPhysicsEngineParameter(fixedTimeStep=TIME_STEP, deterministicOverlappingPairs=1)
        self.statics = add_static_geometry(client, self.folder, self.manifest, visible=False)
        self.objects = add_objects(client, self.folder, self.manifest, visible=False)
        # A rigid object that has been still for two seconds costs nothing until something touches it.
        for body, entry in zip(self.objects, self.manifest.objects, strict=True):
            if entry.kind == "rigid":
                client.changeDynamics(
                    body, BASE_LINK, activationState=pybullet.ACTIVATION_STATE_ENABLE_SLEEPING
                )
        self.arm = Arm(client, self._model, np.array(self.robot.scene_from_base))

    def close(self) -> None:
        self.client.close()

    def move_base(self, scene_from_base: np.ndarray) -> None:
        self.client.removeBody(self.arm.body)
        self.arm = Arm(self.client, self.arm.model, scene_from_base)

    def scene_from_object(self, index: int) -> np.ndarray:
        scene_from_principal = from_xyzw(*self.client.getBasePositionAndOrientation(self.objects[index]))
        return scene_from_principal @ self._principal_from_object[index]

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

    def wake(self) -> None:
        """Needed after an object was placed in a world that has been running."""
        for body in self.objects:
            self.client.changeDynamics(body, BASE_LINK, activationState=pybullet.ACTIVATION_STATE_WAKE_UP)

    def links_touching(self, index: int) -> set[int]:
        """The robot's links that are in contact with an object."""
        contacts = self.client.getContactPoints(self.arm.body, self.objects[index])
        return {contact[3] for contact in contacts if contact[8] < TOUCHING}

    def act(self, action: np.ndarray) -> None:
        self.advance(*decode(self.arm, action))

    def advance(self, angles: np.ndarray, opening: float) -> None:
        """Run one control step, moving the joints evenly towards `angles` within their speed limits."""
        start = self.arm.joint_positions()
        speeds = (angles - start) * CONTROL_RATE
        limits = [joint.max_speed for joint in self.arm.kinematics.joints]
        speeds /= max(1.0, np.abs(speeds / limits).max())
        self.arm.drive_fingers(opening)
        self.client.setPhysicsEngineParameter(numSolverIterations=self._solver_iterations())
        for substep in range(SUBSTEPS):
            self.arm.drive_joints(start + speeds * substep * TIME_STEP, speeds)
            self.client.stepSimulation()

    def _solver_iterations(self) -> int:
        """Enough for the lightest object that the robot may touch in the coming control step."""
        needed, most = ITERATION_RANGE
        for body, entry in zip(self.objects, self.manifest.objects, strict=True):
            wanted = min(most, int(ITERATION_KILOGRAMS / entry.mass.value))
            if wanted > needed and self.client.getClosestPoints(self.arm.body, body, WITHIN_ONE_STEP):
                needed = wanted
        return needed
