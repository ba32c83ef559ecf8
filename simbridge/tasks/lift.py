"""Lift: hold the target between both fingers, with its lowest point 5 cm above where it stood."""

from contextlib import closing
from enum import Enum, auto

import numpy as np

from reconstruct.scene.manifest import SceneObject
from reconstruct.transforms import invert, rigid
from simbridge.physics import clearance
from simbridge.physics.arm import Arm
from simbridge.physics.world import World
from simbridge.poses import heading, pointing_down, raised
from simbridge.sensors.state import privileged_state, proprioception
from simbridge.tasks.expert import Expert, Move, Situation
from simbridge.tasks.grasps import Grasp, find_grasps
from simbridge.tasks.target import DROP_HEIGHT, Target
from simbridge.tasks.task import HOLD_STEPS, ObjectTask, Start, refusal

HEIGHT = 0.05

# The expert comes down on its grasp from this far above, and raises the object a little more than it must.
HOVER = 0.08
SPARE_HEIGHT = 0.03
MAX_RISE = 0.3

# A start is given up after this many grasps that looked free turned out not to be.
PATHS_TRIED = 3

REHEARSAL_STEPS = 60
REHEARSAL_DISTANCE = 0.5  # In the arm's sizes.


class Lift(ObjectTask):
    name = "lift"
    version = 1
    horizon = 120
    room_needed = "room for the hand to come down on a grasp"

    @staticmethod
    def awkwardness(entry: SceneObject) -> float:
        """Best is what the fingers span with ease, and is neither a crumb nor a sheet."""
        return abs(np.log(min(entry.size[:2]) / 0.045)) + max(0.0, 1 - entry.size[2] / 0.03)

    @property
    def instruction(self) -> str:
        return f"pick up {self.target.name}"

    def check(self) -> None:
        model = self.world.arm.model
        if model.gripper.joint is None:
            raise refusal(self.name, self.target, "the robot has no gripper")
        opening = f"the gripper opens {100 * model.gripper.max_opening:.0f} cm"
        self._grasps = find_grasps(self.target.surface(), model.gripper)
        self._rehearsed: dict[Grasp, bool] = {}
        if not self._grasps:
            raise refusal(
                self.name, self.target, f"{opening}, and cannot span it, or a wall of it, from above"
            )
        if self.target.entry.mass.value > model.payload:
            raise refusal(self.name, self.target, f"the robot carries at most {model.payload:g} kg")
        if not any(map(self._holds, self._grasps)):
            raise refusal(
                self.name, self.target, f"{opening}, and it slips from every part that fits in that"
            )

    def propose(self, rng: np.random.Generator, joints: np.ndarray, spread: float) -> Start | None:
        world, target = self.world, self.target
        pose = target.scatter(rng, spread)
        if pose is None:
            return None
        scene_from_level = pose @ invert(target.level_from_object)
        others, everything = clearance.obstacles(world, target.index), clearance.obstacles(world)
        tried = 0
        for grasp in self._grasps:
            tool = _tool_for(world, scene_from_level, grasp)
            if clearance.stand(world, tool, joints, grasp.opening, others) is None or not self._holds(grasp):
                continue
            above = clearance.follow(
                world, joints, [raised(tool, _hover(world.arm))], grasp.opening, everything
            )
            if (
                above is not None
                and clearance.follow(world, above, [tool], grasp.opening, others) is not None
            ):
                return Start(joints, pose, target.center_at(raised(pose, HEIGHT)), tool, grasp.opening)
            if (tried := tried + 1) == PATHS_TRIED:
                break
        return None

    def achieved(self, start: Start) -> bool:
        return _is_lifted(self.world, self.target, start)

    def progress(self, start: Start) -> float:
        """A third each for getting to the object, gripping it and raising it."""
        if _is_gripped(self.world, self.target):
            return (2 + max(0.0, _rise(self.target, start)) / HEIGHT) / 3
        arm, center = self.world.arm, self.target.center_at(self.target.pose())
        first = arm.scene_from_base @ arm.kinematics.forward(start.joints)[0]
        at_first = np.linalg.norm(first[:3, 3] - self.target.center_at(start.scene_from_target))
        return float(1 - np.linalg.norm(arm.scene_from_tool()[:3, 3] - center) / at_first) / 3

    def expert(self, start: Start) -> Expert:
        return LiftExpert(self.world.arm, self.target, start)

    def _holds(self, grasp: Grasp) -> bool:
        if grasp not in self._rehearsed:
            self._rehearsed[grasp] = _rehearse(self.world, self.target, grasp)
        return self._rehearsed[grasp]


def _hover(arm: Arm) -> float:
    return HOVER * float(np.clip(arm.model.size, 0.65, 1))


def _is_gripped(world: World, target: Target) -> bool:
    touching = world.links_touching(target.index)
    return all(touching & side for side in world.arm.fingers)


def _rise(target: Target, start: Start) -> float:
    return target.bottom_at(target.pose()) - target.bottom_at(start.scene_from_target)


