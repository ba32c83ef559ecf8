"""Visual domain randomization: colors, lighting, distractors, and the camera models of `sensor_noise`.

Everything after the rasterizer runs in NumPy on one image at a time, so results do not depend on batch size.
Colors are stored as roughly the square root of light, so a gain on light is applied as its square root.
"""

from collections.abc import Collection, Mapping, Sequence

import cv2
import numpy as np
import shapely
from scipy.spatial.transform import Rotation

from cuda_kernels.shadows import Lighting
from reconstruct.assets.mesh_baking import make_convex_mesh
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.entities import BACKGROUND_INDEX, EntityTable
from reconstruct.scene.manifest import Camera, Support
from reconstruct.scene.shadow_casters import fit_shadow_casters
from reconstruct.scene.splat_operations import compute_splat_axes
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.supports import get_top_corners, is_over_support
from simbridge.randomization.domain_params import DomainParams
from simbridge.randomization.parameters import DISTRACTOR_SHAPES
from simbridge.rendering import sensor_noise
from simbridge.rendering.backdrops import BackdropRenderer
from simbridge.rendering.images import View, apply_color_map
from simbridge.rendering.markers import Marker, paint_goals
from simbridge.rendering.mesh_cache import OBJECT_GLOSS
from simbridge.rendering.scene_splats import BodyLook, SplatBodies, add_stored_splats, load_scene_splats
from simbridge.rendering.snapshots import Snapshot

GRAY_AXIS = np.ones(3) / np.sqrt(3)
SUPPORT_TOLERANCE_M = 0.012  # Scanned depth is noisy, so points this near a support's top belong to it.
MAX_FILL_DEPTH_M = 0.05  # The splats that continue a support lie a little below it.
FILL_OVERLAP_M = 0.02  # They reach this far beyond their centers.
NORMAL_SMOOTHING_FRACTION = 0.01  # Normals are blurred over this fraction of the image's width.
MIN_AMBIENT_FRACTION = 0.3  # Limits how much a surface that faced away from the lamp can brighten.
EMPTY_PIXEL_DEPTH_M = 10.0  # Motion blur treats pixels without depth as this far away.

# The lighting of a scene that has no light of its own.
DEFAULT_LIGHTING = Lighting((0.0, 0.0, 1.0), 0.2, (0.25,) * 3, (0.0,) * 3)

DISTRACTOR_COLOR = (0.85, 0.3, 0.25)  # Each episode shifts it to other hues.


