"""Export a scene as binary glTF, with a textured mesh for each body and the y axis up."""

from pathlib import Path

import numpy as np
import trimesh
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from reconstruct.core.transforms import make_pose
from reconstruct.scene.manifest import Manifest
from simbridge.exports.bodies import list_export_bodies

Y_FROM_Z = make_pose([[1, 0, 0], [0, 0, 1], [0, -1, 0]])


def write_glb(scene: Path, manifest: Manifest, out: Path) -> Path:
    gltf = trimesh.Scene(base_frame="scene root.")  # No object's name ends in a dot.
    for body in list_export_bodies(scene, manifest):
        if body.visual is not None:
            material = PBRMaterial(
                baseColorTexture=body.visual.image, metallicFactor=0.0, roughnessFactor=1.0, doubleSided=True
            )
            faces = np.arange(len(body.visual.corners)).reshape(-1, 3)
            mesh = trimesh.Trimesh(
                body.visual.corners, faces, visual=TextureVisuals(body.visual.uv, material), process=False
            )
            gltf.add_geometry(mesh, body.name, body.name, transform=Y_FROM_Z @ body.scene_from_body)
    (out / "scene.glb").write_bytes(trimesh.exchange.gltf.export_glb(gltf))
    return out / "scene.glb"
