"""A robot in a simulation, as a set of named joint groups."""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np

from reconstruct.core.transforms import invert
from reconstruct.physics.bodies import couple_mimic_joints
from reconstruct.physics.bullet import Client
from reconstruct.physics.margins import ShrunkUrdf
from reconstruct.physics.settling import GRAVITY_M_S2
from reconstruct.scene.manifest import Robot, SceneObject
from simbridge.robots.control_modes import ARM, GRIPPER
from simbridge.robots.controllers import estimate_response_time, find_controller
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import RobotModel, make_stand
from simbridge.robots.pads import MAX_SPINNING_FRICTION_M
from simbridge.sim.actions import JointTargets, make_action_space
from simbridge.sim.joint_groups import ArmGroup, GripperGroup, JointGroup
from simbridge.sim.self_collision import SelfCollision, list_hand_links

# A goal that accumulates relative actions stays this close to the joints, which prevents windup in contact.
MAX_GOAL_LEAD_RAD = 0.2

MIN_FRICTION = 1e-3  # A smaller friction cannot be scaled up to an object's grip.


class SimulatedRobot:
    """One robot of a world. `mount` adds its body to the simulation, and is repeated at every rebuild.

    Attributes:
        entry: The robot as the scene stores it.
        groups: The joint groups by name, in the order of an action's terms.
        encoder_errors: The arm's true joint positions minus its encoders' readings.
        controller: The real controller of a built-in robot, or None.
        response_time_s: The arm's delay plus its lag, which is 0 for ideal motors.
        goal: The arm's latest joint target.
    """

    def __init__(self, client: Client, name: str, entry: Robot, model: RobotModel) -> None:
        self._client, self.name, self.entry, self.model = client, name, entry, model
        self.kinematics = Kinematics(model)
        self.stand = make_stand(entry, model)
        self.controller = find_controller(model)
        self.response_time_s = estimate_response_time(model, entry.motors)
        self.goal = self.kinematics.rest
        self.get_actions = cache(partial(make_action_space, model, self.kinematics, origin=self.find_origin))
        self._urdf = ShrunkUrdf(model.tree, list_hand_links(model))
        self._self_collision = SelfCollision(client, model)

    def mount(self, scene_from_base: np.ndarray) -> None:
        """Add the robot's body at `scene_from_base`, in its rest posture and with its gripper open."""
        client, model = self._client, self.model
        self.scene_from_base, self.base_from_scene = scene_from_base, invert(scene_from_base)
        with self._urdf.write() as path:
            self.body = client.load_urdf(
                path, scene_from_base, fixed=True, use_inertia=model.inertia_from_urdf, self_collision=True
            )
        links = client.get_link_indices(self.body)
        self.links = {name: links[name] for name in model.tree.links}
        self.base_links = {links[name] for name in model.tree.base_links}
        self.fingers = [{links[name] for name in side} for side in model.gripper.fingers]
        moving_joints = [joint for joint in model.tree.joints.values() if joint.kind != "fixed"]
        self._moving = sorted(links[joint.child] for joint in moving_joints)
        for link in set[int]().union(*self.fingers):
            if client.get_dynamics(self.body, link).spinning_friction > MAX_SPINNING_FRICTION_M:
                client.set_dynamics(self.body, link, spinning_friction=MAX_SPINNING_FRICTION_M)
            if self.entry.finger_friction is not None:
                client.set_dynamics(self.body, link, friction=self.entry.finger_friction)
        # One motor drives both fingers of a real gripper. Uncoupled fingers let a grasped object drift.
        couple_mimic_joints(client, self.body, model.tree)
        self.arm = ArmGroup(client, self.body, model, self.kinematics.names)
        self.gripper = GripperGroup(client, self.body, model, model.gripper.joint_names)
        self.groups: dict[str, JointGroup] = {ARM: self.arm, GRIPPER: self.gripper}
        self._arm_dofs = [self._moving.index(index) for index in self.arm.indices[: len(self.arm.names)]]
        self.gravity_in_base = -GRAVITY_M_S2 * scene_from_base[2, :3]
        if self.controller and self.controller.impedance:
            self.arm.add_armature()
        self.encoder_errors = np.zeros(len(self.arm.names))
        self._self_collision.attach(self.body, self.teleport)
        self.teleport(self.kinematics.rest, model.gripper.max_opening)

    @property
    def ground_height(self) -> float:
        """The height of the surface that the robot stands on, in the scene frame."""
        return float(self.scene_from_base[2, 3] + self.model.foot_height)

    def touches_itself(self) -> bool:
        """Return whether links that collide with each other overlap in the present posture."""
        return self._self_collision.is_touching()

    def joint_positions(self) -> np.ndarray:
        """Return the true positions of the arm's joints."""
        return self.arm.get_positions()

    def joint_velocities(self) -> np.ndarray:
        """Return the velocities of the arm's joints."""
        return self.arm.get_velocities()

    def read_encoders(self) -> np.ndarray:
        """Return the positions of the arm's joints as its encoders report them."""
        return self.joint_positions() - self.encoder_errors

    def gravity_torques(self) -> np.ndarray:
        """Return the torque that each of the arm's joints needs to hold the robot's own weight."""
        return self.arm.compute_gravity_torques(self._moving)

    def compute_inverse_dynamics(self, accelerations: np.ndarray) -> np.ndarray:
        """Return three rows: the arm's positions, its velocities, and the torques for these accelerations."""
        positions, velocities = zip(*self._client.get_joint_states(self.body, self._moving), strict=True)
        wanted = np.zeros(len(self._moving))
        wanted[self._arm_dofs] = accelerations
        torques = self._client.compute_inverse_dynamics(
            self.body, positions, velocities, wanted.tolist(), self.gravity_in_base.tolist()
        )
        return np.array([positions, velocities, torques])[:, self._arm_dofs]

    def find_origin(self, joints: np.ndarray) -> np.ndarray:
        """Return the joint positions from which a relative action counts, given the encoders' `joints`.

        A real controller lags and sags, so steps from the measured joints would fall short and drift
        downward. They count from its previous goal instead.
        """
        if self.controller is None:
            return joints
        lead = self.goal - joints
        return np.asarray(joints + lead / max(1.0, np.abs(lead).max() / MAX_GOAL_LEAD_RAD))

    def opening(self) -> float:
        """Return the gap between the fingertips, in meters."""
        return self.gripper.get_opening()

    def base_from_tool(self) -> np.ndarray:
        """Return the end effector's pose according to the encoders."""
        return self.kinematics.forward(self.read_encoders())[0]

    def scene_from_tool(self) -> np.ndarray:
        """Return the end effector's true pose."""
        return self.compute_tool_pose(self.joint_positions())

    def compute_tool_pose(self, angles: np.ndarray) -> np.ndarray:
        """Return the end effector's 4x4 pose in the scene frame at these joint angles."""
        return self.scene_from_base @ self.kinematics.forward(angles)[0]

    def scene_from_links(self) -> np.ndarray:
        """Return the (N, 4, 4) poses of `links`, of which the base is the first."""
        poses = self._client.get_link_poses(self.body, list(self.links.values())[1:])
        return np.concatenate([self.scene_from_base[None], poses])

    def teleport(self, angles: np.ndarray, opening: float) -> None:
        """Set the arm's joint angles and the gripper's opening, without simulating the motion."""
        self.arm.teleport(angles)
        self.gripper.teleport(np.array([opening]))

    def make_targets(self, angles: np.ndarray, opening: float) -> dict[str, JointTargets]:
        """Return these joint angles and this opening in the form that `World.advance` takes."""
        return {self.name: {ARM: angles, GRIPPER: np.array([opening])}}


