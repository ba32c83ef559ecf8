"""How an episode failed, from what was seen on the way. The rules are in docs/evaluation.md."""

import numpy as np

from simbridge.sim.world import MAX_CONTACT_DISTANCE_M
from simbridge.tasks.episode import TaskEpisode
from simbridge.tasks.picking import is_gripped, measure_lift_height

PHYSICAL_FAILURES = ("never_reached", "missed_grasp", "dropped", "collided", "timed_out")

# These explain a failure better than what the arm was seen to do, and so take its place.
SHORTCUT, OUT_OF_BOUNDS = "shortcut", "out_of_bounds"
ALL_FAILURES = (*PHYSICAL_FAILURES, SHORTCUT, OUT_OF_BOUNDS)

NEAR_TARGET_M = 0.02  # From the target's bounding box, or the goal: the tool has then reached it.
MIN_CARRY_HEIGHT_M = 0.01  # Above where it stood.
MIN_COLLISION_FORCE_N = 20.0  # Newtons, for an arm of the Panda's size. Less is a brush.


class FailureClassifier:
    """Follows an episode step by step, and names the way in which it failed."""

    def __init__(self, episode: TaskEpisode) -> None:
        self._episode, self._context = episode, episode.context
        self._task, self._start = episode.context.task, episode.start
        self._reached = self._gripped = self._carried = self._collided = False

    def update(self) -> None:
        """Record the contacts and the grasp after a step."""
        world, target = self._context.world, self._context.target
        aim = target if self._task.needs_target else None
        for contact in world.client.get_contacts(world.robot.body):
            if aim is not None and contact.other_body == aim.body:
                self._reached |= contact.distance < MAX_CONTACT_DISTANCE_M
            elif contact.link not in world.robot.base_links:
                self._collided |= contact.force > MIN_COLLISION_FORCE_N * world.robot.model.reach_scale**2
        if not self._reached:
            low, high = (self._start.goal,) * 2 if aim is None else world.client.get_bounds(aim.body)
            tool = world.robot.scene_from_tool()[:3, 3]
            self._reached = bool(np.linalg.norm(tool - np.clip(tool, low, high)) < NEAR_TARGET_M)
        elif aim is not None and self._task.needs_grasp and not self._carried and is_gripped(world, aim):
            self._gripped, self._carried = True, measure_lift_height(aim, self._start) > MIN_CARRY_HEIGHT_M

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
