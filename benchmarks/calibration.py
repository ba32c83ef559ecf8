"""Measure calibration errors on a generated tabletop and on real views of an xArm7."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.product import run_simbridge
from benchmarks.tabletop_accuracy import INTRINSICS, SEEDS, SIZE, build_crowded_scene, make_test_poses
from benchmarks.timing import Rows
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.scans.intrinsics import parse_calibration
from reconstruct.scene.reader import read_manifest
from simbridge.calibration.icp import pose_robot_meshes
from simbridge.calibration.joint_angles import read_postures
from simbridge.core.poses import compute_pose_delta
from simbridge.demo.tabletop import make_ray_caster
from simbridge.rendering.images import apply_color_map
from simbridge.robots.description import read_robot_description
from simbridge.scene import load_scene


def robot_base(data: Path, out: Path) -> Rows:
    """Compare `calibrate robot` with the data's reference pose. The masks are used only for the IoU."""
    views, urdf = data / "robot_views" / "xarm7", data / "robots" / "xarm7" / "xarm7.urdf"
    run = run_simbridge(
        "calibrate", "robot", views, "--robot", urdf, "--joints", views / "joints.csv", "--json"
    )
    figures, reference = json.loads(run.stdout), np.loadtxt(views / "reference_base_from_camera.txt")
    estimate, tree = np.array(figures["base_from_camera"]), read_robot_description(str(urdf)).tree
    postures, intrinsics = (
        read_postures(str(views / "joints.csv"), tree),
        parse_calibration(views / "camera_info.yaml").matrix,
    )
    overlaps = []
    for frame, figure in zip(postures, pose_robot_meshes(tree, list(postures.values())), strict=True):
        mask = np.array(Image.open(views / f"mask_{frame}.png").convert("L")) > 0
        silhouettes = (
            figure.render_depth(pose, intrinsics, mask.shape) > 0 for pose in (estimate, reference)
        )
        overlaps.append([(each & mask).sum() / (each | mask).sum() for each in silhouettes])
    (at_base, degrees), (at_camera, _) = (
        _format_pose_error(*map(np.linalg.inv, (estimate, reference))),
        _format_pose_error(estimate, reference),
    )
    spans = (f"{min(column):.2f} to {max(column):.2f}" for column in zip(*overlaps, strict=True))
    yield ["At the base", "At the camera", "Angle", "Residual", "IoU", "The reference's", "Time"]
    yield [
        at_base,
        at_camera,
        degrees,
        f"{1000 * figures['residual_m']:.1f} mm",
        *spans,
        f"{run.seconds:.0f} s",
    ]


def cameras(data: Path, out: Path) -> Rows:
    """Calibrate cameras with a random gain, white balance and gamma, and score color on the other views."""
    yield ["View", "Position", "Angle", "Error of the colours alone", "Against photos", "With no change"]
    (tabletop, scene), random, poses = (
        build_crowded_scene(out, SEEDS[0]),
        np.random.default_rng(0),
        make_test_poses(0.7),
    )
    ray_caster, copy, frame = make_ray_caster(tabletop), out / "calibrated", out / "frame.png"
    shots = [
        ray_caster.cast(pose[:3, 3], make_pixel_rays(INTRINSICS, SIZE[::-1]) @ pose[:3, :3].T)[0]
        for pose in poses
    ]
    photos = np.array(shots)
    opened = load_scene(scene, "cpu")
    truths = [opened.manifest.scene_from_scan @ tabletop.scan_from_table @ pose for pose in poses]
    renders = np.array([opened.render(INTRINSICS, pose, *SIZE).rgb for pose in truths])
    for number, truth in enumerate(truths):
        gains, gamma = random.uniform(0.5, 0.9) * random.uniform(0.7, 1.3, 3), random.choice([1.7, 2.8])
        seen, ideal = (
            255 * (gains * each**2.2).clip(0, 1) ** (1 / gamma) for each in (photos, renders / 255)
        )
        noisy = seen[number] + random.normal(0, 1.2, seen[number].shape)
        Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8)).save(frame)
        shutil.copytree(scene, copy, dirs_exist_ok=True)
        run_simbridge(
            "calibrate", "camera", copy, frame, "--intrinsics", ",".join(map(str, INTRINSICS.ravel()))
        )
        run_simbridge("calibrate", "color", copy, frame)
        camera, others = read_manifest(copy).cameras[0], np.arange(len(poses)) != number
        assert camera.color_map is not None
        errors, mapped = [], apply_color_map(renders, camera.color_map)
        for wanted in (ideal, seen):
            before, after = (np.abs(ours - wanted)[others].mean() for ours in (renders, mapped))
            errors.append(f"{before:.1f} to {after:.1f} ({1 - after / before:.0%})")
        errors.append(f"{np.abs(renders - 255 * photos)[others].mean():.1f}")
        yield [str(number + 1), *_format_pose_error(np.array(camera.mount_from_camera), truth), *errors]


def _format_pose_error(pose: np.ndarray, other: np.ndarray) -> tuple[str, str]:
    distance, angle = np.linalg.norm(compute_pose_delta(pose, other).reshape(2, 3), axis=1)
    return f"{1000 * distance:.1f} mm", f"{np.degrees(angle):.2f}°"
