"""The whole scene's splats for web viewers, as PlayCanvas's compressed PLY, with y down as those expect."""

from pathlib import Path

from gsplat import export_splats

from cuda_kernels.gaussians import concatenate
from reconstruct.core.transforms import make_pose
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.splat_operations import select_splats, transform_splats
from reconstruct.splats.lighting import StaticShadows
from simbridge.scene import load_scene

DOWN_FROM_UP = make_pose([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


def write_splats(scene: Path, manifest: Manifest, out: Path) -> Path:
    opened = load_scene(scene, "cpu")
    bodies = opened.splats
    poses = opened.entities.poses()[: bodies.body_count]
    owners = bodies.bodies.numpy()  # In rising order.
    splats = concatenate(
        [
            transform_splats(select_splats(bodies.gaussians, owners == body), pose)
            for body, pose in enumerate(poses)
        ]
    )
    if manifest.light is not None:
        splats = StaticShadows(manifest.light, bodies.casters, poses).cast_on(splats, owners)
    means, log_scales, wxyz, opacities, dc, rest = (
        transform_splats(splats, DOWN_FROM_UP).with_degree(max(splats.degree, 1)).tensors()
    )
    path = out / "scene.compressed.ply"
    path.write_bytes(export_splats(means, log_scales, wxyz, opacities, dc[:, None], rest, "ply_compressed"))
    return path
