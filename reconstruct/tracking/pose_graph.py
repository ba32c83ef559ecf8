"""Robust pose graph optimization, by Gauss-Newton with a Cauchy loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.linalg import spsolve

from reconstruct.tracking.icp_odometry import IcpResult
from reconstruct.tracking.twists import compute_adjoint, pose_to_twist, twist_to_pose

# The squared error at which an edge has half weight, per iteration. It starts large so that loops can close.
ROBUST_SCALES = (1e6, 1e5, 1e4, 1e3, 300, 100, 50, 50, 50)


class PoseEdge(NamedTuple):
    source: int
    target: int
    fit: IcpResult


def compute_edge_errors(poses: np.ndarray, edges: Sequence[PoseEdge]) -> np.ndarray:
    """Return the (E, 6) residual of each edge under the poses, as a twist in its target's frame."""
    if not edges:
        return np.zeros((0, 6))
    sources, targets = np.array([edge[:2] for edge in edges]).T
    measured = np.array([edge.fit.target_from_source for edge in edges])
    return pose_to_twist(np.linalg.solve(poses[targets], poses[sources]) @ np.linalg.inv(measured))


def optimize_pose_graph(poses: np.ndarray, edges: Sequence[PoseEdge], prior: np.ndarray) -> np.ndarray:
    """Optimize (N, 4, 4) poses. `prior` is the (6,) diagonal information that holds each near its start."""
    if not edges:
        return poses
    sources, targets = np.array([edge[:2] for edge in edges]).T
    informations = np.array([edge.fit.information for edge in edges])
    initial_inverses = np.linalg.inv(poses)
    nodes = np.arange(len(poses))
    for scale in ROBUST_SCALES:
        # A step is a twist of each camera in its own frame.
        relative = np.linalg.solve(poses[targets], poses[sources])
        errors = compute_edge_errors(poses, edges)
        costs = np.einsum("li,lij,lj->l", errors, informations, errors)
        weighted = informations / (1 + costs / scale)[:, None, None]
        ends = ((sources, compute_adjoint(relative)), (targets, np.broadcast_to(-np.eye(6), weighted.shape)))
        gradient = prior * pose_to_twist(initial_inverses @ poses)
        blocks = [(nodes, nodes, np.eye(6) * np.broadcast_to(prior, gradient.shape)[:, None])]
        for rows, jacobians in ends:
            np.add.at(gradient, rows, (jacobians.mT @ weighted @ errors[..., None])[..., 0])
            blocks += [(rows, columns, jacobians.mT @ weighted @ others) for columns, others in ends]
        rows, columns, values = (np.concatenate(part) for part in zip(*blocks, strict=True))
        indices = np.indices((6, 6))[:, None] + 6 * np.stack([rows, columns])[..., None, None]
        hessian = coo_array((values.ravel(), tuple(indices.reshape(2, -1))), shape=(gradient.size,) * 2)
        poses = poses @ twist_to_pose(-spsolve(hessian.tocsc(), gradient.ravel()).reshape(-1, 6))
    return poses
