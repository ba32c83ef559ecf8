"""Fit a robot's model to depth and photos from a pose that is nearly right, and judge a pose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scans.depth import measure_depth_gaps
from reconstruct.scene.urdf import Urdf
from reconstruct.tracking.twists import twist_to_pose
from simbridge.calibration.edge_alignment import EdgeImage
from simbridge.calibration.joints import Posture
from simbridge.calibration.point_clouds import DepthImage, OrientedPoints, PosedRobot, backproject_views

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
