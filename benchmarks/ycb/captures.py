"""Photograph a pile in three ways, and keep each scan on disk with its ground truth beside it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.ycb.piles import Placement, drop_pile, load_models
from benchmarks.ycb.rendering import PileRenderer
from benchmarks.ycb.stereo import IMAGER_OFFSETS_M, SIZE, StereoCamera, measure_color
from reconstruct.core.transforms import invert, look_at, make_pose, rotation_about_z, transform_points
from simbridge.demo.tabletop import sample_tilted_frame

CAPTURES = ("orbit", "arc", "fixed")
ORBIT_FRAMES, ARC_FRAMES, FIXED_CAMERAS = 24, 10, 4
ARC_DEGREES = 30.0
DISTANCE_M = 0.6
TARGET_M = np.array([0.0, 0.0, 0.04])

# The standard deviation of a stated pose's error along and about each axis, in meters and degrees.
MOVING_POSE_ERROR = (0.001, 0.1)
FIXED_POSE_ERROR = (0.002, 0.2)


@dataclass(frozen=True)
class Shot:
    """The camera, true pose and pose noise of one frame to render."""

    camera: StereoCamera
    table_from_camera: np.ndarray
    pose_error: tuple[float, float]


def generate_scans(
    meshes: Path, out: Path, seed: int, captures: tuple[str, ...] = CAPTURES
) -> dict[str, Path]:
    """Write the scans of one tabletop, unless they are there already.

    Args:
        meshes: A folder of scanned meshes, in meters.
        out: Receives `<capture>-<seed>`, a scan in the BOP format, and beside it `<capture>-<seed>.truth`,
            which holds one PLY file for each object, in the scan's world frame.
        seed: Decides the objects, their poses and colors, the cameras and their faults.
        captures: Some of `CAPTURES`. A scan is the same whichever others are asked for.

    Returns:
        The folder of each capture's scan.
    """
    scans = {capture: out / f"{capture}-{seed}" for capture in captures}
    missing = [capture for capture, scan in scans.items() if not scan.exists()]
    if missing:
        pile = drop_pile(load_models(meshes, out / "collision"), seed)
        renderer = PileRenderer(pile, seed)
        for capture in missing:
            random = np.random.default_rng([seed, 3, CAPTURES.index(capture)])
            world_from_table = sample_tilted_frame(random)
            _write_truth(pile, world_from_table, scans[capture].with_suffix(".truth"))
            _write_scan(renderer, plan_shots(capture, random), world_from_table, scans[capture], random)
    return scans


def read_truth(scan: Path) -> dict[str, trimesh.Trimesh]:
    """Return the true objects of a generated scan by name, in the scan's world frame."""
    return {path.stem: trimesh.load_mesh(path) for path in sorted(scan.with_suffix(".truth").glob("*.ply"))}


def plan_shots(capture: str, random: np.random.Generator) -> list[Shot]:
    """Place the cameras of one of `CAPTURES`, starting from a random side of the table."""
    start = random.uniform(0, 360)
    if capture == "fixed":
        azimuths = start + np.linspace(0, 360, FIXED_CAMERAS, endpoint=False)
        poses = [
            _aim_camera(azimuth + random.uniform(-15, 15), random.uniform(35, 55), random.uniform(0.55, 0.7))
            for azimuth in azimuths
        ]
        return [Shot(StereoCamera.draw(random), pose, FIXED_POSE_ERROR) for pose in poses]
    if capture == "orbit":
        azimuths = np.linspace(0, 360, ORBIT_FRAMES, endpoint=False)
        elevations = 45 + 15 * np.sin(3 * np.radians(azimuths))
    else:
        azimuths = np.linspace(0, ARC_DEGREES, ARC_FRAMES)
        elevations = np.full(ARC_FRAMES, 45.0)
    camera = StereoCamera.draw(random)
    return [
        Shot(camera, _aim_camera(start + azimuth, elevation, DISTANCE_M), MOVING_POSE_ERROR)
        for azimuth, elevation in zip(azimuths, elevations, strict=True)
    ]


def _aim_camera(azimuth_degrees: float, elevation_degrees: float, distance_m: float) -> np.ndarray:
    azimuth, elevation = np.radians([azimuth_degrees, elevation_degrees])
    outward = rotation_about_z(azimuth) @ (np.cos(elevation), 0, np.sin(elevation))
    return look_at(TARGET_M + distance_m * outward, TARGET_M)


def _write_truth(pile: list[Placement], world_from_table: np.ndarray, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for index, placement in enumerate(pile):
        mesh = placement.posed_mesh().apply_transform(world_from_table)
        mesh.export(folder / f"{index}-{placement.model.name}.ply")


def _write_scan(
    renderer: PileRenderer,
    shots: list[Shot],
    world_from_table: np.ndarray,
    folder: Path,
    random: np.random.Generator,
) -> None:
    """Write a scan under a temporary name and then rename it, so an interruption leaves no partial scan."""
    draft = folder.with_name(f".{folder.name}.partial")
    for images in ("rgb", "depth"):
        (draft / images).mkdir(parents=True, exist_ok=True)
    records = {}
    for index, shot in enumerate(shots):
        view = renderer.render(shot.camera.intrinsics, shot.table_from_camera, SIZE)
        imagers = transform_points(shot.table_from_camera, np.outer(IMAGER_OFFSETS_M, (1, 0, 0)))
        occluded = np.logical_or.reduce([renderer.find_occluded(view.points, eye) for eye in imagers])
        depth = shot.camera.measure_depth(view, occluded, random)
        Image.fromarray(depth).save(draft / "depth" / f"{index:06d}.png", compress_level=1)
        Image.fromarray(measure_color(view, random)).save(draft / "rgb" / f"{index:06d}.jpg", quality=92)

        shift, turn = (random.normal(0, deviation, 3) for deviation in shot.pose_error)
        error = make_pose(Rotation.from_rotvec(turn, degrees=True).as_matrix(), shift)
        camera_from_world = invert(world_from_table @ shot.table_from_camera @ error)
        records[str(index)] = {
            "cam_K": shot.camera.intrinsics.ravel().tolist(),
            "cam_R_w2c": camera_from_world[:3, :3].ravel().tolist(),
            "cam_t_w2c": (1000 * camera_from_world[:3, 3]).tolist(),
            "depth_scale": 1.0,
        }
    (draft / "scene_camera.json").write_text(json.dumps(records, indent=1))
    draft.rename(folder)
