"""Write a scene's `report.html`: renders of the scene and of each object, its physics and its grade."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from matplotlib import colormaps
from PIL import Image
from scipy.spatial import ConvexHull

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import transform_points
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Camera, SceneObject, Support
from reconstruct.scene.reader import read_convex_pieces
from reconstruct.scene.splat_operations import make_disc_splats, transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.supports import make_top_polygon
from simbridge.evaluation.grading import grade_scene
from simbridge.evaluation.policy_views import CameraViews, PolicyViews, render_policy_views
from simbridge.pages.html import write_page
from simbridge.pages.images import EmbeddedDepth, EmbeddedImage
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rendering.images import View
from simbridge.rendering.scene_splats import SplatBodies
from simbridge.reports import viewpoints
from simbridge.reports.outlines import Outline, get_object_color, outline_objects
from simbridge.scene import Scene

CLOSEUP_SIZE_PX = 192
CLOSEUP_BACKGROUND = (0.91, 0.92, 0.93)
CLOSEUP_ELEVATION_RAD = np.radians(40)  # This shows both the sides and the inside of a vessel.

PIECE_COLORS = colormaps["tab10"]
PIECE_SPLAT_COUNT = 60_000

PREVIEW_SIZE_PX = 160  # The longer side.

HATCH_COLOR = (255, 0, 200)
HATCH_LINES_PER_SIDE = 32
HATCH_OPACITIES = (0.6, 0.1)  # On the lines and between them.

DEPTH_STEP_PX = 8
MAX_OVERVIEWS = 3
MIN_PREVIEW_AREA_PX = 4

REPORT_NAME = "report.html"


@dataclass(frozen=True)
class ObjectCloseup:
    """Renders of one object alone: its splats, and its convex collision pieces."""

    entry: SceneObject
    color: str  # The color of the object's outline in the overviews.
    splats: EmbeddedImage
    collision: EmbeddedImage
    piece_count: int


@dataclass(frozen=True)
class Overview:
    """A render of the scene with its objects outlined, and the depth image of the same view."""

    color: EmbeddedImage
    outlines: list[Outline]
    depth: EmbeddedDepth


@dataclass(frozen=True)
class NumberedPicture:
    """A render that a user can click in, with the camera and depth that turn a pixel into a 3D point."""

    picture: EmbeddedImage
    geometry: dict[str, object]


@dataclass(frozen=True)
class PolicyPicture:
    moment: str
    inferred_share: float
    plain: EmbeddedImage
    marked: EmbeddedImage


def write_scene_report(scene: Scene, views: PolicyViews | None = None) -> Path:
    """Write the report into the scene's folder, and return its path. `views` are rendered if not given."""
    views = views or render_policy_views(scene)
    path = scene.folder / REPORT_NAME
    write_page(
        path,
        "scene.html",
        manifest=scene.manifest,
        grade=grade_scene(scene.folder, views.record_in(scene.manifest)),
        comparisons=render_held_out_pairs(scene),
        gallery=render_numbered_pictures(scene),
        overviews=render_overviews(scene),
        closeups=render_closeups(scene),
        policy_views=[(each.camera, embed_policy_views(each)) for each in views.cameras],
        target=views.target,
        support_paths=[_trace_outline(support) for support in scene.manifest.supports],
    )
    return path


def render_held_out_pairs(scene: Scene) -> list[tuple[EmbeddedImage, EmbeddedImage]]:
    """Return each stored held-out photo with the render from its camera, both rotated upright."""
    pairs = []
    turns = viewpoints.count_upright_turns(scene.manifest.held_out_cameras)
    for camera in (camera for camera in scene.manifest.held_out_cameras if camera.photo):
        try:
            with Image.open(scene.folder / str(camera.photo)) as image:
                photo = np.array(image.convert("RGB"))
        except OSError as error:
            raise InputError(
                f"{scene.folder / str(camera.photo)} is damaged. Copy or build the scene again."
            ) from error
        render = scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height).rgb
        photo, render = np.rot90(photo, turns), np.rot90(render, turns)
        pairs.append((EmbeddedImage.from_rgb(photo), EmbeddedImage.from_rgb(render)))
    return pairs


