"""Find the rotations and reflections that map an object's closed surface onto itself."""

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import make_pose, rotation_about_z, transform_points
from reconstruct.fusion.footprints import enclosing_rectangle
from reconstruct.splats.object_surface import ObjectSurface

FIT_POINTS, FIT_ROUNDS = 400, 6
TURNS_RAD = np.arange(1, 8) * np.pi / 4
MIN_SYMMETRIC_SHARE = 0.7  # The rest may be a handle or a spout.
MATCH_VOXELS, MIN_MATCH_COSINE = 1.2, 0.7


def find_symmetries(surface: ObjectSurface) -> list[np.ndarray]:
    """Return the 4x4 symmetries that keep the top on top, and those of a lying surface of revolution.

    Turning a box over is left out, because an underside seldom looks like the top.
    """
    middle, _, yaw = enclosing_rectangle(surface.points[:, :2])
    center = np.array([*middle, (surface.points[:, 2].min() + surface.points[:, 2].max()) / 2])
    rows = np.random.default_rng(0).choice(len(surface), FIT_POINTS)
    points, normals = surface.points[rows], surface.normals[rows]

    def fit(linear: np.ndarray) -> list[np.ndarray]:
        transform = make_pose(linear, center - linear @ center)
        for _ in range(FIT_ROUNDS):
            transform = step_icp(surface, transform_points(transform, points)) @ transform
        share = match_samples(surface, transform, points, normals)[1].mean()
        return [transform] if share > MIN_SYMMETRIC_SHARE else []

    candidates = [rotation_about_z(angle) for angle in TURNS_RAD]
    candidates += [rotation_about_z(2 * yaw + quarter * np.pi / 2) * (1, -1, 1) for quarter in range(4)]
    for axis in rotation_about_z(yaw).T[:2]:
        turns = Rotation.from_rotvec(np.outer(TURNS_RAD, axis)).as_matrix()
        eighth = fit(turns[0])
        if eighth and Rotation.from_matrix(eighth[0][:3, :3]).magnitude() > TURNS_RAD[0] / 2:
            candidates += list(turns)
    return [transform for linear in candidates for transform in fit(linear)]


def match_samples(
    surface: ObjectSurface, transform: np.ndarray, points: np.ndarray, normals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample nearest to each transformed point, and whether the two coincide and face alike."""
    reach = MATCH_VOXELS * surface.voxel + surface.spacing / 2
    gaps, rows = surface.tree.query(transform_points(transform, points), distance_upper_bound=reach)
    rows = np.where(np.isfinite(gaps), rows, 0)
    cosines = np.einsum("ij,ij->i", normals @ transform[:3, :3].T, surface.normals[rows])
    return rows, np.isfinite(gaps) & (cosines > MIN_MATCH_COSINE)


def solve_rigid_step(points: np.ndarray, directions: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the small rigid motion that moves points by about -`residuals` along `directions`.

    This is one Gauss-Newton step. It is damped, so that it leaves alone what the rows do not constrain.
    """
    center = points.mean(axis=0)
    radius = np.linalg.norm(points - center, axis=1).mean() + 1e-9
    jacobian = np.hstack([np.cross((points - center) / radius, directions), directions])
    hessian = jacobian.T @ jacobian
    step = -np.linalg.solve(hessian + (1e-3 * hessian.trace() + 1e-12) * np.eye(6), jacobian.T @ residuals)
    rotation = Rotation.from_rotvec(step[:3] / radius).as_matrix()
    return make_pose(rotation, center + step[3:] - rotation @ center)


def step_icp(surface: ObjectSurface, points: np.ndarray) -> np.ndarray:
    """Return one step of point-to-plane ICP with Cauchy weights."""
    rows, heights, _ = surface.locate(points)
    weights = 1 / np.hypot(1, heights / (np.median(np.abs(heights)) + surface.voxel / 2))
    return solve_rigid_step(points, weights[:, None] * surface.normals[rows], weights * heights)
