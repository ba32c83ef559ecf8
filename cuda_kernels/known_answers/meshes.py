"""Check the mesh kernels on a shaded ball that is half sunk in a wall, against ray casting."""

import numpy as np
import torch
from torch.nn.functional import max_pool2d

from cuda_kernels.illumination import Illumination
from cuda_kernels.known_answers.workload import Workload, measure_max_error
from cuda_kernels.meshes import Corners, Mesh, MeshRenderer, make_empty_images
from cuda_kernels.views import Views

BALL_RADIUS_M, WALL_DEPTH_M = 0.3, 1.0
BALL_COLOR, BALL_OPENNESS, BALL_GLOSS = (0.8, 0.6, 0.4), 0.8, 0.4
GROUND_SLACK_M = 0.008  # As in csrc/common/triangles.h.
BALL_RINGS = 64
EDGE_MARGIN_PX = 2
ILLUMINATION = Illumination(
    np.array([0.6, 0, -0.8]), np.array([0, -1, 0]), np.full(3, 0.4), np.full(3, 0.5), np.full(3, 0.2), 0.3
)


def make_ball(rings: int) -> Corners:
    polar, azimuth = np.meshgrid(np.linspace(0, np.pi, rings + 1), np.linspace(0, 2 * np.pi, 2 * rings + 1))
    grid = np.dstack([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)])
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    normals = np.concatenate([np.stack([a, b, c], axis=2), np.stack([a, c, d], axis=2)]).reshape(-1, 3, 3)
    ones = np.ones(normals.shape[:2])
    colors = ones[..., None] * BALL_COLOR
    return Corners(
        BALL_RADIUS_M * normals, normals, colors, BALL_OPENNESS * ones, BALL_GLOSS * ones, 0 * ones
    )


def check_meshes(device: torch.device, workload: Workload) -> float:
    """Return the largest error of color, depth or id, away from the ball's outline."""
    count, height, width = workload.environments, workload.height, workload.width
    poses = np.tile(np.eye(4), (count, 2, 1, 1))
    poses[:, 1, :3, :3] = [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    poses[:, 1, :3, 3] = np.linspace((-0.1, 0.05, WALL_DEPTH_M), (0.1, -0.05, WALL_DEPTH_M), count)
    views = Views.from_poses(workload.intrinsics, np.eye(4), width, height, poses)
    images = make_empty_images(views, device)
    images.depth[:] = WALL_DEPTH_M
    mesh = Mesh.from_levels({0.0: make_ball(BALL_RINGS), BALL_RADIUS_M: make_ball(3)})
    MeshRenderer([(1, mesh)], device).draw_on(images, views, ILLUMINATION)

    rows, columns = np.indices((height, width)).reshape(2, -1)
    rays = np.column_stack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(workload.intrinsics).T
    rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
    errors = []
    for view, center in enumerate(poses[:, 1, :3, 3]):
        along = rays @ center
        misses = np.sqrt((center @ center - along**2).clip(0))
        points = rays * (along - np.sqrt((BALL_RADIUS_M**2 - misses**2).clip(0)))[:, None]
        inside = (misses < BALL_RADIUS_M) & (points[:, 2] < WALL_DEPTH_M + GROUND_SLACK_M)
        normals = (points[inside] - center) / BALL_RADIUS_M
        expected = np.tile([0, 0, 0, WALL_DEPTH_M, 0], (len(rays), 1))
        colors = ILLUMINATION.shade(normals, -rays[inside], np.array([BALL_COLOR]), BALL_OPENNESS, BALL_GLOSS)
        expected[inside] = np.column_stack([colors, points[inside, 2], np.ones(len(colors))])
        actual = torch.dstack([images.rgb[view] / 255, images.depth[view], images.ids[view]]).cpu()
        sides = torch.from_numpy(np.stack([inside, ~inside])).view(2, height, width).float()
        clear = max_pool2d(sides, 2 * EDGE_MARGIN_PX + 1, 1, EDGE_MARGIN_PX).sum(0).flatten() == 1
        errors.append(measure_max_error(actual.flatten(0, 1)[clear], torch.from_numpy(expected)[clear]))
    return max(errors)
