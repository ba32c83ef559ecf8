"""Write a scene folder's manifest, background and objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.scene.manifest import Background, Manifest, SceneObject, UnseenSurface
from reconstruct.scene.reader import MANIFEST_NAME
from reconstruct.scene.splat_ply import write_ply
from reconstruct.scene.triangles import Triangles, write_obj
from reconstruct.scene.urdf import write_urdf


@dataclass(frozen=True)
class RigidBody:
    """An object's shape and physical values, in its own frame."""

    scene_from_object: np.ndarray
    mesh: Triangles
    convex_pieces: Sequence[Triangles]
    mass: float
    center_of_mass: np.ndarray
    inertia: np.ndarray  # (3, 3), about the center of mass
    friction: float
    restitution: float
    coarse: bool = False  # Whether convex decomposition failed, so that the pieces are a coarse fallback.
    unseen: UnseenSurface | None = None
    mass_range: tuple[float, float] | None = None  # Where a prior says that the mass probably lies.


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_NAME).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")


def write_background(
    folder: Path, splats: Gaussians, color: Sequence[float], collision: Triangles | None
) -> Background:
    entry = Background(
        splats="background/splats.ply",
        color=list(color),
        collision=None if collision is None else "background/collision.obj",
    )
    (folder / "background").mkdir()
    write_ply(folder / entry.splats, splats)
    if collision is not None:
        write_obj(folder / str(entry.collision), [collision])
    return entry


def write_fill(folder: Path, background: Background, fill: Gaussians | None) -> Background:
    """Write the splats that fill what the scan did not see, or delete them for None."""
    if background.fill is not None:
        (folder / background.fill).unlink()
    path = None if fill is None else Path(background.splats).with_name("fill.ply").as_posix()
    if fill is not None:
        write_ply(folder / str(path), fill)
    return background.model_copy(update={"fill": path})


def write_object(folder: Path, name: str, body: RigidBody, splats: Gaussians) -> SceneObject:
    """Write one object's files, with `splats` in its frame, and return its entry for the manifest."""
    object_folder = f"objects/{name}"
    entry = SceneObject.model_validate(
        {
            "name": name,
            "scene_from_object": body.scene_from_object,
            "size": np.ptp(body.mesh.vertices, axis=0),
            "splats": f"{object_folder}/splats.ply",
            "mesh": f"{object_folder}/mesh.obj",
            "collision": f"{object_folder}/collision.obj",
            "urdf": f"{object_folder}/object.urdf",
            "unseen": body.unseen,
            "mass": {"value": body.mass, "source": "assumed", "range": body.mass_range},
            "center_of_mass": {"value": body.center_of_mass, "source": "assumed"},
            "inertia": {"value": body.inertia, "source": "assumed"},
            "friction": {"value": body.friction, "source": "assumed"},
            "restitution": {"value": body.restitution, "source": "assumed"},
        }
    )
    (folder / object_folder).mkdir(parents=True)
    write_ply(folder / entry.splats, splats)
    write_obj(folder / entry.mesh, [body.mesh])
    write_obj(folder / entry.collision, body.convex_pieces)
    write_urdf(folder / entry.urdf, entry)
    return entry
