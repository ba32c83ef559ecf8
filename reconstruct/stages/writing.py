"""Write the results of the stages as the files and the manifest of a scene."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.cavities import make_assumed_floor_warning
from reconstruct.bodies.convex_decomposition import make_coarse_warning
from reconstruct.bodies.rigid_bodies import RigidBodies
from reconstruct.core.transforms import invert
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import get_view_color
from reconstruct.scene.contact_images import write_contact
from reconstruct.scene.manifest import Camera, Manifest
from reconstruct.scene.splat_operations import select_splats, transform_splats
from reconstruct.scene.writer import write_background, write_fill, write_object
from reconstruct.segmentation.instances import Segmentation
from reconstruct.stages.fusion import FusedScan
from reconstruct.stages.splats import SplatResult

MAX_SCAN_CAMERAS = 12
MAX_HELD_OUT_PHOTOS = 3


def write_scene(
    folder: Path, fusion: FusedScan, segmentation: Segmentation, layout: RigidBodies, result: SplatResult
) -> Manifest:
    """Write the background, the objects and the held-out photos, and return the manifest that names them."""
    splats, owners = result.separated.splats.to("cpu"), result.separated.owners
    objects = []
    warnings = [*fusion.warnings, *segmentation.warnings, *layout.warnings]
    for owner, body in enumerate(layout.bodies, start=1):
        local = transform_splats(select_splats(splats, owners == owner), invert(body.scene_from_object))
        objects.append(write_object(folder, f"object_{owner}", body, local))
        if owner in result.separated.contacts:
            objects[-1] = write_contact(folder, objects[-1], result.separated.contacts[owner])
        if body.coarse:
            warnings.append(make_coarse_warning(objects[-1].name))
    warnings += [make_assumed_floor_warning(objects[number].name) for number in layout.assumed_floors]
    fixed = select_splats(splats, owners == 0)
    background = write_background(folder, fixed, result.background_color, layout.collision)
    manifest = Manifest(
        scene_from_scan=fusion.scene_from_scan.tolist(),
        background=write_fill(folder, background, result.fill),
        supports=layout.supports,
        objects=objects,
        light=result.light,
        workspace=layout.workspace,
        scan_cameras=_choose_scan_cameras(fusion.frames.training),
        held_out_cameras=_write_photos(folder, fusion.frames.references),
        quality=result.quality.model_copy(update={"splat_count": len(splats)}),
        built_from=fusion.built_from.model_copy(
            update={"segmenter": segmentation.source, "marks_inferred": True, "splat_filter": "mip"}
        ),
    )
    return manifest.with_warnings(*warnings, *result.warnings)


def _choose_scan_cameras(views: Sequence[DepthView]) -> list[Camera]:
    """Return the cameras of some color views, spread evenly through the scan."""
    chosen = _sample_evenly([view for view in views if view.color is not None], MAX_SCAN_CAMERAS)
    return [_make_camera(view, f"scan_{number}") for number, view in enumerate(chosen, start=1)]


def _write_photos(folder: Path, references: Sequence[DepthView]) -> list[Camera]:
    """Write some held-out photos for comparison with renders. Encoding them again drops their metadata."""
    cameras = []
    for number, view in enumerate(_sample_evenly(references, MAX_HELD_OUT_PHOTOS), start=1):
        photo = f"photos/held_out_{number}.jpg"
        (folder / photo).parent.mkdir(exist_ok=True)
        Image.fromarray(get_view_color(view)[0]).save(folder / photo, quality=90)
        cameras.append(_make_camera(view, Path(photo).stem, photo))
    return cameras


def _sample_evenly(views: Sequence[DepthView], max_count: int) -> list[DepthView]:
    return [views[index] for index in sample_indices(len(views), max_count)] if views else []


def _make_camera(view: DepthView, name: str, photo: str | None = None) -> Camera:
    color, intrinsics = get_view_color(view)
    return Camera(
        name=name,
        mount="scene",
        mount_from_camera=view.world_from_camera.tolist(),
        intrinsics=intrinsics.tolist(),
        width=color.shape[1],
        height=color.shape[0],
        photo=photo,
    )
