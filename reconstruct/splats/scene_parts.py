"""From what a build has found to the parts of a stored scene."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.layout import Layout
from reconstruct.core.transforms import invert
from reconstruct.scans.validation import sampled
from reconstruct.scans.views import color_of
from reconstruct.scene.manifest import Background, Camera, SceneObject
from reconstruct.scene.splat_colors import rows_of
from reconstruct.scene.splat_transforms import moved
from reconstruct.scene.writer import write_background, write_object
from reconstruct.splats.separation import Separated

SCAN_CAMERAS = 12
PHOTOS = 3


def write_parts(
    folder: Path, layout: Layout, separated: Separated, color: Sequence[float]
) -> tuple[Background, list[SceneObject]]:
    """Write the background and the objects."""
    splats = separated.splats.to("cpu")
    parts = [rows_of(splats, separated.owners == owner) for owner in range(len(layout.bodies) + 1)]
    objects = [
        write_object(folder, f"object_{owner}", body, moved(parts[owner], invert(body.scene_from_object)))
        for owner, body in enumerate(layout.bodies, start=1)
    ]
    return write_background(folder, parts[0], color, layout.collision), objects


def scan_cameras(views: Sequence[DepthView]) -> list[Camera]:
    """Some of the views with colour, spread through the scan."""
    chosen = _some([view for view in views if view.color is not None], SCAN_CAMERAS)
    return [_camera(view, f"scan_{number}") for number, view in enumerate(chosen, start=1)]


def write_photos(folder: Path, references: Sequence[DepthView]) -> list[Camera]:
    """Some of the held-out photos, to set beside renders. They are encoded afresh, with no metadata."""
    cameras = []
    for number, view in enumerate(_some(references, PHOTOS), start=1):
        photo = f"photos/held_out_{number}.jpg"
        (folder / photo).parent.mkdir(exist_ok=True)
        Image.fromarray(color_of(view)[0]).save(folder / photo, quality=90)
        cameras.append(_camera(view, Path(photo).stem, photo))
    return cameras


def _some(views: Sequence[DepthView], most: int) -> list[DepthView]:
    return [views[index] for index in sampled(len(views), most)] if views else []


def _camera(view: DepthView, name: str, photo: str | None = None) -> Camera:
    color, intrinsics = color_of(view)
    return Camera(
        name=name,
        mount="scene",
        mount_from_camera=view.world_from_camera.tolist(),
        intrinsics=intrinsics.tolist(),
        width=color.shape[1],
        height=color.shape[0],
        photo=photo,
    )
