"""Many environments in one scene: a generated arm and three balls, posed differently in each."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks.splat_scenes import SplatScene, sample_directions
from cuda_kernels.batch_renderer import BatchRenderer
from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import make_pose
from reconstruct.scene.splat_operations import make_disc_splats

IMAGE_SIZE_PX = 224
FIELD_OF_VIEW_RAD = np.radians(55)
LINKS, BALLS, SPLATS_PER_BODY = 9, 3, 2400  # About as many as the Panda's.

# These are in units of the typical depth, and in the frame of the middle photo's camera.
LINK_LENGTH, RADIUS = 0.08, 0.04
BASE, BALL_CENTER = (-0.3, 0.15, 0.75), (0.05, 0.1, 0.75)


@dataclass(frozen=True)
class EnvironmentBatch:
    """The splats that all environments share, and each environment's body and camera poses."""

    still: Gaussians
    moving: list[Gaussians]  # In the frames of their bodies.
    renderer: BatchRenderer
    scene_from_body: np.ndarray  # (environments, 1 + bodies, 4, 4)
    scene_from_camera: np.ndarray  # (environments, 4, 4)

    def views(self) -> Views:
        intrinsics = make_centered_intrinsics(
            IMAGE_SIZE_PX / 2 / np.tan(FIELD_OF_VIEW_RAD / 2), IMAGE_SIZE_PX, IMAGE_SIZE_PX
        )
        return Views.from_poses(
            intrinsics, self.scene_from_camera, IMAGE_SIZE_PX, IMAGE_SIZE_PX, self.scene_from_body
        )


def make_environment_batch(splats: SplatScene, environments: int, fixed: bool) -> EnvironmentBatch:
    """Add an arm and balls to a scene, and pose them for each environment.

    With `fixed`, all environments use the middle photo's camera. Otherwise each camera is near some photo's.
    """
    random, scale, photos = np.random.default_rng(0), splats.typical_depth, splats.photos
    middle, device = photos[len(photos) // 2].world_from_camera, splats.gaussians.device
    moving = [
        _make_ellipsoid(scale * LINK_LENGTH * (k < LINKS), scale, random).to(device)
        for k in range(LINKS + BALLS)
    ]
    poses = [
        [np.eye(4), *(middle @ pose for pose in _sample_body_poses(scale, random))]
        for _ in range(environments)
    ]
    cameras = [
        middle
        if fixed
        else photos[k % len(photos)].world_from_camera @ _sample_perturbation(0.05, 0.02 * scale, random)
        for k in range(environments)
    ]
    parts = [splats.gaussians, *moving]
    bodies = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
    renderer = BatchRenderer(concatenate(parts), bodies, len(parts), (0, 0, 0))
    return EnvironmentBatch(splats.gaussians, moving, renderer, np.array(poses), np.array(cameras))


def _make_ellipsoid(length: float, scale: float, random: np.random.Generator) -> Gaussians:
    """Make the splats of an ellipsoid whose long axis is x."""
    radii, sphere = np.array([length / 2, 0, 0]) + scale * RADIUS, sample_directions(SPLATS_PER_BODY, random)
    normals = sphere / radii / np.linalg.norm(sphere / radii, axis=1, keepdims=True)
    sigma = 0.8 * np.sqrt(4 * np.pi * radii[0] * radii[1] / SPLATS_PER_BODY)
    return make_disc_splats(
        sphere * radii, normals, random.random(3) * (0.7 + 0.3 * normals[:, 1:2]), sigma, 0.98
    )


def _sample_body_poses(scale: float, random: np.random.Generator) -> list[np.ndarray]:
    """Sample the poses of the links, which arch over the balls, and of the balls."""
    pose, poses = make_pose(Rotation.from_rotvec((0, 0, -1.6)).as_matrix(), scale * np.array(BASE)), []
    bend = make_pose(Rotation.from_rotvec((0, 0, 0.3)).as_matrix(), (scale * LINK_LENGTH, 0, 0))
    for _ in range(LINKS):
        poses.append(pose)
        pose = pose @ bend @ _sample_perturbation(0.1, 0, random)
    around = make_pose(None, scale * np.array(BALL_CENTER))
    return poses + [around @ _sample_perturbation(1, 0.08 * scale, random) for _ in range(BALLS)]


def _sample_perturbation(angle: float, distance: float, random: np.random.Generator) -> np.ndarray:
    return make_pose(
        Rotation.from_rotvec(random.normal(0, angle, 3)).as_matrix(), random.normal(0, distance, 3)
    )
