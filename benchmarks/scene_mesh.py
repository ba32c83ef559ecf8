"""Convert a built scene to textured triangle meshes, for a renderer that cannot render splats."""

from pathlib import Path

import numpy as np
import open3d as o3d
from PIL import Image
from scipy.spatial import KDTree

from reconstruct.core.transforms import invert, make_pose, transform_points
from reconstruct.scene.manifest import Camera
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rendering.images import View
from simbridge.scene import Scene

TRIANGLES = 100_000  # The total for the background and the objects.
VIEW_SIZE_PX = 480
FAR_AWAY = make_pose(translation=(0.0, 0.0, -1000.0))

# In multiples of the median depth. The voxel gives a few times more triangles than are kept.
VOXEL, DEPTH_LIMIT = 1 / 150, 4.0

ScanViews = list[tuple[Camera, View[np.ndarray]]]


def write_meshes(scene: Scene, folder: Path) -> list[Path]:
    """Write an OBJ file for the background and one for each object, each in its own frame.

    The background is fused from the splats' depth at the scan's cameras, and the objects use their stored
    meshes. TinyRenderer has no vertex colors, so each triangle gets one texel, which keeps textures small.
    """
    entries = scene.manifest.objects
    bare, furnished = (
        _render_scan_views(scene, {entry.name: FAR_AWAY for entry in entries}),
        _render_scan_views(scene, {}),
    )
    meshes = [o3d.io.read_triangle_mesh(str(scene.folder / entry.mesh)) for entry in entries]
    budget = TRIANGLES - sum(len(mesh.triangles) for mesh in meshes)
    meshes.insert(0, _fuse(bare).simplify_quadric_decimation(budget))
    poses = [np.eye(4), *(np.array(entry.scene_from_object) for entry in entries)]
    empty_room, full_room = _backproject_colored_points(bare), _backproject_colored_points(furnished)
    paths = []
    for index, (mesh, pose) in enumerate(zip(meshes, poses, strict=True)):
        vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.triangles)
        tree, colors = full_room if index else empty_room
        nearest = tree.query(transform_points(pose, vertices[faces].mean(axis=1)), k=8)[1]
        paths.append(_write_obj(folder / f"body_{index}.obj", vertices, faces, colors[nearest].mean(axis=1)))
    return paths


def _render_scan_views(scene: Scene, poses: dict[str, np.ndarray]) -> ScanViews:
    cameras = [resize_camera(camera, VIEW_SIZE_PX) for camera in scene.manifest.scan_cameras]
    return [(c, scene.render(c.intrinsics, c.mount_from_camera, c.width, c.height, poses)) for c in cameras]


def _fuse(views: ScanViews) -> o3d.geometry.TriangleMesh:
    typical = float(np.median(np.concatenate([view.depth[view.depth > 0] for _, view in views])))
    grid = o3d.t.geometry.VoxelBlockGrid(
        ("tsdf", "weight"), (o3d.core.float32,) * 2, (1, 1), VOXEL * typical, 8, 50_000
    )
    for camera, view in views:
        depth = o3d.t.geometry.Image(o3d.core.Tensor(view.depth))
        at_halves = np.array(camera.intrinsics)
        at_halves[:2, 2] += 0.5  # Open3D's pixel centers are at 0.5.
        matrices = o3d.core.Tensor(at_halves), o3d.core.Tensor(invert(np.array(camera.mount_from_camera)))
        frame = (depth, *matrices, 1.0, DEPTH_LIMIT * typical, 4.0)
        grid.integrate(grid.compute_unique_block_coordinates(*frame), *frame)
    return grid.extract_triangle_mesh(weight_threshold=0.5).to_legacy()


def _backproject_colored_points(views: ScanViews) -> tuple[KDTree, np.ndarray]:
    """Return a k-d tree of the surface points that the views show, and their colors."""
    points, colors = [], []
    for camera, view in views:
        rows, columns = 2 * np.array(np.nonzero(view.depth[::2, ::2]))
        rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(camera.intrinsics).T
        points.append(
            transform_points(np.array(camera.mount_from_camera), rays * view.depth[rows, columns, None])
        )
        colors.append(view.rgb[rows, columns])
    return KDTree(np.vstack(points)), np.vstack(colors)


def _write_obj(path: Path, vertices: np.ndarray, faces: np.ndarray, colors: np.ndarray) -> Path:
    side = int(np.ceil(np.sqrt(len(faces))))
    texels = np.resize(colors.round().astype(np.uint8), (side, side, 3))
    Image.fromarray(texels[::-1]).save(path.with_suffix(".png"))
    path.with_suffix(".mtl").write_text(f"newmtl paint\nKd 1 1 1\nmap_Kd {path.stem}.png\n")
    numbers = np.arange(len(faces))
    with path.open("w") as file:
        file.write(f"mtllib {path.stem}.mtl\nusemtl paint\n")
        np.savetxt(file, vertices, fmt="v %.6f %.6f %.6f")
        np.savetxt(
            file, (np.column_stack([numbers % side, numbers // side]) + 0.5) / side, fmt="vt %.6f %.6f"
        )
        corners = np.dstack([faces, np.tile(numbers[:, None], 3)]).reshape(-1, 6) + 1
        np.savetxt(file, corners, fmt="f %d/%d %d/%d %d/%d")
    return path
