"""Estimate a robot's base pose from depth images, its model and its joint angles, with no initial guess.

Point pair features propose poses, ICP refines the best of them, and edges in color images refine the winner.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import transform_points
from reconstruct.runtime.progress import track
from reconstruct.scans.depth import measure_depth_gaps
from reconstruct.scans.listing import DEFAULT_FRAME_RATE_HZ
from reconstruct.scans.pyramid import make_frame_thumbnail
from reconstruct.scans.scan import Scan
from reconstruct.scans.validation import measure_depth_stats, sample_indices
from reconstruct.scene.urdf import Urdf
from reconstruct.tracking.tracker import ensure_poses
from simbridge.calibration import icp
from simbridge.calibration.camera_pose import CameraImage
from simbridge.calibration.icp import EdgeImage, PostureViews, RobotFit, refine_with_icp, score_pose
from simbridge.calibration.joint_angles import Posture, PostureTable, assign_postures_to_frames
from simbridge.calibration.point_clouds import DepthImage, backproject_views
from simbridge.calibration.point_pair_features import match_point_pair_features
from simbridge.rendering.camera_placement import resize_camera
from simbridge.reports.viewpoints import list_viewpoints
from simbridge.scene import Scene

DEPTH_SIDE_PX = 432
MAX_VIEWS = 12
MAX_DEPTH_M = 5.0

# These lengths are fractions of the robot's size.
VOTING_VOXEL_SIZE = 1 / 30
COARSE_MATCH_RADII = (0.08, 0.06, 0.04, 0.04, 0.03, 0.02, 0.02, 0.015)
MIN_POSE_SEPARATION = 0.04
MIN_DEPTH_CHANGE = 0.06
MAX_ROBOT_DEPTH = 4.0

MAX_VOTING_POSTURES = 5
MAX_COARSE_POSES = 60
MAX_FINE_POSES = 4
ROUGH_SCORE_POINTS = 200
COARSE_POINTS = 1200
AMBIGUOUS_SCORE_RATIO = 0.95  # A second pose with this fraction of the best score makes the fit ambiguous.


@dataclass(frozen=True)
class RobotViews:
    """The images in which the robot is sought: from a scan, from a fixed camera, or rendered from a scene."""

    world: str  # The name of the frame in which the base pose is expressed: "camera", "scan" or "scene".
    views: list[DepthImage]
    postures: list[Posture]  # One for each view.
    photos: dict[int, EdgeImage]  # By view index, for the views that have color.
    frames: list[int]  # Each view's index in the scan.
    scan: Scan | None

    def group_by_posture(self, tree: Urdf) -> list[PostureViews]:
        distinct = [p for row, p in enumerate(self.postures) if p not in self.postures[:row]]
        groups = []
        for robot, posture in zip(icp.pose_robot_meshes(tree, distinct), distinct, strict=True):
            rows = [row for row, other in enumerate(self.postures) if other == posture]
            photos = [self.photos[row] for row in rows if row in self.photos]
            groups.append(PostureViews(robot, [self.views[row] for row in rows], photos))
        return groups


def read_robot_views(scan: Scan, postures: PostureTable) -> RobotViews:
    """Sample a scan's views. Without poses, track the camera, or assume it is fixed if the arm moves."""
    fixed = scan.poses is None and (len(postures) > 1 or len(scan) == 1)
    if not fixed:
        scan = ensure_poses(scan, measure_depth_stats(scan).median)
    numbers = [round(frame.timestamp * DEFAULT_FRAME_RATE_HZ) for frame in scan.stored]
    assigned = assign_postures_to_frames(postures, numbers)
    known = [(index, posture) for index, posture in enumerate(assigned) if posture is not None]
    frames, chosen = zip(*(known[row] for row in sample_indices(len(known), MAX_VIEWS)), strict=True)
    views, photos = [], {}
    for row, frame in enumerate(scan[index] for index in frames):
        thumbnail = make_frame_thumbnail(frame, DEPTH_SIDE_PX)
        pose = np.eye(4) if frame.world_from_camera is None else frame.world_from_camera
        depth = thumbnail.depth * (thumbnail.depth < MAX_DEPTH_M)
        views.append(DepthImage(depth, thumbnail.intrinsics, pose))
        if frame.color is not None:
            image = CameraImage(scan.path, frame.color, frame.color_intrinsics).downscale()
            photos[row] = EdgeImage(image.color, image.intrinsics, pose)
    return RobotViews("camera" if fixed else "scan", views, list(chosen), photos, list(frames), scan)


