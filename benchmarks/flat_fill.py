"""Measure the share of each default camera's image that is flat fill, on the scenes in OUT/SCAN.

A scene that is missing is built. OUT/flat-fill/SCAN.png shows each image above its flat fill, in magenta.
"""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from benchmarks.data_folder import list_real_scans
from benchmarks.product import build_real_scene
from benchmarks.records import update_record
from benchmarks.timing import Rows
from simbridge.rendering.cameras import CameraRig
from simbridge.scene import Scene, load_scene
from simbridge.sim.world import World
from simbridge.tasks.key_moments import pose_key_moments

WINDOW_SHARE = 1 / 16  # Of the image's longer side.
MIN_VARIATION_LEVELS = 1.0  # The standard deviation of the gray level, out of 255, in that window.
MAGENTA = (255, 0, 255)


class CameraImages(NamedTuple):
    """One camera's (moments, H, W) images."""

    rgb: np.ndarray
    flat: np.ndarray
    inferred: np.ndarray


def flat_fill(data: Path, out: Path) -> Rows:
    yield ["Scan", "Flat fill, fixed", "Flat fill, wrist", "Inferred, fixed", "Inferred, wrist"]
    (out / "flat-fill").mkdir(exist_ok=True)
    for scan in list_real_scans(data):
        cameras = render_flat_fill(load_scene(build_real_scene(scan, out)))
        shares = {
            f"{kind}_{name}": getattr(cameras[name], kind).mean(axis=(1, 2)).tolist()
            for kind in ("flat", "inferred")
            for name in ("fixed", "wrist")
        }
        update_record(out / "flat_fill.json", **{scan.name: shares})
        rgb = np.hstack([image for each in cameras.values() for image in each.rgb])
        flat = np.hstack([mask for each in cameras.values() for mask in each.flat])
        marked = np.where(flat[..., None], np.array(MAGENTA, np.uint8), rgb)
        Image.fromarray(np.vstack([rgb, marked])).save(out / "flat-fill" / f"{scan.name}.png")
        yield [scan.name, *(f"{max(moments):.1%}" for moments in shares.values())]


def render_flat_fill(scene: Scene) -> dict[str, CameraImages]:
    """Render each camera at the start, the grasp and the end of a lift."""
    with closing(World(scene.folder, scene.manifest)) as world:
        snapshots = list(pose_key_moments(world).snapshots.values())
        rig = CameraRig(scene.splats, world, marker=None)
    cameras = {}
    for name, camera in rig.cameras.items():
        views, inferred = rig.render(camera, snapshots).to_numpy(), rig.render_inferred(camera, snapshots)
        flat = [find_flat_fill(*images) for images in zip(views.rgb, views.depth, inferred, strict=True)]
        cameras[name] = CameraImages(views.rgb, np.array(flat), inferred)
    return cameras


def find_flat_fill(rgb: np.ndarray, depth: np.ndarray, inferred: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels that are under half covered, or mostly inferred and without variation."""
    gray = rgb.mean(axis=2)
    window = (round(WINDOW_SHARE * max(gray.shape)),) * 2
    variance = cv2.blur(gray**2, window) - cv2.blur(gray, window) ** 2
    return np.asarray((depth == 0) | ((inferred > 0.5) & (variance < MIN_VARIATION_LEVELS**2)))
