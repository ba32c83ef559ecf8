"""`report.html`: what a scene looks like, what is in it, and how far to trust it."""

from contextlib import closing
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
from simbridge.pages.html import write_page
from simbridge.pages.images import EmbeddedDepth, EmbeddedImage
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.images import View
from simbridge.rendering.scene_splats import SplatBodies
from simbridge.rendering.snapshots import Snapshot
from simbridge.reports.outlines import Outline, get_object_color, outline_objects
from simbridge.reports.viewpoints import (
    PICTURE_SIZE_PX,
    count_upright_turns,
    frame_sphere,
    list_numbered_cameras,
    list_viewpoints,
)
from simbridge.scene import Scene
from simbridge.sim import clearance
from simbridge.sim.world import World

CLOSEUP_SIZE_PX = 192
CLOSEUP_BACKGROUND = (0.91, 0.92, 0.93)
CLOSEUP_ELEVATION_RAD = np.radians(40)  # Shows both the sides and the inside of a vessel.

PIECE_COLORS = colormaps["tab10"]
PIECE_SPLAT_COUNT = 60_000


@dataclass(frozen=True)
class ObjectCloseup:
    entry: SceneObject
    color: str  # Of its outline in the scene's pictures.
    splats: EmbeddedImage
    collision: EmbeddedImage
    piece_count: int


def render_closeups(scene: Scene) -> list[ObjectCloseup]:
    eyes = np.array([camera.mount_from_camera for camera in list_viewpoints(scene.manifest)])[:, :3, 3]
    made = []
    for index, entry in enumerate(scene.manifest.objects + scene.manifest.fixtures):
        camera = _make_closeup_camera(entry, eyes)
        pieces = read_convex_pieces(scene.folder / entry.collision)
        # From over the camera's left shoulder, in the object's frame.
        light = np.array(entry.scene_from_object)[:3, :3].T @ np.array(camera.mount_from_camera)[:3, :3]
        shapes = _read_object_splats(scene, entry), _make_piece_splats(pieces, light @ (-0.36, -0.6, -0.71))
        splats, collision = (_render_object(scene, entry, shape, camera) for shape in shapes)
        made.append(ObjectCloseup(entry, get_object_color(index), splats, collision, len(pieces)))
    return made


def _read_object_splats(scene: Scene, entry: SceneObject) -> Gaussians:
    parts = (
        transform_splats(read_ply(scene.folder / part.splats), np.array(part.object_from_part))
        for part in entry.parts
    )
    return concatenate([read_ply(scene.folder / entry.splats), *parts])


def _make_closeup_camera(entry: SceneObject, eyes: np.ndarray) -> Camera:
    """A close-up from a side that the scan saw."""
    center = transform_points(np.array(entry.scene_from_object), np.array([0, 0, entry.size[2] / 2]))
    directions = eyes - center
    elevations = np.arctan2(directions[:, 2], np.linalg.norm(directions[:, :2], axis=1))
    direction = directions[np.argmin(np.abs(elevations - CLOSEUP_ELEVATION_RAD))]
    return frame_sphere(
        center, float(np.linalg.norm(entry.size)) / 2, direction, CLOSEUP_SIZE_PX, CLOSEUP_SIZE_PX
    )


def _make_piece_splats(pieces: list[np.ndarray], light: np.ndarray) -> Gaussians:
    """Shaded discs all over the pieces, in a colour for each."""
    hulls = [ConvexHull(piece, qhull_options="QJ") for piece in pieces]  # Joggled, as a piece may be flat.
    triangles = np.vstack([hull.points[hull.simplices] for hull in hulls])
    normals = np.vstack([hull.linearize[:, :3] for hull in hulls])
    owners = np.repeat(np.arange(len(hulls)), [len(hull.simplices) for hull in hulls])
    colors = PIECE_COLORS(owners % PIECE_COLORS.N)[:, :3] * 0.7 + 0.3
    colors *= 0.65 + 0.35 * (normals @ light)[:, None]
    sides = triangles[:, 1:] - triangles[:, :1]
    areas = np.linalg.norm(np.cross(sides[:, 0], sides[:, 1]), axis=1) / 2
    random = np.random.default_rng(0)
    faces = random.choice(len(areas), PIECE_SPLAT_COUNT, p=areas / areas.sum())
    points = np.einsum("nc,ncd->nd", random.dirichlet(np.ones(3), PIECE_SPLAT_COUNT), triangles[faces])
    return make_disc_splats(
        points, normals[faces], colors[faces], float(np.sqrt(areas.sum() / PIECE_SPLAT_COUNT))
    )


def _render_object(scene: Scene, entry: SceneObject, splats: Gaussians, camera: Camera) -> EmbeddedImage:
    view = SplatBodies.from_parts([splats], CLOSEUP_BACKGROUND, scene.device).render(
        np.array(camera.intrinsics),
        np.array(camera.mount_from_camera),
        camera.width,
        camera.height,
        np.array([[entry.scene_from_object]]),
    )
    return EmbeddedImage.from_rgb(view.to_numpy().rgb[0])


# The longer side of each kind of image, in pixels.
ROBOT_VIEW_SIZE_PX = 480
PREVIEW_SIZE_PX = 160

DEPTH_STEP_PX = 8
MAX_OVERVIEWS = 3
MIN_PREVIEW_AREA_PX = 4


@dataclass(frozen=True)
class Overview:
    """One view, in colour with the objects outlined, and in depth."""

    color: EmbeddedImage
    outlines: list[Outline]
    depth: EmbeddedDepth


