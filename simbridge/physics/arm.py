"""A robot arm and its gripper in a PyBullet simulation."""

import numpy as np

from reconstruct.transforms import invert
from simbridge.physics.bullet import BASE_LINK, Client, pybullet
from simbridge.physics.kinematics import Kinematics
from simbridge.physics.robots import RobotModel
from simbridge.poses import from_xyzw, to_xyzw

# The share of a joint's error that its motor removes in one step of physics.
MOTOR_GAIN = 0.3

# Strong enough that the fingers stay centred under any load that they can hold.
GEAR_FORCE = 200.0


class Arm:
    def __init__(self, client: Client, model: RobotModel, scene_from_base: np.ndarray) -> None:
        self.model = model
        self.kinematics = Kinematics(model)
        self.scene_from_base = scene_from_base
        self.base_from_scene = invert(scene_from_base)
        self._client = client
        self._torques = [joint.max_torque for joint in self.kinematics.joints]
        with client.reading_files():
            self.body = client.loadURDF(
                str(model.urdf),
                *to_xyzw(scene_from_base),
                useFixedBase=True,
                flags=pybullet.URDF_IGNORE_VISUAL_SHAPES,
            )
        infos = [client.getJointInfo(self.body, index) for index in range(client.getNumJoints(self.body))]
        joints = {info[1].decode(): info[0] for info in infos}
        self.links = {client.getBodyInfo(self.body)[0].decode(): BASE_LINK}
        self.links |= {info[12].decode(): info[0] for info in infos}
        self.fingers = [joints[name] for name in model.gripper.joints]
        self._joints = [joints[joint.name] for joint in self.kinematics.joints]
        self._couple_fingers()
        self.teleport(self.kinematics.rest, model.gripper.max_opening)

    def joint_positions(self) -> np.ndarray:
        return np.array([state[0] for state in self._client.getJointStates(self.body, self._joints)])

    def opening(self) -> float:
        return float(sum(state[0] for state in self._client.getJointStates(self.body, self.fingers)))

    def base_from_tool(self) -> np.ndarray:
        return self.kinematics.forward(self.joint_positions())[0]

    def scene_from_tool(self) -> np.ndarray:
        return self.scene_from_base @ self.base_from_tool()

    def scene_from_links(self) -> np.ndarray:
        """(links, 4, 4), in the order of `links`, where the base is first."""
        moving = list(self.links.values())[1:]
        states = self._client.getLinkStates(self.body, moving, computeForwardKinematics=True)
        poses = from_xyzw([state[4] for state in states], [state[5] for state in states])
        return np.concatenate([self.scene_from_base[None], poses])

    def teleport(self, angles: np.ndarray, opening: float) -> None:
        """Put the joints there at once, at rest."""
        positions = [[position] for position in (*angles, opening / 2, opening / 2)]
        self._client.resetJointStatesMultiDof(
            self.body, self._joints + self.fingers, positions, [[0.0]] * len(positions)
        )

    def drive_joints(self, angles: np.ndarray, speeds: np.ndarray) -> None:
        """Have the motors follow a path that passes through `angles` now, at `speeds`."""
        self._client.setJointMotorControlArray(
            self.body,
            self._joints,
            pybullet.POSITION_CONTROL,
            targetPositions=angles.tolist(),
            targetVelocities=speeds.tolist(),
            forces=self._torques,
            positionGains=[MOTOR_GAIN] * len(self._joints),
        )

    def drive_fingers(self, opening: float) -> None:
        gripper = self.model.gripper
        for finger in self.fingers:
            self._client.setJointMotorControl2(
                self.body,
                finger,
                pybullet.POSITION_CONTROL,
                targetPosition=opening / 2,
                force=gripper.force,
                maxVelocity=gripper.speed,
                positionGain=MOTOR_GAIN,
            )

    def _couple_fingers(self) -> None:
        """One motor drives both fingers of the real gripper. Left apart, they let a grasped object slide."""
        left, right = self.fingers
        origin = (0, 0, 0)
        gear = self._client.createConstraint(
            self.body, left, self.body, right, pybullet.JOINT_GEAR, (1, 0, 0), origin, origin
        )
        self._client.changeConstraint(gear, gearRatio=-1, erp=0.5, maxForce=GEAR_FORCE)
