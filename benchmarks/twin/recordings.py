"""Write all that simbridge receives from the stand-in: a noisy scan, camera frames and short logs."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.twin import model as truth
from benchmarks.twin.stand_in import MAX_OPENING_M, StandIn, make_intrinsics
from reconstruct.core.transforms import look_at, make_pose, pose_to_xyzw, rotation_about_z
from simbridge.core.poses import apply_pose_delta
from simbridge.demo.tabletop import compute_orbit_pose, sample_tilted_frame
from simbridge.tables.writing import write_csv

SCAN_FRAMES, WIDE_FRAMES, WIDTH = 30, 16, 640
POSE_NOISE = np.repeat([0.001, 0.001], 3)  # Meters and radians.
ENCODER_NOISE, TRACKER_NOISE = 1e-4, 3e-4
SCAN_FROM_TABLE = sample_tilted_frame(np.random.default_rng(3))
POSTURES = np.array(
    [
        (0.0, 0.0, 0.0, -2.2, 0.0, 2.2, 0.8),
        (0.45, 0.25, 0.0, -2.0, 0.3, 2.0, 0.2),
        (-0.4, 0.1, -0.1, -2.3, -0.3, 2.5, 1.4),
        (0.1, -0.4, 0.2, -2.7, 0.0, 2.4, 0.8),
    ]
)
OUT_OF_VIEW_POSTURE = np.array([1.9, -0.8, 0.0, -2.0, 0.0, 1.6, 0.8])  # Out of the fixed camera's view.
LOOKING_DOWN_POSTURE = np.array([0.0, -0.25, 0.0, -2.0, 0.0, 1.85, 0.8])
SLIDES, SLIDE_RATE = 10, 100


def write_scan(world: StandIn, folder: Path) -> None:
    """Scan the table without the robot, first closely and then from farther away to include the room."""
    folder.mkdir(parents=True)
    np.savetxt(folder / "camera-intrinsics.txt", make_intrinsics("scanner", WIDTH))
    bearings = np.linspace(0, 2 * np.pi, WIDE_FRAMES, endpoint=False)
    wide = [
        look_at(rotation_about_z(bearing) @ (0.8, 0, 0.6), (0, 0, 0.1 + 0.15 * (n % 2)))
        for n, bearing in enumerate(bearings)
    ]
    for index, pose in enumerate([*(compute_orbit_pose(n / SCAN_FRAMES) for n in range(SCAN_FRAMES)), *wide]):
        world.aim_scanner(pose)
        _write_frame(world, "scanner", folder / f"frame-{index:06d}", robot=False)
        noisy = apply_pose_delta(pose, world.random.normal(0, POSE_NOISE))
        np.savetxt(folder / f"frame-{index:06d}.pose.txt", SCAN_FROM_TABLE @ noisy)


def write_views(world: StandIn, folder: Path) -> None:
    """Write the fixed camera's views of several robot postures, and one table image from each camera."""
    (folder / "robot").mkdir(parents=True)
    np.savetxt(folder / "robot" / "camera-intrinsics.txt", make_intrinsics("fixed", WIDTH))
    angles = []
    for index, posture in enumerate(POSTURES):
        world.reset(posture, seed=index)
        _write_frame(world, "fixed", folder / "robot" / f"frame-{index:06d}", robot=True)
        angles.append(_read_joints(world))
    write_csv(folder / "robot.csv", angles)
    for camera, posture in (("fixed", OUT_OF_VIEW_POSTURE), ("wrist", LOOKING_DOWN_POSTURE)):
        world.reset(posture)
        Image.fromarray(world.photograph(camera, WIDTH)).save(folder / f"{camera}.png")
        np.savetxt(folder / f"{camera}.txt", make_intrinsics(camera, WIDTH))
        write_csv(folder / f"{camera}.csv", [_read_joints(world)])


def write_joint_log(world: StandIn, motion: Path, path: Path) -> None:
    table = np.loadtxt(motion, delimiter=",", skiprows=1)
    world.reset(table[0, 1:])
    rows = []
    for time, *goals in table.tolist():
        sensed = world.random.normal(world.angles(), ENCODER_NOISE).tolist()
        names = [f"{kind}_{joint}" for kind in ("cmd", "q") for joint in truth.JOINTS]
        rows.append({"t": time} | dict(zip(names, goals + sensed, strict=True)))
        world.command(np.array(goals), MAX_OPENING_M, table[1, 0])
    write_csv(path, rows)


def write_slides(world: StandIn, target_from_object: np.ndarray, path: Path) -> None:
    """Flick the target along its length, and log the noisy pose of its frame in the built scene."""
    rows = []
    for run in range(SLIDES):
        random = np.random.default_rng(run)
        turn = rotation_about_z(random.uniform(-0.4, 0.4))
        world.reset(OUT_OF_VIEW_POSTURE, make_pose(turn, (-0.1, -0.1, 0)), seed=run)
        world.data.joint(truth.TARGET).qvel[:3] = turn[:, 0] * random.uniform(0.6, 1.1)
        for step in range(SLIDE_RATE // 2):
            world.command(OUT_OF_VIEW_POSTURE, MAX_OPENING_M, 1 / SLIDE_RATE)
            position, xyzw = pose_to_xyzw(world.pose_of(truth.TARGET) @ target_from_object)
            values = [*random.normal(position, TRACKER_NOISE).tolist(), *map(float, xyzw)]
            rows.append(
                {"run": run, "t": step / SLIDE_RATE}
                | dict(zip([*"xyz", "qx", "qy", "qz", "qw"], values, strict=True))
            )
    write_csv(path, rows)


def _read_joints(world: StandIn) -> dict[str, float]:
    return dict(zip(truth.JOINTS, world.angles().tolist(), strict=True)) | {
        "panda_finger_joint1": MAX_OPENING_M / 2
    }


def _write_frame(world: StandIn, camera: str, stem: Path, robot: bool) -> None:
    """Write an RGB-D frame. Depth has 1 mm of noise at half a meter, and holes at edges."""
    color, depth = (world.photograph(camera, WIDTH, robot, is_depth) for is_depth in (False, True))
    on_edge = np.hypot(*np.gradient(depth)) > 0.015 * depth
    noisy = world.random.normal(depth, 0.0005 + 0.002 * depth**2)
    Image.fromarray(color).save(f"{stem}.color.jpg", quality=95)
    Image.fromarray(np.where(on_edge, 0, 1000 * noisy).round().astype(np.uint16)).save(f"{stem}.depth.png")
