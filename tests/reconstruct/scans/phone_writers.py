"""The ball as phone apps export it: colour is larger than depth. Shares no code with the readers."""

import json
import zipfile

import cv2
import lzfse
import numpy as np
import OpenEXR
from PIL import Image

from tests.reconstruct.scans.writers import BALL, TO_OPENGL, made, save_color, save_depth, xyz_and_xyzw


def levels(capture, steps=(0, 1, 2)):
    return np.resize(np.array(steps, np.uint8), (capture.height, capture.width))


def scanner_app(folder, capture=BALL):
    """Only even frames have colour."""
    made(folder)
    (fx, _, cx), (_, fy, cy), _ = capture.intrinsics(4)
    width, height = 4 * capture.width, 4 * capture.height
    across, down = (
        (2 * fx / width, 0, 1 - (2 * cx + 1) / width, 0),
        (0, 2 * fy / height, (2 * cy + 1) / height - 1, 0),
    )
    for step in range(capture.count):
        record = {
            "time": 100.0 + step,
            "cameraPoseARFrame": (capture.pose(step) @ TO_OPENGL).ravel().tolist(),
            "intrinsics": capture.intrinsics(4).ravel().tolist(),
            "projectionMatrix": [*across, *down, 0, 0, -1, -0.001, 0, 0, -1, 0],
            "gps": {"latitude": 48.858, "longitude": 2.294},
        }
        (folder / f"frame_{step:05d}.json").write_text(json.dumps(record))
        save_depth(folder / f"depth_{step:05d}.png", capture.depth(step) * 1000)
        Image.fromarray(levels(capture)).save(folder / f"conf_{step:05d}.png")
        if step % 2 == 0:
            save_color(folder / f"frame_{step:05d}.jpg", capture.color(step, 4))
    return folder


def record3d_metadata(capture):
    poses = [xyz_and_xyzw(capture.pose(step) @ TO_OPENGL) for step in range(capture.count)]
    size = {"w": 4 * capture.width, "h": 4 * capture.height}
    by_columns = capture.intrinsics(4).T.ravel().tolist()
    return json.dumps(size | {"K": by_columns, "poses": [pose[3:] + pose[:3] for pose in poses], "fps": 30})


def record3d(folder, capture=BALL):
    with zipfile.ZipFile(made(folder) / "take.r3d", "w") as archive:
        archive.writestr("metadata", record3d_metadata(capture))
        for step in range(capture.count):
            archive.writestr(
                f"rgbd/{step}.jpg", cv2.imencode(".jpg", capture.color(step, 4)[..., ::-1])[1].tobytes()
            )
            archive.writestr(
                f"rgbd/{step}.depth", lzfse.compress(capture.depth(step).astype("<f4").tobytes())
            )
            archive.writestr(f"rgbd/{step}.conf", lzfse.compress(levels(capture).tobytes()))
    return folder


def record3d_export(folder, capture=BALL):
    (made(folder, "rgb", "depth") / "metadata.json").write_text(record3d_metadata(capture))
    for step in range(capture.count):
        save_color(folder / "rgb" / f"{step}.jpg", capture.color(step, 4))
        header = {"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}
        with OpenEXR.File(header, {"R": capture.depth(step).astype(np.float32)}) as image:
            image.write(str(folder / "depth" / f"{step}.exr"))
    return folder


def stray(folder, capture=BALL):
    made(folder, "depth", "confidence")
    size = (4 * capture.width, 4 * capture.height)
    video = cv2.VideoWriter(str(folder / "rgb.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, size)
    rows = ["timestamp, frame, x, y, z, qx, qy, qz, qw"]
    for step in range(capture.count):
        video.write(np.ascontiguousarray(capture.color(step, 4)[..., ::-1]))
        save_depth(folder / "depth" / f"{step:06d}.png", capture.depth(step) * 1000)
        Image.fromarray(levels(capture)).save(folder / "confidence" / f"{step:06d}.png")
        rows.append(", ".join(map(str, (50 + step / 30, f"{step:06d}", *xyz_and_xyzw(capture.pose(step))))))
    video.release()
    (folder / "odometry.csv").write_text("\n".join(rows) + "\n")
    np.savetxt(folder / "camera_matrix.csv", capture.intrinsics(4), delimiter=", ")
    return folder


def polycam(folder, capture=BALL):
    keyframes = made(folder / "keyframes", "images", "cameras", "depth", "confidence")
    (fx, _, cx), (_, fy, cy), _ = capture.intrinsics(4)
    for step in range(capture.count):
        stamp, pose = 999_000_000 + 400_000 * step, capture.pose(step) @ TO_OPENGL
        camera = {
            "fx": fx,
            "fy": fy,
            "cx": cx,
            "cy": cy,
            "width": 4 * capture.width,
            "height": 4 * capture.height,
        }
        camera |= {f"t_{row}{column}": pose[row, column] for row in range(3) for column in range(4)}
        (keyframes / "cameras" / f"{stamp}.json").write_text(json.dumps(camera))
        save_color(keyframes / "images" / f"{stamp}.jpg", capture.color(step, 4))
        save_depth(keyframes / "depth" / f"{stamp}.png", capture.depth(step) * 1000)
        Image.fromarray(levels(capture, (0, 127, 255))).save(keyframes / "confidence" / f"{stamp}.png")
    return folder
