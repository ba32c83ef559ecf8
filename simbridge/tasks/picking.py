"""What the tasks that pick an object up share: grasps that are known to hold, and a free way to one."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from reconstruct.core.transforms import invert, rigid
from reconstruct.scene.manifest import Physical, SceneObject
from reconstruct.scene.masses import with_mass
from reconstruct.scene.supports import make_test_table
from simbridge.core.poses import heading, pointing_down, raised
from simbridge.sim import clearance
from simbridge.sim.state import privileged_state, proprioception
from simbridge.sim.world import World, bare
from simbridge.tasks.grasp_planning import Grasp, find_grasps
from simbridge.tasks.handling import read_contacts
from simbridge.tasks.payload import limit_assumed_mass, masses_to_try
from simbridge.tasks.pick_expert import PickExpert, hover_of
from simbridge.tasks.target import DROP_HEIGHT, Target
from simbridge.tasks.task import ObjectTask, Start, refusal

HEIGHT = 0.05  # At which an object counts as lifted.

# A start is given up after this many grasps that looked free turned out not to be.
PATHS_TRIED = 3

REHEARSAL_STEPS, REHEARSAL_HOLD = 70, 16
REHEARSAL_DISTANCE = 0.5  # In the arm's sizes.


class Picking(ObjectTask):
    @staticmethod
    def awkwardness(entry: SceneObject) -> float:
        """Best is what the fingers span with ease, and is neither a crumb nor a sheet."""
        return abs(np.log(min(entry.size[:2]) / 0.045)) + max(0.0, 1 - entry.size[2] / 0.03)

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
        masses = masses_to_try(self.target, model.payload)
        if not masses:
            raise refusal(self.name, self.target, f"the robot carries at most {model.payload:g} kg")
        for mass in masses:
            self._rehearsed_mass, self._rehearsed = mass, {}
            if any(map(self._holds, self._grasps)):
                limit = model.payload if mass == masses[0] else mass
                limit_assumed_mass(self.world, self.target, mass, limit)
                return
        raise refusal(self.name, self.target, f"{opening}, and it slips from every part that fits in that")

    def picks(self, joints: np.ndarray, pose: np.ndarray) -> Iterator[tuple[np.ndarray, float, np.ndarray]]:
        """The tool's pose, the opening and the joints for grasps of the target at `pose` that are free."""
        world, target = self.world, self.target
        others, everything = clearance.obstacles(world, target.index), clearance.obstacles(world)
        tried = 0
        for grasp in self._grasps:
            opening = min(grasp.opening * max(1.0, target.scale), world.arm.model.gripper.max_opening)
            tool = _tool_for(world, target, pose, grasp)
            if clearance.stand(world, tool, joints, opening, others) is None or not self._holds(grasp):
                continue
            above = clearance.follow(world, joints, [raised(tool, hover_of(world))], opening, everything)
            down = None if above is None else clearance.follow(world, above, [tool], opening, others)
            if down is not None:
                yield tool, opening, down
            if (tried := tried + 1) == PATHS_TRIED:
                return

    def nearness(self, start: Start) -> float:
        """From 0 where the tool began, to 1 at the grasp."""
        on_object = self.target.pose() @ invert(start.scene_from_target) @ start.scene_from_approach
        at_first = np.linalg.norm((self.first_tool(start) - start.scene_from_approach)[:3, 3])
        return float(1 - np.linalg.norm((self.world.arm.scene_from_tool() - on_object)[:3, 3]) / at_first)

    def _holds(self, grasp: Grasp) -> bool:
        if grasp not in self._rehearsed:
            self._rehearsed[grasp] = _rehearse(self.world, self.target, grasp, self._rehearsed_mass)
        return self._rehearsed[grasp]


def is_gripped(world: World, target: Target) -> bool:
    touching = world.links_touching(target.index)
    return all(touching & side for side in world.arm.fingers)


def rise(target: Target, start: Start) -> float:
    return target.bottom_at(target.pose()) - target.bottom_at(start.scene_from_target)


def is_lifted(world: World, target: Target, start: Start) -> bool:
    """Whether the fingers hold the target up. One that was shoved up a wall or onto something is not held."""
    return rise(target, start) >= HEIGHT and is_gripped(world, target) and read_contacts(world, target).held


def _tool_for(world: World, target: Target, scene_from_object: np.ndarray, grasp: Grasp) -> np.ndarray:
    """Of a grasp and its twin with the fingers exchanged, the one that turns the wrist less."""
    object_from_tool = invert(target.level_from_object) @ grasp.pose()
    object_from_tool[:3, 3] *= target.scale
    tool = scene_from_object @ object_from_tool
    yaw = clearance.choose_grasp_yaw(world.arm, tool[:3, 3], heading(tool[:3, 0]))
    middle_from_tool = rigid(None, (0, -world.arm.model.gripper.middle_at(grasp.opening), 0))
    return pointing_down(tool[:3, 3], yaw) @ middle_from_tool


def _rehearse(scene: World, original: Target, grasp: Grasp, mass: float) -> bool:
    """Whether a grasp holds the object alone on a bare table. Shape does not tell what friction will do."""
    table = make_test_table(scene.manifest.supports[0], side=4.0, thickness=0.1)
    pose = (
        rigid(None, (REHEARSAL_DISTANCE * scene.arm.model.size, 0.0, DROP_HEIGHT))
        @ original.level_from_object
    )
    entry = with_mass(original.entry, Physical[float](value=mass))
    entry = entry.model_copy(update={"scene_from_object": pose.tolist()})
    alone = bare(scene.manifest, supports=[table], objects=[entry])
    on_table = rigid(None, (0, 0, -scene.arm.model.foot_height))
    robot = scene.robot.model_copy(update={"scene_from_base": on_table.tolist(), "stand_height_m": None})
    with closing(World(scene.folder, alone, robot)) as world:
        target = Target(world, 0)
        tool = _tool_for(world, target, pose, grasp)
        joints = clearance.stand(
            world, raised(tool, hover_of(world)), world.arm.kinematics.rest, grasp.opening, []
        )
        if joints is None:
            return False
        start = Start(joints, pose, pose[:3, 3], tool, grasp.opening)
        expert, held = PickExpert(world, target, start), 0
        for _ in range(REHEARSAL_STEPS):
            state = privileged_state(world, target.pose(), start.goal)
            world.act(expert(proprioception(world.arm) | {"state": state}))
            held = held + 1 if is_lifted(world, target, start) else 0
            if held == REHEARSAL_HOLD or expert.misses:
                break
        return held == REHEARSAL_HOLD
