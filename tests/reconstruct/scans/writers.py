"""A ball on a floor, written in the formats of data sets. Shares no code with the readers."""

import json
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

START = 1341841278.0
TO_OPENGL = np.diag([1.0, -1, -1, 1])


@dataclass(frozen=True)
class Capture:
    width: int = 64
    height: int = 48
    camera: tuple = (60.0, 61.0, 32.5, 22.5)
    count: int = 8
    turn: float = 0.25  # Radians for each step.
    world_turn: tuple = (0, 0, 0)
    world_shift: tuple = (0, 0, 0)

    def intrinsics(self, scale=1):
        """At four times the size, the middle of pixel 0 becomes the middle of pixels 0 to 3."""
        fx, fy, cx, cy = np.multiply(self.camera, scale)
        return np.array([[fx, 0, cx + (scale - 1) / 2], [0, fy, cy + (scale - 1) / 2], [0, 0, 1]])

    def pose(self, step):
        return matrix(self.world_turn, self.world_shift) @ self.orbit(step)

    def orbit(self, step):
        """Level and steady, so `step` may lie between frames."""
        return matrix((0, 0, self.turn * step)) @ matrix((-0.75 * np.pi, 0, 0), (0.03, -0.5, 0.5))

    def depth(self, step, camera_from_sensor=None, bend=0.0):
        """`bend` is the k1 of a lens."""
        camera = self.orbit(step) @ (np.eye(4) if camera_from_sensor is None else camera_from_sensor)
        columns, rows = np.meshgrid(np.arange(self.width), np.arange(self.height))
        rays = np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(self.intrinsics()).T
        bent = rays[..., :2].copy()
        for _ in range(30 if bend else 0):
            rays[..., :2] = bent / (1 + bend * (rays[..., :2] ** 2).sum(axis=2, keepdims=True))
        rays = rays @ camera[:3, :3].T
        to_ball = np.array([0.05, 0.0, 0.1]) - camera[:3, 3]
        a, b = (rays**2).sum(axis=2), rays @ to_ball
        reach = b**2 - a * (to_ball @ to_ball - 0.1**2)
        return np.where(reach > 0, (b - np.sqrt(np.abs(reach))) / a, -camera[2, 3] / rays[..., 2])

    def color(self, step, scale=1):
        return np.full((self.height * scale, self.width * scale, 3), (20 * step, 200, 90), np.uint8)


BALL = Capture()
COUNT, INTRINSICS, LARGE_INTRINSICS = BALL.count, BALL.intrinsics(), BALL.intrinsics(4)
pose, depth, color = BALL.pose, BALL.depth, BALL.color


def matrix(turn, shift=(0, 0, 0)):
    result = np.eye(4)
    result[:3, :3], result[:3, 3] = Rotation.from_rotvec(turn).as_matrix(), shift
    return result


def xyz_and_xyzw(transform):
    return [*transform[:3, 3].tolist(), *Rotation.from_matrix(transform[:3, :3]).as_quat().tolist()]


def made(folder, *names):
    for name in names or ".":
        (folder / name).mkdir(parents=True)
    return folder


def save_color(path, values):
    Image.fromarray(values).save(path, quality=95)


def save_depth(path, values):
    Image.fromarray(np.rint(values).astype(np.uint16)).save(path)


def frame_files(folder, steps=None, name="frame-{:06d}", poses=None, units=1000, capture=BALL):
    np.savetxt(made(folder) / "camera-intrinsics.txt", capture.intrinsics())
    for step in steps or range(capture.count):
        stem = name.format(step)
        save_color(folder / f"{stem}.color.png", capture.color(step))
        save_depth(folder / f"{stem}.depth.png", capture.depth(step) * units)
        np.savetxt(folder / f"{stem}.pose.txt", (poses or capture.pose)(step), delimiter="\t")
    return folder


def tum(folder, pose_steps=None, capture=BALL):
    """Frames are a second apart. Colour lags depth by 12 ms, and no pose is taken at a frame's time."""
    for kind, lag in (("rgb", 0.012), ("depth", 0.0)):
        made(folder, kind)
        lines = ["# images", "# timestamp filename"]
        for step in range(capture.count):
            stamp = f"{START + step + lag:.6f}"
            lines.append(f"{stamp} {kind}/{stamp}.png")
            if kind == "rgb":
                save_color(folder / kind / f"{stamp}.png", capture.color(step))
            else:
                save_depth(folder / kind / f"{stamp}.png", capture.depth(step) * 5000)
        (folder / f"{kind}.txt").write_text("\n".join(lines) + "\n")
    steps = np.arange(-0.03, capture.count, 0.1) if pose_steps is None else pose_steps
    rows = np.array([[START + step, *xyz_and_xyzw(capture.pose(step))] for step in steps])
    rows[::2, 4:] *= -1  # A quaternion and its negative are one rotation, and trackers write either.
    np.savetxt(folder / "groundtruth.txt", rows, fmt="%.6f", header="timestamp tx ty tz qx qy qz qw")
    (folder / "intrinsics.txt").write_text(" ".join(map(str, capture.camera)) + "\n")
    return folder


