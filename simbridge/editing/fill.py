"""Make a stored scene's fill, and keep it clear of the robot and the cameras."""

from pathlib import Path

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Camera, Manifest
from reconstruct.scene.splat_operations import compute_splat_axes
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.writer import write_fill
from reconstruct.splats.fill.coverage import Viewpoint
from reconstruct.splats.fill.room import fill_unseen
from simbridge.reports.viewpoints import list_viewpoints

CLEARANCE_M = 0.15  # Beyond a camera, which randomization moves, and around the robot's base.
BASE_LIFT_M = 0.01  # The surface on which a robot or an object stands is not in its way.
SIGHT_HEIGHT_M = 0.15  # Lines of sight end this far above the workspace.
ARM_HEIGHT_M = 0.6
BLOCKING_SIGMAS, VEILING_SIGMAS = 1.5, 4.0


def change_fill(folder: Path, manifest: Manifest, is_wanted: bool) -> Manifest:
    """Give a scene a fill if it has none, or remove its fill."""
    edits = manifest.edits.model_copy(update={"dropped_fill": not is_wanted})
    manifest = manifest.model_copy(update={"edits": edits})
    if not is_wanted:
        return manifest.model_copy(update={"background": write_fill(folder, manifest.background, None)})
    return remake_fill(folder, manifest) if manifest.background.fill is None else manifest


def remake_fill(folder: Path, manifest: Manifest) -> Manifest:
    """Write a new fill, from the stored background and the stored sample of the scan's cameras."""
    viewpoints = [
        Viewpoint(
            np.array(camera.intrinsics), np.array(camera.mount_from_camera), (camera.height, camera.width)
        )
        for camera in [*list_viewpoints(manifest), *manifest.held_out_cameras]
    ]
    with report_if_slow("Filling what the scan did not see"):
        background = read_ply(folder / manifest.background.splats)
        fill = fill_unseen(
            background, viewpoints, manifest.workspace.center(), _list_occupied_points(manifest)
        )
    return manifest.model_copy(update={"background": write_fill(folder, manifest.background, fill)})


def clear_fill(folder: Path, manifest: Manifest) -> Manifest:
    """Make the fill again if it stands between the workspace and a camera, an object or the robot."""
    if manifest.background.fill is None:
        return manifest
    fill, points = read_ply(folder / manifest.background.fill), _list_occupied_points(manifest)
    target = np.array([*manifest.workspace.center()[:2], SIGHT_HEIGHT_M])
    starts = np.vstack([points, points])
    ends = np.vstack([np.broadcast_to(target, points.shape), points + np.array([0, 0, ARM_HEIGHT_M])])
    is_in_the_way = _blocks_any(fill, starts, ends) or _veils_any(fill, manifest.cameras)
    return remake_fill(folder, manifest) if is_in_the_way else manifest


def _list_occupied_points(manifest: Manifest) -> np.ndarray:
    """Return (N, 3) points at the objects, and just behind the fixed cameras and the robot's base."""
    poses = [camera.mount_from_camera for camera in manifest.cameras if camera.mount == "scene"]
    poses += [manifest.robot.scene_from_base] if manifest.robot else []
    points = np.reshape(poses, (-1, 4, 4))[:, :3, 3]
    outward = (points - manifest.workspace.center()) * (1, 1, 0)
    behind = points + CLEARANCE_M * outward / np.linalg.norm(outward, axis=1, keepdims=True).clip(1e-6)
    objects = np.reshape([entry.scene_from_object for entry in manifest.objects], (-1, 4, 4))[:, :3, 3]
    return np.asarray(np.vstack([points, behind, objects]) + np.array([0, 0, BASE_LIFT_M]))


def _veils_any(discs: Gaussians, cameras: list[Camera]) -> bool:
    """Tell whether a disc is so near a fixed camera that it would be spread over the image."""
    eyes = np.reshape([camera.mount_from_camera for camera in cameras if camera.mount == "scene"], (-1, 4, 4))
    gaps = np.linalg.norm(discs.means.numpy() - eyes[:, None, :3, 3], axis=2)
    return bool((gaps < VEILING_SIGMAS * np.exp(discs.log_scales.numpy().max(axis=1))).any())


def _blocks_any(discs: Gaussians, starts: np.ndarray, ends: np.ndarray) -> bool:
    """Tell whether any of the line segments passes through a disc."""
    centers, normals = discs.means.numpy(), compute_splat_axes(discs).numpy()[:, :, 2]
    radii = BLOCKING_SIGMAS * np.exp(discs.log_scales.numpy().max(axis=1))
    for start, end in zip(starts, ends, strict=True):
        first, last = (np.einsum("ij,ij->i", point - centers, normals) for point in (start, end))
        rows = np.flatnonzero(first * last < 0)
        crossings = start + (first[rows] / (first - last)[rows])[:, None] * (end - start)
        if (np.linalg.norm(crossings - centers[rows], axis=1) < radii[rows]).any():
            return True
    return False