def render_numbered_pictures(scene: Scene) -> list[NumberedPicture]:
    """Render the report's clickable pictures, which an `[[extract]]` correction refers to by number."""
    pictures = []
    for camera in viewpoints.list_numbered_cameras(scene.manifest):
        view = _render_view(scene, camera, viewpoints.PICTURE_SIZE_PX)
        millimeters = np.rint(1000 * view.depth[::DEPTH_STEP_PX, ::DEPTH_STEP_PX]).astype(int)
        geometry: dict[str, object] = {
            "intrinsics": camera.intrinsics,
            "pose": camera.mount_from_camera,
            "step": DEPTH_STEP_PX,
            "millimeters": millimeters.tolist(),
        }
        pictures.append(NumberedPicture(EmbeddedImage.from_rgb(view.rgb), geometry))
    return pictures


def render_overviews(scene: Scene) -> list[Overview]:
    """Render the view that shows the objects best, and further views for objects that are hidden in it."""
    names = {entity.index: entity.name for entity in scene.entities.of_kind("object")}
    overviews = []
    for camera in _choose_overview_cameras(scene):
        view = _render_view(scene, camera, viewpoints.PICTURE_SIZE_PX)
        color, depth = EmbeddedImage.from_rgb(view.rgb), EmbeddedDepth.from_depth(view.depth)
        overviews.append(Overview(color, outline_objects(view.ids, names), depth))
    return overviews


def embed_policy_views(views: CameraViews) -> list[PolicyPicture]:
    """Return a camera's picture at each moment, plain and with its inferred pixels hatched."""
    rows, columns = np.indices(views.inferred.shape[1:])
    period = max(views.inferred.shape[1:]) / HATCH_LINES_PER_SIDE
    hatch = np.where((rows + columns) % period < period / 3, *HATCH_OPACITIES)
    pictures = []
    for (moment, share), rgb, inferred in zip(
        views.summary.shares.items(), views.rgb, views.inferred, strict=True
    ):
        opacity = (hatch * inferred)[..., None]
        marked = np.rint(rgb + opacity * (np.array(HATCH_COLOR) - rgb)).astype(np.uint8)
        pictures.append(
            PolicyPicture(moment, share, EmbeddedImage.from_rgb(rgb), EmbeddedImage.from_rgb(marked))
        )
    return pictures


def render_closeups(scene: Scene) -> list[ObjectCloseup]:
    cameras = viewpoints.list_viewpoints(scene.manifest)
    eyes = np.array([camera.mount_from_camera for camera in cameras])[:, :3, 3]
    closeups = []
    for index, entry in enumerate(scene.manifest.objects + scene.manifest.fixtures):
        camera = _make_closeup_camera(entry, eyes)
        pieces = read_convex_pieces(scene.folder / entry.collision)
        # The light comes from above, behind and left of the camera. It is expressed in the object's frame.
        light = np.array(entry.scene_from_object)[:3, :3].T @ np.array(camera.mount_from_camera)[:3, :3]
        shapes = _read_object_splats(scene, entry), _make_piece_splats(pieces, light @ (-0.36, -0.6, -0.71))
        splats, collision = (_render_object(scene, entry, shape, camera) for shape in shapes)
        closeups.append(ObjectCloseup(entry, get_object_color(index), splats, collision, len(pieces)))
    return closeups


def _trace_outline(support: Support) -> str:
    """Return the top of a support as an SVG path in meters. SVG's y axis points down."""
    rings = map(shapely.get_coordinates, shapely.get_rings(make_top_polygon(support)))
    return " ".join("M" + " ".join(f"{x:.4f},{-y:.4f}" for x, y in ring) + "Z" for ring in rings)


