"""Draw the moments of one episode under its conditions, from the light to the sensor.

All after the rasteriser is done in NumPy, a picture at a time, so a batch's size changes nothing.
"""

from collections.abc import Collection, Mapping, Sequence

import cv2
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.shadows import Lighting
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert
from reconstruct.scene.entities import BACKGROUND_INDEX, EntityTable
from reconstruct.scene.manifest import Camera, Support
from reconstruct.scene.supports import is_over_support
from simbridge.randomization.domain_params import DomainParams
from simbridge.randomization.parameters import DISTRACTOR_SHAPES
from simbridge.rendering import sensor_noise as flaws
from simbridge.rendering.images import View, apply_color_map
from simbridge.rendering.markers import Marker, paint_goals
from simbridge.rendering.robot_splats import paint_mesh
from simbridge.rendering.scene_splats import SplatBodies, add_stored_splats, load_scene_splats
from simbridge.rendering.snapshots import Snapshot

SPLATS_PER_DISTRACTOR = 700
DISTRACTOR_COLOR = (0.85, 0.3, 0.25)  # Each episode shifts it to other hues.


def make_randomizable_splats(
    scene: SplatBodies, links: Mapping[int, Gaussians], entities: EntityTable
) -> SplatBodies:
    """Return the splats of the scene and the robots' links, with each fixture and distractor as a body."""
    folder, manifest = entities.folder, entities.manifest
    if manifest.fixtures:  # `scene` has them merged into its background.
        scene = load_scene_splats(
            folder, manifest.model_copy(update={"fixtures": []}), scene.gaussians.device
        )
    splats = add_stored_splats(scene.add_entities(links), folder, entities.of_kind("fixture"))
    distractors = {}
    for index, corners in zip(entities.indices("distractor"), DISTRACTOR_SHAPES, strict=True):
        hull = trimesh.convex.convex_hull(corners)
        distractors[index] = paint_mesh(hull, DISTRACTOR_COLOR, SPLATS_PER_DISTRACTOR).to_splats(
            np.eye(4), manifest.light
        )
    return splats.add_entities(distractors)


GRAY_AXIS = np.ones(3) / np.sqrt(3)
SUPPORT_TOLERANCE_M = 0.012  # Scanned depth is rough, so what is this near a support's top counts as it.
NORMAL_SMOOTHING_FRACTION = 0.01  # Of normals, as a share of the picture's width.
MIN_AMBIENT_FRACTION = (
    0.3  # Of the light, which keeps a surface that faced away from the lamp from flaring up.
)

# For a scene that has no light of its own.
DEFAULT_LIGHTING = Lighting((0.0, 0.0, 1.0), 0.2, (0.25,) * 3, (0.0,) * 3)


def make_color_matrix(hue: float, brightness_ev: float) -> np.ndarray:
    """The 3x3 matrix on colours that turns them about the grey axis, and brightens them."""
    return Rotation.from_rotvec(hue * GRAY_AXIS).as_matrix() * 2 ** (brightness_ev / 2)


def is_on_support_top(points: np.ndarray, support: Support) -> np.ndarray:
    """Which of (..., 3) points in the scene frame lie on its top."""
    height_from_scene = invert(np.array(support.scene_from_support))[2]
    level = np.abs(points @ height_from_scene[:3] + height_from_scene[3]) < SUPPORT_TOLERANCE_M
    level[level] = is_over_support(support, points[level])
    return np.asarray(level)


def tilt_lamp(lighting: Lighting, conditions: DomainParams) -> Lighting:
    """Tilted towards the scene's x and y axes."""
    towards_x, towards_y = conditions.get_vector("light_{}_rad", "xy")
    to_lamp = Rotation.from_rotvec((-towards_y, towards_x, 0)).apply(np.array(lighting.to_lamp))
    return lighting._replace(to_lamp=to_lamp.tolist())


def compute_relighting_gains(points: np.ndarray, eye: np.ndarray, old: Lighting, new: Lighting) -> np.ndarray:
    """(H, W) factors on colour, for matte surfaces whose normals come from (H, W, 3) points."""
    across, down = (cv2.Sobel(points, -1, *order, ksize=3) for order in ((1, 0), (0, 1)))
    normals = np.cross(down, across)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True) + 1e-20
    normals *= np.sign(((eye - points) * normals).sum(axis=-1, keepdims=True))
    normals = cv2.GaussianBlur(normals, (0, 0), max(NORMAL_SMOOTHING_FRACTION * points.shape[1], 0.7))
    agreement = np.linalg.norm(normals, axis=-1) + 1e-9  # Low where depth is rough, and would give speckle.
    normals = normals / agreement[..., None]
    lamp = min(float(np.mean(old.lamp_share)), 1 - MIN_AMBIENT_FRACTION)
    strength = lamp / max(old.to_lamp[2], MIN_AMBIENT_FRACTION)
    before, after = (1 - lamp + strength * (normals @ np.array(each.to_lamp)).clip(0) for each in (old, new))
    return (after / before) ** (agreement**4 / 2)


