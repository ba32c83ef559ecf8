"""Render the policy's cameras at the key moments of an episode, and measure how much of them is inferred."""

from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.scene.entities import BACKGROUND_INDEX, EntityTable
from reconstruct.scene.manifest import Camera, InferredShare, Manifest
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.images import View
from simbridge.rendering.visual_randomization import is_on_support_top
from simbridge.scene import Scene
from simbridge.sim.world import World
from simbridge.tasks.key_moments import pose_key_moments

MAX_IMAGE_SIDE_PX = 640
SHARE_DECIMALS = 3


@dataclass(frozen=True)
class CameraViews:
    """One camera's images at each key moment, in the order of `summary.shares`."""

    camera: Camera
    rgb: np.ndarray  # (moments, H, W, 3) uint8
    inferred: np.ndarray  # (moments, H, W): the share of each pixel that is inferred.
    summary: InferredShare


@dataclass(frozen=True)
class PolicyViews:
    cameras: list[CameraViews] = field(default_factory=list)
    target: str | None = None  # The object that the robot lifts or approaches.

    def record_in(self, manifest: Manifest) -> Manifest:
        """Return the manifest with these views' inferred shares, which the grade then reads."""
        quality = manifest.quality.model_copy(update={"inferred": [views.summary for views in self.cameras]})
        return manifest.model_copy(update={"quality": quality})


def render_policy_views(scene: Scene, target: int | None = None) -> PolicyViews:
    """Render each camera during a lift of the object with index `target`, or else of a suitable one.

    A scene without a robot has no such views.
    """
    manifest = scene.manifest
    if manifest.robot is None or not manifest.cameras:
        return PolicyViews()
    with closing(World(scene.folder, manifest)) as world:
        moments = pose_key_moments(world, target)
        rig, entities = CameraRig(scene.splats, world, marker=None), world.entities
    snapshots, cameras = list(moments.snapshots.values()), []
    for stored in manifest.cameras:
        is_large = max(stored.width, stored.height) > MAX_IMAGE_SIDE_PX
        camera = resize_camera(stored, MAX_IMAGE_SIDE_PX if is_large else None)
        views, inferred = rig.render(camera, snapshots).to_numpy(), rig.render_inferred(camera, snapshots)
        means = (round(float(image.mean()), SHARE_DECIMALS) for image in inferred)
        poses = [snapshot.scene_from_camera(camera) for snapshot in snapshots]
        summary = {
            "camera": camera.name,
            "shares": dict(zip(moments.snapshots, means, strict=True)),
            **_find_main_cause(camera, poses, views, inferred, entities),
        }
        cameras.append(CameraViews(stored, views.rgb, inferred, InferredShare.model_validate(summary)))
    return PolicyViews(cameras, moments.target)


def _find_main_cause(
    camera: Camera,
    poses: list[np.ndarray],
    views: View[np.ndarray],
    inferred: np.ndarray,
    entities: EntityTable,
) -> dict[str, str]:
    """Return the fields of `InferredShare` that say what most of the inferred pixels show."""
    local = make_pixel_rays(np.array(camera.intrinsics), views.depth.shape[1:]) * views.depth[..., None]
    points = np.array([transform_points(pose, each) for pose, each in zip(poses, local, strict=True)])
    on_support = np.any([is_on_support_top(points, each) for each in entities.manifest.supports], axis=0)
    is_background, ids = views.ids == BACKGROUND_INDEX, entities.instance_ids()[views.ids]
    causes = [
        ({"mostly": "surroundings"}, is_background & ~on_support),
        ({"mostly": "support"}, is_background & on_support),
    ]
    for entity in entities.of_kind("object"):
        causes.append(({"mostly": "object", "object": entity.name}, ids == entity.index))
    return max(causes, key=lambda cause: float(inferred[cause[1]].sum()))[0]
