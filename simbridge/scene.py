"""An opened scene: list its objects and cameras, render it, or add it to a PyBullet client.

PyBullet is imported by the methods that use it, so that rendering alone does not load it.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.pinhole import scale_and_crop
from reconstruct.runtime.devices import choose_device
from reconstruct.runtime.hashing import hash_value
from reconstruct.scene.entities import HIDDEN_POSE, EntityTable
from reconstruct.scene.manifest import Camera, Manifest
from reconstruct.scene.reader import read_manifest
from simbridge.core.arguments import check_integer, check_intrinsics_matrix, check_rigid_transform
from simbridge.rendering.backdrops import BackdropRenderer
from simbridge.rendering.images import View, as_array_like
from simbridge.rendering.scene_splats import SplatBodies, load_scene_splats


@dataclass(frozen=True, eq=False)
class ObjectInfo:
    """A movable object, as the scene stores it."""

    name: str
    pose: np.ndarray  # The 4x4 `scene_from_object`.
    size: np.ndarray  # Its extent along its own axes, in meters.
    mass: float  # In kilograms.
    friction: float

    def __repr__(self) -> str:
        return (
            f"ObjectInfo({self.name!r}, position={_format_vector(self.pose[:3, 3])}, "
            f"size={_format_vector(self.size)}, mass={self.mass:.3g}, friction={self.friction:.3g})"
        )


@dataclass(frozen=True, eq=False)
class CameraInfo:
    """A camera that policies see through. It is a pinhole camera with OpenCV axes."""

    name: str
    mount: str  # "scene" for a fixed camera, or "tool" for one on the robot's end effector.
    width: int
    height: int
    intrinsics: np.ndarray = field(repr=False)
    mount_from_camera: np.ndarray = field(repr=False)


Record = TypeVar("Record", ObjectInfo, CameraInfo)


class NamedList(Generic[Record]):
    """A read-only list whose items can also be looked up by name."""

    def __init__(self, kind: str, records: Iterable[Record]) -> None:
        self._kind = kind
        self._records: list[Record] = list(records)

    @property
    def names(self) -> list[str]:
        return [record.name for record in self]

    def __getitem__(self, key: int | str) -> Record:
        if not isinstance(key, str):
            return self._records[key]
        if key not in self.names:
            raise unknown_name_error(self._kind, key, self.names)
        return self._records[self.names.index(key)]

    def __contains__(self, item: object) -> bool:
        return item in self.names or item in self._records

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        return "[" + ",\n ".join(map(repr, self)) + "]"


@dataclass(frozen=True, eq=False)
class Scene:
    """A scene folder, with its splats loaded on `device`. `load_scene` opens one."""

    folder: Path
    manifest: Manifest = field(repr=False)
    device: torch.device
    splats: SplatBodies = field(repr=False)

    @cached_property
    def entities(self) -> EntityTable:
        """The scene's entity table, without robots. `View.ids` holds its indices."""
        return EntityTable(self.folder, self.manifest)

    @property
    def objects(self) -> NamedList[ObjectInfo]:
        """The movable objects. `objects[i]` has the id i + 1 in rendered images."""
        records = [
            ObjectInfo(
                entry.name,
                np.array(entry.scene_from_object),
                np.array(entry.size),
                entry.mass.value,
                entry.friction.value,
            )
            for entry in self.manifest.objects
        ]
        return NamedList("object", records)

    @property
    def cameras(self) -> NamedList[CameraInfo]:
        """The cameras that policies see through."""
        records = [
            CameraInfo(
                entry.name,
                entry.mount,
                entry.width,
                entry.height,
                np.array(entry.intrinsics),
                np.array(entry.mount_from_camera),
            )
            for entry in self.manifest.cameras
        ]
        return NamedList("camera", records)

    def without_fill(self) -> "Scene":
        """Return the scene without its fill, so that a pixel has depth only where the scan saw something."""
        return self if self.manifest.background.fill is None else self._unfilled

    @cached_property
    def _unfilled(self) -> "Scene":
        manifest = self.manifest.without_fill()
        return replace(self, manifest=manifest, splats=load_scene_splats(self.folder, manifest, self.device))

    def object_index(self, name: str) -> int:
        """Return an object's position in `manifest.objects`."""
        return self.entities.of_kind("object").index(self.entities.find("object", name))

    def render(
        self,
        intrinsics: ArrayLike | None = None,
        scene_from_camera: ArrayLike | None = None,
        width: int | None = None,
        height: int | None = None,
        poses: Mapping[str, ArrayLike] | None = None,
        *,
        camera: str | CameraInfo | None = None,
        client: Any = None,
    ) -> View[np.ndarray]:
        """Render the scene, without the robot, from one of its cameras or from any pinhole camera.

        Args:
            intrinsics: The 3x3 matrix of a camera of your own, which also needs the next three arguments.
            scene_from_camera: Its 4x4 pose, with OpenCV axes.
            width: The image's width in pixels. With `camera`, one side alone keeps the aspect ratio, and both
                scale the camera's image until it covers them and crop it about its center.
            height: The image's height in pixels.
            poses: The 4x4 `scene_from_object` of any objects to move, by name.
            camera: One of `cameras`, or its name. A wrist camera is where the robot's rest posture puts it.
                A camera with a backdrop shows it.
            client: A PyBullet client that `add_to` has filled. Objects and their joints are drawn as they are
                there now, and objects that were removed from it are left out.

        Returns:
            The color, depth and object id images.

        Raises:
            InputError: An argument is missing or malformed, a name is unknown, or `client` lacks this scene.
        """
        if camera is not None:
            if intrinsics is not None or scene_from_camera is not None:
                raise InputError("Give either camera, or intrinsics and scene_from_camera, but not both.")
            intrinsics, scene_from_camera, width, height = self._resolve_camera(camera, width, height)
        elif intrinsics is None or scene_from_camera is None or width is None or height is None:
            raise InputError("Give camera=NAME, or all of intrinsics, scene_from_camera, width and height.")
        if client is not None and poses is not None:
            raise InputError("Give either poses or client, but not both. Move the objects in the client.")
        name = camera.name if isinstance(camera, CameraInfo) else camera
        stored = next((entry for entry in self.manifest.cameras if entry.name == name), None)
        views = self._render_views(
            intrinsics, scene_from_camera, width, height, poses, batched=False, client=client, stored=stored
        )
        return views.to_numpy()[0]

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
        """Render V views at once. Each matrix is either one for all views or a stack of V.

        If all views share one camera, only the pixels that the objects cover are rendered for each view.

        Args:
            intrinsics: The 3x3 camera matrix.
            scene_from_camera: The camera's 4x4 pose, with OpenCV axes.
            width, height: The image size in pixels.
            poses: The 4x4 `scene_from_object` of any objects to move, by name.
            tensors: Whether to return tensors on the scene's device instead of NumPy arrays.

        Returns:
            The color, depth and object id images, each with a leading axis of length V.

        Raises:
            InputError: An argument is malformed, a name is unknown, or the stacks differ in length.
        """
        views = self._render_views(intrinsics, scene_from_camera, width, height, poses, batched=True)
        return views.to_tensors() if tensors else views.to_numpy()

    def _render_views(
        self,
        intrinsics: ArrayLike,
        scene_from_camera: ArrayLike,
        width: int,
        height: int,
        poses: Mapping[str, ArrayLike] | None,
        batched: bool,
        client: Any = None,
        stored: Camera | None = None,
    ) -> View[Any]:
        if not isinstance(poses, Mapping | None):
            raise InputError(f"poses is a {type(poses).__name__}. Give a dict from object name to 4x4 pose.")
        intrinsics = check_intrinsics_matrix("intrinsics", intrinsics, batched)
        scene_from_camera = check_rigid_transform("scene_from_camera", scene_from_camera, batched)
        width, height = check_integer("width", width, at_least=1), check_integer("height", height, at_least=1)
        matrices = {"intrinsics": intrinsics, "scene_from_camera": scene_from_camera}
        moved = {} if client is None else self._read_poses(client)
        for name, pose in (poses or {}).items():
            index, label = self.entities.find("object", name).index, f"poses[{name!r}]"
            moved[index] = matrices[label] = check_rigid_transform(label, pose, batched)
        count = _count_views(matrices)
        scene_from_body = np.broadcast_to(self.entities.poses(moved), (count, len(self.entities), 4, 4))
        fixed = count > 1 and intrinsics.ndim == scene_from_camera.ndim == 2
        views = self.splats.render(intrinsics, scene_from_camera, width, height, scene_from_body, fixed)
        if stored is not None and stored.backdrop is not None:
            lens = stored.model_copy(
                update={"intrinsics": intrinsics.tolist(), "width": width, "height": height}
            )
            views = self._backdrops.composite(views, lens, scene_from_camera, scene_from_body, fixed)
        if not self.entities.of_kind("part"):
            return views
        return replace(views, ids=as_array_like(views.ids, self.entities.instance_ids())[views.ids])

    @cached_property
    def _backdrops(self) -> BackdropRenderer:
        return BackdropRenderer(self.splats, self.folder)

    def add_to(self, client: Any) -> dict[str, int]:
        """Add the static geometry and the objects to PyBullet, without changing gravity or the time step.

        Args:
            client: A `BulletClient` or a client id.

        Returns:
            The body id of each object, by name.
        """
        from reconstruct.physics.bodies import add_objects, add_static_geometry
        from reconstruct.physics.bullet import Client

        self.check_files()
        bullet = Client.borrow(client)
        add_static_geometry(bullet, self.folder, self.manifest, visible=True)
        added = add_objects(bullet, self.folder, self.manifest, visible=True)
        bodies = dict(zip(self.objects.names, added, strict=True))
        for name, body in bodies.items():
            bullet.set_label(body, self._label_key, name)
        return bodies

    def check_files(self) -> None:
        """Raise `InputError` if an edit or a build has removed a file since the scene was opened."""
        for name in self.manifest.files():
            if not (self.folder / name).is_file():
                raise InputError(
                    f"{self.folder} has changed since it was opened: {name} is gone. "
                    "Use the scene that simbridge.edit returned, or call load_scene again."
                )

    @property
    def _label_key(self) -> str:
        """The key under which this scene's bodies are labeled in a client, to tell them from others."""
        return f"simbridge/{hash_value(self.folder)}"

    def _read_poses(self, client: Any) -> dict[int, np.ndarray]:
        """Return the present poses of the objects and their parts in a client, by entity index."""
        from reconstruct.physics.bodies import read_object_poses
        from reconstruct.physics.bullet import Client

        bullet = Client.borrow(client)
        bodies = bullet.find_labeled_bodies(self._label_key)
        if self.objects and not bodies:
            raise InputError(f"The client has no object of {self.folder}. Call scene.add_to(client) first.")
        object_poses = read_object_poses(bullet, bodies)
        poses = {}
        for base in self.entities.of_kind("object"):
            poses[base.index] = object_poses.get(base.name, HIDDEN_POSE)
        for part in self.entities.of_kind("part"):
            if part.root.name in bodies:
                body = bodies[part.root.name]
                poses[part.index] = bullet.get_link_poses(body, [bullet.get_link_indices(body)[part.link]])[0]
        return poses

    def _resolve_camera(
        self, choice: str | CameraInfo, width: int | None, height: int | None
    ) -> tuple[np.ndarray, np.ndarray, int, int]:
        """Return a camera's intrinsics, pose in the scene, width and height, at the requested size."""
        if not self.cameras:
            raise InputError(f"{self.folder} has no cameras. Give intrinsics, scene_from_camera and a size.")
        camera = choice if isinstance(choice, CameraInfo) else self.cameras[str(choice)]
        width = None if width is None else check_integer("width", width, at_least=1)
        height = None if height is None else check_integer("height", height, at_least=1)
        scale = width / camera.width if width else (height or camera.height) / camera.height
        width = width or max(1, round(scale * camera.width))
        height = height or max(1, round(scale * camera.height))
        intrinsics = scale_and_crop(camera.intrinsics, (camera.width, camera.height), (width, height))
        scene_from_mount = self._scene_from_resting_tool if camera.mount == "tool" else np.eye(4)
        return intrinsics, scene_from_mount @ camera.mount_from_camera, width, height

    @cached_property
    def _scene_from_resting_tool(self) -> np.ndarray:
        from simbridge.sim.world import World

        with closing(World(self.folder, self.manifest)) as world:
            return world.robot.scene_from_tool()


