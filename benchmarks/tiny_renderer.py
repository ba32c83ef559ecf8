"""The peer of the simulator's cameras: PyBullet's TinyRenderer, drawing a mesh of the same scene."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.plain_bullet import connect, pybullet
from reconstruct.core.transforms import invert, pose_to_xyzw
from reconstruct.physics.bullet import NO_SHAPE
from reconstruct.runtime.process import silence_native_output
from simbridge.envs.simulation import Observation
from simbridge.rendering.markers import MARKER_RGB, BallMarker
from simbridge.rendering.snapshots import Snapshot
from simbridge.tasks.task import TaskContext

NEAR_PLANE_M, FAR_PLANE_M = 0.01, 20.0
OPENGL_FROM_OPENCV = np.diag([1.0, -1.0, -1.0, 1.0])

# TinyRenderer is fastest without shadows and segmentation. Lighting is baked into the texture, as in splats.
SETTINGS = {
    "renderer": pybullet.ER_TINY_RENDERER,
    "flags": pybullet.ER_NO_SEGMENTATION_MASK,
    "shadow": 0,
    "lightAmbientCoeff": 1.0,
    "lightDiffuseCoeff": 0.0,
    "lightSpecularCoeff": 0.0,
}


class TinyScene:
    """A PyBullet client with one body for each mesh. It only renders, and is never stepped."""

    def __init__(self, meshes: Sequence[Path], scene_from_body: np.ndarray) -> None:
        self.client = client = connect()
        with silence_native_output():
            shapes = [client.createVisualShape(pybullet.GEOM_MESH, fileName=str(path)) for path in meshes]
            self.bodies = [client.createMultiBody(0, NO_SHAPE, shape) for shape in shapes]
        self.place(scene_from_body)

    def place(self, scene_from_body: np.ndarray) -> None:
        for body, *pose in zip(self.bodies, *pose_to_xyzw(scene_from_body[: len(self.bodies)]), strict=True):
            self.client.resetBasePositionAndOrientation(body, *pose)

    def draw(
        self, intrinsics: np.ndarray, scene_from_camera: np.ndarray, width: int, height: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the color image and the depth buffer, which `buffer_to_depth` converts to meters."""
        (fx, _, cx), (_, fy, cy), _ = intrinsics
        # TinyRenderer samples at whole coordinates, counted from the bottom row.
        projection = np.array(
            [
                [2 * fx / width, 0, 1 - 2 * cx / width, 0],
                [0, 2 * fy / height, 2 * (cy + 1) / height - 1, 0],
                [
                    0,
                    0,
                    (FAR_PLANE_M + NEAR_PLANE_M) / (NEAR_PLANE_M - FAR_PLANE_M),
                    2 * FAR_PLANE_M * NEAR_PLANE_M / (NEAR_PLANE_M - FAR_PLANE_M),
                ],
                [0, 0, -1, 0],
            ]
        )
        view = OPENGL_FROM_OPENCV @ invert(scene_from_camera)
        matrices = view.T.ravel().tolist(), projection.T.ravel().tolist()
        rgba, buffer = self.client.getCameraImage(width, height, *matrices, **SETTINGS)[2:4]
        return np.asarray(rgba, np.uint8).reshape(height, width, 4)[..., :3], np.reshape(
            buffer, (height, width)
        )


class TinyCameras:
    """A camera rig for `Simulation` that renders the meshes, the robot's URDF and the goal marker."""

    def __init__(self, meshes: Sequence[Path], context: TaskContext) -> None:
        self._world = world = context.world
        self._scene = TinyScene(meshes, Snapshot.from_world(world, np.zeros(3)).scene_from_body)
        self._cameras = {camera.name: camera for camera in world.manifest.cameras}
        client, arm = self._scene.client, world.robot
        with silence_native_output():
            self._robot = client.loadURDF(
                str(arm.model.urdf), *pose_to_xyzw(arm.scene_from_base), useFixedBase=True
            )
        infos = (client.getJointInfo(self._robot, index) for index in range(client.getNumJoints(self._robot)))
        self._joints = [info[0] for info in infos if info[2] != pybullet.JOINT_FIXED]
        self._goal = None
        if (marker := context.marker()) is not None:
            kind = pybullet.GEOM_SPHERE if isinstance(marker, BallMarker) else pybullet.GEOM_CYLINDER
            shape = client.createVisualShape(
                kind, marker.radius, length=0.004, rgbaColor=[*MARKER_RGB / 255, 1]
            )
            self._goal = client.createMultiBody(0, NO_SHAPE, shape)

    def observe_each(self, names: Sequence[str], snapshots: Sequence[Snapshot]) -> list[Observation]:
        return [self._observe(names, snapshot) for snapshot in snapshots]

    def _observe(self, names: Sequence[str], snapshot: Snapshot) -> Observation:
        client, world = self._scene.client, self._world
        self._scene.place(snapshot.scene_from_body)
        positions = [
            [state.position] for state in world.client.get_joint_states(world.robot.body, self._joints)
        ]
        client.resetJointStatesMultiDof(self._robot, self._joints, positions)
        if self._goal is not None:
            client.resetBasePositionAndOrientation(self._goal, snapshot.goal.tolist(), (0, 0, 0, 1))
        images = {}
        for name in names:
            kind, _, label = name.partition("_")
            camera = self._cameras[label]
            pose = snapshot.scene_from_camera(camera)
            rgb, buffer = self._scene.draw(np.array(camera.intrinsics), pose, camera.width, camera.height)
            images[name] = rgb if kind == "rgb" else buffer_to_depth(buffer)
        return images


def buffer_to_depth(buffer: np.ndarray) -> np.ndarray:
    """Convert a depth buffer to meters along z, with 0 where nothing was rendered."""
    depth = FAR_PLANE_M * NEAR_PLANE_M / (FAR_PLANE_M - (FAR_PLANE_M - NEAR_PLANE_M) * buffer.astype(float))
    return np.where(depth < 0.99 * FAR_PLANE_M, depth, 0)
