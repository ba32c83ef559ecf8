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
from reconstruct.scene.manifest import Background, Camera, Manifest, SceneObject
from reconstruct.scene.splat_operations import select_splats, transform_splats
from reconstruct.scene.writer import write_background, write_object
from reconstruct.segmentation.instances import Segmentation
from reconstruct.stages.fusion import FusedScan
from reconstruct.stages.splats import SplatResult

MAX_SCAN_CAMERAS = 12
MAX_HELD_OUT_PHOTOS = 3


def write_scene(
    folder: Path, fusion: FusedScan, segmentation: Segmentation, layout: RigidBodies, appearance: SplatResult
) -> Manifest:
    """Write the background, the objects and the held-out photos, and return the manifest that names them."""
    background, objects = _write_bodies(folder, layout, appearance)
    manifest = Manifest(
        scene_from_scan=fusion.scene_from_scan.tolist(),
        background=background,
        supports=layout.supports,
        objects=objects,
        light=appearance.light,
        workspace=layout.workspace,
        scan_cameras=_choose_scan_cameras(fusion.frames.training),
        held_out_cameras=_write_photos(folder, fusion.frames.references),
        quality=appearance.quality.model_copy(update={"splat_count": len(appearance.separated.splats)}),
        built_from=fusion.built_from.model_copy(update={"segmenter": segmentation.source}),
    )
    return manifest.with_warnings(
        *fusion.warnings,
        *segmentation.warnings,
        *layout.warnings,
        *(
            make_coarse_warning(entry.name)
            for entry, body in zip(objects, layout.bodies, strict=True)
            if body.coarse
        ),
        *(make_assumed_floor_warning(objects[number].name) for number in layout.assumed_floors),
        *appearance.warnings,
    )


def _write_bodies(
    folder: Path, layout: RigidBodies, appearance: SplatResult
) -> tuple[Background, list[SceneObject]]:
    """Write the background and the objects."""
    separated = appearance.separated
    splats = separated.splats.to("cpu")
    parts = [select_splats(splats, separated.owners == owner) for owner in range(len(layout.bodies) + 1)]
    objects = [
        write_object(
            folder, f"object_{owner}", body, transform_splats(parts[owner], invert(body.scene_from_object))
        )
        for owner, body in enumerate(layout.bodies, start=1)
    ]
    return write_background(folder, parts[0], appearance.background_color, layout.collision), objects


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