EMPTY_PIXEL_DEPTH_M = 10.0  # Where nothing was drawn, for the motion of the picture there.


class RandomizedRenderer:
    """Renders views with visual domain randomization. `splats` has every entity but the supports."""

    def __init__(self, splats: SplatBodies, entities: EntityTable, marker: Marker | None) -> None:
        self._splats = splats
        self._entities = entities
        self._marker = marker

    def render(
        self, camera: Camera, snapshots: Sequence[Snapshot], kinds: Collection[str], fixed: bool
    ) -> View[np.ndarray]:
        """Of "rgb" and "depth", only the `kinds` that are wanted get their flaws."""
        conditions, intrinsics = snapshots[0].conditions, np.array(camera.intrinsics)
        seen = [snapshot.rewind(conditions.get("latency_s", camera.name)) for snapshot in snapshots]
        cameras = np.array([moment.scene_from_camera(camera) for moment in seen])
        lighting = tilt_lamp(self._splats.lighting or DEFAULT_LIGHTING, conditions)
        scales = np.ones(len(self._entities))
        for entity in self._entities.of_kind("object", "part", "fixture"):
            scales[entity.index] = conditions.get("scale", entity.root.name, 1.0)
        size, bodies = (camera.width, camera.height), np.array([moment.scene_from_body for moment in seen])
        views = self._splats.render(intrinsics, cameras, *size, bodies, fixed, scales, lighting).to_numpy()
        directions = make_pixel_rays(intrinsics, size[::-1])
        points = [
            directions * np.where(depth > 0, depth, EMPTY_PIXEL_DEPTH_M)[..., None] for depth in views.depth
        ]
        if "rgb" in kinds:
            paints = self._paints(conditions)
            for index, pose in enumerate(cameras.astype(np.float32)):
                in_scene = points[index] @ pose[:3, :3].T + pose[:3, 3]
                rgb = self._repainted(views[index], in_scene, paints)
                if conditions.changes("light_x_rad", "light_y_rad"):
                    gain = compute_relighting_gains(
                        in_scene, pose[:3, 3], self._splats.lighting or DEFAULT_LIGHTING, lighting
                    )
                    rgb *= np.where(views.depth[index] > 0, gain, 1)[..., None]
                views.rgb[index] = flaws.round_to_uint8(rgb)
        paint_goals(self._marker, views, intrinsics, cameras, [moment.goal for moment in seen])
        for index, snapshot in enumerate(snapshots):
            if "rgb" in kinds:
                views.rgb[index] = self._photographed(camera, views[index], points[index], snapshot)
            if "depth" in kinds:
                views.depth[index] = flaws.add_depth_noise(
                    views.depth[index], conditions, camera.name, snapshot.step
                )
        return views

    def _paints(self, conditions: DomainParams) -> np.ndarray:
        """Return a 3x3 color matrix for each entity."""
        paints = np.tile(np.eye(3, dtype=np.float32), (len(self._entities), 1, 1))
        for entity in self._entities.of_kind("object", "part", "fixture", "support"):
            name = entity.root.name
            paints[entity.index] = make_color_matrix(
                conditions.get("hue_rad", name), conditions.get("brightness_ev", name)
            )
        distractors = self._entities.indices("distractor")
        looks = conditions.make_rng("colours").uniform((-np.pi, -1.5), (np.pi, 0.5), (len(distractors), 2))
        paints[distractors] = [make_color_matrix(*look) for look in looks]
        return paints

    def _repainted(self, view: View[np.ndarray], points: np.ndarray, paints: np.ndarray) -> np.ndarray:
        labels = view.ids.copy()
        supports = zip(self._entities.indices("support"), self._entities.manifest.supports, strict=True)
        for index, support in supports:
            labels[(view.ids == BACKGROUND_INDEX) & is_on_support_top(points, support)] = index
        return np.einsum("hwij,hwj->hwi", paints[labels], view.rgb.astype(np.float32))

    def _photographed(
        self, camera: Camera, view: View[np.ndarray], points: np.ndarray, now: Snapshot
    ) -> np.ndarray:
        conditions = now.conditions
        rgb = view.rgb if camera.color_map is None else apply_color_map(view.rgb, camera.color_map)
        rgb = flaws.apply_exposure(rgb, conditions, camera.name, now.time)
        if shutter := conditions.get("shutter_s", camera.name):
            latency = conditions.get("latency_s", camera.name)
            closed, opened = (
                invert(moment.scene_from_camera(camera)) @ moment.scene_from_body
                for moment in (now.rewind(latency), now.rewind(latency + shutter))
            )
            motions = (opened @ np.linalg.inv(closed))[:, :3].astype(np.float32)[view.ids]
            earlier = np.einsum("hwij,hwj->hwi", motions[..., :3], points) + motions[..., 3]
            slopes = points[..., :2] / points[..., 2:] - earlier[..., :2] / earlier[..., 2:].clip(min=1e-3)
            rgb = flaws.apply_motion_blur(rgb, slopes * np.diag(camera.intrinsics)[:2])
        return flaws.add_pixel_noise(rgb, conditions, camera.name, now.step)