def render_robot_views(scene: Scene, posture: Posture) -> RobotViews:
    views = []
    for camera in (resize_camera(camera, DEPTH_SIDE_PX) for camera in list_viewpoints(scene.manifest)):
        intrinsics, pose = np.array(camera.intrinsics), np.array(camera.mount_from_camera)
        depth = scene.without_fill().render(intrinsics, pose, camera.width, camera.height).depth
        views.append(DepthImage(depth, intrinsics, pose))
    return RobotViews("scene", views, [posture] * len(views), {}, [], None)


def localize_robot(groups: Sequence[PostureViews]) -> RobotFit:
    """Return the base pose that fits the views. Raise `InputError` unless exactly one pose fits well."""
    size, probe = groups[0].robot.size, groups[0].robot.cloud.points[:200]

    def keep_distinct(poses: Iterable[np.ndarray], max_count: int) -> list[np.ndarray]:
        kept: list[np.ndarray] = []
        for pose in poses:
            gaps = (np.linalg.norm(transform_points(pose - other, probe), axis=1).mean() for other in kept)
            if len(kept) < max_count and min(gaps, default=np.inf) > MIN_POSE_SEPARATION * size:
                kept.append(pose)
        return kept

    voters = groups[:: -(-len(groups) // MAX_VOTING_POSTURES)]
    proposals = [pose for group in voters for pose in _propose_poses(group, groups)]
    proposals.sort(key=lambda pose: -_score_roughly(pose, groups))
    coarse = [
        score_pose(refine_with_icp(pose, groups, COARSE_MATCH_RADII, COARSE_POINTS), groups, COARSE_POINTS)
        for pose in track(keep_distinct(proposals, MAX_COARSE_POSES), "Looking for the robot")
    ]
    coarse.sort(key=lambda fit: -fit.score)
    fits = [
        score_pose(refine_with_icp(pose, groups, icp.FINE_MATCH_RADII, icp.FINE_POINTS, cull=True), groups)
        for pose in keep_distinct((fit.world_from_base for fit in coarse), MAX_FINE_POSES)
    ]
    fits.sort(key=lambda fit: -fit.score)
    advice = "Check the URDF and the joint angles, and that most of the arm is in view."
    if not fits:
        raise InputError(f"The depth shows nothing like the robot. {advice}")
    best = fits[0]
    if not best.is_acceptable:
        raise InputError(
            f"The robot fits nowhere: at best the depth shows {best.shown:.0%} of it, and contradicts "
            f"{best.contradicted:.0%}. {advice}"
        )
    rivals = [fit.world_from_base for fit in fits[1:] if fit.score > AMBIGUOUS_SCORE_RATIO * best.score]
    if len(keep_distinct([best.world_from_base, *rivals], 2)) > 1:
        raise InputError("Two base poses fit about equally well. Bend its arm, or add other postures.")
    return score_pose(icp.refine_with_edges(best, groups), groups)


def _propose_poses(group: PostureViews, groups: Sequence[PostureViews]) -> list[np.ndarray]:
    """Propose base poses by PPF voting. With a fixed camera, only points that move between postures vote."""
    size, view = group.robot.size, group.views[0]
    others = [other.views[0] for other in groups if other is not group]
    depths = [x.depth for x in others if np.array_equal(x.world_from_camera, view.world_from_camera)]
    farther = view.depth + MIN_DEPTH_CHANGE * size
    vacated = np.any([(depth == 0) | (depth > farther) for depth in depths], axis=0)
    in_range = (view.depth > 0) & (view.depth < MAX_ROBOT_DEPTH * size)
    moved = ndimage.binary_opening(vacated & in_range, iterations=2)
    cloud = backproject_views([view], [moved]) if moved.mean() > 1e-3 else group.cloud
    spacing = VOTING_VOXEL_SIZE * size
    model = group.robot.cloud.voxel_downsample(spacing)
    return match_point_pair_features(model, cloud.voxel_downsample(spacing), spacing)


def _score_roughly(pose: np.ndarray, groups: Sequence[PostureViews]) -> float:
    """Score an unrefined pose quickly, with a wide depth tolerance."""
    total = 0.0
    for group in groups[:MAX_VOTING_POSTURES]:
        points, normals = group.robot.cloud.select(slice(ROUGH_SCORE_POINTS)).transform(pose)
        for view in group.views[:: len(group.views) // 3 + 1]:
            front = np.einsum("ij,ij->i", view.world_from_camera[:3, 3] - points, normals) > 0
            gaps = measure_depth_gaps(points[front], view)[0] / (COARSE_MATCH_RADII[1] * group.robot.size)
            total += np.sum(np.abs(gaps) < 1) - np.sum(gaps > 1) / 2
    return float(total)
