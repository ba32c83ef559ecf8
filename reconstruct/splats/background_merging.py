"""Replace a background's inferred splats by those of a second scan, which saw what the first did not."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from cuda_kernels.gaussians import SH_DC, Gaussians, concatenate
from reconstruct.scans.validation import sample_indices
from reconstruct.scene.splat_operations import select_splats
from reconstruct.splats.occlusion import OCCLUSION_SIDE_PX, RELATIVE_DEPTH_MARGIN, Occlusion, ScanCamera
from reconstruct.splats.support_inpainting import SLAB_VOXELS

MAX_COMPARED_VIEWS = 8
CELL_VOXELS = 4.0  # The two scans' colors are compared in cells of this size.
MIN_CELL_PIXELS = 3
MAX_CELLS = 3000
BLACK_LEVEL = 0.03  # It keeps the ratio of two dark colors finite.


def replace_inferred_splats(
    first: Gaussians,
    first_cameras: Sequence[ScanCamera],
    second: Gaussians,
    second_cameras: Sequence[ScanCamera],
    voxel: float,
) -> tuple[Gaussians, float]:
    """Return `first` with the splats of `second` in place of its guesses, and the share of those replaced.

    Both backgrounds and their cameras are in one frame. A guess stays wherever the second scan saw nothing
    either, such as under an object that was left on the table.
    """
    is_guess, is_measured = first.is_inferred().numpy(), ~second.is_inferred().numpy()
    means, reach = first.means.numpy(), SLAB_VOXELS * voxel
    sightings = Occlusion(second, ~is_measured, second_cameras).count_sightings(means)
    is_wrong = is_guess & (sightings.passed > sightings.seen + sightings.covered)
    measured = select_splats(second, is_measured)
    is_outdone = np.zeros(len(first), bool)
    nearest = KDTree(second.means.numpy()).query(means[is_guess])[1]
    is_outdone[is_guess] = is_measured[nearest] & (sightings.seen[is_guess] > 0)
    replaced = is_wrong | is_outdone

    gaps, nearest = KDTree(means).query(measured.means.numpy())
    taken = replaced[nearest] & (gaps < reach)
    # Where a guess was too near, the true surface lies behind it.
    behind = Occlusion(first, is_wrong, first_cameras).count_sightings(measured.means.numpy()).hidden
    taken |= behind & (gaps >= reach)
    if not taken.any():
        return first, 0.0
    patch = _match_border(select_splats(measured, taken), first, second, first_cameras, voxel)
    return concatenate([select_splats(first, ~replaced), patch]), float(replaced[is_guess].mean())


def _match_border(
    patch: Gaussians, first: Gaussians, second: Gaussians, cameras: Sequence[ScanCamera], voxel: float
) -> Gaussians:
    """Give splats of the second scan the exposure and height of the first, by Shepard's interpolation."""
    points, differences = _compare_renders(first, second, cameras, voxel)
    if not len(points):
        return patch
    means = patch.means.numpy()
    nearest = np.argsort(KDTree(means).query(points)[0], kind="stable")[:MAX_CELLS]
    changes = []
    for chunk in np.array_split(means, len(means) // 2000 + 1):
        weights = (cdist(chunk, points[nearest], "sqeuclidean") + (CELL_VOXELS * voxel) ** 2) ** -2
        changes.append(weights @ differences[nearest] / weights.sum(axis=1, keepdims=True))
    log_gains, rises = torch.from_numpy(np.concatenate(changes)).float().split([3, 1], dim=1)
    gains, black = log_gains.exp(), (0.5 + BLACK_LEVEL) / SH_DC
    return replace(
        patch,
        means=patch.means + rises * torch.tensor([0, 0, 1]),
        sh_dc=(patch.sh_dc + black) * gains - black,
        sh_rest=patch.sh_rest * gains[:, None],
    )


def _compare_renders(
    first: Gaussians, second: Gaussians, cameras: Sequence[ScanCamera], voxel: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, 3) points that both scans measured, and their (N, 4) differences in log RGB and height."""
    samples = [np.zeros((0, 10))]
    for index in sample_indices(len(cameras), MAX_COMPARED_VIEWS):
        camera = cameras[index].resize(OCCLUSION_SIDE_PX)
        renders = [camera.render(splats, splats.is_inferred().numpy()) for splats in (first, second)]
        ours, theirs = (rendering.depth[0].numpy() for rendering in renders)
        shared = np.abs(ours - theirs) < RELATIVE_DEPTH_MARGIN * ours
        for rendering in renders:
            shared &= ((rendering.ids[0] == 0) & (rendering.opacity[0] > 0.95)).numpy()
        rays = camera.make_rays()[shared]
        points = camera.world_from_camera[:3, 3] + rays * ours[shared, None]
        colors = (rendering.color[0].numpy()[:, shared].T + BLACK_LEVEL for rendering in renders)
        samples.append(np.column_stack([points, *colors, rays[:, 2] * (ours - theirs)[shared]]))
    table = np.concatenate(samples)
    keys = np.floor(table[:, :3] / (CELL_VOXELS * voxel)).astype(np.int64) @ (1, 1 << 20, 1 << 40)
    _, cells, counts = np.unique(keys, return_inverse=True, return_counts=True)
    means = np.column_stack([np.bincount(cells, column) / counts for column in table.T])[
        counts >= MIN_CELL_PIXELS
    ]
    return means[:, :3], np.column_stack([np.log(means[:, 3:6] / means[:, 6:9]), means[:, 9]])
