"""The poses that best agree with many measured motions between them, some of which may be wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.linalg import spsolve

from reconstruct.tracking.icp_odometry import IcpResult
from reconstruct.tracking.twists import compute_adjoint, pose_to_twist, twist_to_pose

# For each step, the squared error at which a link counts half. It starts wide so that a loop can close.
ROBUST_SCALES = (1e6, 1e5, 1e4, 1e3, 300, 100, 50, 50, 50)


class PoseEdge(NamedTuple):
    source: int
    target: int
    fit: IcpResult


def compute_edge_errors(poses: np.ndarray, links: Sequence[PoseEdge]) -> np.ndarray:
    """(L, 6): how far the poses are from each link, as a twist in its target's frame."""
    if not links:
        return np.zeros((0, 6))
    sources, targets = np.array([link[:2] for link in links]).T
    measured = np.array([link.fit.target_from_source for link in links])
    return pose_to_twist(np.linalg.solve(poses[targets], poses[sources]) @ np.linalg.inv(measured))


def optimize_pose_graph(poses: np.ndarray, links: Sequence[PoseEdge], trust: np.ndarray) -> np.ndarray:
    """From (N, 4, 4) `poses`, which pull back with the information `trust` on each part of a twist."""
    if not links:
        return poses
    sources, targets = np.array([link[:2] for link in links]).T
    informations, ungiven = np.array([link.fit.information for link in links]), np.linalg.inv(poses)
    own = np.arange(len(poses))
    for scale in ROBUST_SCALES:
        # A step is a twist of each camera in its own frame.
        relative, errors = np.linalg.solve(poses[targets], poses[sources]), compute_edge_errors(poses, links)
        costs = np.einsum("li,lij,lj->l", errors, informations, errors)
        weighted = informations / (1 + costs / scale)[:, None, None]
        ends = ((sources, compute_adjoint(relative)), (targets, np.broadcast_to(-np.eye(6), weighted.shape)))
        gradient = trust * pose_to_twist(ungiven @ poses)
        blocks = [(own, own, np.eye(6) * np.broadcast_to(trust, gradient.shape)[:, None])]
        for rows, slopes in ends:
            np.add.at(gradient, rows, (slopes.mT @ weighted @ errors[..., None])[..., 0])
            blocks += [(rows, columns, slopes.mT @ weighted @ others) for columns, others in ends]
        rows, columns, values = (np.concatenate(part) for part in zip(*blocks, strict=True))
        places = np.indices((6, 6))[:, None] + 6 * np.stack([rows, columns])[..., None, None]
        hessian = coo_array((values.ravel(), tuple(places.reshape(2, -1))), shape=(gradient.size,) * 2)
        poses = poses @ twist_to_pose(-spsolve(hessian.tocsc(), gradient.ravel()).reshape(-1, 6))
    return poses