def _format_vector(vector: np.ndarray) -> str:
    return "(" + ", ".join(f"{value:.3f}" for value in vector) + ")"


def _count_views(matrices: Mapping[str, np.ndarray]) -> int:
    lengths = {name: len(stack) for name, stack in matrices.items() if stack.ndim == 3}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"The numbers of views differ: {listed}. Give one matrix, or one for each view.")
    return max(lengths.values(), default=1)


SceneLike = Scene | str | PathLike[str]


def load_scene(path: str | PathLike[str], device: str = "auto") -> Scene:
    """Open a scene folder.

    Args:
        path: The folder that `simbridge build` wrote.
        device: Where the scene is rendered: "auto", "cpu" or "cuda".

    Returns:
        The scene, with its splats loaded on that device.

    Raises:
        InputError: The folder is not a readable scene, or the device is unavailable.
    """
    folder = resolve_scene_folder(path)
    manifest = read_manifest(folder)
    render_device = choose_device(device)
    return Scene(folder, manifest, render_device, load_scene_splats(folder, manifest, render_device))


def resolve_scene_folder(path: object) -> Path:
    if not isinstance(path, str | PathLike):
        raise InputError(f"A scene cannot be opened from {path!r:.60}. Give the path of its folder.")
    return Path(path).expanduser().resolve()


def as_scene(scene: SceneLike) -> Scene:
    return scene if isinstance(scene, Scene) else load_scene(scene)
