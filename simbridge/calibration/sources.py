"""The depth in which a robot is looked for: a scan, a fixed camera's views, or a scene."""

from dataclasses import dataclass

import numpy as np

from reconstruct.scans.listing import FRAMES_PER_SECOND
from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import glance_at
from reconstruct.scans.validation import depth_figures, sampled
from reconstruct.scene.urdf import Tree
from reconstruct.tracking.tracker import with_poses
from simbridge.calibration.edge_alignment import Photo
from simbridge.calibration.frames import Shot
from simbridge.calibration.icp import Sighting, figures_of
from simbridge.calibration.joints import Posture, for_frames
from simbridge.calibration.point_clouds import Depth
from simbridge.rendering.camera_rig import resized
from simbridge.reports.viewpoints import viewpoints
from simbridge.scene import Scene

SIDE = 432
MOST_VIEWS = 12
FARTHEST_M = 5.0


@dataclass(frozen=True)
class Source:
    world: str  # What the frame that the base is found in is called: "camera", "scan" or "scene".
    views: list[Depth]
    postures: list[Posture]  # One for each view.
    photos: dict[int, Photo]  # Of the views that have one.
    frames: list[int]  # Each view's index in the scan.
    scan: Scan | None

    def group_by_posture(self, tree: Tree) -> list[Sighting]:
        distinct = [
            posture for row, posture in enumerate(self.postures) if posture not in self.postures[:row]
        ]
        sightings = []
        for figure, posture in zip(figures_of(tree, distinct), distinct, strict=True):
            rows = [row for row, own in enumerate(self.postures) if own == posture]
            photos = [self.photos[row] for row in rows if row in self.photos]
            sightings.append(Sighting(figure, [self.views[row] for row in rows], photos))
        return sightings


def from_scan(scan: Scan, postures: dict[int | None, Posture]) -> Source:
    """Frames without poses are from a fixed camera if the arm moves between them, and are else tracked."""
    fixed = scan.poses is None and (len(postures) > 1 or len(scan) == 1)
    if not fixed:
        scan = with_poses(scan, depth_figures(scan).median)
    each = for_frames(postures, [round(frame.timestamp * FRAMES_PER_SECOND) for frame in scan.stored])
    known = [(index, posture) for index, posture in enumerate(each) if posture is not None]
    frames, chosen = zip(*(known[row] for row in sampled(len(known), MOST_VIEWS)), strict=True)
    views, photos = [], {}
    for row, frame in enumerate(map(scan.__getitem__, frames)):
        glance, pose = glance_at(frame, SIDE), frame.world_from_camera
        views.append(
            Depth(
                glance.depth * (glance.depth < FARTHEST_M),
                glance.intrinsics,
                np.eye(4) if pose is None else pose,
            )
        )
        if frame.color is not None:
            shot = Shot(scan.path, frame.color, frame.color_intrinsics).downscale()
            photos[row] = Photo(shot.color, shot.intrinsics, views[-1].world_from_camera)
    return Source("camera" if fixed else "scan", views, list(chosen), photos, list(frames), scan)


def from_scene(scene: Scene, posture: Posture) -> Source:
    views = []
    for camera in (resized(camera, SIDE) for camera in viewpoints(scene.manifest)):
        intrinsics, pose = np.array(camera.intrinsics), np.array(camera.mount_from_camera)
        views.append(
            Depth(scene.render(intrinsics, pose, camera.width, camera.height).depth, intrinsics, pose)
        )
    return Source("scene", views, [posture] * len(views), {}, [], None)
