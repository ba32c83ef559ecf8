"""Each object alone: the splats that move with it, beside the convex pieces that collide for it."""

from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from scipy.spatial import ConvexHull

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.core.transforms import transform_points
from reconstruct.scene.discs import make_disc_splats
from reconstruct.scene.manifest import Camera, SceneObject
from reconstruct.scene.reader import read_convex_pieces
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.splat_transforms import transform_splats
from simbridge.pages.images import EmbeddedImage
from simbridge.rendering.splat_bodies import SplatBodies
from simbridge.reports.outlines import get_object_color
from simbridge.reports.viewpoints import frame_sphere, list_viewpoints
from simbridge.scene import Scene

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