@dataclass(frozen=True)
class NumberedPicture:
    """A render in which a user can point, with what the page needs to tell the 3D point under a pixel."""

    picture: EmbeddedImage
    geometry: dict[str, object]


def render_numbered_pictures(scene: Scene) -> list[NumberedPicture]:
    """Render the pictures that `[[extract]]` refers to by number."""
    pictures = []
    for camera in list_numbered_cameras(scene.manifest):
        view = _render_view(scene, camera, PICTURE_SIZE_PX)
        geometry: dict[str, object] = {
            "intrinsics": camera.intrinsics,
            "pose": camera.mount_from_camera,
            "step": DEPTH_STEP_PX,
            "millimeters": np.rint(1000 * view.depth[::DEPTH_STEP_PX, ::DEPTH_STEP_PX]).astype(int).tolist(),
        }
        pictures.append(NumberedPicture(EmbeddedImage.from_rgb(view.rgb), geometry))
    return pictures


def render_held_out_pairs(scene: Scene) -> list[tuple[EmbeddedImage, EmbeddedImage]]:
    """Each stored held-out photo and the render from its camera, both turned upright."""
    pairs, turns = [], count_upright_turns(scene.manifest.held_out_cameras)
    for camera in (camera for camera in scene.manifest.held_out_cameras if camera.photo):
        try:
            with Image.open(scene.folder / str(camera.photo)) as image:
                photo = np.array(image.convert("RGB"))
        except OSError as error:
            raise InputError(
                f"{scene.folder / str(camera.photo)} is damaged. Copy or build the scene again."
            ) from error
        render = scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height).rgb
        pairs.append(
            (EmbeddedImage.from_rgb(np.rot90(photo, turns)), EmbeddedImage.from_rgb(np.rot90(render, turns)))
        )
    return pairs


def render_overviews(scene: Scene) -> list[Overview]:
    """The view that shows the objects best, then any that it takes to show those hidden in it."""
    names = {entity.index: entity.name for entity in scene.entities.of_kind("object")}
    views = [_render_view(scene, camera, PICTURE_SIZE_PX) for camera in _choose_overview_cameras(scene)]
    return [
        Overview(
            EmbeddedImage.from_rgb(view.rgb),
            outline_objects(view.ids, names),
            EmbeddedDepth.from_depth(view.depth),
        )
        for view in views
    ]


def render_robot_views(scene: Scene) -> list[tuple[Camera, EmbeddedImage]]:
    """What each of the policy's cameras sees while the robot waits for an episode, if there is a robot."""
    manifest = scene.manifest
    if manifest.robot is None:
        return []
    with closing(World(scene.folder, manifest)) as world:
        ready = clearance.find_ready_joints(world)
        arm = world.robot
        arm.teleport(arm.kinematics.rest if ready is None else ready, arm.model.gripper.max_opening)
        rig, snapshot = (
            CameraRig(scene.splats, world, marker=None),
            Snapshot.from_world(world, goal=np.zeros(3)),
        )
    return [
        (
            camera,
            EmbeddedImage.from_rgb(
                rig.render(resize_camera(camera, ROBOT_VIEW_SIZE_PX), [snapshot]).to_numpy().rgb[0]
            ),
        )
        for camera in manifest.cameras
    ]


def _choose_overview_cameras(scene: Scene) -> list[Camera]:
    cameras = list_viewpoints(scene.manifest)
    if not scene.manifest.objects:
        return [cameras[len(cameras) // 2]]
    areas = np.array(
        [
            _measure_visible_areas(_render_view(scene, camera, PREVIEW_SIZE_PX).ids, scene.entities)
            for camera in cameras
        ]
    )
    # By the logarithm, one more object in view outweighs a closer look at the others.
    merits = np.where(areas >= MIN_PREVIEW_AREA_PX, np.log1p(areas), 0)
    chosen: list[Camera] = []
    while not chosen or (merits.any() and len(chosen) < MAX_OVERVIEWS):
        best = int(merits.sum(axis=1).argmax())
        chosen.append(cameras[best])
        merits[:, merits[best] > 0] = 0
    return chosen


def _measure_visible_areas(ids: np.ndarray, entities: EntityTable) -> np.ndarray:
    """Each object's pixels. They count for a quarter where the edge of the image cuts the object."""
    areas = np.bincount(ids.ravel(), minlength=len(entities)).astype(float)
    areas[np.unique(np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]]))] /= 4
    return areas[entities.indices("object")]


def _render_view(scene: Scene, camera: Camera, longer_side: int) -> View[np.ndarray]:
    camera = resize_camera(camera, longer_side)
    return scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height)


REPORT_NAME = "report.html"


def write_scene_report(scene: Scene) -> Path:
    """Write the report into the scene's folder, and return its path."""
    path = scene.folder / REPORT_NAME
    write_page(
        path,
        "scene.html",
        manifest=scene.manifest,
        grade=grade_scene(scene.folder, scene.manifest),
        comparisons=render_held_out_pairs(scene),
        gallery=render_numbered_pictures(scene),
        surveys=render_overviews(scene),
        portraits=render_closeups(scene),
        robot_views=render_robot_views(scene),
        support_paths=[_trace_outline(support) for support in scene.manifest.supports],
    )
    return path


def _trace_outline(support: Support) -> str:
    """Return the top of a support as an SVG path in metres. SVG's y axis points down."""
    rings = map(shapely.get_coordinates, shapely.get_rings(make_top_polygon(support)))
    return " ".join("M" + " ".join(f"{x:.4f},{-y:.4f}" for x, y in ring) + "Z" for ring in rings)
