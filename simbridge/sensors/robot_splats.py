"""Splats of a robot's links, so that one rasteriser draws the robot and the scene with true occlusion."""

from functools import cache

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians
from reconstruct.splats.discs import discs
from reconstruct.transforms import transform_points
from simbridge.physics.robots import RobotModel
from simbridge.physics.urdf import Visual, read_visuals

# The distance between splats grows with the size of the link: the wrist camera sees the small ones close up.
SPLATS_PER_LINK = 2400
OVERSAMPLING = 12

# There are no lights to render with, so shading is painted on, from above and ahead of the resting robot.
LIGHT = np.array([0.35, 0.25, 0.9])
AMBIENT, DIFFUSE = 0.66, 0.26
DEFAULT_COLOR = np.array([0.95, 0.95, 0.95])

NO_SURFACE = (np.zeros((0, 3)), np.zeros((0, 3)), np.zeros((0, 3)), 1.0)


def link_splats(model: RobotModel, base_from_link: dict[str, np.ndarray]) -> list[Gaussians]:
    """The splats of each link in `base_from_link`, in its own frame, and lit for that posture."""
    splats = []
    for link, pose in base_from_link.items():
        points, normals, colors, spacing = _surfaces(model).get(link, NO_SURFACE)
        shade = AMBIENT + DIFFUSE * normals @ (pose[:3, :3].T @ LIGHT)
        splats.append(discs(points, normals, colors * shade[:, None], 0.62 * spacing, opacity=0.98))
    return splats


@cache
def _surfaces(model: RobotModel) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
    visuals = read_visuals(model.urdf)
    links = dict.fromkeys(visual.link for visual in visuals)
    return {link: _sample([visual for visual in visuals if visual.link == link]) for link in links}


def _sample(visuals: list[Visual]) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Evenly spread points on a link, with their normals, their colours and the distance between them."""
    parts = [
        (visual.link_from_mesh, mesh)
        for visual in visuals
        for mesh in trimesh.load_scene(visual.mesh, process=False).geometry.values()
    ]
    area = sum(mesh.area for _, mesh in parts)
    samples = []
    for link_from_mesh, mesh in parts:
        count = int(OVERSAMPLING * SPLATS_PER_LINK * mesh.area / area) + 1
        points, faces = trimesh.sample.sample_surface(mesh, count, seed=0)[:2]
        normals = mesh.face_normals[faces] @ link_from_mesh[:3, :3].T
        samples.append((transform_points(link_from_mesh, points), normals, np.tile(_color(mesh), (count, 1))))
    points, normals, colors = (np.vstack(column) for column in zip(*samples, strict=True))
    # Random points clump and leave holes. The one nearest the middle of each cell of a grid does neither.
    spacing = float(np.sqrt(1.3 * area / SPLATS_PER_LINK))
    cells = np.round(points / spacing)
    order = np.argsort(np.linalg.norm(points / spacing - cells, axis=1), kind="stable")
    corner = cells.min(axis=0)
    numbers = np.ravel_multi_index((cells - corner).astype(int).T, (np.ptp(cells, axis=0) + 1).astype(int))
    kept = order[np.unique(numbers[order], return_index=True)[1]]
    return points[kept], normals[kept], colors[kept], spacing


def _color(mesh: trimesh.Trimesh) -> np.ndarray:
    diffuse = getattr(getattr(mesh.visual, "material", None), "diffuse", None)
    has_material = diffuse is not None and not np.array_equal(diffuse, trimesh.visual.DEFAULT_COLOR)
    return np.asarray(diffuse)[:3] / 255 if has_material else DEFAULT_COLOR
