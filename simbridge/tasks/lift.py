"""Lift: hold the target up between both fingers, with its lowest point 5 cm above where it stood."""

from dataclasses import replace

import numpy as np

from simbridge.core.poses import raise_pose
from simbridge.tasks.expert import Expert
from simbridge.tasks.handling import read_contacts
from simbridge.tasks.picking import (
    LIFT_HEIGHT_M,
    GraspPlan,
    PickExpert,
    PickingTask,
    find_free_grasps,
    is_gripped,
    measure_approach_progress,
    measure_lift_height,
    plan_grasps,
)
from simbridge.tasks.task import InitialState, TaskContext, TaskState


class Lift(PickingTask):
    name = "lift"
    instruction = "pick up {target}"
    version = 2
    seconds = 30
    training_seconds = 8
    start_requirement = "room for the hand to come down on a grasp"

    def success(self, now: TaskState) -> bool:
        """The target has risen by 5 cm, both fingers touch it, and nothing but the robot bears it."""
        world, target = now.context.world, now.context.require_target()
        return (
            measure_lift_height(target, now.start) >= LIFT_HEIGHT_M
            and is_gripped(world, target)
            and read_contacts(world, target).held
        )

    def progress(self, now: TaskState) -> float:
        """Reaching the target, gripping it and raising it count for a third each."""
        world, target = now.context.world, now.context.require_target()
        if not is_gripped(world, target):
            return measure_approach_progress(now) / 3
        if not read_contacts(world, target).held:
            return 2 / 3
        return (2 + max(0.0, measure_lift_height(target, now.start)) / LIFT_HEIGHT_M) / 3

    def explain_shortcut(self, now: TaskState) -> str:
        world, target = now.context.world, now.context.require_target()
        is_up = measure_lift_height(target, now.start) >= LIFT_HEIGHT_M and is_gripped(world, target)
        return "the target rests on something else" if is_up and not self.success(now) else ""

    @classmethod
    def plan_for_scene(cls, context: TaskContext, destination: str | None) -> GraspPlan:
        return plan_grasps(context)

    @classmethod
    def propose_start(
        cls,
        context: TaskContext,
        rng: np.random.Generator,
        joints: np.ndarray,
        pose: np.ndarray,
        spread: float,
    ) -> InitialState | None:
        for tool, opening, _ in find_free_grasps(context, context.plan, joints, pose):
            return InitialState(joints, pose, _compute_lifted_center(context, pose), tool, opening)
        return None

    @classmethod
    def move_start(cls, context: TaskContext, start: InitialState, pose: np.ndarray) -> InitialState:
        return replace(super().move_start(context, start, pose), goal=_compute_lifted_center(context, pose))

    def make_scripted_expert(self, context: TaskContext, start: InitialState) -> Expert:
        return PickExpert(context.world, context.require_target(), start)


def _compute_lifted_center(context: TaskContext, pose: np.ndarray) -> np.ndarray:
    return context.require_target().center_at(raise_pose(pose, LIFT_HEIGHT_M))
