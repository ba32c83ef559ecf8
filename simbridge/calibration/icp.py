"""Refine and score a robot's base pose: point-to-plane ICP on depth, then alignment with image edges.

A linear system here is an (N, 7) array: each row has the Jacobian for a twist in the base frame, then the
residual.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scans.depth import measure_depth_gaps
from reconstruct.scene.urdf import Urdf
from reconstruct.tracking.twists import twist_to_pose
from simbridge.calibration.joint_angles import Posture
from simbridge.calibration.point_clouds import DepthImage, OrientedPoints, PosedRobot, backproject_views

FINE_VOXEL_SIZE = 1 / 250  # The voxel size for downsampling, as a fraction of the robot's size.
FINE_MATCH_RADII = (0.02,) * 4 + (0.012,) * 12  # One for each ICP iteration, in the same unit.
FINE_POINTS = 12_000  # The total over all postures.
MIN_NORMAL_COSINE = 0.6  # The least cosine between the normals of corresponding points.
MIN_FACING_COSINE = 0.35  # The least cosine between a visible point's normal and the direction to the camera.
RELATIVE_DEPTH_TOLERANCE = 0.012
MIN_DEPTH_TOLERANCE_M = 0.004

MAX_OUTLINE_POINTS = 500
STRONG_EDGE_LEVELS_PER_PX = 6.0  # An edge's weight saturates here, so that clutter cannot dominate.
IMAGE_MARGIN_PX = 3
EDGE_SEARCH_SIGMAS_PX = (5.0, 3.0, 2.0, 1.5)
EDGE_ITERATIONS = 8
EDGE_ERROR_PX = 1.0
# Neighboring points have correlated errors, so each kind of residual counts as only this many measurements.
INDEPENDENT_EDGES = 200
INDEPENDENT_DEPTHS = 20

# A correct fit to real views of an xArm7 has a shown share of 0.75 and a contradicted share of 0.06.
MIN_SHOWN_SHARE = 0.4
MAX_CONTRADICTED_SHARE = 0.12


class EdgeImage:
    """A posed color image and its gradients. Its edges locate a robot's outline better than depth does."""

    def __init__(self, color: np.ndarray, intrinsics: np.ndarray, world_from_camera: np.ndarray) -> None:
        self.intrinsics, self.world_from_camera, self.shape = intrinsics, world_from_camera, color.shape[:2]
        self.color = color
        self._gradients = _compute_gradients(color.astype(np.float32), 0.8)

    def sample_outline(self, robot: PosedRobot, world_from_base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (N, 3) points of the robot's outline in the base frame, and their (N, 2) image normals."""
        base_from_camera = invert(world_from_base) @ self.world_from_camera
        depth = robot.render_depth(base_from_camera, self.intrinsics, self.shape)
        inside = (depth > 0).astype(np.uint8)
        rim = inside > cv2.erode(inside, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
        y, x = np.nonzero(rim[IMAGE_MARGIN_PX:-IMAGE_MARGIN_PX, IMAGE_MARGIN_PX:-IMAGE_MARGIN_PX])
        y, x = (axis[:: len(axis) // MAX_OUTLINE_POINTS + 1] + IMAGE_MARGIN_PX for axis in (y, x))
        normals = -np.dstack(_compute_gradients(inside.astype(np.float32), 1.5))[y, x]
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
        pixels = np.column_stack([np.column_stack([x, y]) + normals / 2, np.ones(len(x))])
        points = pixels @ np.linalg.inv(self.intrinsics).T * depth[y, x, None]
        return transform_points(base_from_camera, points), normals

    def linearize(
        self, points: np.ndarray, normals: np.ndarray, world_from_base: np.ndarray, sigma: float
    ) -> np.ndarray:
        """Return the linear system that moves outline points along their normals onto image edges.

        Edges are sought with a Gaussian weight of `sigma` pixels. Each row is weighted by edge strength.
        """
        camera_from_base = invert(self.world_from_camera) @ world_from_base
        local = transform_points(camera_from_base, points)
        pixels, steps = local / local[:, 2:] @ self.intrinsics[:2].T, np.linspace(-2.5, 2.5, 31) * sigma
        if not len(pixels):
            return np.zeros((0, 7))
        samples = (pixels[:, None] + steps[:, None] * normals[:, None]).astype(np.float32)
        x, y = samples[..., 0], samples[..., 1]
        across, down = (cv2.remap(gradient, x, y, cv2.INTER_LINEAR) for gradient in self._gradients)
        strengths = np.abs(across * normals[:, :1, None] + down * normals[:, 1:, None]).max(axis=2)
        peaks = (strengths >= np.roll(strengths, 1, axis=1)) & (strengths >= np.roll(strengths, -1, axis=1))
        clarity = np.tanh(strengths / STRONG_EDGE_LEVELS_PER_PX) ** 2
        votes = peaks * clarity * np.exp(-0.5 * (steps / sigma) ** 2)
        residuals = votes @ steps / (votes.sum(axis=1) + 1e-9)
        focal = normals * self.intrinsics.diagonal()[:2]
        along_z = -np.einsum("ij,ij->i", focal, local[:, :2] / local[:, 2:])
        jacobian = (np.column_stack([focal, along_z]) / local[:, 2:]) @ camera_from_base[:3, :3]
        system = np.column_stack([jacobian, np.cross(points, jacobian), residuals])
        return system * np.sqrt(votes.max(axis=1))[:, None]


def _compute_gradients(image: np.ndarray, sigma: float) -> list[np.ndarray]:
    smooth = cv2.GaussianBlur(image, (0, 0), sigma)
    return [cv2.Sobel(smooth, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1))]


@dataclass(frozen=True)
class RobotFit:
    world_from_base: np.ndarray
    residual: float  # The RMS distance in meters between the robot's surface and the matching depth.
    shown: float  # The share of the robot's visible surface that matches the depth.
    contradicted: float  # The share of it where the measured depth lies behind the robot.

    @property
    def score(self) -> float:
        return self.shown - 2 * self.contradicted

    @property
    def is_acceptable(self) -> bool:
        return self.shown > MIN_SHOWN_SHARE and self.contradicted < MAX_CONTRADICTED_SHARE


class PostureViews:
    """The depth and color images that show the robot in one posture, and its model in that posture."""

    def __init__(self, robot: PosedRobot, views: list[DepthImage], photos: list[EdgeImage]) -> None:
        self.robot, self.views, self.photos = robot, views, photos
        self.cloud = backproject_views(views).voxel_downsample(FINE_VOXEL_SIZE * robot.size)
        self.tree = KDTree(self.cloud.points)


def pose_robot_meshes(tree: Urdf, postures: Sequence[Posture]) -> list[PosedRobot]:
    meshes = {link: read_link_meshes(tree, link) for link in tree.links}
    if not any(meshes.values()):
        raise InputError(f"{tree.path} has no shapes to look for. Give a URDF with meshes.")
    robots = []
    for posture in postures:
        poses = tree.base_from_links(posture).items()
        posed = [mesh.copy().apply_transform(pose) for link, pose in poses for mesh in meshes[link]]
        robots.append(PosedRobot(posed))
    return robots


def score_pose(pose: np.ndarray, groups: Sequence[PostureViews], points: int = FINE_POINTS) -> RobotFit:
    """Compare the robot at a base pose with the depth images, using up to `points` surface points."""
    residuals, shown, contradicted, total = [], 0.0, 0, 1e-9
    for group in groups:
        model = group.robot.cloud.select(slice(points // len(groups)))
        placed = transform_points(pose, model.points)
        front, matched, behind = np.zeros((3, len(placed)), bool)
        for view in group.views:
            eye = (invert(pose) @ view.world_from_camera)[:3, 3]
            facing = group.robot.measure_facing(eye, model)
            gaps, depths = measure_depth_gaps(placed, view)
            seen = facing > MIN_FACING_COSINE
            tolerance = np.maximum(RELATIVE_DEPTH_TOLERANCE * depths, MIN_DEPTH_TOLERANCE_M)
            matches = seen & (np.abs(gaps * facing) < tolerance)
            front |= seen
            matched |= matches
            behind |= seen & (gaps * facing > tolerance)
            residuals.append((gaps * facing)[matches])
        shown += matched.sum()
        contradicted += (behind & ~matched).sum()
        total += front.sum()
    squares = np.concatenate(residuals) ** 2
    residual = float(np.sqrt(squares.mean())) if len(squares) else np.inf
    return RobotFit(pose, residual, float(shown / total), float(contradicted / total))


def refine_with_icp(
    pose: np.ndarray, groups: Sequence[PostureViews], radii: Sequence[float], points: int, cull: bool = False
) -> np.ndarray:
    """Refine the robot's base pose by point-to-plane ICP, with one iteration per match radius in `radii`."""
    models = _sample_model_points(pose, groups, points, cull)
    for radius in np.multiply(radii, groups[0].robot.size):
        system = _linearize_point_to_plane(pose, models, groups, radius)
        weighted = system[:, :6].T / (1 + (3 * system[:, 6] / radius) ** 2)
        twist = np.linalg.solve(weighted @ system[:, :6] + 1e-3 * np.eye(6), weighted @ system[:, 6])
        pose = pose @ twist_to_pose(twist)
    return pose


def refine_with_edges(fit: RobotFit, groups: Sequence[PostureViews]) -> np.ndarray:
    """Refine a fit's `world_from_base` on the depth and the color images' edges jointly."""
    pose, radius = fit.world_from_base, FINE_MATCH_RADII[0] * groups[0].robot.size
    models = _sample_model_points(pose, groups, FINE_POINTS, cull=True)
    photos = [(group.robot, photo) for group in groups for photo in group.photos]
    for sigma in EDGE_SEARCH_SIGMAS_PX if photos else ():
        outlines = [(photo, photo.sample_outline(robot, pose)) for robot, photo in photos]
        for _ in range(EDGE_ITERATIONS):
            edges = np.concatenate([photo.linearize(*outline, pose, sigma) for photo, outline in outlines])
            depths = _linearize_point_to_plane(pose, models, groups, radius)
            edges *= np.sqrt(INDEPENDENT_EDGES / max(len(edges), 1)) / EDGE_ERROR_PX
            depths *= np.sqrt(INDEPENDENT_DEPTHS / max(len(depths), 1)) / fit.residual
            system = np.concatenate([edges, depths])
            pose = pose @ twist_to_pose(np.linalg.lstsq(system[:, :6], system[:, 6])[0])
    return pose


def _sample_model_points(
    pose: np.ndarray, groups: Sequence[PostureViews], points: int, cull: bool
) -> list[OrientedPoints]:
    """Return robot surface points per posture. With `cull`, keep only the points that a camera can see."""
    models = [group.robot.cloud.select(slice(points // len(groups))) for group in groups]
    for number, group in enumerate(groups if cull else ()):
        eyes = ((invert(pose) @ view.world_from_camera)[:3, 3] for view in group.views)
        facing = np.max([group.robot.measure_facing(eye, models[number]) for eye in eyes], axis=0)
        models[number] = models[number].select(facing > MIN_FACING_COSINE)
    return models


def _linearize_point_to_plane(
    pose: np.ndarray, models: list[OrientedPoints], groups: Sequence[PostureViews], radius: float
) -> np.ndarray:
    """Return ICP's linear system, for nearest neighbors within `radius` meters that have similar normals."""
    systems = []
    for model, group in zip(models, groups, strict=True):
        gaps, nearest = group.tree.query(transform_points(pose, model.points), distance_upper_bound=radius)
        source = model.select(np.isfinite(gaps))
        target = group.cloud.select(nearest[np.isfinite(gaps)]).transform(invert(pose))
        distances = np.einsum("ij,ij->i", target.points - source.points, source.normals)
        system = np.column_stack([source.normals, np.cross(source.points, source.normals), distances])
        systems.append(system[np.einsum("ij,ij->i", source.normals, target.normals) > MIN_NORMAL_COSINE])
    return np.concatenate(systems)
