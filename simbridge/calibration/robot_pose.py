"""Find a robot's base in depth images, from its model and joint angles alone."""

from collections.abc import Sequence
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
from simbridge.calibration.camera_pose import CameraImage
from simbridge.calibration.icp import (
    FINE_MATCH_RADII,
    FINE_POINTS,
    EdgeImage,
    PostureViews,
    RobotFit,
    pose_robot_meshes,
    refine_with_edges,
    refine_with_icp,
    score_pose,
)
from simbridge.calibration.joint_angles import Posture, assign_postures_to_frames
from simbridge.calibration.point_clouds import DepthImage, backproject_views
from simbridge.calibration.point_pair_features import match_point_pair_features
from simbridge.rendering.camera_placement import resize_camera
from simbridge.reports.viewpoints import list_viewpoints
from simbridge.scene import Scene

# In units of the robot's size.
VOTING_VOXEL_SIZE = 1 / 30
COARSE_MATCH_RADII = (0.08, 0.06, 0.04, 0.04, 0.03, 0.02, 0.02, 0.015)
MIN_POSE_SEPARATION = 0.04
MIN_DEPTH_CHANGE, MAX_ROBOT_DEPTH = 0.06, 4.0

MAX_VOTING_POSTURES, MAX_COARSE_POSES, MAX_FINE_POSES = 5, 60, 4
ROUGH_SCORE_POINTS, COARSE_POINTS = 200, 1200
AMBIGUOUS_SCORE_RATIO = 0.95  # Of the best score.


def localize_robot(sightings: Sequence[PostureViews]) -> RobotFit:
    """Raises `InputError` unless one pose fits well."""
    size, probe = sightings[0].figure.size, sightings[0].figure.cloud.points[:200]

    def distinct(poses: Sequence[np.ndarray], most: int) -> list[np.ndarray]:
        kept: list[np.ndarray] = []
        for pose in poses:
            gaps = (np.linalg.norm(transform_points(pose - other, probe), axis=1).mean() for other in kept)
            if len(kept) < most and min(gaps, default=np.inf) > MIN_POSE_SEPARATION * size:
                kept.append(pose)
        return kept

    voted = [
        pose
        for each in sightings[:: -(-len(sightings) // MAX_VOTING_POSTURES)]
        for pose in _propose_poses(each, sightings)
    ]
    starts = distinct(sorted(voted, key=lambda pose: -_score_roughly(pose, sightings)), MAX_COARSE_POSES)
    rough = [
        score_pose(
            refine_with_icp(pose, sightings, COARSE_MATCH_RADII, COARSE_POINTS), sightings, COARSE_POINTS
        )
        for pose in track(starts, "Looking for the robot")
    ]
    finalists = distinct(
        [fit.world_from_base for fit in sorted(rough, key=lambda fit: -fit.score)], MAX_FINE_POSES
    )
    fits = [
        score_pose(refine_with_icp(pose, sightings, FINE_MATCH_RADII, FINE_POINTS, True), sightings)
        for pose in finalists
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
    if (
        len(
            distinct(
                [
                    fit.world_from_base
                    for fit in fits
                    if fit.score > AMBIGUOUS_SCORE_RATIO * best.score or fit is best
                ],
                2,
            )
        )
        > 1
    ):
        raise InputError(
            "The robot fits in two ways about equally well. Bend its arm, or add views of other postures."
        )
    return score_pose(refine_with_edges(best, sightings), sightings)


def _propose_poses(sighting: PostureViews, sightings: Sequence[PostureViews]) -> list[np.ndarray]:
    """From a fixed camera, only what is missing in another posture can be the arm."""
    size, (view, *_), cloud = sighting.figure.size, sighting.views, sighting.cloud
    others = [each.views[0] for each in sightings if each is not sighting]
    depths = [
        other.depth for other in others if np.array_equal(other.world_from_camera, view.world_from_camera)
    ]
    gone = np.any([(depth == 0) | (depth > view.depth + MIN_DEPTH_CHANGE * size) for depth in depths], axis=0)
    moved = ndimage.binary_opening(
        gone & (view.depth > 0) & (view.depth < MAX_ROBOT_DEPTH * size), iterations=2
    )
    if moved.mean() > 1e-3:
        cloud = backproject_views([view], [moved])
    spacing = VOTING_VOXEL_SIZE * size
    return match_point_pair_features(
        sighting.figure.cloud.voxel_downsample(spacing), cloud.voxel_downsample(spacing), spacing
    )


def _score_roughly(pose: np.ndarray, sightings: Sequence[PostureViews]) -> float:
    """A quick and lenient score, for guesses that are still rough."""
    total = 0.0
    for sighting in sightings[:MAX_VOTING_POSTURES]:
        points, normals = sighting.figure.cloud.select(slice(ROUGH_SCORE_POINTS)).transform(pose)
        for view in sighting.views[:: len(sighting.views) // 3 + 1]:
            front = np.einsum("ij,ij->i", view.world_from_camera[:3, 3] - points, normals) > 0
            gaps = measure_depth_gaps(points[front], view)[0] / (COARSE_MATCH_RADII[1] * sighting.figure.size)
            total += np.sum(np.abs(gaps) < 1) - np.sum(gaps > 1) / 2
    return float(total)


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
