"""Track how the robot moves the target during an episode: by carrying, dragging, pushing or throwing it.

Success rules use this record to tell a task that was done as asked from a shortcut to the same end state.
"""

from dataclasses import dataclass

import numpy as np

from simbridge.sim.world import MAX_CONTACT_DISTANCE_M, World, count_substeps
from simbridge.tasks.target import Target

SAMPLE_RATE_HZ = 60  # Sampling ignores the control rate, so that a throw cannot fall between two samples.

MAX_REST_SPEED_M_S = 0.02
MAX_STILL_SPEED_M_S = 0.001  # A target that is slower adds nothing to the distances.
MIN_LIFT_M = 0.01  # A hold that changes the target's height by less is not a carry.
MAX_PUSH_GAP_M = 0.01  # A push makes and breaks contact all the time, so it continues across this gap.

MIN_BEARING_NORMAL_Z = 0.5  # A contact whose normal points up this steeply can bear the target.
MAX_PINCH_COSINE = -0.5  # Two fingers pinch if the cosine between their contact forces is below this.
MIN_PINCH_FORCE_SHARE = 0.02  # Each of them must also press with this fraction of the gripper's force.


@dataclass(frozen=True)
class TargetContacts:
    """A summary of the target's contacts after one physics step."""

    robot: bool  # The robot touches the target.
    pinched: bool  # The fingers press on it from opposite sides.
    supported: bool  # Something other than the robot bears it.
    bodies: frozenset[int]  # The other bodies that touch it.

    @property
    def held(self) -> bool:
        """Whether the robot alone bears the target's weight. A pinched target may touch a wall."""
        return self.robot and (not self.bodies or (self.pinched and not self.supported))


def read_contacts(world: World, target: Target) -> TargetContacts:
    """Classify the target's contacts in the last physics step."""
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
    """Return the linear velocity of the target's center of mass, with shape (3,)."""
    return np.array(world.client.get_velocity(target.body).linear)


def is_at_rest(world: World, target: Target) -> bool:
    return bool(np.linalg.norm(read_velocity(world, target)) < MAX_REST_SPEED_M_S)


def read_bottom_center(target: Target) -> np.ndarray:
    return target.bottom_center_at(target.pose())


@dataclass(frozen=True)
class Release:
    """The target's state when the robot let go of it after a carry."""

    height: float  # The height of the target's lowest point.
    horizontal_speed: float


class HandlingRecord:
    """A record of how the target was moved in one episode. Distances are horizontal, and in meters.

    Attributes:
        carried: The distance from pick-up to set-down, summed over all carries.
        carry_end: The target's bottom center when it was last carried. None if it has never been carried.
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
        self._pickup: np.ndarray | None = None  # The target's bottom center when the current hold began.
        self._is_carry = False  # Whether the current hold has lifted the target.
        self._carried_before = 0.0  # The distance carried in earlier holds.
        self.carried = 0.0
        self.carry_end: np.ndarray | None = None
        self.release: Release | None = None
        self.dragged = np.zeros(2)
        self.coasted = np.zeros(2)

    def update(self) -> bool:
        """Record a physics step. Return whether the step was sampled and the target was moving or held."""
        self._ticks += 1
        if self._ticks % self._stride:
            return False
        velocity = read_velocity(self._world, self._target)
        in_hand = self._pickup is not None or (self.carry_end is not None and self.release is None)
        if not in_hand and np.linalg.norm(velocity) < MAX_STILL_SPEED_M_S:
            return False
        contacts = read_contacts(self._world, self._target)
        if contacts.held:
            self._track_hold()
        else:
            self._pickup, self._is_carry = None, False
        if not contacts.robot and self.carry_end is not None and self.release is None:
            height = float(read_bottom_center(self._target)[2])
            self.release = Release(height, float(np.linalg.norm(velocity[:2])))
        if contacts.pinched or self._is_carry:
            self.dragged += velocity[:2] * self._period
        elif not self._is_pushed(contacts):
            self.coasted += velocity[:2] * self._period
        return True

    def _track_hold(self) -> None:
        bottom = read_bottom_center(self._target)
        if self._pickup is None:
            self._pickup, self._carried_before = bottom, self.carried
        self._is_carry = self._is_carry or abs(bottom[2] - self._pickup[2]) >= MIN_LIFT_M
        if self._is_carry:
            self.carried = self._carried_before + float(np.linalg.norm((bottom - self._pickup)[:2]))
            self.carry_end, self.release = bottom, None

    def _is_pushed(self, contacts: TargetContacts) -> bool:
        """Return whether the robot pushes the target, directly or with another object."""
        world = self._world
        movable = contacts.bodies.difference(world.statics)
        return contacts.robot or any(
            world.client.find_closest_points(world.robot.body, body, MAX_PUSH_GAP_M)
            for body in (self._target.body, *movable)
        )


def _are_opposed(forces: np.ndarray, min_force: float) -> bool:
    """Return whether two of the (N, 3) forces exceed `min_force` and point against each other."""
    magnitudes = np.linalg.norm(forces, axis=1)
    directions = forces[magnitudes > min_force] / magnitudes[magnitudes > min_force, None]
    return bool((directions @ directions.T < MAX_PINCH_COSINE).any())
