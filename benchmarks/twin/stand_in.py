"""Simulate the stand-in's robot and cameras, and run trials with the success rules of `reach` and `lift`.

The stand-in uses only the simbridge code that a real controller would need: the kinematics that turn an end
effector delta into joint targets.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import cv2
import mujoco
import numpy as np

from benchmarks.twin import model as truth
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import invert, make_pose, pose_to_xyzw, transform_points
from simbridge.policies.protocol import Policy
from simbridge.robots.control_modes import ARM, GRIPPER, ControlMode
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import PANDA
from simbridge.sim.actions import make_action_space

HORIZONS_S = {"reach": 4, "lift": 8}
HOLD_SECONDS, MAX_REACH_ERROR_M, MIN_LIFT_HEIGHT_M = 0.5, 0.02, 0.05
COLOR_NOISE = 1.5
MAX_OPENING_M = PANDA.gripper.max_opening
BASE_FROM_TABLE = invert(truth.TABLE_FROM_BASE)


class StandIn:
    def __init__(self) -> None:
        self.model = truth.build_model()
        self.data, self.kinematics = mujoco.MjData(self.model), Kinematics(PANDA)
        self._arm = [self.model.joint(name).qposadr[0] for name in truth.JOINTS]
        self._fingers = [self.model.joint(f"panda_finger_joint{n}").qposadr[0] for n in (1, 2)]
        self._renderers: dict[int, Any] = {}
        self.reset(self.kinematics.rest)

    def reset(self, joints: np.ndarray, table_from_target: np.ndarray | None = None, seed: int = 0) -> None:
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[self._arm], self.data.qpos[self._fingers] = joints, MAX_OPENING_M / 2
        self.data.ctrl[:], self.data.mocap_pos[0] = (
            [*joints, MAX_OPENING_M / 2, MAX_OPENING_M / 2],
            (0, 0, -5),
        )
        if table_from_target is not None:
            self.data.joint(truth.TARGET).qpos = np.concatenate(
                list(truth.to_mujoco_pose(table_from_target).values())
            )
        self._pending_targets: deque[tuple[float, np.ndarray, float]] = deque()
        self._opening, self.random = MAX_OPENING_M, np.random.default_rng(seed)
        mujoco.mj_step(self.model, self.data, round(0.25 / truth.TIME_STEP_S))

    def angles(self) -> np.ndarray:
        return np.array(self.data.qpos[self._arm])

    def pose_of(self, body: str) -> np.ndarray:
        return make_pose(self.data.body(body).xmat.reshape(3, 3), self.data.body(body).xpos)

    def command(self, angles: np.ndarray, opening: float, seconds: float) -> None:
        """Send joint targets, which arrive after a delay and are then held, and simulate for `seconds`."""
        self._pending_targets.append((self.data.time + truth.DELAY_S, angles, opening))
        stride = 2 * PANDA.gripper.speed * truth.TIME_STEP_S
        for _ in range(round(seconds / truth.TIME_STEP_S / 2)):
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
        shown.geomgroup[:] = [1, robot, robot, 0, 0, 0]
        renderer.enable_depth_rendering() if depth else renderer.disable_depth_rendering()
        renderer.update_scene(self.data, camera, shown)
        if depth:
            return np.asarray(renderer.render())
        gains, gamma = truth.RESPONSES[camera]
        color = 255 * (gains * (renderer.render() / 255) ** 2.2) ** (1 / gamma)
        return np.asarray(self.random.normal(color, COLOR_NOISE).round().clip(0, 255).astype(np.uint8))

    def aim_scanner(self, table_from_camera: np.ndarray) -> None:
        camera = self.model.camera("scanner")
        camera.pos, camera.quat = truth.to_mujoco_pose(table_from_camera @ truth.GL_FROM_CV).values()
        mujoco.mj_forward(self.model, self.data)

    def trial(self, policy: Policy, task: str, instruction: str, goal: np.ndarray, seed: int) -> bool:
        """Run a policy from the current state, and return its success. `goal` is in the base frame."""
        spec = policy.spec
        control = ControlMode(spec.action_space or "tool_delta", spec.control_rate or 15)
        actions, held, chunk = make_action_space(PANDA, self.kinematics, control), 0, deque[np.ndarray]()
        if task == "reach":
            self.data.mocap_pos[0] = transform_points(truth.TABLE_FROM_BASE, goal)
        mujoco.mj_forward(self.model, self.data)
        policy.reset(seed, instruction)
        for _ in range(control.count_steps(HORIZONS_S[task])):
            if not chunk:
                observation = self._observe(spec.observations, spec.image_size, goal)
                chunk.extend(np.atleast_2d(policy(observation)))
            targets = actions.decode(chunk.popleft(), self.angles())
            self.command(targets[ARM], targets[GRIPPER].item(), 1 / control.rate)
            held = held + 1 if self._is_success(task) else 0
            if held >= control.count_steps(HOLD_SECONDS):
                return True
        return False

    def close(self) -> None:
        for renderer in self._renderers.values():
            renderer.close()

    def _observe(self, names: Iterable[str], size: Any, goal: np.ndarray) -> Mapping[str, np.ndarray]:
        observation = {
            "joint_positions": self.angles(),
            "gripper": np.clip([1 - self.data.qpos[self._fingers].sum() / MAX_OPENING_M], 0, 1),
            "tool_pose": np.concatenate(pose_to_xyzw(self.kinematics.forward(self.angles())[0])),
            "state": np.concatenate([goal, *pose_to_xyzw(BASE_FROM_TABLE @ self.pose_of(truth.TARGET))]),
        }
        observation = {name: value.astype(np.float32) for name, value in observation.items()}
        for name in (name for name in names if name.startswith("rgb_")):
            large = self.photograph(name.removeprefix("rgb_"), 2 * size)
            observation[name] = cv2.resize(large, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return observation

    def _is_success(self, task: str) -> bool:
        if task == "reach":
            return bool(
                np.linalg.norm(self.data.body(PANDA.tool_link).xpos - self.data.mocap_pos[0])
                < MAX_REACH_ERROR_M
            )
        pose, size = self.pose_of(truth.TARGET), truth.TARGET_SIZE
        lowest = pose[2, 3] + pose[2, 2] * size[2] / 2 - np.abs(pose[2, :3]) @ size / 2
        touching = {frozenset(pair) for pair in self.model.geom_bodyid[self.data.contact.geom].tolist()}
        grips = (
            frozenset(self.model.body(name).id for name in (truth.TARGET, side[0]))
            for side in PANDA.gripper.fingers
        )
        return bool(lowest >= MIN_LIFT_HEIGHT_M) and touching.issuperset(grips)


def make_intrinsics(camera: str, width: int) -> np.ndarray:
    height = width * 3 // 4
    return make_centered_intrinsics(
        height / 2 / np.tan(np.radians(truth.FIELDS_OF_VIEW[camera]) / 2), width, height
    )
