"""Keep splats' colors plausible from the directions that no photo covers.

Spherical harmonics that fit gloss from one side extrapolate to strange colors from the other. Weight decay
prevents that, but also prevents the fit. So the harmonics are penalized only in unseen directions.
"""

from collections.abc import Sequence

import numpy as np
import torch

from cuda_kernels.gaussians import SH_DC, Gaussians
from reconstruct.scans.validation import sample_indices
from reconstruct.scene.splat_operations import evaluate_harmonics
from reconstruct.splats.photos import Photo

# Splats are in Morton order, so those in a group are close together and are seen from similar directions.
GROUP_SIZE, SAMPLES_PER_GROUP, MAX_CAMERAS = 256, 4, 32
SPHERE_DIRECTIONS = 96
UNSEEN_ANGLES_RAD = np.radians([15, 40])  # The penalty rises between these angles from the nearest photo.
UNSEEN_WEIGHT = 0.1  # The weight of the unseen directions, relative to that of the seen ones.
RIDGE = 1e-6


def damp_unseen_directions(splats: Gaussians, photos: Sequence[Photo], random: np.random.Generator) -> None:
    """Change the harmonics in place, so that colors from unseen directions approach the mean seen color.

    This is a proximal step, which changes the colors from the photos' directions as little as possible.
    The borders between the groups are shifted at random, so that no seams build up over the calls.
    """
    count, offset = len(splats), int(random.integers(GROUP_SIZE))
    starts = np.arange(-offset, count, GROUP_SIZE)
    samples = starts[:, None] + np.linspace(0, GROUP_SIZE - 1, SAMPLES_PER_GROUP).astype(int)
    points = splats.means[torch.from_numpy(samples.clip(0, count - 1))].cpu().numpy()
    cameras = [photos[index] for index in sample_indices(len(photos), MAX_CAMERAS)]
    size = splats.sh_rest.shape[1] + 1
    steps = _solve_proximal_steps(*_find_view_directions(points, cameras), size)
    padded = splats.means.new_zeros(len(starts) * GROUP_SIZE, size, 3)
    harmonics = padded[offset : offset + count]
    harmonics[:, 0], harmonics[:, 1:] = splats.sh_dc, splats.sh_rest
    groups = padded.view(len(starts), GROUP_SIZE, size, 3)
    groups[:] = torch.einsum("gij,gnjc->gnic", padded.new_tensor(steps), groups)
    splats.sh_dc[:], splats.sh_rest[:] = harmonics[:, 0], harmonics[:, 1:]


def _find_view_directions(points: np.ndarray, photos: Sequence[Photo]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (G, D, 3) directions from cameras to (G, S, 3) points, and which points are in view."""
    directions, in_view = [], []
    for photo in photos:
        rays = points - photo.world_from_camera[:3, 3]
        u, v, depth = np.moveaxis(rays @ photo.world_from_camera[:3, :3] @ photo.intrinsics.T, -1, 0)
        height, width = photo.color.shape[2:]
        in_view.append((u > 0) & (u < width * depth) & (v > 0) & (v < height * depth))
        directions.append(rays / np.maximum(np.linalg.norm(rays, axis=-1, keepdims=True), 1e-9))
    return np.concatenate(directions, axis=1), np.concatenate(in_view, axis=1)


def _solve_proximal_steps(directions: np.ndarray, in_view: np.ndarray, size: int) -> np.ndarray:
    """Return the (G, size, size) matrices that map each group's harmonics to their damped values."""

    def evaluate(units: np.ndarray) -> np.ndarray:
        return np.insert(evaluate_harmonics(units)[..., : size - 1], 0, SH_DC, axis=-1)

    turns = np.arange(SPHERE_DIRECTIONS) + 0.5  # A Fibonacci lattice.
    z = 1 - 2 * turns / SPHERE_DIRECTIONS
    sphere = np.column_stack([np.sqrt(1 - z * z) * f(2.39996 * turns) for f in (np.cos, np.sin)] + [z])
    in_view = in_view | ~in_view.any(axis=1, keepdims=True)
    nearest = np.where(in_view[..., None], directions @ sphere.T, -1).max(axis=1)
    penalties = np.interp(np.arccos(nearest.clip(-1, 1)), UNSEEN_ANGLES_RAD, (0, UNSEEN_WEIGHT / len(sphere)))
    seen = evaluate(directions)
    weighted = seen * (in_view / in_view.sum(axis=1, keepdims=True))[..., None]
    fit = weighted.swapaxes(1, 2) @ seen + RIDGE * np.eye(size)
    deviations = evaluate(sphere) - weighted.sum(axis=1, keepdims=True)
    return np.linalg.solve(fit + (deviations * penalties[..., None]).swapaxes(1, 2) @ deviations, fit)
