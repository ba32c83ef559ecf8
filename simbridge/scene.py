"""A stored scene, opened: draw it from any camera, or put it into PyBullet."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from reconstruct.devices import choose_device
from reconstruct.errors import InputError, unknown_name
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_manifest
from reconstruct.splats.ply import read_ply
from simbridge.arguments import pinhole_matrix, rigid_transform, whole_number
from simbridge.sensors.splat_bodies import SplatBodies, View


@dataclass(frozen=True, eq=False)
class Scene:
    folder: Path
    manifest: Manifest = field(repr=False)
    device: torch.device
    splats: SplatBodies = field(repr=False)  # Body 0 is the background, and body i + 1 is object i.

    def object_index(self, name: str) -> int:
        names = [entry.name for entry in self.manifest.objects]
        if name not in names:
            raise unknown_name("object", str(name), names)
        return names.index(name)

    def render(
        self,
        intrinsics: ArrayLike,
        scene_from_camera: ArrayLike,
        width: int,
        height: int,
        poses: Mapping[str, ArrayLike] | None = None,
    ) -> View:
        """Draw the scene through a pinhole camera with OpenCV axes.

        `poses` maps names of objects to their `scene_from_object`. The others stay where they were scanned.
        """
        if not isinstance(poses, Mapping | None):
            raise InputError(f"poses is a {type(poses).__name__}. Give a dict from object name to 4x4 pose.")
        scene_from_body = np.array([np.eye(4), *(entry.scene_from_object for entry in self.manifest.objects)])
        for name, pose in (poses or {}).items():
            scene_from_body[self.object_index(name) + 1] = rigid_transform(f"poses[{name!r}]", pose)
        return self.splats.draw(
            pinhole_matrix("intrinsics", intrinsics),
            rigid_transform("scene_from_camera", scene_from_camera),
            whole_number("width", width, at_least=1),
            whole_number("height", height, at_least=1),
            scene_from_body,
        )

    def add_to(self, client: Any) -> dict[str, int]:
        """Add the static geometry and the objects to a `BulletClient` or a client id.

        Returns the body id of each object by name. Gravity and the time step are left alone.
        """
        # Imported here so that a host without PyBullet can still render.
        from simbridge.physics.bodies import add_objects, add_static_geometry
        from simbridge.physics.bullet import Client

        bullet = Client.borrow(client)
        add_static_geometry(bullet, self.folder, self.manifest, visible=True)
        bodies = add_objects(bullet, self.folder, self.manifest, visible=True)
        return {entry.name: body for entry, body in zip(self.manifest.objects, bodies, strict=True)}


SceneLike = Scene | str | PathLike[str]


def load_scene(path: str | PathLike[str], device: str = "auto") -> Scene:
    """Open a scene folder. `device` ("auto", "cpu" or "cuda") is where it is rendered."""
    folder = scene_folder(path)
    manifest = read_manifest(folder)
    chosen = choose_device(device)
    files = [manifest.background.splats, *(entry.splats for entry in manifest.objects)]
    parts = [read_ply(folder / name) for name in files]
    return Scene(folder, manifest, chosen, SplatBodies.of(parts, manifest.background.color, chosen))


def scene_folder(path: object) -> Path:
    if not isinstance(path, str | PathLike):
        raise InputError(f"A scene cannot be opened from {path!r:.60}. Give the path of its folder.")
    return Path(path).expanduser().resolve()


def as_scene(scene: SceneLike) -> Scene:
    return scene if isinstance(scene, Scene) else load_scene(scene)
