"""From what a build has found to the parts of a stored scene."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.tsdf import DepthView
from reconstruct.geometry.layout import Layout
from reconstruct.scans.checks import sampled
from reconstruct.scans.views import color_of
from reconstruct.scene.manifest import Background, Camera, SceneObject
from reconstruct.scene.writer import write_background, write_object
from reconstruct.splats.rotation import moved
from reconstruct.transforms import invert

SCAN_CAMERAS = 12


def write_parts(
    folder: Path, layout: Layout, splats: Gaussians, owners: np.ndarray, color: Sequence[float]
) -> tuple[Background, list[SceneObject]]:
    """Write the background and the objects. A splat's owner is 0 for the background, and i + 1 for body i."""
    splats = splats.to("cpu")
    parts = [splats[torch.from_numpy(owners == owner)] for owner in range(len(layout.bodies) + 1)]
    objects = [
        write_object(folder, f"object_{owner}", body, moved(parts[owner], invert(body.scene_from_object)))
        for owner, body in enumerate(layout.bodies, start=1)
    ]
    return write_background(folder, parts[0], color, layout.collision), objects


def scan_cameras(views: Sequence[DepthView]) -> list[Camera]:
    """Some of the views with colour, spread through the scan."""
    colored = [view for view in views if view.color is not None]
    cameras: list[Camera] = []
    for index in sampled(len(colored), SCAN_CAMERAS):
        color, intrinsics = color_of(colored[index])
        cameras.append(
            Camera(
                name=f"scan_{len(cameras) + 1}",
                mount="scene",
                mount_from_camera=colored[index].world_from_camera.tolist(),
                intrinsics=intrinsics.tolist(),
                width=color.shape[1],
                height=color.shape[0],
            )
        )
    return cameras
