"""Track a scan with Open3D's reconstruction system, at its default settings."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import open3d as o3d
from PIL import Image

from reconstruct.runtime.process import silence_native_output
from reconstruct.scans.depth import resample_nearest
from reconstruct.scans.scan import Scan
from reconstruct.scans.views import resize_color

WIDTH = 640


def track_with_open3d(scan: Scan) -> np.ndarray:
    """Run odometry, loop closure and pose graph optimization on one fragment of up to 100 color frames."""
    sys.path.append(str(Path(o3d.__file__).parent / "examples" / "reconstruction_system"))
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), silence_native_output():
        system, config = import_module("make_fragments"), {"path_dataset": folder}
        import_module("initialize_config").initialize_config(config)
        (Path(folder) / config["folder_fragment"]).mkdir()
        colors, depths = (
            [f"{folder}/{kind}{n}.png" for n in range(len(scan))] for kind in ("color", "depth")
        )
        for frame, color_file, depth_file in zip(scan, colors, depths, strict=True):
            assert frame.color is not None
            color, intrinsics = resize_color(
                frame.color, frame.color_intrinsics, WIDTH / frame.color.shape[1]
            )
            depth = resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, color.shape)
            Image.fromarray(color).save(color_file, compress_level=1)
            Image.fromarray(np.rint(1000 * depth).astype(np.uint16)).save(depth_file, compress_level=1)
        camera = o3d.camera.PinholeCameraIntrinsic(WIDTH, len(color), intrinsics)
        with patch.object(system, "pose_estimation", partial(_estimate_pose_or_fail, system.pose_estimation)):
            system.make_posegraph_for_fragment(
                folder, 0, len(scan), colors, depths, 0, 1, camera, True, config
            )
        system.optimize_posegraph_for_fragment(folder, 0, config)
        graph = o3d.io.read_pose_graph(f"{folder}/{config['template_fragment_posegraph_optimized']}" % 0)
    return np.array([node.pose for node in graph.nodes])


def _estimate_pose_or_fail(estimate: Callable[..., Any], *arguments: object) -> Any:
    """Report no match where OpenCV 5 raises an error, as it does on some pairs that have no solution."""
    try:
        return estimate(*arguments)
    except cv2.error:
        return False, np.eye(4)