def _is_lifted(world: World, target: Target, start: Start) -> bool:
    return _rise(target, start) >= HEIGHT and _is_gripped(world, target)


def _tool_for(world: World, scene_from_level: np.ndarray, grasp: Grasp) -> np.ndarray:
    """Of a grasp and its twin with the fingers exchanged, the one that turns the wrist less."""
    tool = scene_from_level @ grasp.pose()
    yaw = heading(tool[:3, 0])
    backwards = np.cos(yaw - clearance.facing_yaw(world, tool[:3, 3])) < 0
    middle_from_tool = rigid(None, (0, -world.arm.model.gripper.middle_at(grasp.opening), 0))
    return pointing_down(tool[:3, 3], yaw + np.pi * backwards) @ middle_from_tool


def _rehearse(scene: World, original: Target, grasp: Grasp) -> bool:
    """Whether a grasp holds the object alone on a bare table. Shape does not tell what friction will do."""
    table = scene.manifest.supports[0].model_copy(
        update={"scene_from_support": np.eye(4).tolist(), "size": [4.0, 4.0, 0.1]}
    )
    place = rigid(None, (REHEARSAL_DISTANCE * scene.arm.model.size, 0.0, DROP_HEIGHT))
    pose = place @ original.level_from_object
    bare = scene.manifest.model_copy(
        update={
            "supports": [table],
            "fixtures": [],
            "objects": [original.entry.model_copy(update={"scene_from_object": pose.tolist()})],
            "background": scene.manifest.background.model_copy(update={"collision": None}),
        }
    )
    robot = scene.robot.model_copy(update={"scene_from_base": np.eye(4).tolist()})
    with closing(World(scene.folder, bare, robot)) as world:
        target, tool = Target(world, 0), _tool_for(world, place, grasp)
        joints = clearance.stand(
            world, raised(tool, _hover(world.arm)), world.arm.kinematics.rest, grasp.opening, []
        )
        if joints is None:
            return False
        start = Start(joints, pose, pose[:3, 3], tool, grasp.opening)
        expert, held = LiftExpert(world.arm, target, start), 0
        for _ in range(REHEARSAL_STEPS):
            state = privileged_state(world, target.pose(), start.goal)
            world.act(expert(proprioception(world.arm) | {"state": state}))
            held = held + 1 if _is_lifted(world, target, start) else 0
            if held == 2 * HOLD_STEPS or expert.misses:
                break
        return held == 2 * HOLD_STEPS


class Phase(Enum):
    APPROACH = auto()
    DESCEND = auto()
    CLOSE = auto()
    RAISE = auto()


class LiftExpert(Expert):
    """Hovers over the grasp, comes down, closes and rises. If the fingers close on nothing it tries again."""

    DESCENT_STEPS = 15
    STILL = 3e-4  # Fingers that moved less than this in a step have stopped.
    SLIPPED = 0.04

    def __init__(self, arm: Arm, target: Target, start: Start) -> None:
        super().__init__(arm)
        self.misses, self._hover = 0, _hover(arm)
        self._target, self._start = target, start
        self._object_from_grasp = invert(start.scene_from_target) @ start.scene_from_approach
        self._grasp = start.scene_from_approach
        self._last_opening = np.inf
        self._enter(Phase.APPROACH)

    def decide(self, now: Situation) -> Move:
        self._steps += 1
        on_object = now.target @ self._object_from_grasp
        still, self._last_opening = abs(self._last_opening - now.opening) < self.STILL, now.opening
        if self._phase is Phase.APPROACH:
            self._grasp = pointing_down(on_object[:3, 3], heading(on_object[:3, 0]))
            if not (still and now.tool_is_at(raised(self._grasp, self._hover), 0.004)):
                return Move(raised(self._grasp, self._hover), self._start.opening)
            self._enter(Phase.DESCEND)
        if self._phase is Phase.DESCEND:
            if not now.tool_is_at(self._grasp, 0.002) and self._steps < self.DESCENT_STEPS:
                return Move(self._grasp, self._start.opening, pace=0.5)
            self._enter(Phase.CLOSE)
        if self._phase is Phase.CLOSE:
            if not still or self._steps < 2:
                return Move(self._grasp, 0.0)
            self._enter(Phase.RAISE)
        if now.tool[2, 3] - on_object[2, 3] > self.SLIPPED:
            self.misses += 1
            self._enter(Phase.APPROACH)
            return Move(now.tool, self._start.opening)
        # An object that hangs askew from its rim has to be raised farther.
        rise = self._target.bottom_at(now.target) - self._target.bottom_at(self._start.scene_from_target)
        height = now.tool[2, 3] - self._grasp[2, 3] + max(0.0, HEIGHT + SPARE_HEIGHT - rise)
        return Move(raised(self._grasp, min(height, MAX_RISE)), 0.0, pace=0.4)

    def _enter(self, phase: Phase) -> None:
        self._phase, self._steps = phase, 0
