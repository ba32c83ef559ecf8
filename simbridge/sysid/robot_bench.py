"""A scene's robot alone in empty space, in the simulator that `eval` uses."""

from pathlib import Path

import numpy as np

from reconstruct.scene.manifest import Manifest
from simbridge.robots.control_modes import ARM, GRIPPER, ControlMode, join_groups
from simbridge.sim.world import World, strip_geometry
from simbridge.sysid.joint_logs import JointLog


class RobotTestbed:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._world = World(folder, strip_geometry(manifest))
        self.kinematics = self._world.robot.kinematics
        self.max_speeds = np.array([joint.max_speed for joint in self.kinematics.joints])

    def compute_gravity_torques(self, angles: np.ndarray) -> np.ndarray:
        """The torques that hold each of these postures, (..., joints), against gravity."""
        arm, torques = self._world.robot, []
        for posture in angles.reshape(-1, angles.shape[-1]):
            arm.teleport(posture, arm.model.gripper.max_opening)
            torques.append(arm.gravity_torques())
        return np.reshape(torques, angles.shape)

    def replay(self, log: JointLog) -> np.ndarray:
        """The angles that the encoders give, open loop from the log's first posture and its commands."""
        world = self._world
        world.control = ControlMode("joint_position", log.rate)
        world.rebuild()
        world.robot.teleport(log.angles[0], world.robot.model.gripper.max_opening)
        world.start_motors()
        angles = []
        for command in log.commands:
            angles.append(world.robot.read_encoders())
            world.act(join_groups({ARM: command, GRIPPER: [-1.0]}))
        return np.array(angles)

    def close(self) -> None:
        self._world.close()
