"""How the robot moved the target during an episode: by carrying, dragging, pushing or throwing it.

Success rules use this record to tell a task done as asked from a shortcut to the same end state.
"""

from dataclasses import dataclass

import numpy as np

from simbridge.sim.world import MAX_CONTACT_DISTANCE_M, World, count_substeps
from simbridge.tasks.target import Target

SAMPLE_RATE_HZ = 60  # Whatever the control rate, so that a throw cannot fall between two samples.

MAX_REST_SPEED_M_S = 0.02
MAX_STILL_SPEED_M_S = 0.001  # A target that is slower adds nothing to the distances.
MIN_LIFT_M = 0.01  # A hold that changes the target's height by less is not a carry.
MAX_PUSH_GAP_M = 0.01  # A push makes and breaks contact all the time, so it continues across this gap.

MIN_BEARING_NORMAL_Z = 0.5  # A contact whose normal points up this steeply can bear the target.
MAX_PINCH_COSINE = -0.5  # Between the normals of two fingers that press against each other.
MIN_PINCH_FORCE_SHARE = 0.02  # Of the gripper's force, on each finger.


@dataclass(frozen=True)
class TargetContacts:
    """What touches the target at one moment."""

    robot: bool
    pinched: bool  # The fingers press on it from opposite sides.
    supported: bool  # Something other than the robot bears it.
    bodies: frozenset[int]  # All that touch it, except the robot.

    @property
    def held(self) -> bool:
        """Whether the robot bears the target. A pinched target may brush a wall, but not stand on one."""
        return self.robot and (not self.bodies or (self.pinched and not self.supported))


def read_contacts(world: World, target: Target) -> TargetContacts:
    """Classify the contacts of the last step of physics."""
    arm = world.robot
    robot, supported, bodies = False, False, set[int]()
    finger_forces = np.zeros((len(arm.fingers), 3))
    for contact in world.client.get_contacts(target.body):
        body = contact.other_body
        if contact.distance >= MAX_CONTACT_DISTANCE_M or body == target.body:
            continue
        if body == arm.body:
            robot = True
            sides = [contact.other_link in side for side in arm.fingers]
            finger_forces[sides] += contact.force * np.array(contact.normal)
        else:
            bodies.add(body)
            supported = supported or contact.normal[2] > MIN_BEARING_NORMAL_Z
    pinched = robot and _are_opposed(finger_forces, MIN_PINCH_FORCE_SHARE * arm.model.gripper.force)
    return TargetContacts(robot, pinched, supported, frozenset(bodies))


def read_velocity(world: World, target: Target) -> np.ndarray:
    """Return the linear velocity of the target's centre of mass, with shape (3,)."""
    return np.array(world.client.get_velocity(target.body).linear)


def is_at_rest(world: World, target: Target) -> bool:
    return bool(np.linalg.norm(read_velocity(world, target)) < MAX_REST_SPEED_M_S)


def read_bottom_center(target: Target) -> np.ndarray:
    """Return the point under the target's centre, at the height of its lowest point."""
    return target.bottom_center_at(target.pose())


@dataclass(frozen=True)
class Release:
    """The moment at which the robot let go of a target that it had carried."""

    height: float  # Of the target's lowest point.
    horizontal_speed: float


class HandlingRecord:
    """The record of one episode. Distances are horizontal, in metres in the scene frame.

    Attributes:
        carried: The distance from pick-up to set-down, summed over all carries.
        carry_end: The target's foot when it was last being carried. None if it has never been.
        release: How the last carry ended. None until the robot has let go.
        dragged: The net displacement (2,) while the target was pinched or held.
        coasted: The net displacement (2,) while nothing was pushing the target.
    """

    def __init__(self, world: World, target: Target) -> None:
        self._world, self._target = world, target
        physics_rate = world.control.rate * count_substeps(world.control.rate)
        self._stride = round(physics_rate / SAMPLE_RATE_HZ)
        self._period = self._stride / physics_rate
        self._ticks = 0
        self._pickup: np.ndarray | None = None  # The target's foot when the present hold began.
        self._is_carry = False  # Whether the present hold has lifted the target.
        self._carried_before = 0.0  # In the holds before the present one.
        self.carried = 0.0
        self.carry_end: np.ndarray | None = None
        self.release: Release | None = None
        self.dragged = np.zeros(2)
        self.coasted = np.zeros(2)

    def update(self) -> bool:
        """Account for one step of physics, and return whether a moving or handled target was sampled."""
        self._ticks += 1
        if self._ticks % self._stride:
            return False
        velocity = read_velocity(self._world, self._target)
        in_hand = self._pickup is not None or (self.carry_end is not None and self.release is None)
        if not in_hand and np.linalg.norm(velocity) < MAX_STILL_SPEED_M_S:
            return False
        contacts = read_contacts(self._world, self._target)
        if contacts.held:
            self._follow_hold()
        else:
            self._pickup, self._is_carry = None, False
        if not contacts.robot and self.carry_end is not None and self.release is None:
            self.release = Release(
                float(read_bottom_center(self._target)[2]), float(np.linalg.norm(velocity[:2]))
            )
        if contacts.pinched or self._is_carry:
            self.dragged += velocity[:2] * self._period
        elif not self._is_pushed(contacts):
            self.coasted += velocity[:2] * self._period
        return True

    def _follow_hold(self) -> None:
        foot = read_bottom_center(self._target)
        if self._pickup is None:
            self._pickup, self._carried_before = foot, self.carried
        self._is_carry = self._is_carry or abs(foot[2] - self._pickup[2]) >= MIN_LIFT_M
        if self._is_carry:
            self.carried = self._carried_before + float(np.linalg.norm((foot - self._pickup)[:2]))
            self.carry_end, self.release = foot, None

    def _is_pushed(self, contacts: TargetContacts) -> bool:
        """Whether the robot pushes the target, directly or with another object."""
        world = self._world
        movable = contacts.bodies.difference(world.statics)
        return contacts.robot or any(
            world.client.find_closest_points(world.robot.body, body, MAX_PUSH_GAP_M)
            for body in (self._target.body, *movable)
        )


def _are_opposed(forces: np.ndarray, min_force: float) -> bool:
    """Whether two of the (N, 3) forces exceed `min_force` and point against each other."""
    sizes = np.linalg.norm(forces, axis=1)
    directions = forces[sizes > min_force] / sizes[sizes > min_force, None]
    return bool((directions @ directions.T < MAX_PINCH_COSINE).any())
