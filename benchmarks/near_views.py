"""Build each scan from the far half of its views, and compare the scene with the photos of the near half.

OUT/near-views/SCAN/ holds the split of the frames (`split.json`), the build's stages (`stages/`), the scene,
and each near photo beside its render (`pairs/`). A later run reuses the split and every stage that it finds,
so deleting `stages/far/splats.npz` trains only the splats again.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.data_folder import list_real_scans
from benchmarks.product import build_real_scene
from benchmarks.records import read_record, update_record
from benchmarks.timing import Rows
from cuda_kernels.gaussians import concatenate
from cuda_kernels.tsdf import DepthView
from reconstruct.config import BuildConfig
from reconstruct.core.transforms import transform_points
from reconstruct.pipeline import reconstruct_scene
from reconstruct.runtime.devices import choose_device
from reconstruct.runtime.stage_cache import StageCache
from reconstruct.scans.formats import read_scan
from reconstruct.scans.scan import Scan
from reconstruct.scans.views import get_view_color
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.writer import write_manifest
from reconstruct.splats.metrics import align_view
from reconstruct.splats.perceptual import average_patches, compute_patch_distances
from reconstruct.stages.fusion import fuse_scan
from reconstruct.tracking.preparation import prepare_frames
from simbridge.scene import Scene, load_scene

QUALITY = "standard"
TRACKING_PHOTO_SIDE_PX = 320


def near_views(data: Path, out: Path) -> Rows:
    yield ["Scan", "Far views", "Near views", "Perceptual distance", "On the objects", "Aligned PSNR"]
    for path in list_real_scans(data):
        folder, scan = out / "near-views" / path.name, read_scan(path)
        if not (folder / "split.json").exists():
            update_record(
                folder / "split.json", **split_views(scan, read_manifest(build_real_scene(path, out)))
            )
        split = read_record(folder / "split.json")
        scene, references = build_from_far_views(hold_out_near_views(scan, split), folder)
        scores = score_views(scene, references, folder / "pairs")
        update_record(out / "near_views.json", **{path.name: scores})
        on_objects = [view["objects"] for view in scores if view["objects"] is not None]
        yield [
            path.name,
            f"{split['far_count']} at {split['far_m']:.2f} m",
            f"{len(scores)} at {split['near_m']:.2f} m",
            f"{np.mean([view['distance'] for view in scores]):.4f}",
            f"{np.mean(on_objects):.4f}" if on_objects else "",
            f"{np.mean([view['psnr_db'] for view in scores]):.2f} dB",
        ]


def split_views(scan: Scan, whole: Manifest) -> dict[str, Any]:
    """Return each frame's pose, and which frames are nearer to the objects than the median photo.

    `whole` is the scene of the whole scan. Without objects, its workspace stands for them.
    """
    poses = dict(enumerate(scan.poses)) if scan.poses is not None else _track_whole_scan(scan)
    centers = [
        transform_points(np.array(entry.scene_from_object), np.array([0, 0, entry.size[2] / 2]))
        for entry in whole.objects
    ]
    center = np.mean(centers or [whole.workspace.center()], axis=0)
    distances = {
        index: float(np.linalg.norm((whole.scene_from_scan @ pose)[:3, 3] - center))
        for index, pose in poses.items()
    }
    photos = np.array([distances[index] for index in scan.color_frames if index in distances])
    limit = float(np.median(photos))
    return {
        "near": [index for index, distance in distances.items() if distance < limit],
        "far_count": int(np.sum(photos >= limit)),
        "far_m": float(photos[photos >= limit].mean()),
        "near_m": float(photos[photos < limit].mean()),
        "poses": [[index, pose.tolist()] for index, pose in poses.items()],
    }


def hold_out_near_views(scan: Scan, split: dict[str, Any]) -> Scan:
    """Return the posed scan, with exactly its near photos held out and its near depth-only frames dropped."""
    near, photos = set(split["near"]), set(scan.color_frames)
    frames = [replace(frame, held_out=index in near) for index, frame in enumerate(scan.stored)]
    poses = {index: np.array(pose) for index, pose in split["poses"] if index in photos or index not in near}
    return replace(scan, stored=frames).with_frame_poses(poses)


def build_from_far_views(scan: Scan, folder: Path) -> tuple[Scene, list[DepthView]]:
    """Build the scene as `--hold-out` does. Return it, and the held-out views in its frame."""
    config = BuildConfig(scan.path, folder / "scene", QUALITY, hold_out=True)
    device, cache = choose_device(config.device), StageCache(folder / "stages", "far")
    shutil.rmtree(config.out, ignore_errors=True)
    config.out.mkdir(parents=True)
    write_manifest(config.out, reconstruct_scene(scan, config.out, config, device, cache))
    fusion = cache.run("fusion", fuse_scan, scan, config, device)
    return load_scene(config.out), fusion.frames.references


def score_views(scene: Scene, references: list[DepthView], pictures: Path) -> list[dict[str, Any]]:
    """Score the scene's render of each view, at its aligned pose unless the given one has the higher PSNR."""
    bodies, poses = scene.without_fill().splats, scene.entities.poses()
    parts = (bodies.gaussians[bodies.bodies == body] for body in range(bodies.body_count))
    splats = concatenate([transform_splats(part, pose) for part, pose in zip(parts, poses, strict=False)])
    pictures.mkdir(exist_ok=True)
    scores = []
    for number, given in enumerate(references):
        options = []
        for view in (given, align_view(splats, given, bodies.background)):
            photo, intrinsics = get_view_color(view)
            render = scene.render(intrinsics, view.world_from_camera, *photo.shape[1::-1])
            options.append((np.square(render.rgb / 255 - photo / 255).mean(), photo, render))
        error, photo, render = min(options, key=lambda option: option[0])
        distances = compute_patch_distances(render.rgb, photo, scene.device)
        scores.append(
            {
                "distance": average_patches(distances),
                "objects": average_patches(distances, render.ids > 0) if render.ids.any() else None,
                "psnr_db": float(-10 * np.log10(error)),
            }
        )
        Image.fromarray(np.hstack([photo, render.rgb])).save(pictures / f"{number:02d}.jpg", quality=95)
    return scores


def _track_whole_scan(scan: Scan) -> dict[int, np.ndarray]:
    """Return the depth camera's pose in each frame that a build can track, by the frame's index."""
    indices = {frame.images: index for index, frame in enumerate(scan.stored)}
    poses = {}
    for frame in prepare_frames(scan.without_held_out_frames(), TRACKING_PHOTO_SIDE_PX).scan.stored:
        color_from_depth = np.eye(4) if frame.recalibration is None else frame.recalibration.color_from_depth
        poses[indices[frame.images]] = np.asarray(frame.world_from_camera) @ color_from_depth
    return poses