def nerfstudio(folder, capture=BALL):
    """Pixel centres are at halves, and the frames are listed out of order."""
    made(folder, "images", "depths")
    frames, (fx, fy, cx, cy) = [], capture.camera
    for step in reversed(range(capture.count)):
        paths = {"file_path": f"images/frame_{step:05d}.png", "depth_file_path": f"./depths/{step}.png"}
        save_color(folder / paths["file_path"], capture.color(step))
        save_depth(folder / paths["depth_file_path"], capture.depth(step) * 1000)
        frames.append(paths | {"transform_matrix": (capture.pose(step) @ TO_OPENGL).tolist()})
    camera = {"fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5, "w": capture.width, "h": capture.height}
    (folder / "transforms.json").write_text(json.dumps(camera | {"frames": frames}))
    return folder


def open3d(folder, capture=BALL):
    made(folder, "color", "depth", "scene")
    lines = []
    for step in range(capture.count):
        save_color(folder / "color" / f"{step:06d}.jpg", capture.color(step))
        save_depth(folder / "depth" / f"{step:06d}.png", capture.depth(step) * 1000)
        lines += [f"{step} {step} {step + 1}", *(" ".join(map(str, row)) for row in capture.pose(step))]
    (folder / "scene" / "trajectory.log").write_text("\n".join(lines))
    by_columns = capture.intrinsics().T.ravel().tolist()
    camera = {"width": capture.width, "height": capture.height, "intrinsic_matrix": by_columns}
    (folder / "camera_intrinsic.json").write_text(json.dumps(camera))
    return folder


def scannet(folder, capture=BALL):
    made(folder, "color", "depth", "pose", "intrinsic")
    for kind, scale in (("color", 2), ("depth", 1)):
        padded = np.eye(4)
        padded[:3, :3] = capture.intrinsics(scale)
        np.savetxt(folder / "intrinsic" / f"intrinsic_{kind}.txt", padded)
        np.savetxt(folder / "intrinsic" / f"extrinsic_{kind}.txt", np.eye(4))
    for step in range(capture.count):
        save_color(folder / "color" / f"{5 * step}.jpg", capture.color(step, 2))
        save_depth(folder / "depth" / f"{5 * step}.png", capture.depth(step) * 1000)
        np.savetxt(folder / "pose" / f"{5 * step}.txt", capture.pose(step))
    return folder


def bop(folder, capture=BALL):
    made(folder, "rgb", "depth")
    cameras = {}
    for step in range(capture.count):
        save_color(folder / "rgb" / f"{step:06d}.png", capture.color(step))
        save_depth(folder / "depth" / f"{step:06d}.png", capture.depth(step) * 10_000)
        inverse = np.linalg.inv(capture.pose(step))
        cameras[step] = {
            "cam_K": capture.intrinsics().ravel().tolist(),
            "depth_scale": 0.1,
            "cam_R_w2c": inverse[:3, :3].ravel().tolist(),
            "cam_t_w2c": (1000 * inverse[:3, 3]).tolist(),
        }
    (folder / "scene_camera.json").write_text(json.dumps(cameras))
    return folder


def replica(folder, capture=BALL):
    made(folder, "results")
    for step in range(capture.count):
        save_color(folder / "results" / f"frame{step:06d}.jpg", capture.color(step))
        save_depth(folder / "results" / f"depth{step:06d}.png", capture.depth(step) * 6553.5)
    np.savetxt(folder / "traj.txt", [capture.pose(step).ravel() for step in range(capture.count)])
    np.savetxt(folder / "intrinsics.txt", capture.intrinsics())
    return folder


def image_folders(folder, capture=BALL):
    """Float depth, ROS's calibration file, and poses in a table with a header."""
    made(folder, "rgb", "depth")
    rows = ["frame,x,y,z,qw,qx,qy,qz"]
    for step in range(capture.count):
        save_color(folder / "rgb" / f"shot_{step}.png", capture.color(step))
        np.save(folder / "depth" / f"shot_{step}.npy", capture.depth(step).astype(np.float32))
        *shift, x, y, z, w = xyz_and_xyzw(capture.pose(step))
        rows.append(",".join(map(str, (step, *shift, w, x, y, z))))
    (folder / "poses.csv").write_text("\n".join(rows))
    size = f"image_width: {capture.width}\nimage_height: {capture.height}\n"
    numbers = capture.intrinsics().ravel().tolist()
    (folder / "camera_info.yaml").write_text(
        f"{size}camera_matrix:\n  rows: 3\n  cols: 3\n  data: {numbers}\n"
    )
    return folder