class FingerFriction:
    """Sets the fingers' friction per object, so that a friction fitted on a table does not alter grasps.

    PyBullet multiplies the frictions of two bodies, and has no value for a pair. A finger's friction is
    therefore scaled for the object that is nearest to it. A hand without fingers counts as a finger.
    """

    def __init__(self, client: Client, robot: SimulatedRobot, entries: Mapping[int, SceneObject]) -> None:
        """`entries` maps PyBullet bodies to the objects as stored, before domain randomization."""
        self._client, self._robot = client, robot.body
        self._factors = {body: _compute_grip_factor(entry) for body, entry in entries.items()}
        is_needed = any(factor != 1 for factor in self._factors.values())
        touching = robot.fingers or [{robot.links[name] for name in list_hand_links(robot.model)}]
        links = sorted(set[int]().union(*touching)) if is_needed else []
        self._originals = {link: client.get_dynamics(robot.body, link) for link in links}

    def update(self, max_distance: float) -> None:
        """Set each finger's friction for the nearest object within `max_distance` meters of it."""
        for link, original in self._originals.items():
            nearby = [
                (point.distance, factor)
                for body, factor in self._factors.items()
                for point in self._client.find_closest_points(self._robot, body, max_distance, link)
            ]
            _, factor = min(nearby, default=(0.0, 1.0))
            friction, spinning = factor * original.friction, factor * original.spinning_friction
            self._client.set_dynamics(self._robot, link, friction=friction, spinning_friction=spinning)


def _compute_grip_factor(entry: SceneObject) -> float:
    friction = entry.friction
    return 1.0 if friction.grip is None else friction.grip / max(friction.value, MIN_FRICTION)