def _choose_overview_cameras(scene: Scene) -> list[Camera]:
    cameras = viewpoints.list_viewpoints(scene.manifest)
    if not scene.manifest.objects:
        return [cameras[len(cameras) // 2]]
    previews = (_render_view(scene, camera, PREVIEW_SIZE_PX) for camera in cameras)
    areas = np.array([_measure_visible_areas(preview.ids, scene.entities) for preview in previews])
    # With the logarithm, one more object in view outweighs a closer look at the others.
    scores = np.where(areas >= MIN_PREVIEW_AREA_PX, np.log1p(areas), 0)
    chosen: list[Camera] = []
    while not chosen or (scores.any() and len(chosen) < MAX_OVERVIEWS):
        best = int(scores.sum(axis=1).argmax())
        chosen.append(cameras[best])
        scores[:, scores[best] > 0] = 0
    return chosen


def _measure_visible_areas(ids: np.ndarray, entities: EntityTable) -> np.ndarray:
    """Return each object's area in pixels, divided by 4 if the object touches the image border."""
    areas = np.bincount(ids.ravel(), minlength=len(entities)).astype(float)
    areas[np.unique(np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]]))] /= 4
    return areas[entities.indices("object")]


def _render_view(scene: Scene, camera: Camera, longer_side: int) -> View[np.ndarray]:
    camera = resize_camera(camera, longer_side)
    return scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height)


def _read_object_splats(scene: Scene, entry: SceneObject) -> Gaussians:
    splats = [read_ply(scene.folder / entry.splats)]
    for part in entry.parts:
        splats.append(transform_splats(read_ply(scene.folder / part.splats), np.array(part.object_from_part)))
    return concatenate(splats)


def _make_closeup_camera(entry: SceneObject, eyes: np.ndarray) -> Camera:
    """Return a camera that frames the object from a direction in which the scan saw it."""
    center = transform_points(np.array(entry.scene_from_object), np.array([0, 0, entry.size[2] / 2]))
    directions = eyes - center
    elevations = np.arctan2(directions[:, 2], np.linalg.norm(directions[:, :2], axis=1))
    direction = directions[np.argmin(np.abs(elevations - CLOSEUP_ELEVATION_RAD))]
    radius = float(np.linalg.norm(entry.size)) / 2
    return viewpoints.frame_sphere(center, radius, direction, CLOSEUP_SIZE_PX, CLOSEUP_SIZE_PX)


def _make_piece_splats(pieces: list[np.ndarray], light: np.ndarray) -> Gaussians:
    """Cover the convex pieces with shaded discs, in a different color for each piece."""
    hulls = [ConvexHull(piece, qhull_options="QJ") for piece in pieces]  # QJ allows for flat pieces.
    triangles = np.vstack([hull.points[hull.simplices] for hull in hulls])
    normals = np.vstack([hull.equations[:, :3] for hull in hulls])
    owners = np.repeat(np.arange(len(hulls)), [len(hull.simplices) for hull in hulls])
    colors = PIECE_COLORS(owners % PIECE_COLORS.N)[:, :3] * 0.7 + 0.3
    colors *= 0.65 + 0.35 * (normals @ light)[:, None]
    sides = triangles[:, 1:] - triangles[:, :1]
    areas = np.linalg.norm(np.cross(sides[:, 0], sides[:, 1]), axis=1) / 2
    rng = np.random.default_rng(0)
    faces = rng.choice(len(areas), PIECE_SPLAT_COUNT, p=areas / areas.sum())
    points = np.einsum("nc,ncd->nd", rng.dirichlet(np.ones(3), PIECE_SPLAT_COUNT), triangles[faces])
    spacing = float(np.sqrt(areas.sum() / PIECE_SPLAT_COUNT))
    return make_disc_splats(points, normals[faces], colors[faces], spacing)


def _render_object(scene: Scene, entry: SceneObject, splats: Gaussians, camera: Camera) -> EmbeddedImage:
    bodies = SplatBodies.from_parts([splats], CLOSEUP_BACKGROUND, scene.device)
    intrinsics, pose = np.array(camera.intrinsics), np.array(camera.mount_from_camera)
    view = bodies.render(intrinsics, pose, camera.width, camera.height, np.array([[entry.scene_from_object]]))
    return EmbeddedImage.from_rgb(view.to_numpy().rgb[0])
