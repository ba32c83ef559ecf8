"""Write all that simbridge receives from the stand-in: noisy scans, camera frames and short logs."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.twin.model import JOINTS
from benchmarks.twin.stand_in import MAX_OPENING_M, StandIn
from benchmarks.twin.workspace import TARGET, Workspace
from reconstruct.core.transforms import look_at, make_pose, pose_to_xyzw, rotation_about_z
from simbridge.core.poses import apply_pose_delta
from simbridge.demo.tabletop import compute_orbit_pose, sample_tilted_frame
from simbridge.tables.writing import write_csv

CLOSE_FRAMES, WIDE_FRAMES, WIDTH_PX = 30, 16, 640
POSE_NOISE = np.repeat([0.001, 0.001], 3)  # Meters and radians.
ENCODER_NOISE_RAD, TRACKER_NOISE_M = 1e-4, 3e-4
# Each scan has a world frame of its own.
SCAN_FROM_TABLE = sample_tilted_frame(np.random.default_rng(3))
EMPTY_SCAN_FROM_TABLE = sample_tilted_frame(np.random.default_rng(4))
TABLE_FROM_TRIPOD = look_at((0.3, -0.8, 0.65), (-0.15, 0, 0.22))
POSTURES = np.array(
    [
        (0.0, 0.0, 0.0, -2.2, 0.0, 2.2, 0.8),
        (0.45, 0.2, 0.0, -2.0, 0.3, 2.0, 0.2),
        (-0.4, 0.05, -0.1, -2.2, -0.3, 2.5, 1.4),
        (0.1, -0.4, 0.2, -2.6, 0.0, 2.4, 0.8),
    ]
)
LOOKING_DOWN_POSTURE = np.array([0.0, -0.25, 0.0, -2.0, 0.0, 1.85, 0.8])
SLIDES, SLIDE_RATE_HZ = 10, 100


def write_scan(world: StandIn, folder: Path, is_empty: bool = False) -> None:
    """Scan the table without the robot, first closely and then from farther away to include the room.

    The scan of the empty table follows the same path, with half as many frames.
    """
    folder.mkdir()
    np.savetxt(folder / "camera-intrinsics.txt", world.make_intrinsics("scanner", WIDTH_PX))
    poses = [compute_orbit_pose(n / CLOSE_FRAMES) for n in range(CLOSE_FRAMES)]
    for n, bearing in enumerate(np.linspace(0, 2 * np.pi, WIDE_FRAMES, endpoint=False)):
        poses.append(look_at(rotation_about_z(bearing) @ (0.8, 0, 0.6), (0, 0, 0.1 + 0.15 * (n % 2))))
    removed = world.workspace.items if is_empty else ()
    world.reset(make_retracted_posture(world.workspace), seed=int(is_empty), removed=removed)
    scan_from_table = EMPTY_SCAN_FROM_TABLE if is_empty else SCAN_FROM_TABLE
    for index, pose in enumerate(poses[:: 2 if is_empty else 1]):
        world.aim_scanner(pose)
        _write_frame(world, folder / f"frame-{index:06d}", robot=False)
        noisy = apply_pose_delta(pose, world.random.normal(0, POSE_NOISE))
        np.savetxt(folder / f"frame-{index:06d}.pose.txt", scan_from_table @ noisy)


def write_views(world: StandIn, folder: Path) -> None:
    """Write RGB-D views of several robot postures from a tripod, and photos from the policies' cameras."""
    (folder / "robot").mkdir(parents=True)
    np.savetxt(folder / "robot" / "camera-intrinsics.txt", world.make_intrinsics("scanner", WIDTH_PX))
    angles = []
    for index, posture in enumerate(POSTURES):
        world.reset(posture, seed=index)
        world.aim_scanner(TABLE_FROM_TRIPOD)
        _write_frame(world, folder / "robot" / f"frame-{index:06d}", robot=True)
        angles.append(_read_joints(world))
    write_csv(folder / "robot.csv", angles)
    photos = {
        "fixed": ("fixed", make_retracted_posture(world.workspace)),
        "wrist": ("wrist", LOOKING_DOWN_POSTURE),
        "arm": ("fixed", POSTURES[-1]),
    }
    for name, (camera, posture) in photos.items():
        world.reset(posture)
        Image.fromarray(world.photograph(camera, WIDTH_PX)).save(folder / f"{name}.png")
        np.savetxt(folder / f"{camera}.txt", world.make_intrinsics(camera, WIDTH_PX))
        write_csv(folder / f"{name}.csv", [_read_joints(world)])


