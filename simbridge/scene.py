"""A stored scene, opened: draw it from any camera, or put it into PyBullet."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from reconstruct.core.errors import InputError
from reconstruct.runtime.devices import choose_device
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_manifest
from simbridge.core.arguments import pinhole_matrix, rigid_transform, whole_number
from simbridge.rendering.images import View, beside
from simbridge.rendering.scene_splats import scene_splats
from simbridge.rendering.splat_bodies import SplatBodies


@dataclass(frozen=True, eq=False)
class Scene:
    folder: Path
    manifest: Manifest = field(repr=False)
    device: torch.device
    splats: SplatBodies = field(repr=False)

    @cached_property
    def entities(self) -> EntityTable:
        """The scene's entity table, without robots. `View.ids` holds its indices."""
        return EntityTable(self.folder, self.manifest)

    def object_index(self, name: str) -> int:
        """Return an object's position in `manifest.objects`."""
        return self.entities.of_kind("object").index(self.entities.find("object", name))

    def render(
        self,
        intrinsics: ArrayLike,
        scene_from_camera: ArrayLike,
        width: int,
        height: int,
        poses: Mapping[str, ArrayLike] | None = None,
    ) -> View[np.ndarray]:
        """Draw the scene through a pinhole camera with OpenCV axes.

        `poses` maps names of objects to their `scene_from_object`. The others stay where they were scanned.
        """
        return self._draw(intrinsics, scene_from_camera, width, height, poses, batched=False).to_numpy()[0]

    def render_batch(
        self,
        intrinsics: ArrayLike,
        scene_from_camera: ArrayLike,
        width: int,
        height: int,
        poses: Mapping[str, ArrayLike] | None = None,
        *,
        tensors: bool = False,
    ) -> View[Any]:
        """`render` for V views at once. Each matrix is either one for all views, or a stack of V.

        The images have a leading axis of length V. With `tensors` they stay on the scene's device. One camera
        for all views is taken to be fixed, and only what the objects touch is drawn again.
        """
        views = self._draw(intrinsics, scene_from_camera, width, height, poses, batched=True)
        return views.to_tensors() if tensors else views.to_numpy()

    def _draw(
        self,
        intrinsics: ArrayLike,
        scene_from_camera: ArrayLike,
        width: int,
        height: int,
        poses: Mapping[str, ArrayLike] | None,
        batched: bool,
    ) -> View[Any]:
        if not isinstance(poses, Mapping | None):
            raise InputError(f"poses is a {type(poses).__name__}. Give a dict from object name to 4x4 pose.")
        intrinsics = pinhole_matrix("intrinsics", intrinsics, batched)
        scene_from_camera = rigid_transform("scene_from_camera", scene_from_camera, batched)
        width, height = whole_number("width", width, at_least=1), whole_number("height", height, at_least=1)
        given = {"intrinsics": intrinsics, "scene_from_camera": scene_from_camera}
        moved = {}
        for name, pose in (poses or {}).items():
            index, label = self.entities.find("object", name).index, f"poses[{name!r}]"
            moved[index] = given[label] = rigid_transform(label, pose, batched)
        count = _view_count(given)
        scene_from_body = np.broadcast_to(self.entities.poses(moved), (count, len(self.entities), 4, 4))
        fixed = count > 1 and intrinsics.ndim == scene_from_camera.ndim == 2
        views = self.splats.draw(intrinsics, scene_from_camera, width, height, scene_from_body, fixed)
        if not self.entities.of_kind("part"):
            return views
        return replace(views, ids=beside(views.ids, self.entities.instance_ids())[views.ids])

    def add_to(self, client: Any) -> dict[str, int]:
        """Add the static geometry and the objects to a `BulletClient` or a client id.

        Returns the body id of each object by name. Gravity and the time step are left alone.
        """
        # Imported here so that a host without PyBullet can still render.
        from reconstruct.physics.bodies import add_objects, add_static_geometry
        from reconstruct.physics.bullet import Client

        bullet = Client.borrow(client)
        add_static_geometry(bullet, self.folder, self.manifest, visible=True)
        bodies = add_objects(bullet, self.folder, self.manifest, visible=True)
        return {entry.name: body for entry, body in zip(self.manifest.objects, bodies, strict=True)}


def _view_count(matrices: Mapping[str, np.ndarray]) -> int:
    lengths = {name: len(stack) for name, stack in matrices.items() if stack.ndim == 3}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"The numbers of views differ: {listed}. Give one matrix, or one for each view.")
    return max(lengths.values(), default=1)


SceneLike = Scene | str | PathLike[str]


def load_scene(path: str | PathLike[str], device: str = "auto") -> Scene:
    """Open a scene folder. `device` ("auto", "cpu" or "cuda") is where it is rendered."""
    folder = scene_folder(path)
    manifest = read_manifest(folder)
    chosen = choose_device(device)
    return Scene(folder, manifest, chosen, scene_splats(folder, manifest, chosen))


def scene_folder(path: object) -> Path:
    if not isinstance(path, str | PathLike):
        raise InputError(f"A scene cannot be opened from {path!r:.60}. Give the path of its folder.")
    return Path(path).expanduser().resolve()


def as_scene(scene: SceneLike) -> Scene:
    return scene if isinstance(scene, Scene) else load_scene(scene)
