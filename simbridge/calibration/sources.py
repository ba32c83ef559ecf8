"""The depth in which a robot is looked for: a scan, a fixed camera's views, or a scene."""

from dataclasses import dataclass

import numpy as np

from reconstruct.scans.listing import DEFAULT_FRAME_RATE_HZ
from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import make_frame_thumbnail
from reconstruct.scans.validation import measure_depth_stats, sample_indices
from reconstruct.scene.urdf import Urdf
from reconstruct.tracking.tracker import ensure_poses
from simbridge.calibration.edge_alignment import EdgeImage
from simbridge.calibration.frames import CameraImage
from simbridge.calibration.icp import PostureViews, pose_robot_meshes
from simbridge.calibration.joints import Posture, assign_postures_to_frames
from simbridge.calibration.point_clouds import DepthImage
from simbridge.rendering.camera_rig import resize_camera
from simbridge.reports.viewpoints import list_viewpoints
from simbridge.scene import Scene

DEPTH_SIDE_PX = 432
MAX_VIEWS = 12
MAX_DEPTH_M = 5.0


@dataclass(frozen=True)
class RobotViews:
    world: str  # What the frame that the base is found in is called: "camera", "scan" or "scene".
    views: list[DepthImage]
    postures: list[Posture]  # One for each view.
    photos: dict[int, EdgeImage]  # Of the views that have one.
    frames: list[int]  # Each view's index in the scan.
    scan: Scan | None

    def group_by_posture(self, tree: Urdf) -> list[PostureViews]:
        distinct = [
            posture for row, posture in enumerate(self.postures) if posture not in self.postures[:row]
        ]
        sightings = []
        for figure, posture in zip(pose_robot_meshes(tree, distinct), distinct, strict=True):
            rows = [row for row, own in enumerate(self.postures) if own == posture]
            photos = [self.photos[row] for row in rows if row in self.photos]
            sightings.append(PostureViews(figure, [self.views[row] for row in rows], photos))
        return sightings


def read_robot_views(scan: Scan, postures: dict[int | None, Posture]) -> RobotViews:
    """Frames without poses are from a fixed camera if the arm moves between them, and are else tracked."""
    fixed = scan.poses is None and (len(postures) > 1 or len(scan) == 1)
    if not fixed:
        scan = ensure_poses(scan, measure_depth_stats(scan).median)
    each = assign_postures_to_frames(
        postures, [round(frame.timestamp * DEFAULT_FRAME_RATE_HZ) for frame in scan.stored]
    )
    known = [(index, posture) for index, posture in enumerate(each) if posture is not None]
    frames, chosen = zip(*(known[row] for row in sample_indices(len(known), MAX_VIEWS)), strict=True)
    views, photos = [], {}
    for row, frame in enumerate(map(scan.__getitem__, frames)):
        glance, pose = make_frame_thumbnail(frame, DEPTH_SIDE_PX), frame.world_from_camera
        views.append(
            DepthImage(
                glance.depth * (glance.depth < MAX_DEPTH_M),
                glance.intrinsics,
                np.eye(4) if pose is None else pose,
            )
        )
        if frame.color is not None:
            shot = CameraImage(scan.path, frame.color, frame.color_intrinsics).downscale()
            photos[row] = EdgeImage(shot.color, shot.intrinsics, views[-1].world_from_camera)
    return RobotViews("camera" if fixed else "scan", views, list(chosen), photos, list(frames), scan)


def render_robot_views(scene: Scene, posture: Posture) -> RobotViews:
    views = []
    for camera in (resize_camera(camera, DEPTH_SIDE_PX) for camera in list_viewpoints(scene.manifest)):
        intrinsics, pose = np.array(camera.intrinsics), np.array(camera.mount_from_camera)
        views.append(
            DepthImage(scene.render(intrinsics, pose, camera.width, camera.height).depth, intrinsics, pose)
        )
    return RobotViews("scene", views, [posture] * len(views), {}, [], None)