def write_joint_log(world: StandIn, motion: Path, path: Path) -> None:
    table = np.loadtxt(motion, delimiter=",", skiprows=1)
    world.reset(table[0, 1:])
    names = [f"{kind}_{joint}" for kind in ("cmd", "q") for joint in JOINTS]
    rows = []
    for time, *goals in table.tolist():
        sensed = world.random.normal(world.angles(), ENCODER_NOISE_RAD).tolist()
        rows.append({"t": time} | dict(zip(names, goals + sensed, strict=True)))
        world.command(np.array(goals), MAX_OPENING_M, table[1, 0])
    write_csv(path, rows)


def write_slides(world: StandIn, target_from_object: np.ndarray, path: Path) -> None:
    """Flick the target along the cleared table, and log the noisy pose of its frame in the built scene."""
    posture, clutter = make_retracted_posture(world.workspace), world.workspace.items.keys() - {TARGET}
    rows = []
    for run in range(SLIDES):
        random = np.random.default_rng(run)
        turn = rotation_about_z(random.uniform(-0.4, 0.4))
        world.reset(posture, make_pose(turn, (-0.1, -0.1, 0)), removed=clutter)
        world.data.joint(TARGET).qvel[:3] = turn[:, 0] * random.uniform(0.6, 1.1)
        for step in range(SLIDE_RATE_HZ // 2):
            world.command(posture, MAX_OPENING_M, 1 / SLIDE_RATE_HZ)
            position, xyzw = pose_to_xyzw(world.pose_of(TARGET) @ target_from_object)
            values = [*random.normal(position, TRACKER_NOISE_M).tolist(), *map(float, xyzw)]
            rows.append(
                {"run": run, "t": step / SLIDE_RATE_HZ}
                | dict(zip([*"xyz", "qx", "qy", "qz", "qw"], values, strict=True))
            )
    write_csv(path, rows)


def make_retracted_posture(workspace: Workspace) -> np.ndarray:
    """Return a posture in which the arm is upright, and turned away from the fixed camera."""
    camera_side = np.sign(workspace.cameras["fixed"].mount_from_camera[1, 3])
    return np.array([-1.9 * camera_side, -0.8, 0.0, -2.0, 0.0, 1.6, 0.8])


def _read_joints(world: StandIn) -> dict[str, float]:
    return dict(zip(JOINTS, world.angles().tolist(), strict=True)) | {
        "panda_finger_joint1": MAX_OPENING_M / 2
    }


def _write_frame(world: StandIn, stem: Path, robot: bool) -> None:
    """Write an RGB-D frame. Depth has 1 mm of noise at half a meter, and holes at edges."""
    color, depth = (world.photograph("scanner", WIDTH_PX, robot, is_depth) for is_depth in (False, True))
    on_edge = np.hypot(*np.gradient(depth)) > 0.015 * depth
    noisy = world.random.normal(depth, 0.0005 + 0.002 * depth**2)
    Image.fromarray(color).save(f"{stem}.color.jpg", quality=95)
    millimeters = np.where(on_edge, 0, 1000 * noisy).round().astype(np.uint16)
    Image.fromarray(millimeters).save(f"{stem}.depth.png", compress_level=1)
