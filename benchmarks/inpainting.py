"""Hide patches of a real table, inpaint them, and compare the renders with held-out photos."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from benchmarks.data_folder import list_real_scans
from benchmarks.product import build_held_out_scene
from benchmarks.records import update_record
from benchmarks.timing import Rows
from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.tsdf import DepthView
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scans.views import get_view_color
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.splat_operations import make_disc_splats, select_splats, transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.splats.background_inpainting import inpaint_background
from reconstruct.splats.inpainting import SupportInpainting
from reconstruct.splats.metrics import align_view
from reconstruct.splats.occlusion import ScanCamera
from reconstruct.splats.perceptual import measure_perceptual_distance
from reconstruct.splats.separation import SeparatedSplats

PATCH_SIDE_VOXELS, BLOCK_HEIGHT_VOXELS = 25, 10  # The block that hides a patch is about as large as a mug.
CLEAR_SIDES = 1.4  # A square this many times as wide as a patch must be bare table in the photo.
LEVEL_VOXELS, RIM_VOXELS = 4.0, 2.0
GRID_STEP_PX = 16
TEXTURE_SIGMAS_PX = (1.5, 6.0)  # Finer detail is mostly sensor noise, and coarser detail is shading.
MIN_TEXTURE_CONTRAST = 0.01  # The median of that detail, as a share of the patch's brightness.
MAX_TEXTURE_CONTRAST = 0.3  # Stronger detail is not the table's texture, but a thing such as tape.
CROP_MARGIN_PX = 42
COLUMNS = ("Smooth fill", "Inpainted", "Not hidden")


def inpainting(data: Path, out: Path) -> Rows:
    """Score one patch for each stored held-out photo. Scenes from the `held_out` part are reused."""
    yield ["Scan", "Patches", *COLUMNS, "Inpainted over smooth"]
    scores = {}
    for scan in list_real_scans(data):
        scene = build_held_out_scene(scan, out)
        manifest = read_manifest(scene)
        photos = [
            (camera, np.array(Image.open(scene / str(stored.photo))))
            for stored, camera in zip(
                manifest.held_out_cameras, ScanCamera.from_stored(manifest.held_out_cameras), strict=True
            )
        ]
        scores[scan.name] = score_patches(scene, manifest, photos, out / "inpainting" / f"{scan.name}.png")
        update_record(out / "inpainting.json", distances=scores)
        yield _format_row(scan.name, scores[scan.name])
    yield _format_row("All", [row for rows in scores.values() for row in rows])


def _format_row(name: str, distances: list[list[float]]) -> list[str]:
    if not distances:
        return [name, "0", *[""] * (len(COLUMNS) + 1)]
    means = np.mean(distances, axis=0)
    return [name, str(len(distances)), *(f"{mean:.3f}" for mean in means), f"{means[1] / means[0]:.2f}"]


def score_patches(
    scene: Path, manifest: Manifest, photos: Sequence[tuple[ScanCamera, np.ndarray]], picture: Path
) -> list[list[float]]:
    """Return each patch's perceptual distances, in the order of `COLUMNS`, and draw them in `picture`."""
    voxel, background = manifest.built_from.voxel_size_m, read_ply(scene / manifest.background.splats)
    objects = [
        transform_splats(read_ply(scene / entry.splats), np.array(entry.scene_from_object))
        for entry in manifest.objects + manifest.fixtures
    ]
    whole = concatenate([background, *objects])
    patches: list[tuple[ScanCamera, np.ndarray, np.ndarray]] = []
    for camera, photo in photos:
        depth = camera.render(whole).depth[0].numpy()
        view = DepthView(depth, camera.intrinsics, camera.world_from_camera, depth > 0, photo)
        view = align_view(whole, view, manifest.background.color)
        camera, photo = camera._replace(world_from_camera=view.world_from_camera), get_view_color(view)[0]
        center = _choose_patch(whole, len(background), camera, photo, [patch[2] for patch in patches], voxel)
        if center is not None:
            patches.append((camera, photo, center))
    if not patches:
        return []

    centers = [center for *_, center in patches]
    blocks = [_make_block(center, voxel) for center in centers]
    hidden = _hide_patches(background, centers, voxel)
    fills = _fill_smoothly(hidden, blocks, voxel), _inpaint(hidden, blocks, manifest), background
    distances, rows = [], []
    for camera, photo, center in patches:
        mask = _draw_square(camera, center, PATCH_SIDE_VOXELS * voxel)
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        crop = tuple(
            slice(max(a - CROP_MARGIN_PX, 0), a + b + CROP_MARGIN_PX)
            for a, b in ((top, height), (left, width))
        )
        images = [_draw(concatenate([fill, *objects]), camera, manifest)[crop] for fill in fills]
        distances.append([measure_perceptual_distance(image, photo[crop], mask[crop]) for image in images])
        rows.append(np.hstack([cv2.resize(image, (280, 280)) for image in (*images, photo[crop])]))
    picture.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.vstack(rows)).save(picture)
    return distances