class RandomizedRenderer:
    """A renderer with visual domain randomization. `splats` needs a body for each non-support entity."""

    def __init__(self, splats: SplatBodies, entities: EntityTable, marker: Marker | None) -> None:
        self._splats = splats
        self._entities = entities
        self._marker = marker
        self._continued_support = _outline_continued_support(entities)
        fixtures = {index: entities.poses()[index] for index in entities.indices("fixture")}
        self._backdrops = BackdropRenderer(splats, entities.folder, fixtures)
        self._is_shaded = splats.find_shaded_bodies()  # The kernels shade these, and the image the rest.

    def render(
        self, camera: Camera, snapshots: Sequence[Snapshot], kinds: Collection[str], fixed: bool
    ) -> View[np.ndarray]:
        """Render snapshots of one episode. Only the `kinds` of image ("rgb", "depth") are post-processed."""
        params, intrinsics = snapshots[0].conditions, np.array(camera.intrinsics)
        delayed = [snapshot.rewind(params.get("latency_s", camera.name)) for snapshot in snapshots]
        cameras = np.array([snapshot.scene_from_camera(camera) for snapshot in delayed])
        stored_lighting = self._splats.lighting or DEFAULT_LIGHTING
        lighting = tilt_lamp(stored_lighting, params)
        scales = np.ones(len(self._entities))
        for entity in self._entities.of_kind("object", "part", "fixture"):
            scales[entity.index] = params.get("scale", entity.root.name, 1.0)
        size = (camera.width, camera.height)
        bodies = np.array([snapshot.scene_from_body for snapshot in delayed])
        illumination = self._splats.illumination
        illumination = illumination._replace(to_lamp=_get_lamp_tilt(params).apply(illumination.to_lamp))
        lights = (lighting, illumination)
        views = self._splats.render(intrinsics, cameras, *size, bodies, fixed, scales, *lights).to_numpy()
        rays = make_pixel_rays(intrinsics, size[::-1])
        points = [rays * np.where(depth > 0, depth, EMPTY_PIXEL_DEPTH_M)[..., None] for depth in views.depth]
        if "rgb" in kinds:
            matrices = self._make_color_matrices(params)
            for index, pose in enumerate(cameras.astype(np.float32)):
                in_scene = transform_points(pose, points[index])
                rgb = self._recolor(views[index], in_scene, matrices)
                if params.changes("light_x_rad", "light_y_rad"):
                    gain = compute_relighting_gains(in_scene, pose[:3, 3], stored_lighting, lighting)
                    is_relit = (views.depth[index] > 0) & ~self._is_shaded[views.ids[index]]
                    rgb *= np.where(is_relit, gain, 1)[..., None]
                views.rgb[index] = sensor_noise.round_to_uint8(rgb)
            if camera.backdrop is not None:  # This also applies the color map.
                views = self._backdrops.composite(views, camera, cameras[0], bodies, fixed, scales, lighting)
        paint_goals(self._marker, views, intrinsics, cameras, [snapshot.goal for snapshot in delayed])
        for index, snapshot in enumerate(snapshots):
            view = views[index]
            if "rgb" in kinds:
                view.rgb[:] = self._apply_camera_model(camera, view, points[index], snapshot)
            if "depth" in kinds:
                view.depth[:] = sensor_noise.add_depth_noise(view.depth, params, camera.name, snapshot.step)
        return views

    def _make_color_matrices(self, params: DomainParams) -> np.ndarray:
        """Return a 3x3 color matrix for each entity."""
        matrices = np.tile(np.eye(3, dtype=np.float32), (len(self._entities), 1, 1))
        for entity in self._entities.of_kind("object", "part", "fixture", "support"):
            hue, brightness = params.get_vector("{}", ("hue_rad", "brightness_ev"), entity.root.name).tolist()
            matrices[entity.index] = make_color_matrix(hue, brightness)
        distractors = self._entities.indices("distractor")
        colors = params.make_rng("colours").uniform((-np.pi, -1.5), (np.pi, 0.5), (len(distractors), 2))
        matrices[distractors] = [make_color_matrix(*color) for color in colors]
        return matrices

    def _recolor(self, view: View[np.ndarray], points: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        labels = view.ids.copy()
        supports = zip(self._entities.indices("support"), self._entities.manifest.supports, strict=True)
        if self._continued_support is not None:
            heights = points[..., 2]
            is_level = (
                (view.ids == BACKGROUND_INDEX) & (heights > -MAX_FILL_DEPTH_M) & (heights < FILL_OVERLAP_M)
            )
            is_level[is_level] = shapely.contains_xy(self._continued_support, points[is_level][:, :2])
            labels[is_level] = self._entities.indices("support")[0]
        for index, support in supports:
            labels[(view.ids == BACKGROUND_INDEX) & is_on_support_top(points, support)] = index
        return np.einsum("hwij,hwj->hwi", matrices[labels], view.rgb.astype(np.float32))

    def _apply_camera_model(
        self, camera: Camera, view: View[np.ndarray], points: np.ndarray, current: Snapshot
    ) -> np.ndarray:
        """Apply color calibration, exposure, motion blur and noise, given each pixel's camera-frame point."""
        params = current.conditions
        color_map = camera.color_map if camera.backdrop is None else None
        rgb = view.rgb if color_map is None else apply_color_map(view.rgb, color_map)
        rgb = sensor_noise.apply_exposure(rgb, params, camera.name, current.time)
        if shutter := params.get("shutter_s", camera.name):
            latency = params.get("latency_s", camera.name)
            closed, opened = (
                invert(snapshot.scene_from_camera(camera)) @ snapshot.scene_from_body
                for snapshot in (current.rewind(latency), current.rewind(latency + shutter))
            )
            motions = (opened @ np.linalg.inv(closed))[:, :3].astype(np.float32)[view.ids]
            earlier = np.einsum("hwij,hwj->hwi", motions[..., :3], points) + motions[..., 3]
            slopes = points[..., :2] / points[..., 2:] - earlier[..., :2] / earlier[..., 2:].clip(min=1e-3)
            rgb = sensor_noise.apply_motion_blur(rgb, slopes * np.diag(camera.intrinsics)[:2])
        return sensor_noise.add_pixel_noise(rgb, params, camera.name, current.step)


def make_randomizable_splats(
    scene: SplatBodies, links: Mapping[int, BodyLook], entities: EntityTable
) -> SplatBodies:
    """Return the scene's and robots' splats, with a separate body for each fixture and distractor."""
    folder, manifest = entities.folder, entities.manifest
    if manifest.fixtures:  # `scene` has them merged into its background.
        without_fixtures = manifest.model_copy(update={"fixtures": []})
        scene = load_scene_splats(folder, without_fixtures, scene.gaussians.device)
    splats = add_stored_splats(scene.add_entities(links), entities, entities.of_kind("fixture"))
    distractors = map(_make_distractor_look, DISTRACTOR_SHAPES)
    return splats.add_entities(dict(zip(entities.indices("distractor"), distractors, strict=True)))


def _make_distractor_look(corners: np.ndarray) -> BodyLook:
    mesh = make_convex_mesh(corners, DISTRACTOR_COLOR, OBJECT_GLOSS)
    return BodyLook(meshes=[mesh], casters=fit_shadow_casters(corners, cuts=0))


def make_color_matrix(hue: float, brightness_ev: float) -> np.ndarray:
    """Return the 3x3 RGB matrix that rotates hue by `hue` radians and brightens by `brightness_ev` stops."""
    return Rotation.from_rotvec(hue * GRAY_AXIS).as_matrix() * 2 ** (brightness_ev / 2)


def is_on_support_top(points: np.ndarray, support: Support) -> np.ndarray:
    """Return a mask of the (..., 3) points in the scene frame that lie on the support's top."""
    height_from_scene = invert(np.array(support.scene_from_support))[2]
    level = np.abs(points @ height_from_scene[:3] + height_from_scene[3]) < SUPPORT_TOLERANCE_M
    level[level] = is_over_support(support, points[level])
    return np.asarray(level)


def _outline_continued_support(entities: EntityTable) -> shapely.Geometry | None:
    """Return the (x, y) polygon over which the fill continues the main support, if the scene has a fill."""
    if (path := entities.manifest.background.fill) is None:
        return None
    fill = read_ply(entities.folder / path)
    is_level = (compute_splat_axes(fill)[:, 2, 2] > 0.99) & (fill.means[:, 2].abs() < MAX_FILL_DEPTH_M)
    scanned = shapely.Polygon(get_top_corners(entities.manifest.supports[0])[:, :2]).buffer(-FILL_OVERLAP_M)
    polygon = (
        shapely.multipoints(fill.means[is_level, :2].numpy()).convex_hull.buffer(FILL_OVERLAP_M) - scanned
    )
    shapely.prepare(polygon)
    return polygon


def tilt_lamp(lighting: Lighting, params: DomainParams) -> Lighting:
    """Return the lighting with its lamp tilted by the episode's angles towards the scene's x and y axes."""
    return lighting._replace(to_lamp=_get_lamp_tilt(params).apply(np.array(lighting.to_lamp)).tolist())


def _get_lamp_tilt(params: DomainParams) -> Rotation:
    towards_x, towards_y = params.get_vector("light_{}_rad", "xy")
    return Rotation.from_rotvec((-towards_y, towards_x, 0))


def compute_relighting_gains(points: np.ndarray, eye: np.ndarray, old: Lighting, new: Lighting) -> np.ndarray:
    """Return (H, W) color gains for a change of lighting, by Lambertian shading of (H, W, 3) points."""
    across, down = (cv2.Sobel(points, -1, *order, ksize=3) for order in ((1, 0), (0, 1)))
    normals = np.cross(down, across)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True) + 1e-20
    normals *= np.sign(((eye - points) * normals).sum(axis=-1, keepdims=True))
    normals = cv2.GaussianBlur(normals, (0, 0), max(NORMAL_SMOOTHING_FRACTION * points.shape[1], 0.7))
    agreement = np.linalg.norm(normals, axis=-1) + 1e-9  # Low on noisy depth, which would speckle.
    normals = normals / agreement[..., None]
    lamp = min(float(np.mean(old.lamp_share)), 1 - MIN_AMBIENT_FRACTION)
    strength = lamp / max(old.to_lamp[2], MIN_AMBIENT_FRACTION)
    before, after = (1 - lamp + strength * (normals @ np.array(each.to_lamp)).clip(0) for each in (old, new))
    return (after / before) ** (agreement**4 / 2)
