"""Classify how an episode failed, from its contacts and grasps. The rules are in docs/evaluation.md."""

import numpy as np

from simbridge.sim.world import MAX_CONTACT_DISTANCE_M
from simbridge.tasks.episode import TaskEpisode
from simbridge.tasks.picking import is_gripped, measure_lift_height

PHYSICAL_FAILURES = ("never_reached", "missed_grasp", "dropped", "collided", "timed_out")

# These two labels explain a failure better than a physical failure type does, and so replace it.
SHORTCUT, OUT_OF_BOUNDS = "shortcut", "out_of_bounds"
ALL_FAILURES = (*PHYSICAL_FAILURES, SHORTCUT, OUT_OF_BOUNDS)

NEAR_TARGET_M = 0.02  # The tool has reached the target's bounding box, or the goal, when it is this near.
MIN_CARRY_HEIGHT_M = 0.01
MIN_COLLISION_FORCE_N = 20.0  # The value is for an arm of the Panda's size, and scales with reach squared.


class FailureClassifier:
    """An observer that follows an episode step by step, and names its failure mode."""

    def __init__(self, episode: TaskEpisode) -> None:
        self._episode, self._context = episode, episode.context
        self._task, self._start = episode.context.task, episode.start
        self._reached = self._gripped = self._carried = self._collided = False

    def update(self) -> None:
        """Record the contacts and the grasp after a step."""
        world = self._context.world
        target = self._context.target if self._task.needs_target else None
        for contact in world.client.get_contacts(world.robot.body):
            if target is not None and contact.other_body == target.body:
                self._reached |= contact.distance < MAX_CONTACT_DISTANCE_M
            elif contact.link not in world.robot.base_links:
                self._collided |= contact.force > MIN_COLLISION_FORCE_N * world.robot.model.reach_scale**2
        if not self._reached:
            low, high = (self._start.goal,) * 2 if target is None else world.client.get_bounds(target.body)
            tool = world.robot.scene_from_tool()[:3, 3]
            self._reached = bool(np.linalg.norm(tool - np.clip(tool, low, high)) < NEAR_TARGET_M)
        elif target and self._task.needs_grasp and not self._carried and is_gripped(world, target):
            self._gripped = True
            self._carried = measure_lift_height(target, self._start) > MIN_CARRY_HEIGHT_M

    def classify(self) -> str:
        """Return one of `PHYSICAL_FAILURES` for an episode that has ended without success."""
        task, target = self._task, self._context.target
        holding = target is not None and self._gripped and is_gripped(self._context.world, target)
        if self._episode.is_target_lost() or (self._carried and not holding and not self._episode.success()):
            return "dropped"
        if self._collided and not holding:
            return "collided"
        if not self._reached:
            return "never_reached"
        grasps = task.needs_grasp and task.needs_target
        return "missed_grasp" if grasps and not self._carried and not holding else "timed_out"
