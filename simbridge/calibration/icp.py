"""Fit a robot's model to depth and photos from a pose that is nearly right, and judge a pose."""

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

MAX_OUTLINE_POINTS = 500
STRONG_EDGE_LEVELS_PER_PX = 6.0  # Levels of 255 a pixel. Stronger ones count no more, or clutter would win.
IMAGE_MARGIN_PX = 3


class EdgeImage:
    def __init__(self, color: np.ndarray, intrinsics: np.ndarray, world_from_camera: np.ndarray) -> None:
        self.intrinsics, self.world_from_camera, self.shape = intrinsics, world_from_camera, color.shape[:2]
        self.color, self._slopes = color, _compute_gradients(color.astype(np.float32), 0.8)

    def sample_outline(
        self, figure: PosedRobot, world_from_base: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(N, 3) points on the outline, in the base's frame, and their (N, 2) normals in the image."""
        base_from_camera = invert(world_from_base) @ self.world_from_camera
        depth = figure.render_depth(base_from_camera, self.intrinsics, self.shape)
        inside = (depth > 0).astype(np.uint8)
        rim = inside > cv2.erode(inside, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
        y, x = np.nonzero(rim[IMAGE_MARGIN_PX:-IMAGE_MARGIN_PX, IMAGE_MARGIN_PX:-IMAGE_MARGIN_PX])
        y, x = (each[:: len(each) // MAX_OUTLINE_POINTS + 1] + IMAGE_MARGIN_PX for each in (y, x))
        normals = -np.column_stack(
            [slope[y, x] for slope in _compute_gradients(inside.astype(np.float32), 1.5)]
        )
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
        pixels = np.column_stack([np.column_stack([x, y]) + normals / 2, np.ones(len(x))])
        return transform_points(
            base_from_camera, pixels @ np.linalg.inv(self.intrinsics).T * depth[y, x, None]
        ), normals

    def linearize(
        self, points: np.ndarray, normals: np.ndarray, world_from_base: np.ndarray, spread: float
    ) -> np.ndarray:
        """Rows of the slopes for a twist in the base's frame, and the pixels to an edge near `spread`.

        A row is weighted by how clear its edge is.
        """
        camera_from_base = invert(self.world_from_camera) @ world_from_base
        local = transform_points(camera_from_base, points)
        pixels, steps = local / local[:, 2:] @ self.intrinsics[:2].T, np.linspace(-2.5, 2.5, 31) * spread
        if not len(pixels):
            return np.zeros((0, 7))
        places = (pixels[:, None] + steps[:, None] * normals[:, None]).astype(np.float32)
        across, down = (
            cv2.remap(slope, places[..., 0], places[..., 1], cv2.INTER_LINEAR) for slope in self._slopes
        )
        strengths = np.abs(across * normals[:, :1, None] + down * normals[:, 1:, None]).max(axis=2)
        peaks = (strengths >= np.roll(strengths, 1, axis=1)) & (strengths >= np.roll(strengths, -1, axis=1))
        votes = (
            peaks * np.tanh(strengths / STRONG_EDGE_LEVELS_PER_PX) ** 2 * np.exp(-0.5 * (steps / spread) ** 2)
        )
        misses = votes @ steps / (votes.sum(axis=1) + 1e-9)
        focal = normals * self.intrinsics.diagonal()[:2]
        pulls = (
            np.column_stack([focal, -np.einsum("ij,ij->i", focal, local[:, :2] / local[:, 2:])])
            / local[:, 2:]
        )
        pulls = pulls @ camera_from_base[:3, :3]
        return np.column_stack([pulls, np.cross(points, pulls), misses]) * np.sqrt(votes.max(axis=1))[:, None]


def _compute_gradients(image: np.ndarray, sigma: float) -> list[np.ndarray]:
    smooth = cv2.GaussianBlur(image, (0, 0), sigma)
    return [cv2.Sobel(smooth, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1))]


# In units of the robot's size.
FINE_VOXEL_SIZE = 1 / 250
FINE_MATCH_RADII = (0.02,) * 4 + (0.012,) * 12

FINE_POINTS = 12_000  # Over all postures.
MIN_NORMAL_COSINE, MIN_FACING_COSINE = 0.6, 0.35
RELATIVE_DEPTH_TOLERANCE, MIN_DEPTH_TOLERANCE_M = 0.012, 0.004  # The first is a share of depth.
EDGE_SEARCH_SIGMAS_PX, EDGE_ITERATIONS, EDGE_ERROR_PX = (5.0, 3.0, 2.0, 1.5), 8, 1.0
INDEPENDENT_EDGES, INDEPENDENT_DEPTHS = 200, 20

# What a right fit has. Real views of an xArm7 show 0.75 of its front, and contradict 0.06.
MIN_SHOWN_SHARE, MAX_CONTRADICTED_SHARE = 0.4, 0.12


@dataclass(frozen=True)
class RobotFit:
    world_from_base: np.ndarray
    residual: float  # RMS, from the robot's surface to the depth that shows it.
    shown: float  # The share of the robot's front that the depth shows.
    contradicted: float  # The share behind which it shows something else.

    @property
    def score(self) -> float:
        return self.shown - 2 * self.contradicted

    @property
    def is_acceptable(self) -> bool:
        return self.shown > MIN_SHOWN_SHARE and self.contradicted < MAX_CONTRADICTED_SHARE


class PostureViews:
    """The views that show the robot in one posture."""

    def __init__(
        self, figure: PosedRobot, views: Sequence[DepthImage], photos: Sequence[EdgeImage] = ()
    ) -> None:
        self.figure, self.views, self.photos = figure, views, photos
        self.cloud = backproject_views(views).voxel_downsample(FINE_VOXEL_SIZE * figure.size)
        self.tree = KDTree(self.cloud.points)


def pose_robot_meshes(tree: Urdf, postures: Sequence[Posture]) -> list[PosedRobot]:
    meshes = {link: read_link_meshes(tree, link) for link in tree.links}
    if not any(meshes.values()):
        raise InputError(f"{tree.path} has no shapes to look for. Give a URDF with meshes.")
    return [
        PosedRobot(
            [
                mesh.copy().apply_transform(pose)
                for link, pose in tree.base_from_links(posture).items()
                for mesh in meshes[link]
            ]
        )
        for posture in postures
    ]


def score_pose(
    world_from_base: np.ndarray, sightings: Sequence[PostureViews], points: int = FINE_POINTS
) -> RobotFit:
    misses, shown, contradicted, total = [], 0.0, 0, 1e-9
    for sighting in sightings:
        model = sighting.figure.cloud.select(slice(points // len(sightings)))
        placed, front, met = (
            transform_points(world_from_base, model.points),
            *np.zeros((2, len(model.points)), bool),
        )
        through = np.zeros(len(placed), bool)
        for view in sighting.views:
            facing = sighting.figure.measure_facing(
                (invert(world_from_base) @ view.world_from_camera)[:3, 3], model
            )
            gaps, depths = measure_depth_gaps(placed, view)
            seen, tolerance = (
                facing > MIN_FACING_COSINE,
                np.maximum(RELATIVE_DEPTH_TOLERANCE * depths, MIN_DEPTH_TOLERANCE_M),
            )
            meets = seen & (np.abs(gaps * facing) < tolerance)
            front, met, through = front | seen, met | meets, through | (seen & (gaps * facing > tolerance))
            misses.append((gaps * facing)[meets])
        shown, contradicted, total = (
            shown + met.sum(),
            contradicted + (through & ~met).sum(),
            total + front.sum(),
        )
    squares = np.concatenate(misses) ** 2
    residual = float(np.sqrt(squares.mean())) if len(squares) else np.inf
    return RobotFit(world_from_base, residual, float(shown / total), float(contradicted / total))


def refine_with_icp(
    pose: np.ndarray,
    sightings: Sequence[PostureViews],
    reaches: Sequence[float],
    points: int,
    hiding: bool = False,
) -> np.ndarray:
    """Point-to-plane ICP."""
    models = _sample_model_points(pose, sightings, points, hiding)
    for reach in np.multiply(reaches, sightings[0].figure.size):
        table = np.concatenate(
            [_linearize_point_to_plane(pose, *pair, reach) for pair in zip(models, sightings, strict=True)]
        )
        weighted = table[:, :6].T / (1 + (3 * table[:, 6] / reach) ** 2)
        pose = pose @ twist_to_pose(
            np.linalg.solve(weighted @ table[:, :6] + 1e-3 * np.eye(6), weighted @ table[:, 6])
        )
    return pose


def refine_with_edges(fit: RobotFit, sightings: Sequence[PostureViews]) -> np.ndarray:
    """Depth and the photos' edges together. Each counts for few points, as neighbours share their errors."""
    pose, reach = fit.world_from_base, FINE_MATCH_RADII[0] * sightings[0].figure.size
    models, photos = (
        _sample_model_points(pose, sightings, FINE_POINTS, True),
        [(s.figure, p) for s in sightings for p in s.photos],
    )
    for spread in EDGE_SEARCH_SIGMAS_PX if photos else ():
        outlines = [photo.sample_outline(figure, pose) for figure, photo in photos]
        for _ in range(EDGE_ITERATIONS):
            edges = np.concatenate(
                [p.linearize(*own, pose, spread) for (_, p), own in zip(photos, outlines, strict=True)]
            )
            depths = np.concatenate(
                [
                    _linearize_point_to_plane(pose, *pair, reach)
                    for pair in zip(models, sightings, strict=True)
                ]
            )
            edges *= np.sqrt(INDEPENDENT_EDGES / max(len(edges), 1)) / EDGE_ERROR_PX
            depths *= np.sqrt(INDEPENDENT_DEPTHS / max(len(depths), 1)) / fit.residual
            table = np.concatenate([edges, depths])
            pose = pose @ twist_to_pose(np.linalg.lstsq(table[:, :6], table[:, 6])[0])
    return pose


def _sample_model_points(
    pose: np.ndarray, sightings: Sequence[PostureViews], points: int, hiding: bool
) -> list[OrientedPoints]:
    """With `hiding`, only the points that a camera sees squarely."""
    models = [sighting.figure.cloud.select(slice(points // len(sightings))) for sighting in sightings]
    for number, sighting in enumerate(sightings if hiding else ()):
        eyes = ((invert(pose) @ view.world_from_camera)[:3, 3] for view in sighting.views)
        facing = np.max([sighting.figure.measure_facing(eye, models[number]) for eye in eyes], axis=0)
        models[number] = models[number].select(facing > MIN_FACING_COSINE)
    return models


def _linearize_point_to_plane(
    pose: np.ndarray, model: OrientedPoints, sighting: PostureViews, reach: float
) -> np.ndarray:
    """Rows of the slopes for a twist in the base's frame, and the distance to make up."""
    gaps, nearest = sighting.tree.query(transform_points(pose, model.points), distance_upper_bound=reach)
    ours, theirs = (
        model.select(np.isfinite(gaps)),
        sighting.cloud.select(nearest[np.isfinite(gaps)]).transform(invert(pose)),
    )
    distances = np.einsum("ij,ij->i", theirs.points - ours.points, ours.normals)
    table = np.column_stack([ours.normals, np.cross(ours.points, ours.normals), distances])
    return table[np.einsum("ij,ij->i", ours.normals, theirs.normals) > MIN_NORMAL_COSINE]
