"""What moves the bodies on the page: live physics, or a stored episode."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np

from reconstruct.core.transforms import pose_from_xyzw
from simbridge.rendering.snapshots import Snapshot
from simbridge.robots.control_modes import DEFAULT_CONTROL_RATE_HZ
from simbridge.rollout.replays import Replay
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.viewer.drawing import to_viser_pose

NO_OBJECT = "(nothing)"


class SnapshotSource(Protocol):
    def tick(self) -> Snapshot:
        """Called once for each control step of real time."""


class LivePhysics:
    """The page's events come on other threads, so they only leave work for the next tick."""

    def __init__(self, server: Any, world: World) -> None:
        self._world, self._steps, gui, arm = world, 0, server.gui, world.robot
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        ready = clearance.find_ready_joints(world)
        self._home = (arm.kinematics.rest if ready is None else ready).clip(
            arm.kinematics.low, arm.kinematics.high
        )
        self._names = [entry.name for entry in world.manifest.objects if not entry.anchored]
        with gui.add_folder("Physics"):
            self._running, self._status = gui.add_checkbox("Run", False), gui.add_markdown("")
            self._held = gui.add_dropdown("Hold and drag", [NO_OBJECT, *self._names])
            gui.add_button("Reset").on_click(lambda _: self._jobs.put(self._reset))
        with gui.add_folder("Robot's joints", expand_by_default=False):
            self._sliders = [
                gui.add_slider(joint.name, joint.low, joint.high, 0.001, float(angle))
                for joint, angle in zip(arm.kinematics.joints, self._home, strict=True)
            ]
            self._closure = gui.add_slider("gripper", 0.0, 1.0, 0.01, 0.0, visible=bool(arm.fingers))
        self._handle = server.scene.add_transform_controls(
            "/handle", scale=0.12, depth_test=False, visible=False
        )
        self._holding: int | None = None
        self._held.on_update(lambda _: self._jobs.put(self._take_hold))
        self._reset()

    def tick(self) -> Snapshot:
        world = self._world
        while not self._jobs.empty():
            self._jobs.get()()
        angles = np.array([slider.value for slider in self._sliders])
        opening = (1 - self._closure.value) * world.robot.model.gripper.max_opening
        if self._running.value:
            world.advance(world.robot.make_targets(angles, opening))
            self._steps += 1
        else:
            world.robot.teleport(angles, opening)
        if self._holding is not None:
            world.place_object(
                self._holding, pose_from_xyzw(self._handle.position, np.roll(self._handle.wxyz, -1))
            )
            world.wake_objects()
        self._status.content = f"Time: {self._steps / DEFAULT_CONTROL_RATE_HZ:.1f} s"
        return Snapshot.from_world(world, np.zeros(3))

    def _reset(self) -> None:
        self._world.rebuild()
        self._world.robot.teleport(self._home, self._world.robot.model.gripper.max_opening)
        for slider, angle in zip(self._sliders, self._home.tolist(), strict=True):
            slider.value = angle
        self._steps, self._closure.value, self._held.value, self._holding = 0, 0.0, NO_OBJECT, None

    def _take_hold(self) -> None:
        names = [entry.name for entry in self._world.manifest.objects]
        self._holding = names.index(self._held.value) if self._held.value in names else None
        self._handle.visible = self._holding is not None
        if self._holding is not None:
            self._handle.position, self._handle.wxyz = to_viser_pose(
                self._world.scene_from_object(self._holding)
            ).values()


class Playback:
    def __init__(self, gui: Any, replay: Replay, moments: list[Snapshot]) -> None:
        self._moments = moments
        with gui.add_folder("Episode"):
            outcome = "success" if replay.success else "failure"
            gui.add_text("Policy", replay.policy, disabled=True)
            gui.add_markdown(f"{replay.task}, seed {replay.seed}: {outcome}")
            self._playing = gui.add_checkbox("Play", True)
            self._step = gui.add_slider("Step", 0, len(moments) - 1, 1, 0)

    def tick(self) -> Snapshot:
        if self._playing.value:
            self._step.value = (self._step.value + 1) % len(self._moments)
        return self._moments[int(self._step.value)]
