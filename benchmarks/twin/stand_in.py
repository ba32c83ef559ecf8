"""Simulate the stand-in's robot and cameras, and run trials with the success rule of `lift`.

The stand-in uses only the simbridge code that a real controller would need: the kinematics that turn an end
effector delta into joint targets.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import cv2
import mujoco
import numpy as np

from benchmarks.twin.model import GL_FROM_CV, JOINTS, TIME_STEP_S, build_model, to_mujoco_pose
from benchmarks.twin.workspace import TARGET, Workspace
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import invert, make_pose, pose_to_xyzw
from simbridge.policies.protocol import Policy
from simbridge.robots.control_modes import ARM, GRIPPER, ControlMode
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import PANDA
from simbridge.sim.actions import make_action_space

HOLD_SECONDS, MIN_LIFT_HEIGHT_M, MAX_FALL_M = 0.5, 0.05, 0.15
MIN_BEARING_NORMAL_Z = 0.5  # A contact whose normal points up this steeply can bear the target.
SETTLE_SECONDS = 0.25
COLOR_NOISE_LEVELS = 1.5
MAX_OPENING_M = PANDA.gripper.max_opening
REMOVAL_DEPTH_M = 20  # An object that is taken off the table is put this far beneath it.


class StandIn:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.model = workspace, build_model(workspace)
        self.data, self.kinematics = mujoco.MjData(self.model), Kinematics(PANDA)
        self._arm = [self.model.joint(name).qposadr[0] for name in JOINTS]
        self._fingers = [self.model.joint(f"panda_finger_joint{n}").qposadr[0] for n in (1, 2)]
        self._renderers: dict[int, Any] = {}
        self.reset(self.kinematics.rest)

    def reset(
        self,
        joints: np.ndarray,
        table_from_target: np.ndarray | None = None,
        seed: int | list[int] = 0,
        removed: Iterable[str] = (),
    ) -> None:
        """Put every object where it was scanned, unless told otherwise. `seed` determines sensor noise."""
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[self._arm], self.data.qpos[self._fingers] = joints, MAX_OPENING_M / 2
        self.data.ctrl[:] = [*joints, MAX_OPENING_M / 2, MAX_OPENING_M / 2]
        if table_from_target is not None:
            self.data.joint(TARGET).qpos = np.concatenate(list(to_mujoco_pose(table_from_target).values()))
        for name in removed:
            self.data.joint(name).qpos[2] -= REMOVAL_DEPTH_M
        self._pending_targets: deque[tuple[float, np.ndarray, float]] = deque()
        self._opening, self.random = MAX_OPENING_M, np.random.default_rng(seed)
        mujoco.mj_step(self.model, self.data, round(SETTLE_SECONDS / TIME_STEP_S))

    def angles(self) -> np.ndarray:
        return np.array(self.data.qpos[self._arm])

    def pose_of(self, body: str) -> np.ndarray:
        return make_pose(self.data.body(body).xmat.reshape(3, 3), self.data.body(body).xpos)

    def command(self, angles: np.ndarray, opening: float, seconds: float) -> None:
        """Send joint targets, which arrive after a delay and are then held, and simulate for `seconds`."""
        self._pending_targets.append((self.data.time + self.workspace.motors.delay, angles, opening))
        stride = 2 * PANDA.gripper.speed * TIME_STEP_S
        for _ in range(round(seconds / TIME_STEP_S / 2)):
            if self._pending_targets and self._pending_targets[0][0] <= self.data.time:
                _, self.data.ctrl[:7], self._opening = self._pending_targets.popleft()
            half = self.data.ctrl[7]
            self.data.ctrl[7:] = half + max(-stride, min(stride, self._opening / 2 - half))
            mujoco.mj_step(self.model, self.data, 2)

    def photograph(self, camera: str, width: int, robot: bool = True, depth: bool = False) -> np.ndarray:
        """Render a 4:3 image. Color has the camera's response and noise. Depth is exact, in meters."""
        if width not in self._renderers:
            self._renderers[width] = mujoco.Renderer(self.model, width * 3 // 4, width)
        renderer, shown = self._renderers[width], mujoco.MjvOption()
        shown.geomgroup[:] = [1, robot, 0, 0, 0, 0]
        renderer.enable_depth_rendering() if depth else renderer.disable_depth_rendering()
        renderer.update_scene(self.data, camera, shown)
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = not depth
        if depth:
            return np.asarray(renderer.render())
        sensor = self.workspace.cameras[camera]
        response = 255 * (sensor.gains * np.linspace(0, 1, 256)[:, None] ** 2.2) ** (1 / sensor.gamma)
        color = response[renderer.render(), range(3)]
        return np.asarray(self.random.normal(color, COLOR_NOISE_LEVELS).round().clip(0, 255), np.uint8)

    def make_intrinsics(self, camera: str, width: int) -> np.ndarray:
        height, angle = width * 3 // 4, np.radians(self.workspace.cameras[camera].field_of_view)
        return make_centered_intrinsics(height / 2 / np.tan(angle / 2), width, height)

    def aim_scanner(self, table_from_camera: np.ndarray) -> None:
        """Pose the scanner until the next reset or command."""
        camera, pose = self.data.camera("scanner"), table_from_camera @ GL_FROM_CV
        camera.xpos, camera.xmat = pose[:3, 3], pose[:3, :3].ravel()

    def run_trial(self, policy: Policy, instruction: str, seconds: float, seed: int) -> bool:
        """Run a policy from the current state, and return whether it lifts the target in time."""
        spec = policy.spec
        control = ControlMode(spec.action_space or "tool_delta", spec.control_rate or 15)
        actions, held, chunk = make_action_space(PANDA, self.kinematics, control), 0, deque[np.ndarray]()
        policy.reset(seed, instruction)
        for _ in range(control.count_steps(seconds)):
            if not chunk:
                chunk.extend(np.atleast_2d(policy(self._observe(spec.observations, spec.image_size))))
            targets = actions.decode(chunk.popleft(), self.angles())
            self.command(targets[ARM], targets[GRIPPER].item(), 1 / control.rate)
            held = held + 1 if self.is_target_lifted() else 0
            if held >= control.count_steps(HOLD_SECONDS):
                return True
            if self._measure_target_height() < -MAX_FALL_M:
                break
        return False

    def is_target_lifted(self) -> bool:
        """Return whether the target is high enough, touches both fingers, and rests on nothing else."""
        if self._measure_target_height() < MIN_LIFT_HEIGHT_M:
            return False
        target, robot = self.model.body(TARGET).id, self.model.body(PANDA.tree.base).id
        touching = set()
        for pair, frame in zip(
            self.model.geom_bodyid[self.data.contact.geom], self.data.contact.frame, strict=True
        ):
            if target in pair:
                # A contact's normal points from its first body to its second.
                other, normal_z = (pair[0], frame[2]) if pair[1] == target else (pair[1], -frame[2])
                if self.model.body_rootid[other] != robot and normal_z > MIN_BEARING_NORMAL_Z:
                    return False
                touching.add(self.model.body(other).name)
        return all(side[0] in touching for side in PANDA.gripper.fingers)

    def close(self) -> None:
        for renderer in self._renderers.values():
            renderer.close()

    def _measure_target_height(self) -> float:
        """Return the height of the target's lowest point above the table."""
        pose, size = self.pose_of(TARGET), self.workspace.items[TARGET].size
        return float(pose[2, 3] + pose[2, 2] * size[2] / 2 - np.abs(pose[2, :3]) @ size / 2)

    def _observe(self, names: Iterable[str], size: Any) -> Mapping[str, np.ndarray]:
        base_from_target = invert(self.workspace.table_from_base) @ self.pose_of(TARGET)
        observation = {
            "joint_positions": self.angles(),
            "gripper": np.clip([1 - self.data.qpos[self._fingers].sum() / MAX_OPENING_M], 0, 1),
            "tool_pose": np.concatenate(pose_to_xyzw(self.kinematics.forward(self.angles())[0])),
            "state": np.concatenate(
                [np.zeros(3), *pose_to_xyzw(base_from_target)]
            ),  # No policy reads a goal.
        }
        observation = {name: value.astype(np.float32) for name, value in observation.items()}
        for name in (name for name in names if name.startswith("rgb_")):
            large = self.photograph(name.removeprefix("rgb_"), 2 * size)
            observation[name] = cv2.resize(large, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return observation
