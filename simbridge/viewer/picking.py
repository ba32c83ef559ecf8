"""Find what a click's ray hits, by rendering the scanned splats along it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import invert, look_at, transform_points
from reconstruct.scene.entities import BACKGROUND_INDEX
from reconstruct.scene.splat_ply import read_ply
from simbridge.rendering.scene_splats import SplatBodies
from simbridge.sim.world import World

PATCH_SIDE_PX = 9
FOCAL_LENGTH_PX = 700.0  # About that of a browser window, so that the patch shows what the user saw.
CAMERA_RADIUS_M = 0.05  # A ray that passes this near a camera hits its frustum.
MAX_RAY_LENGTH_M = 5.0  # This limits the rays to the robot and to the main support's plane.


@dataclass(frozen=True)
class Pick:
    """The target of a click. An "unscanned" point is where a ray that hit nothing meets the plane z = 0."""

    kind: Literal["object", "robot", "camera", "background", "unscanned"]
    point: np.ndarray  # In the frame of the object, if it is one, or else of the scene.
    name: str = ""  # That of the object, the fixture or the camera.

    def locate(self, world: World) -> np.ndarray:
        """Return the point in the scene frame."""
        if self.kind != "object":
            return self.point
        return transform_points(world.scene_from_body(world.bodies_by_name()[self.name]), self.point)


class Picker:
    """Picks in a world as it is now. Rays pass through the fill of what the scan did not see."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._entities = world.entities.of_kind("background", "object", "part", "fixture")
        parts = [read_ply(world.folder / entity.splats) for entity in self._entities]
        self._splats = SplatBodies.from_parts(parts, (0, 0, 0), torch.device("cpu"))

    def pick(
        self, origin: np.ndarray, direction: np.ndarray, cameras: Mapping[str, np.ndarray], with_robot: bool
    ) -> Pick | None:
        """Return the first thing along a ray, if any. `cameras` has the positions of those that are shown."""
        direction = direction / np.linalg.norm(direction)
        hits = [
            self._hit_splats(origin, direction),
            self._hit_robot(origin, direction) if with_robot else None,
            *(_hit_camera(origin, direction, name, position) for name, position in cameras.items()),
        ]
        if found := [hit for hit in hits if hit is not None]:
            return min(found, key=lambda hit: float(np.linalg.norm(hit.locate(self._world) - origin)))
        distance = -origin[2] / direction[2] if direction[2] else np.inf
        return Pick("unscanned", origin + distance * direction) if 0 < distance < MAX_RAY_LENGTH_M else None

    def _hit_splats(self, origin: np.ndarray, direction: np.ndarray) -> Pick | None:
        scene_from_body = self._world.scene_from_entities()
        poses = scene_from_body[None, [entity.index for entity in self._entities]]
        size = PATCH_SIDE_PX, PATCH_SIDE_PX
        intrinsics = make_centered_intrinsics(FOCAL_LENGTH_PX, *size)
        view = self._splats.render(intrinsics, look_at(origin, origin + direction), *size, poses)
        center = 0, PATCH_SIDE_PX // 2, PATCH_SIDE_PX // 2
        if not view.depth[center]:
            return None
        point = origin + float(view.depth[center]) * direction
        entity = self._entities[view.ids[center]].root
        if entity.index == BACKGROUND_INDEX:
            return Pick("background", point)
        return Pick("object", transform_points(invert(scene_from_body[entity.index]), point), entity.name)

    def _hit_robot(self, origin: np.ndarray, direction: np.ndarray) -> Pick | None:
        (hit,) = self._world.client.cast_rays(origin[None], (origin + MAX_RAY_LENGTH_M * direction)[None])
        return Pick("robot", np.array(hit.position)) if hit.body == self._world.robot.body else None


def _hit_camera(origin: np.ndarray, direction: np.ndarray, name: str, position: np.ndarray) -> Pick | None:
    along = (position - origin) @ direction
    gap = np.linalg.norm(origin + along * direction - position)
    # A camera at the user's own position would take every click.
    return Pick("camera", position, name) if gap < CAMERA_RADIUS_M < along / 2 else None