def _choose_patch(
    splats: Gaussians,
    background_count: int,
    camera: ScanCamera,
    photo: np.ndarray,
    taken: list[np.ndarray],
    voxel: float,
) -> np.ndarray | None:
    """Return the center of the bare, textured patch that is nearest to the camera, and apart from `taken`."""
    side, eye = PATCH_SIDE_VOXELS * voxel, camera.world_from_camera[:3, 3]
    rendering = camera.render(splats, np.arange(len(splats)) >= background_count)
    depth = rendering.depth[0].numpy()
    points = eye + camera.make_rays() * depth[..., None]
    is_bare = (np.abs(points[..., 2]) < LEVEL_VOXELS * voxel) & (depth > 0) & (rendering.ids[0].numpy() == 0)
    is_bare &= np.pad(np.ones(np.subtract(depth.shape, 2), bool), 1)
    gray = photo.mean(axis=2, dtype=np.float32)
    narrow, wide = (cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in TEXTURE_SIGMAS_PX)
    contrasts = np.abs(narrow - wide) / np.maximum(wide, 1)
    candidates = points[::GRID_STEP_PX, ::GRID_STEP_PX][is_bare[::GRID_STEP_PX, ::GRID_STEP_PX]] * (1, 1, 0)
    occupied = np.vstack([splats.means.numpy()[background_count:], *taken, (1e3, 1e3, 0)])[:, :2]
    candidates = candidates[KDTree(occupied).query(candidates[:, :2], p=np.inf)[0] > CLEAR_SIDES * side]
    for center in candidates[np.argsort(np.linalg.norm(candidates - eye, axis=1), kind="stable")]:
        around = _draw_square(camera, center, CLEAR_SIDES * side)
        if not is_bare[around].all() or contrasts[around].max() > MAX_TEXTURE_CONTRAST:
            continue
        if np.median(contrasts[_draw_square(camera, center, side)]) > MIN_TEXTURE_CONTRAST:
            return center
    return None


def _draw_square(camera: ScanCamera, center: np.ndarray, side: float) -> np.ndarray:
    """Return a mask of the pixels that show a square of the table."""
    corners = center + side / 2 * np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)])
    pixels = transform_points(invert(camera.world_from_camera), corners) @ camera.intrinsics.T
    outline = np.rint(pixels[:, :2] / pixels[:, 2:]).astype(np.int32)
    return cv2.fillConvexPoly(np.zeros(camera.shape, np.uint8), outline, 1) > 0


def _make_block(center: np.ndarray, voxel: float) -> SurfacePoints:
    size = np.array([PATCH_SIDE_VOXELS, PATCH_SIDE_VOXELS, BLOCK_HEIGHT_VOXELS])
    cells = np.argwhere(np.ones(size + 1))
    sides = (cells == size).astype(float) - (cells == 0)
    cells, sides = cells[sides.any(axis=1)], sides[sides.any(axis=1)]
    points = center + voxel * (cells - size * (0.5, 0.5, 0))
    return SurfacePoints(points, sides / np.linalg.norm(sides, axis=1, keepdims=True), voxel)


def _hide_patches(background: Gaussians, centers: list[np.ndarray], voxel: float) -> Gaussians:
    """Delete the table's splats that reach into a patch by their standard deviation."""
    means, sigmas = background.means.numpy(), background.log_scales.exp().amax(dim=1).numpy()
    gaps = KDTree(np.array(centers)[:, :2]).query(means[:, :2], p=np.inf)[0] - PATCH_SIDE_VOXELS * voxel / 2
    return select_splats(background, (gaps > sigmas) | (np.abs(means[:, 2]) > BLOCK_HEIGHT_VOXELS * voxel))


def _fill_smoothly(hidden: Gaussians, blocks: list[SurfacePoints], voxel: float) -> Gaussians:
    """Fill the patches by normalized convolution, which gives color but no texture."""
    means, reach = hidden.means.numpy(), LEVEL_VOXELS * voxel
    gaps = np.min([block.footprint_distances(means[:, :2], reach) for block in blocks], axis=0)
    is_level = np.abs(means[:, 2]) < reach
    ground = select_splats(hidden, is_level & np.isinf(gaps))
    patches = [SupportInpainting(block, ground, voxel, reach).splats(RIM_VOXELS * voxel) for block in blocks]
    return concatenate([select_splats(hidden, ~is_level | (gaps >= RIM_VOXELS * voxel)), *patches])


def _inpaint(hidden: Gaussians, blocks: list[SurfacePoints], manifest: Manifest) -> Gaussians:
    voxel = manifest.built_from.voxel_size_m
    parts = [hidden, *(make_disc_splats(b.points, b.normals, np.ones_like(b.points), voxel) for b in blocks)]
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    unmarked = np.zeros(len(owners), bool)
    scanned = SeparatedSplats(concatenate(parts), owners, unmarked, unmarked)
    result = inpaint_background(scanned, blocks, ScanCamera.from_stored(manifest.scan_cameras), voxel)
    return select_splats(result.splats, result.owners == 0)


def _draw(splats: Gaussians, camera: ScanCamera, manifest: Manifest) -> np.ndarray:
    rendering = camera.render(splats)
    color, opacity = rendering.color[0].permute(1, 2, 0).numpy(), rendering.opacity[0, ..., None].numpy()
    return np.rint(255 * (color + (1 - opacity) * manifest.background.color).clip(0, 1)).astype(np.uint8)
