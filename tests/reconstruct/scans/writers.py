"""A ball on a floor, written in each capture format. Shares no code with the readers."""

import json

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT = 64, 48
INTRINSICS = np.array([[60.0, 0, 32.5], [0, 61.0, 22.5], [0, 0, 1]])
# The same camera at four times the size: the middle of pixel 0 becomes the middle of pixels 0 to 3.
LARGE_INTRINSICS = np.array([[240.0, 0, 131.5], [0, 244.0, 91.5], [0, 0, 1]])
COUNT = 8
START = 1341841278.0


def pose(step):
    """A level orbit at a steady rate, so `step` may lie between frames."""
    start = np.eye(4)
    start[:3, :3] = Rotation.from_euler("x", -135, degrees=True).as_matrix()
    start[:3, 3] = (0.03, -0.5, 0.5)
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("z", 0.25 * step).as_matrix()
    return turn @ start


def depth(step):
    camera = pose(step)
    columns, rows = np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT))
    rays = np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(INTRINSICS).T @ camera[:3, :3].T
    to_ball = np.array([0.05, 0.0, 0.1]) - camera[:3, 3]
    a, b = (rays**2).sum(axis=2), rays @ to_ball
    reach = b**2 - a * (to_ball @ to_ball - 0.1**2)
    return np.where(reach > 0, (b - np.sqrt(np.abs(reach))) / a, -camera[2, 3] / rays[..., 2])


def color(step, scale=1):
    return np.full((HEIGHT * scale, WIDTH * scale, 3), (20 * step, 200, 90), np.uint8)


def save_depth(path, values):
    Image.fromarray(np.rint(values).astype(np.uint16)).save(path)


def frame_files(folder, steps=range(COUNT), name="frame-{:06d}", poses=pose, units=1000):
    folder.mkdir(parents=True)
    np.savetxt(folder / "camera-intrinsics.txt", INTRINSICS)
    for step in steps:
        stem = name.format(step)
        Image.fromarray(color(step)).save(folder / f"{stem}.color.png")
        save_depth(folder / f"{stem}.depth.png", depth(step) * units)
        np.savetxt(folder / f"{stem}.pose.txt", poses(step), delimiter="\t")
    return folder


def tum(folder, pose_steps=None):
    """Frames are a second apart. Colour lags depth by 12 ms, and no pose is taken at a frame's time."""
    for kind, lag in (("rgb", 0.012), ("depth", 0.0)):
        (folder / kind).mkdir(parents=True)
        lines = ["# images", "# timestamp filename"]
        for step in range(COUNT):
            stamp = f"{START + step + lag:.6f}"
            lines.append(f"{stamp} {kind}/{stamp}.png")
            if kind == "rgb":
                Image.fromarray(color(step)).save(folder / kind / f"{stamp}.png")
            else:
                save_depth(folder / kind / f"{stamp}.png", depth(step) * 5000)
        (folder / f"{kind}.txt").write_text("\n".join(lines) + "\n")
    rows = [
        # A quaternion and its negative are one rotation, and trackers write either.
        [START + step, *pose(step)[:3, 3], *(-1) ** row * Rotation.from_matrix(pose(step)[:3, :3]).as_quat()]
        for row, step in enumerate(np.arange(-0.03, COUNT, 0.1) if pose_steps is None else pose_steps)
    ]
    np.savetxt(folder / "groundtruth.txt", rows, fmt="%.6f", header="timestamp tx ty tz qx qy qz qw")
    (folder / "intrinsics.txt").write_text("60 61 32.5 22.5\n")
    return folder


def scanner_app(folder):
    """Colour is four times the depth's size, and only even frames have it."""
    folder.mkdir(parents=True)
    (fx, _, cx), (_, fy, cy), _ = LARGE_INTRINSICS
    width, height = 4 * WIDTH, 4 * HEIGHT
    projection = [
        2 * fx / width,
        0,
        1 - (2 * cx + 1) / width,
        0,
        0,
        2 * fy / height,
        (2 * cy + 1) / height - 1,
    ]
    for step in range(COUNT):
        camera = pose(step)
        camera[:3, 1:3] *= -1
        record = {
            "time": 100.0 + step,
            "cameraPoseARFrame": camera.ravel().tolist(),
            "intrinsics": LARGE_INTRINSICS.ravel().tolist(),
            "projectionMatrix": [*projection, 0, 0, 0, -1, -0.001, 0, 0, -1, 0],
            "gps": {"latitude": 48.858, "longitude": 2.294},
        }
        (folder / f"frame_{step:05d}.json").write_text(json.dumps(record))
        save_depth(folder / f"depth_{step:05d}.png", depth(step) * 1000)
        levels = np.resize(np.arange(3, dtype=np.uint8), (HEIGHT, WIDTH))
        Image.fromarray(levels).save(folder / f"conf_{step:05d}.png")
        if step % 2 == 0:
            Image.fromarray(color(step, scale=4)).save(folder / f"frame_{step:05d}.jpg", quality=95)
    return folder


WRITERS = {"frame-files": frame_files, "tum": tum, "3d-scanner-app": scanner_app}
