"""The two sources of the viewer's poses: live physics, and a replayed episode."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from reconstruct.core.transforms import pose_from_xyzw
from simbridge.rendering.snapshots import Snapshot
from simbridge.robots.control_modes import DEFAULT_CONTROL_RATE_HZ
from simbridge.rollout.replays import Replay
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.viewer.drawing import to_viser_pose
from simbridge.viewer.text import format_text

NO_OBJECT = "(nothing)"


class LivePhysics:
    """Interactive physics. GUI events arrive on other threads, so they queue their work for `tick`."""

    def __init__(self, server: Any) -> None:
        self._gui = gui = server.gui
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        with gui.add_folder("Physics"):
            self._running = gui.add_checkbox("Run", False)
            self._status = gui.add_markdown("")
            self._held = gui.add_dropdown("Hold and drag", [NO_OBJECT])
            gui.add_button("Reset").on_click(lambda _: self._jobs.put(self._reset))
        self._joints_folder = gui.add_folder("Robot's joints", expand_by_default=False)
        self._controls: list[Any] = []
        self._handle = server.scene.add_transform_controls(
            "/handle", scale=0.12, depth_test=False, visible=False
        )
        self._holding: int | None = None
        self._held.on_update(lambda _: self._jobs.put(self._select_object))

    def load(self, world: World) -> None:
        """Simulate another world, with the robot in the posture in which episodes start."""
        self._world = world
        arm = world.robot
        start = clearance.find_start_joints(world)
        home = arm.kinematics.rest if start is None else start
        self._home = home.clip(arm.kinematics.low, arm.kinematics.high)
        movable = [entry.name for entry in world.manifest.objects if not entry.anchored]
        self._held.options = [NO_OBJECT, *movable]
        for control in self._controls:
            control.remove()
        with self._joints_folder:
            self._sliders = [
                self._gui.add_slider(joint.name, joint.low, joint.high, 0.001, float(angle))
                for joint, angle in zip(arm.kinematics.joints, self._home, strict=True)
            ]
            self._closure = self._gui.add_slider("gripper", 0.0, 1.0, 0.01, 0.0, visible=bool(arm.fingers))
        self._controls = [*self._sliders, self._closure]
        self._reset()

    def tick(self) -> Snapshot:
        """Advance by one control step, and return the poses to display."""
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
            pose = pose_from_xyzw(self._handle.position, np.roll(self._handle.wxyz, -1))
            world.place_object(self._holding, pose)
            world.wake_objects()
        self._status.content = f"Time: {self._steps / DEFAULT_CONTROL_RATE_HZ:.1f} s"
        return Snapshot.from_world(world, np.zeros(3))

    def _reset(self) -> None:
        self._world.rebuild()
        self._world.robot.teleport(self._home, self._world.robot.model.gripper.max_opening)
        for slider, angle in zip(self._sliders, self._home.tolist(), strict=True):
            slider.value = angle
        self._steps = 0
        self._closure.value = 0.0
        self._held.value = NO_OBJECT
        self._holding = None

    def _select_object(self) -> None:
        names = [entry.name for entry in self._world.manifest.objects]
        self._holding = names.index(self._held.value) if self._held.value in names else None
        self._handle.visible = self._holding is not None
        if self._holding is not None:
            pose = self._world.scene_from_object(self._holding)
            self._handle.position, self._handle.wxyz = to_viser_pose(pose).values()


class Playback:
    """Plays the snapshots of a stored episode in a loop."""

    def __init__(self, gui: Any, replay: Replay, snapshots: list[Snapshot]) -> None:
        self._snapshots = snapshots
        with gui.add_folder("Episode"):
            outcome = "success" if replay.success else "failure"
            gui.add_text("Policy", replay.policy, disabled=True)
            gui.add_html(format_text(f"{replay.task}, seed {replay.seed}: {outcome}"))
            self._playing = gui.add_checkbox("Play", True)
            self._step = gui.add_slider("Step", 0, len(snapshots) - 1, 1, 0)

    def tick(self) -> Snapshot:
        if self._playing.value:
            self._step.value = (self._step.value + 1) % len(self._snapshots)
        return self._snapshots[int(self._step.value)]
