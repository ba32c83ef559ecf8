"""Export a scene's splats as PlayCanvas's compressed PLY, with the y axis down as web viewers expect."""

from pathlib import Path

from gsplat import export_splats

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.core.transforms import make_pose
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.splat_operations import select_splats, transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.splats.contact_shading import bake_contacts
from reconstruct.splats.lighting import StaticShadows
from simbridge.scene import load_scene

DOWN_FROM_UP = make_pose([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


def write_splats(scene: Path, manifest: Manifest, out: Path) -> Path:
    opened = load_scene(scene, "cpu").without_fill()
    bodies = opened.splats
    poses = opened.entities.poses()[: bodies.body_count]
    owners = bodies.bodies.numpy()  # The body indices are in ascending order.
    parts = (select_splats(bodies.gaussians, owners == body) for body in range(len(poses)))
    splats = concatenate([transform_splats(part, pose) for part, pose in zip(parts, poses, strict=True)])
    splats = bake_contacts(splats, owners, bodies.contacts, poses)
    if manifest.light is not None:
        splats = StaticShadows(manifest.light, bodies.casters, poses).cast_on(splats, owners)
    if manifest.background.fill is not None:  # A viewer that frames the whole file would show only its walls.
        _write_compressed(out / "fill.compressed.ply", read_ply(scene / manifest.background.fill))
    return _write_compressed(out / "scene.compressed.ply", splats)


def _write_compressed(path: Path, splats: Gaussians) -> Path:
    splats = transform_splats(splats, DOWN_FROM_UP).with_degree(max(splats.degree, 1))
    means, log_scales, wxyz, opacities, dc, rest = splats.tensors()
    path.write_bytes(export_splats(means, log_scales, wxyz, opacities, dc[:, None], rest, "ply_compressed"))
    return path
