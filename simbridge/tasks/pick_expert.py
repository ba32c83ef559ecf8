"""The expert that picks an object up. It goes by what it sees, so it can also correct a learner's moves."""

import numpy as np

from reconstruct.core.transforms import invert
from simbridge.core.poses import compute_heading, compute_pose_delta, make_downward_pose, raise_pose
from simbridge.sim.world import World
from simbridge.tasks.expert import Expert, ExpertObservation, ToolCommand
from simbridge.tasks.target import Target
from simbridge.tasks.task import InitialState

HOVER_HEIGHT_M = 0.08
EXPERT_LIFT_HEIGHT_M = 0.08  # A little more than `lift` asks for.
MAX_TOOL_RISE_M = 0.3


def compute_hover_height(world: World) -> float:
    return HOVER_HEIGHT_M * float(np.clip(world.robot.model.reach_scale, 0.65, 1))


class PickExpert(Expert):
    """Comes down a funnel onto the grasp, closes and rises. If the object gets away it tries again."""

    # The tool may be at the grasp when it is no farther aside than the first, and stays at its hover when it
    # is farther than the second. A turn counts by how far it moves a finger.
    ALIGNED, ASIDE, FINGER_LEVER = 0.003, 0.02, 0.04
    DESCENT_SPEED = 0.2
    DEEP_ENOUGH = 0.004
    STRAYED = 0.012
    SLIPPED = 0.04
    STILL = 0.005  # A speed, of the tool or of the fingers.
    PATIENCE = 0.4  # Seconds.
    NARROWED, EMPTY = 0.002, 0.001

    def __init__(self, world: World, target: Target, start: InitialState) -> None:
        super().__init__(world)
        self.misses, self._hover = 0, compute_hover_height(world)
        self._target, self._start = target, start
        self._object_from_grasp = invert(start.scene_from_target) @ start.scene_from_approach
        self._last: ExpertObservation | None = None
        self._closing_at: np.ndarray | None = None
        self._holding, self._stalled = False, 0.0

    def decide(self, now: ExpertObservation) -> ToolCommand:
        last, self._last = self._last or now, now
        on_object = now.target @ self._object_from_grasp
        grasp = make_downward_pose(on_object[:3, 3], compute_heading(on_object[:3, 0]))
        moved = np.linalg.norm(now.tool[:3, 3] - last.tool[:3, 3]) > self.STILL * self.period
        self._stalled = 0.0 if moved else self._stalled + self.period
        between = self.EMPTY < now.opening < self._start.opening - self.NARROWED
        between &= bool(np.linalg.norm(now.tool[:3, 3] - grasp[:3, 3]) < self.SLIPPED)
        if self._holding and not between:
            self.misses, self._holding, self._closing_at = self.misses + 1, False, None
        if self._closing_at is not None and not self._holding:
            if now.opening <= self.EMPTY:
                self.misses, self._closing_at = self.misses + 1, None
            elif not now.tool_is_at(self._closing_at, self.STRAYED, np.inf):
                self._closing_at = None
        if between and abs(now.opening - last.opening) < self.STILL * self.period and not self._holding:
            self._holding, self._closing_at = True, grasp if self._closing_at is None else self._closing_at
        if self._holding:
            return self.carry(now)
        return self._approach(now, grasp) if self._closing_at is None else ToolCommand(self._closing_at, 0.0)

    def carry(self, now: ExpertObservation) -> ToolCommand:
        """With the object in hand. One that hangs askew from its rim has to be raised farther."""
        assert self._closing_at is not None
        rise = self._target.bottom_at(now.target) - self._target.bottom_at(self._start.scene_from_target)
        height = now.tool[2, 3] - self._closing_at[2, 3] + max(0.0, EXPERT_LIFT_HEIGHT_M - rise)
        return ToolCommand(raise_pose(self._closing_at, min(height, MAX_TOOL_RISE_M)), 0.0, pace=0.4)

    def _approach(self, now: ExpertObservation, grasp: np.ndarray) -> ToolCommand:
        error = compute_pose_delta(now.tool, grasp)
        askew = max(0.0, float(np.linalg.norm(error[3:])) - now.slack)
        aside, above = float(np.linalg.norm(error[:2])) + self.FINGER_LEVER * askew, -error[2]
        opened = now.opening > self._start.opening - self.NARROWED
        arrived = aside < 1.5 * self.ALIGNED and above < self.DEEP_ENOUGH
        if opened and (arrived or (self._stalled > self.PATIENCE and max(aside, above) < self.STRAYED)):
            self._closing_at = grasp
            return ToolCommand(grasp, 0.0)
        funnel = self._hover * np.interp(aside, (self.ALIGNED, self.ASIDE), (0, 1)) if opened else self._hover
        height = max(float(funnel), min(self._hover, above - self.DESCENT_SPEED * self.lead))
        return ToolCommand(raise_pose(grasp, height), self._start.opening)
