"""Find the pixels of a photo that show a robot's surface, with the normal and material of each."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import cv2
import numpy as np
import torch

from cuda_kernels.illumination import EVEN_ILLUMINATION
from cuda_kernels.meshes import MAX_MATERIALS, Corners, Mesh, MeshRenderer, make_empty_images
from cuda_kernels.views import Views
from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from simbridge.calibration.camera_pose import CameraImage

MAX_CELL_M = 0.001  # The level of detail that is rendered.
# These are fractions of the image's longer side.
MAX_SHIFT_FRACTION = 0.02  # The model's outline is searched for this far from where the poses put it.
BORDER_FRACTION = 0.003  # Pixels this near a border between links or materials are not used.
SURROUNDINGS_FRACTION = 0.015
EDGE_CONTRAST = 0.02  # Per pixel. Stronger edges count little more, so clutter does not attract the outline.
MIN_OUTLINE_GAIN = 1.5  # The photo's edges must follow the outline this many times as well as beside it.
MIN_ROBOT_PIXELS = 200
OCCLUSION_MARGIN_M = 0.02


class RobotPixels(NamedTuple):
    """N pixels of a photo. Points and directions are in the scene frame, and colors are in [0, 1]."""

    observed: np.ndarray  # (N, 3)
    bodies: np.ndarray  # (N,): the entity index of the link
    materials: np.ndarray  # (N,)
    colors: np.ndarray  # (N, 3), of the model
    openness: np.ndarray  # (N,)
    points: np.ndarray  # (N, 3)
    normals: np.ndarray  # (N, 3)
    to_eye: np.ndarray  # (N, 3)

    def select(self, rows: np.ndarray) -> "RobotPixels":
        return RobotPixels(*(field[rows] for field in self))


class RobotSighting(NamedTuple):
    pixels: RobotPixels
    surroundings: dict[int, np.ndarray]  # The (K, 3) colors just outside each link's outline.
    shift_px: tuple[int, int]  # From where the poses put the robot to where the photo shows it.


def find_robot_pixels(
    image: CameraImage,
    scene_from_camera: np.ndarray,
    meshes: Mapping[int, Mesh],
    scene_from_body: np.ndarray,
    scene_depth: np.ndarray,
) -> RobotSighting:
    """Align the posed `meshes` with a photo, and return the pixels that are safely inside their surfaces.

    `scene_depth` is the camera's depth image of the scene without the robot, which may hide some of it.

    Raises:
        InputError: If too little of the robot is in view, or the photo does not show it there.
    """
    height, width = scene_depth.shape
    views = Views.from_poses(image.intrinsics, scene_from_camera, width, height, scene_from_body)
    corners = {body: mesh.get_corners(MAX_CELL_M) for body, mesh in meshes.items()}

    def render(encode: Callable[[Corners], np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Render three values in [0, 1] for each corner, unshaded, with depth and ids."""
        plain = [(body, _make_unshaded(each, encode(each))) for body, each in corners.items()]
        images = make_empty_images(views, torch.device("cpu"))
        MeshRenderer(plain, torch.device("cpu")).draw_on(images, views, EVEN_ILLUMINATION)
        return images.rgb[0].numpy(), images.depth[0].numpy(), images.ids[0].numpy()

    colors, depth, ids = render(lambda each: each.colors)
    normals = render(lambda each: 0.5 + 0.5 * each.normals)[0]
    finish = render(lambda each: np.dstack([each.openness, each.materials / 255, each.gloss]))[0]
    is_hidden = (scene_depth > 0) & (scene_depth < depth - OCCLUSION_MARGIN_M)
    shown = (depth > 0) & ~is_hidden
    side = max(height, width)
    labels = np.where(shown, ids * MAX_MATERIALS + finish[..., 1], 0).astype(np.float32)
    kernel = _make_disc(BORDER_FRACTION * side)
    inside = shown & (cv2.erode(labels, kernel) == cv2.dilate(labels, kernel))
    if inside.sum() < MIN_ROBOT_PIXELS:
        raise InputError(f"At these joint angles the camera of {image.path} sees too little of the robot.")
    shift = _align_outline(image, depth > 0, ~is_hidden)
    photo = cv2.warpAffine(
        image.color,
        np.column_stack([np.eye(2), np.negative(shift)]),
        (width, height),
        borderMode=cv2.BORDER_REPLICATE,
    ) / np.float32(255)
    points = transform_points(
        scene_from_camera, (make_pixel_rays(image.intrinsics, depth.shape) * depth[..., None])[inside]
    )
    turned = np.einsum("nij,nj->ni", scene_from_body[ids[inside], :3, :3], normals[inside] - 127.5)
    directions = (turned, scene_from_camera[:3, 3] - points)
    pixels = RobotPixels(
        photo[inside],
        ids[inside],
        finish[inside, 1].astype(int),
        colors[inside] / 255,
        finish[inside, 0] / 255,
        points,
        *(each / np.linalg.norm(each, axis=1, keepdims=True) for each in directions),
    )
    outside = cv2.dilate((depth > 0).astype(np.uint8), kernel) == 0
    reach = _make_disc(SURROUNDINGS_FRACTION * side)
    rings = {body: outside & (cv2.dilate((ids == body).astype(np.uint8), reach) > 0) for body in meshes}
    return RobotSighting(pixels, {body: photo[ring] for body, ring in rings.items()}, shift)


def _make_unshaded(corners: Corners, values: np.ndarray) -> Mesh:
    ones = np.ones_like(corners.openness)
    return Mesh.from_levels({0.0: corners._replace(colors=values, openness=ones, gloss=0 * ones)})


def _make_disc(radius_px: float) -> np.ndarray:
    return np.asarray(cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * max(round(radius_px), 1) + 1,) * 2))


def _align_outline(image: CameraImage, silhouette: np.ndarray, usable: np.ndarray) -> tuple[int, int]:
    """Return the shift at which the photo has the most contrast across the silhouette's outline."""
    height, width = silhouette.shape
    mask = cv2.GaussianBlur(silhouette.astype(np.float32), (0, 0), 1.5)
    rows, columns = np.nonzero(
        silhouette & usable & (cv2.erode(silhouette.astype(np.uint8), _make_disc(1)) == 0)
    )
    across = np.column_stack([each[rows, columns] for each in np.gradient(mask)])
    across /= np.linalg.norm(across, axis=1, keepdims=True) + 1e-9
    blurred = cv2.GaussianBlur(image.color / np.float32(255), (0, 0), 1.0)
    down, right = np.gradient(blurred, axis=(0, 1))
    reach = round(MAX_SHIFT_FRACTION * max(height, width))
    scores = np.zeros((2 * reach + 1,) * 2)
    for step in np.ndindex(scores.shape):
        at = (rows + step[0] - reach).clip(0, height - 1), (columns + step[1] - reach).clip(0, width - 1)
        contrast = np.abs(down[at] * across[:, :1] + right[at] * across[:, 1:]).max(axis=1)
        scores[step] = (contrast / (contrast + EDGE_CONTRAST)).sum()
    if scores.max() <= MIN_OUTLINE_GAIN * np.median(scores):
        raise InputError(
            f"{image.path} does not show the robot where the scene puts it. Check --joints, and run "
            "`simbridge calibrate robot` and `simbridge calibrate camera` first."
        )
    best_row, best_column = np.unravel_index(scores.argmax(), scores.shape)
    return int(best_column) - reach, int(best_row) - reach
