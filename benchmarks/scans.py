"""Measure tracking, pose refinement and the cost of long scans."""

import shutil
from itertools import product
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.data_folder import list_real_scans
from benchmarks.open3d_tracking import track_with_open3d
from benchmarks.product import run_simbridge
from benchmarks.timing import Rows
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose, transform_points
from reconstruct.scans.formats import read_scan
from reconstruct.scans.validation import measure_depth_stats
from reconstruct.scene.reader import read_manifest
from reconstruct.tracking.feature_matching import fit_kabsch
from reconstruct.tracking.tracker import track_scan
from simbridge.demo.tabletop import make_tabletop, write_scan

ORBIT, LONG_ORBIT = (96, 640, 480), (3000, 320, 240)  # Frames, width and height.
PERTURBATION_M, PERTURBATION_DEGREES = 0.005, 0.5


def generate_orbit(out: Path, frames: int, width: int, height: int) -> Path:
    """Write a noisy scan of three turns around the demo's table, unless an earlier run wrote it."""
    folder = out / "generated" / f"orbit-{frames}"
    if not (folder / f"frame-{frames - 1:06d}.pose.txt").exists():
        write_scan(make_tabletop(), folder, frames, width, height)
    return folder


def tracking(data: Path, out: Path) -> Rows:
    """Compare simbridge's and Open3D's tracking errors on the frames that have color."""
    yield ["Scan", "Frames placed", "Error", "Open3D's error"]
    for path in (generate_orbit(out, *ORBIT), *_list_posed_scans(data)):
        given = read_scan(path)
        given = given.drop_frames(set(range(len(given))) - set(given.color_frames))
        truth = {frame.timestamp: frame.world_from_camera for frame in given.stored}
        scan = given.with_frame_poses(dict.fromkeys(range(len(given))))
        try:
            ours = track_scan(scan, measure_depth_stats(scan).median)
        except InputError as refusal:
            yield [path.name, f"Refused: {refusal}", "", ""]
            continue
        error = _format_trajectory_error(
            np.array(ours.poses), np.array([truth[frame.timestamp] for frame in ours.stored])
        )
        yield [
            path.name,
            f"{len(ours)} of {len(scan)}",
            error,
            _format_trajectory_error(track_with_open3d(scan), np.array(given.poses)),
        ]


def disturbed(data: Path, out: Path) -> Rows:
    """Compare builds from given and perturbed poses. Scenes from the `held_out` part are reused."""
    yield ["Scan", "Aligned PSNR", "With disturbed poses"]
    for path in (generate_orbit(out, *ORBIT), *_list_posed_scans(data)):
        random, copy = np.random.default_rng(0), out / "generated" / f"{path.name}-disturbed"
        shutil.copytree(path, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for file in sorted(copy.rglob("*.pose.txt")):
            turn, shift = (vector / np.linalg.norm(vector) for vector in random.normal(size=(2, 3)))
            perturbation = make_pose(
                Rotation.from_rotvec(np.radians(PERTURBATION_DEGREES) * turn).as_matrix(),
                PERTURBATION_M * shift,
            )
            np.savetxt(file, np.loadtxt(file) @ perturbation)
        scenes = [out / "held-out" / scan.name for scan in (path, copy)]
        for scan, scene in zip((path, copy), scenes, strict=True):
            if not scene.exists():
                run_simbridge("build", scan, "-o", scene, "--hold-out")
        yield [path.name, *(f"{read_manifest(scene).quality.aligned_psnr_db:.1f} dB" for scene in scenes)]


def long_scans(data: Path, out: Path) -> Rows:
    """Build a long scan and every tenth frame of it, with given and with tracked poses."""
    yield ["Frames", "Poses", "Time", "Peak memory", "Objects", "PSNR", "inspect"]
    long, short = generate_orbit(out, *LONG_ORBIT), out / "generated" / "orbit-300"
    short.mkdir(exist_ok=True)
    for file in (*long.glob("frame-?????0.*"), long / "camera-intrinsics.txt"):
        shutil.copyfile(file, short / file.name)
    for flags, scan in product(((), ("--poses", "track")), (short, long)):
        inspection = run_simbridge("inspect", scan, *flags)
        run = run_simbridge(
            "build", scan, "-o", out / "long" / scan.name, "--quality", "draft", "--force", *flags
        )
        scene = read_manifest(out / "long" / scan.name)
        costs = [f"{run.seconds:.0f} s", f"{run.gigabytes:.2f} GB"]
        figures = [str(len(scene.objects)), f"{scene.quality.psnr_db:.1f} dB"]
        yield [
            str(scene.built_from.frames),
            scene.built_from.poses,
            *costs,
            *figures,
            f"{inspection.seconds:.0f} s",
        ]


def _list_posed_scans(data: Path) -> list[Path]:
    """Return the real scans that have a pose file for each frame."""
    return [scan for scan in list_real_scans(data) if any(scan.rglob("*.pose.txt"))]


def _format_trajectory_error(poses: np.ndarray, true_poses: np.ndarray) -> str:
    """Format the absolute trajectory error: the RMS camera distance after the best rigid alignment."""
    ours, theirs = poses[:, :3, 3], true_poses[:, :3, 3]
    gaps = transform_points(fit_kabsch(ours, theirs), ours) - theirs
    return f"{1000 * np.sqrt(np.mean(np.sum(gaps**2, axis=1))):.1f} mm"
