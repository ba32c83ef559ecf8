"""Fit a robot's model to depth and photos from a pose that is nearly right, and judge a pose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from reconstruct.assets.mesh_files import link_meshes
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scans.depth import depth_gaps
from reconstruct.scene.urdf import Tree
from reconstruct.tracking.twists import motions
from simbridge.calibration.edge_alignment import Photo
from simbridge.calibration.joints import Posture
from simbridge.calibration.point_clouds import Cloud, Depth, Figure, cloud_of

# In units of the robot's size.
FINE_SPACING = 1 / 250
FINE_REACHES = (0.02,) * 4 + (0.012,) * 12

FINE_POINTS = 12_000  # Over all postures.
LIKE_NORMALS, LEAST_FACING = 0.6, 0.35
TOLERANCE, LEAST_TOLERANCE_M = 0.012, 0.004  # The first is a share of depth.
EDGE_SPREADS_PX, EDGE_STEPS, EDGE_ERROR_PX = (5.0, 3.0, 2.0, 1.5), 8, 1.0
INDEPENDENT_EDGES, INDEPENDENT_DEPTHS = 200, 20

# What a right fit has. Real views of an xArm7 show 0.75 of its front, and contradict 0.06.
LEAST_SHOWN, MOST_CONTRADICTED = 0.4, 0.12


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
        return self.shown > LEAST_SHOWN and self.contradicted < MOST_CONTRADICTED


class Sighting:
    """The views that show the robot in one posture."""

    def __init__(self, figure: Figure, views: Sequence[Depth], photos: Sequence[Photo] = ()) -> None:
        self.figure, self.views, self.photos = figure, views, photos
        self.cloud = cloud_of(views).voxel_downsample(FINE_SPACING * figure.size)
        self.tree = KDTree(self.cloud.points)


def figures_of(tree: Tree, postures: Sequence[Posture]) -> list[Figure]:
    meshes = {link: link_meshes(tree, link) for link in tree.links}
    if not any(meshes.values()):
        raise InputError(f"{tree.path} has no shapes to look for. Give a URDF with meshes.")
    return [
        Figure(
            [
                mesh.copy().apply_transform(pose)
                for link, pose in tree.base_from_links(posture).items()
                for mesh in meshes[link]
            ]
        )
        for posture in postures
    ]


def judged(world_from_base: np.ndarray, sightings: Sequence[Sighting], points: int = FINE_POINTS) -> RobotFit:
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
            gaps, depths = depth_gaps(placed, view)
            seen, tolerance = facing > LEAST_FACING, np.maximum(TOLERANCE * depths, LEAST_TOLERANCE_M)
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


def refined(
    pose: np.ndarray,
    sightings: Sequence[Sighting],
    reaches: Sequence[float],
    points: int,
    hiding: bool = False,
) -> np.ndarray:
    """Point-to-plane ICP."""
    models = _models(pose, sightings, points, hiding)
    for reach in np.multiply(reaches, sightings[0].figure.size):
        table = np.concatenate(
            [_equations(pose, *pair, reach) for pair in zip(models, sightings, strict=True)]
        )
        weighted = table[:, :6].T / (1 + (3 * table[:, 6] / reach) ** 2)
        pose = pose @ motions(
            np.linalg.solve(weighted @ table[:, :6] + 1e-3 * np.eye(6), weighted @ table[:, 6])
        )
    return pose


def sharpened(fit: RobotFit, sightings: Sequence[Sighting]) -> np.ndarray:
    """Depth and the photos' edges together. Each counts for few points, as neighbours share their errors."""
    pose, reach = fit.world_from_base, FINE_REACHES[0] * sightings[0].figure.size
    models, photos = (
        _models(pose, sightings, FINE_POINTS, True),
        [(s.figure, p) for s in sightings for p in s.photos],
    )
    for spread in EDGE_SPREADS_PX if photos else ():
        outlines = [photo.sample_outline(figure, pose) for figure, photo in photos]
        for _ in range(EDGE_STEPS):
            edges = np.concatenate(
                [p.linearize(*own, pose, spread) for (_, p), own in zip(photos, outlines, strict=True)]
            )
            depths = np.concatenate(
                [_equations(pose, *pair, reach) for pair in zip(models, sightings, strict=True)]
            )
            edges *= np.sqrt(INDEPENDENT_EDGES / max(len(edges), 1)) / EDGE_ERROR_PX
            depths *= np.sqrt(INDEPENDENT_DEPTHS / max(len(depths), 1)) / fit.residual
            table = np.concatenate([edges, depths])
            pose = pose @ motions(np.linalg.lstsq(table[:, :6], table[:, 6])[0])
    return pose


def _models(pose: np.ndarray, sightings: Sequence[Sighting], points: int, hiding: bool) -> list[Cloud]:
    """With `hiding`, only the points that a camera sees squarely."""
    models = [sighting.figure.cloud.select(slice(points // len(sightings))) for sighting in sightings]
    for number, sighting in enumerate(sightings if hiding else ()):
        eyes = ((invert(pose) @ view.world_from_camera)[:3, 3] for view in sighting.views)
        facing = np.max([sighting.figure.measure_facing(eye, models[number]) for eye in eyes], axis=0)
        models[number] = models[number].select(facing > LEAST_FACING)
    return models


def _equations(pose: np.ndarray, model: Cloud, sighting: Sighting, reach: float) -> np.ndarray:
    """Rows of the slopes for a twist in the base's frame, and the distance to make up."""
    gaps, nearest = sighting.tree.query(transform_points(pose, model.points), distance_upper_bound=reach)
    ours, theirs = (
        model.select(np.isfinite(gaps)),
        sighting.cloud.select(nearest[np.isfinite(gaps)]).transform(invert(pose)),
    )
    distances = np.einsum("ij,ij->i", theirs.points - ours.points, ours.normals)
    table = np.column_stack([ours.normals, np.cross(ours.points, ours.normals), distances])
    return table[np.einsum("ij,ij->i", ours.normals, theirs.normals) > LIKE_NORMALS]
