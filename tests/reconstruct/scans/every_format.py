"""The table of the tests' writers, and what a scan that one wrote must hold."""

from functools import partial

import numpy as np

from tests.reconstruct.scans import bag_writers, phone_writers, writers

# By format. After a space comes a variety.
WRITERS = {
    "frame-files": writers.frame_files,
    "tum": writers.tum,
    "nerfstudio": writers.nerfstudio,
    "open3d": writers.open3d,
    "scannet": writers.scannet,
    "bop": writers.bop,
    "replica": writers.replica,
    "image-folders": writers.image_folders,
    "3d-scanner-app": phone_writers.scanner_app,
    "record3d": phone_writers.record3d,
    "record3d-export": phone_writers.record3d_export,
    "stray-scanner": phone_writers.stray,
    "polycam": phone_writers.polycam,
    "ros-bag 1": bag_writers.ros,
    "ros-bag compressed": partial(bag_writers.ros, packed=True),
    "ros-bag sqlite": partial(bag_writers.ros, storage="sqlite"),
    "ros-bag mcap": partial(bag_writers.ros, storage="mcap"),
    "realsense-bag": bag_writers.realsense,
}


def assert_holds(scan, steps=None, capture=writers.BALL):
    steps = range(capture.count) if steps is None else steps
    assert len(scan) == len(steps)
    for frame, step in zip(scan, steps, strict=True):
        assert frame.depth.dtype == np.float32
        np.testing.assert_allclose(frame.depth, capture.depth(step), atol=5.1e-4)
        np.testing.assert_allclose(frame.depth_intrinsics, capture.intrinsics(), atol=1e-9)
        if scan.format == "realsense-bag":
            assert frame.world_from_camera is None
        else:
            np.testing.assert_allclose(frame.world_from_camera, capture.pose(step), atol=2e-4)
        if frame.color is not None:
            np.testing.assert_allclose(
                frame.color_intrinsics, capture.intrinsics(len(frame.color) / capture.height)
            )
            lossy = 7 if scan.format == "stray-scanner" else 2
            np.testing.assert_allclose(frame.color[5, 5], capture.color(step)[5, 5].astype(int), atol=lossy)
