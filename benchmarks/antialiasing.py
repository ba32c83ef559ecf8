"""Compare small renders with a large one that is averaged down, as a camera's pixels would average it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.data_folder import list_real_scans
from benchmarks.product import build_real_scene
from benchmarks.timing import Rows
from benchmarks.view_times import record_episode
from reconstruct.core.transforms import make_pose
from reconstruct.scene.manifest import Camera
from simbridge.envs.env import SceneEnv
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rendering.images import to_numpy
from simbridge.rendering.snapshots import Snapshot

SIDES_PX = (64, 96, 224, 448)
REFERENCE_SIDE_PX = 1344  # A multiple of each of them.
# Each view's camera, and how far it is moved backward in meters.
VIEWS = {"`wrist`": ("wrist", 0.0), "`fixed`": ("fixed", 0.0), "`fixed`, 0.7 m farther back": ("fixed", 0.7)}


def antialiasing(data: Path, out: Path) -> Rows:
    return compare_sizes(build_real_scene(scan, out) for scan in list_real_scans(data))


def compare_sizes(scenes: Iterable[Path]) -> Rows:
    """Yield each view's PSNR at each size, halfway through an episode, as the mean over the scenes."""
    yield ["View", *(f"{side} pixels" for side in SIDES_PX)]
    table = []
    for scene in scenes:
        with record_episode(scene) as (_, env, snapshots):
            cameras = [_move_back(env.rig.cameras[name], distance) for name, distance in VIEWS.values()]
            table.append([_measure_psnrs(env, camera, snapshots[len(snapshots) // 2]) for camera in cameras])
    for view, psnrs in zip(VIEWS, np.mean(table, axis=0), strict=True):
        yield [view, *(f"{psnr:.1f} dB" for psnr in psnrs)]


def _move_back(camera: Camera, distance_m: float) -> Camera:
    pose = np.array(camera.mount_from_camera) @ make_pose(None, (0, 0, -distance_m))
    return camera.model_copy(update={"mount_from_camera": pose.tolist()})


def _measure_psnrs(env: SceneEnv, camera: Camera, snapshot: Snapshot) -> list[float]:
    def render(side: int) -> np.ndarray:
        return to_numpy(env.rig.render(resize_camera(camera, (side, side)), [snapshot]).rgb[0]) / 255

    reference, psnrs = render(REFERENCE_SIDE_PX), []
    for side in SIDES_PX:
        factor = REFERENCE_SIDE_PX // side
        averaged = reference.reshape(side, factor, side, factor, 3).mean(axis=(1, 3))
        psnrs.append(-10 * float(np.log10(np.mean((render(side) - averaged) ** 2))))
    return psnrs
