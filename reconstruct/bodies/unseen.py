"""How much of an object's surface no camera measured, and on which side."""

from collections.abc import Sequence

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.surface_points import Skin
from reconstruct.scans.depth import depth_gaps
from reconstruct.scene.manifest import Unseen

SAMPLES = 4000
TOLERANCE_GRAINS = 1.5
LEAST_FACING = 0.1
# The scene's x is to the first camera's right, so that camera stood in front.
SIDES = {"front": (0, -1, 0), "back": (0, 1, 0), "left": (-1, 0, 0), "right": (1, 0, 0), "top": (0, 0, 1)}


def unseen_part(skin: Skin, views: Sequence[DepthView], grain: float) -> Unseen:
    rows = np.flatnonzero((skin.points[:, 2] > skin.base_height + skin.spacing) | (skin.normals[:, 2] > 0))
    rows = np.random.default_rng(0).choice(rows, SAMPLES)
    points, normals, seen = skin.points[rows], skin.normals[rows], np.zeros(SAMPLES, bool)
    for view in views:
        to_eye = view.world_from_camera[:3, 3] - points
        facing = np.einsum("ij,ij->i", to_eye, normals) / np.linalg.norm(to_eye, axis=1)
        seen |= (facing > LEAST_FACING) & (
            np.abs(depth_gaps(points, view)[0]) * facing < TOLERANCE_GRAINS * grain
        )
    if seen.all():
        return Unseen(share=0.0)
    outward = np.einsum("ij,ij->i", normals[:, :2], points[:, :2] - points[:, :2].mean(axis=0))
    inner = (outward < -skin.spacing) & (normals[:, 2] > -0.5)
    sides = np.where(inner, len(SIDES), (normals @ np.array(list(SIDES.values())).T).argmax(axis=1))
    sides[normals[:, 2] < -0.7] = len(SIDES) + 1
    worst = [*SIDES, "inside", "lower"][int(np.bincount(sides[~seen]).argmax())]
    return Unseen(share=float(1 - seen.mean()), side=worst)
