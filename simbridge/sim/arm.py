"""A robot arm and its gripper in a PyBullet simulation."""

import numpy as np

from reconstruct.core.transforms import invert
from reconstruct.physics.bodies import couple, joint_numbers, link_poses, load_urdf
from reconstruct.physics.bullet import Client, pybullet
from reconstruct.scene.urdf import Joint
from simbridge.robots.kinematics import Kinematics, linkage
from simbridge.robots.model import RobotModel

# The share of a joint's error that its motor removes in one step of physics.
MOTOR_GAIN = 0.3

# A soft pad resists twisting as if its friction acted about this far from each contact point, in metres.
# Some URDFs, PyBullet's Panda among them, give 0.1, and then no load ever swings in a grip.
MOST_TWIST_LEVER = 0.003

# A geared motor adds far more inertia to a gripper's linkage than its links have, and URDFs leave that out.
# Without it the solver lets a Robotiq's fingers fold under a load. It is given as a mass at the fingertips.
LINKAGE_ARMATURE_KG = 0.3


class _Drive:
    """Some free joints, and all that mimic them."""

    def __init__(self, model: RobotModel, free: list[str], numbers: dict[str, int]) -> None:
        joints = model.tree.joints
        self.joints: list[Joint] = [joints[name] for name in free]
        self.joints += [joint for joint in joints.values() if joint.mimic and joint.mimic.leader in free]
        self.numbers = [numbers[joint.name] for joint in self.joints]
        self.gains, self.shifts = linkage(self.joints, free)

    def spread(self, positions: np.ndarray | list[float]) -> list[float]:
        return list((self.gains @ positions + self.shifts).tolist())


class Arm:
    def __init__(self, client: Client, model: RobotModel, scene_from_base: np.ndarray) -> None:
        self.model, self.kinematics, self._client = model, Kinematics(model), client
        self.scene_from_base, self.base_from_scene = scene_from_base, invert(scene_from_base)
        flags = pybullet.URDF_IGNORE_VISUAL_SHAPES
        if model.inertia_from_urdf:
            flags |= pybullet.URDF_USE_INERTIA_FROM_FILE
        self.body = load_urdf(client, model.urdf, scene_from_base, True, flags)
        joints, links = joint_numbers(client, self.body)
        self.links = {name: links[name] for name in model.tree.links}
        self.base_links = {links[name] for name in model.tree.base_links}
        self.fingers = [{links[name] for name in side} for side in model.gripper.fingers]
        for link in set[int]().union(*self.fingers):
            if client.getDynamicsInfo(self.body, link)[7] > MOST_TWIST_LEVER:
                client.changeDynamics(self.body, link, spinningFriction=MOST_TWIST_LEVER)
        self._arm = _Drive(model, self.kinematics.names, joints)
        self._hand = _Drive(model, [model.gripper.joint] if model.gripper.joint else [], joints)
        self._efforts = [joint.max_effort for joint in self._arm.joints]
        # One motor drives both fingers of a real gripper. Left apart, they let a grasped object slide.
        for name, joint in model.tree.joints.items():
            if joint.mimic is not None:
                couple(client, self.body, joints[joint.mimic.leader], joints[name], *joint.mimic[1:])
        if len(self._hand.joints) > len(self.fingers):
            self._add_linkage_armature()
        self._moving = [joints[name] for name, joint in model.tree.joints.items() if joint.kind != "fixed"]
        self._moving.sort()
        self.unsensed = np.zeros(len(self.kinematics.joints))  # By how much the joints are off the encoders.
        self.teleport(self.kinematics.rest, model.gripper.max_opening)

    @property
    def ground_height(self) -> float:
        """The z of what the robot stands on, in the scene frame."""
        return float(self.scene_from_base[2, 3] + self.model.foot_height)

    def joint_positions(self) -> np.ndarray:
        return self._positions(self._arm.numbers[: len(self.kinematics.joints)])

    def encoders(self) -> np.ndarray:
        return self.joint_positions() - self.unsensed

    def gravity_torques(self) -> np.ndarray:
        """What each joint needs to hold the arm's own weight."""
        positions = self._positions(self._moving).tolist()
        still = [0.0] * len(positions)
        torques = self._client.calculateInverseDynamics(self.body, positions, still, still)
        return (
            np.array([torques[self._moving.index(number)] for number in self._arm.numbers]) @ self._arm.gains
        )

    def opening(self) -> float:
        hand = self._hand
        if not hand.joints:
            return 0.0
        gains = hand.gains[:, 0]
        return self.model.gripper.opening_at(
            gains @ (self._positions(hand.numbers) - hand.shifts) / (gains @ gains)
        )

    def base_from_tool(self) -> np.ndarray:
        """As the encoders have it."""
        return self.kinematics.forward(self.encoders())[0]

    def scene_from_tool(self) -> np.ndarray:
        return self.tool_at(self.joint_positions())

    def tool_at(self, angles: np.ndarray) -> np.ndarray:
        """What `scene_from_tool` would be at these joint angles."""
        return self.scene_from_base @ self.kinematics.forward(angles)[0]

    def scene_from_links(self) -> np.ndarray:
        """(links, 4, 4), in the order of `links`, where the base is first."""
        poses = link_poses(self._client, self.body, list(self.links.values())[1:])
        return np.concatenate([self.scene_from_base[None], poses])

    def teleport(self, angles: np.ndarray, opening: float) -> None:
        """Put the joints there at once, at rest."""
        positions = [[position] for position in self._arm.spread(angles) + self._finger_positions(opening)]
        self._client.resetJointStatesMultiDof(
            self.body, self._arm.numbers + self._hand.numbers, positions, [[0.0]] * len(positions)
        )

    def drive_joints(self, angles: np.ndarray, speeds: np.ndarray, torque_share: float) -> None:
        """Have the motors follow a path that passes through `angles` now, at `speeds`."""
        self._client.setJointMotorControlArray(
            self.body,
            self._arm.numbers,
            pybullet.POSITION_CONTROL,
            targetPositions=self._arm.spread(angles),
            targetVelocities=(self._arm.gains @ speeds).tolist(),
            forces=[torque_share * effort for effort in self._efforts],
            positionGains=[MOTOR_GAIN] * len(self._efforts),
        )

    def drive_fingers(self, opening: float) -> None:
        gripper, hand = self.model.gripper, self._hand
        if not hand.joints:
            return
        lever = gripper.max_opening / abs(gripper.positions[-1] - gripper.positions[0])
        gains = np.abs(hand.gains[:, 0])
        for number, position, gain in zip(hand.numbers, self._finger_positions(opening), gains, strict=True):
            self._client.setJointMotorControl2(
                self.body,
                number,
                pybullet.POSITION_CONTROL,
                targetPosition=position,
                force=gripper.force * lever / gains.sum(),
                maxVelocity=2 * gripper.speed / lever * gain,
                positionGain=MOTOR_GAIN,
            )

    def _add_linkage_armature(self) -> None:
        armature = LINKAGE_ARMATURE_KG * self.model.gripper.finger_length**2
        for joint, link in zip(self._hand.joints, self._hand.numbers, strict=True):
            if joint.kind != "prismatic":
                inertia = np.add(self._client.getDynamicsInfo(self.body, link)[2], armature)
                self._client.changeDynamics(self.body, link, localInertiaDiagonal=inertia.tolist())

    def _finger_positions(self, opening: float) -> list[float]:
        return self._hand.spread([self.model.gripper.position_for(opening)]) if self._hand.joints else []

    def _positions(self, joints: list[int]) -> np.ndarray:
        return np.array([state[0] for state in self._client.getJointStates(self.body, joints)])
