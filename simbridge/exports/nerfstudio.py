"""Export a scan as a nerfstudio data set, in meters, with depth images and seed points."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.core.transforms import transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.progress import track
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.depth import resample_nearest
from reconstruct.scans.images import SATURATED_DEPTH
from reconstruct.scans.options import AXES
from reconstruct.scans.pyramid import make_frame_thumbnail
from reconstruct.scans.readers.nerfstudio import PIXEL_CENTER_PX, TRANSFORMS_FILE
from reconstruct.scans.scan import Frame, Scan
from reconstruct.scans.validation import check_buildable, measure_depth_stats
from reconstruct.scene.splat_ply import write_vertices
from reconstruct.tracking.color_registration.register import register_color
from reconstruct.tracking.tracker import ensure_poses

SEED_POINT_COUNT = 200_000
SEED_IMAGE_SIDE_PX = 256
SEED_FILE = "sparse_pc.ply"
CAMERA_KEYS = ("fl_x", "fl_y", "cx", "cy", "w", "h")
SEED_FIELDS = [*((axis, "<f4") for axis in "xyz"), *((channel, "u1") for channel in ("red", "green", "blue"))]


def write_nerfstudio(scan: Scan, folder: Path) -> Scan:
    """Write a scan in nerfstudio's format to an empty folder. Return the scan, registered and with poses."""
    check_buildable(scan)
    depth = measure_depth_stats(scan).median
    scan = ensure_poses(register_color(scan, depth).scan, depth)
    check_buildable(scan)
    if colorless := set(range(len(scan))) - set(scan.color_frames):
        scan = scan.drop_frames(colorless).with_warnings(
            BuildWarning("frames_skipped", f"Left out {len(colorless)} frames that have depth alone.")
        )
    for name in ("images", "depth"):
        (folder / name).mkdir()

    def write(index: int) -> tuple[dict[str, Any], np.ndarray]:
        frame = scan[index]
        record = _write_frame(frame, folder, f"frame_{index + 1:06d}.png")
        return record, _sample_seed_points(frame, SEED_POINT_COUNT // len(scan) + 1)

    written = track(prefetch_map(write, range(len(scan))), "Writing frames", len(scan))
    records, seeds = zip(*written, strict=True)
    write_vertices(folder / SEED_FILE, np.concatenate(seeds))
    shared = {key: records[0][key] for key in CAMERA_KEYS if all(r[key] == records[0][key] for r in records)}
    frames = [{key: value for key, value in record.items() if key not in shared} for record in records]
    index = {"camera_model": "OPENCV", **shared, "ply_file_path": SEED_FILE, "frames": frames}
    (folder / TRANSFORMS_FILE).write_text(json.dumps(index, indent=1))
    return scan


def _write_frame(frame: Frame, folder: Path, name: str) -> dict[str, Any]:
    """Write a frame's color and depth images, and return its entry for `transforms.json`."""
    assert frame.color is not None and frame.world_from_camera is not None
    (fx, _, cx), (_, fy, cy), _ = frame.color_intrinsics.tolist()
    height, width = frame.color.shape[:2]
    scale = min(frame.depth_intrinsics[0, 0] / fx, 1)
    shape, intrinsics = scale_camera((height, width), frame.color_intrinsics, scale)
    millimeters = np.rint(1000 * resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, shape))
    millimeters *= millimeters < SATURATED_DEPTH
    Image.fromarray(millimeters.astype(np.uint16)).save(folder / "depth" / name)
    Image.fromarray(frame.color).save(folder / "images" / name, compress_level=1)
    camera = (fx, fy, cx + PIXEL_CENTER_PX, cy + PIXEL_CENTER_PX, width, height)
    return {
        "file_path": f"images/{name}",
        "depth_file_path": f"depth/{name}",
        "transform_matrix": (frame.world_from_camera @ AXES["opengl"]).tolist(),
        "timestamp": frame.timestamp,
        **dict(zip(CAMERA_KEYS, camera, strict=True)),
    }


def _sample_seed_points(frame: Frame, count: int) -> np.ndarray:
    assert frame.world_from_camera is not None
    thumbnail = make_frame_thumbnail(frame, SEED_IMAGE_SIDE_PX)
    known = np.flatnonzero((thumbnail.depth > 0) & (thumbnail.rgba[..., 3] == 255))
    rows = np.random.default_rng(0).permutation(known)[:count]
    rays = make_pixel_rays(thumbnail.intrinsics, thumbnail.depth.shape)
    points = (rays * thumbnail.depth[..., None]).reshape(-1, 3)[rows]
    colors = thumbnail.rgba.reshape(-1, 4)[rows, :3]
    return np.rec.fromarrays([*transform_points(frame.world_from_camera, points).T, *colors.T], SEED_FIELDS)
