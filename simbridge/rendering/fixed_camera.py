"""Place the default fixed camera where it shows the objects, and little that the scan did not see."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reconstruct.core.transforms import look_at, rotation_about_z
from reconstruct.scene.manifest import Camera, Manifest
from simbridge.core.poses import compute_heading
from simbridge.rendering.camera_placement import is_in_view, make_camera, make_square_model, resize_camera
from simbridge.sim.world import World

if TYPE_CHECKING:
    from simbridge.rendering.scene_splats import SplatBodies

# From higher up the hand hides what it works on, and from lower down objects hide each other.
PREFERRED_ELEVATION_RAD = np.radians(42)
MAX_OPTIONAL_ELEVATION_RAD = np.radians(55)  # The camera is higher only if every view of the scan was.
FIELD_OF_VIEW_RANGE_RAD = np.radians([35, 75])

# Scans are often taken from too close and too steeply for an arm to work under the camera. The camera moves
# back, and is lowered or turned by a limited angle, since splats look wrong from unseen directions.
MIN_CAMERA_DISTANCE_M = 0.75
LOWERINGS_RAD = np.radians([20, 10, 0])
TURNS_RAD = np.radians([15, -15, 45, -45, 90, -90, 180])
MAX_ANGLE_FROM_SCAN_RAD = np.radians(25)
# A robot's own camera is wider than it is high. It aims this far above the objects, to see the hand too.
AIM_HEIGHT_M = 0.12

# A place's costs, relative to that of one radian away from the preferred elevation.
ANGLE_FROM_SCAN_COST = 0.5
DISTANCE_COST = 0.3  # For a scan view that is e times nearer or farther than the camera should be.
INFERRED_COST = 2.0  # For an image that is wholly inferred.
HIDDEN_COST = 2.0  # For hiding all the objects behind the background.
PREVIEW_SIDE_PX = 24


class _Candidate(NamedTuple):
    scan_eye: np.ndarray  # The scan's viewpoint from which it is derived.
    eye: np.ndarray


def place_fixed_camera(world: World, focus: np.ndarray, radius: float, targets: np.ndarray) -> Camera:
    """Return a camera that sees `radius` around `focus`, and the (N, 3) points `targets`.

    It is near a view of the scan, where splats look best. A robot's own camera has a given field of view, so
    its distance is chosen to fit the radius instead.
    """
    scan_eyes = _list_scan_viewpoints(world.manifest, focus)
    default = focus + _make_direction(0.0, PREFERRED_ELEVATION_RAD) * max(MIN_CAMERA_DISTANCE_M, 2.5 * radius)
    search = _Search(world, focus, radius, targets, np.array(scan_eyes or [default]))
    if not scan_eyes:
        return search.make_camera(search.move_back(default, 0.0, PREFERRED_ELEVATION_RAD).eye)
    best = search.choose(search.list_lowered())
    return search.make_camera(search.choose([best, *search.list_turned(best)]).eye)


@dataclass(frozen=True)
class _Search:
    world: World
    focus: np.ndarray
    radius: float
    targets: np.ndarray
    scan_eyes: np.ndarray

    def list_lowered(self) -> list[_Candidate]:
        """Return places behind each of the scan's viewpoints, some lowered toward the preferred elevation."""
        candidates = {}
        for (number, eye), lowering in product(enumerate(self.scan_eyes), LOWERINGS_RAD):
            elevation = _compute_elevation(eye - self.focus)
            elevation -= np.clip(elevation - PREFERRED_ELEVATION_RAD, 0, lowering)
            if lowering == LOWERINGS_RAD.max() or elevation < MAX_OPTIONAL_ELEVATION_RAD:
                bearing = compute_heading(eye - self.focus)
                candidates[number, elevation] = self.move_back(eye, bearing, elevation)
        return list(candidates.values())

    def list_turned(self, start: _Candidate) -> list[_Candidate]:
        """Return places on the circle through `start`, where the scan looked from a similar direction."""
        offset = start.eye - self.focus
        bearings, elevation = compute_heading(offset) + TURNS_RAD, _compute_elevation(offset)
        turned = (self.move_back(start.scan_eye, bearing, elevation) for bearing in bearings)
        return [each for each in turned if self._measure_angle_from_scan(each.eye) < MAX_ANGLE_FROM_SCAN_RAD]

    def move_back(self, scan_eye: np.ndarray, bearing: float, elevation: float) -> _Candidate:
        """Return a place in this direction that is clear of the arm, or `scan_eye` if that is blocked."""
        model, focus = self.world.robot.model, self.focus
        if (own := model.fixed_camera) is None:
            distance = max(MIN_CAMERA_DISTANCE_M, float(np.linalg.norm(scan_eye - focus)))
        else:
            slope = np.tan(own.field_of_view / 2) * min(1.0, own.height / own.width)
            distance = max(MIN_CAMERA_DISTANCE_M * model.reach_scale, self.radius / slope)
        eye = focus + _make_direction(bearing, elevation) * distance
        is_blocked = self._find_blocked(np.array([scan_eye, (eye + 3 * focus) / 4]), eye).any()
        return _Candidate(scan_eye, scan_eye if is_blocked else eye)

    def make_camera(self, eye: np.ndarray) -> Camera:
        model = self.world.robot.model
        if model.fixed_camera is not None:
            aim = self.focus + np.array([0.0, 0.0, AIM_HEIGHT_M * model.reach_scale])
            return make_camera("fixed", "scene", look_at(eye, aim), model.fixed_camera)
        angle = np.clip(
            2 * np.arctan(self.radius / np.linalg.norm(eye - self.focus)), *FIELD_OF_VIEW_RANGE_RAD
        )
        return make_camera("fixed", "scene", look_at(eye, self.focus), make_square_model(angle))

    def choose(self, candidates: list[_Candidate]) -> _Candidate:
        costs = [self._compute_cost(candidate) for candidate in candidates]
        shares = self._measure_inferred([self.make_camera(candidate.eye) for candidate in candidates])
        return candidates[int(np.argmin(costs + INFERRED_COST * shares))]

    def _compute_cost(self, candidate: _Candidate) -> float:
        eye, wanted_distance = candidate.eye, max(MIN_CAMERA_DISTANCE_M, 2 * self.radius)
        scan_distance, distance = np.linalg.norm([candidate.scan_eye - self.focus, eye - self.focus], axis=1)
        hidden = self._find_blocked(self.targets + 0.1 * (eye - self.targets), eye).mean()
        return float(
            abs(_compute_elevation(eye - self.focus) - PREFERRED_ELEVATION_RAD)
            + ANGLE_FROM_SCAN_COST * self._measure_angle_from_scan(eye)
            + DISTANCE_COST * abs(np.log(scan_distance / wanted_distance))
            + max(0.0, np.log(MIN_CAMERA_DISTANCE_M / distance))  # The arm would pass close to it.
            + HIDDEN_COST * hidden
        )

    def _measure_angle_from_scan(self, eye: np.ndarray) -> float:
        offsets = np.vstack([eye, self.scan_eyes]) - self.focus
        directions = offsets / np.linalg.norm(offsets, axis=1, keepdims=True)
        return float(np.arccos((directions[1:] @ directions[0]).max().clip(-1, 1)))

    def _find_blocked(self, starts: np.ndarray, end: np.ndarray) -> np.ndarray:
        hits = self.world.client.cast_rays(starts, np.broadcast_to(end, starts.shape))
        return np.array([hit.body in self.world.statics for hit in hits])

    def _measure_inferred(self, cameras: list[Camera]) -> np.ndarray:
        """Return the share of each camera's image that the scan did not see. The CPU makes it repeatable."""
        from simbridge.rendering.inferred import render_inferred_shares

        small = [resize_camera(camera, PREVIEW_SIDE_PX) for camera in cameras]
        intrinsics = np.array([camera.intrinsics for camera in small])
        poses = np.array([camera.mount_from_camera for camera in small])
        bodies = np.repeat(self.world.entities.poses()[None], len(small), axis=0)
        shares = render_inferred_shares(
            self._splats, intrinsics, poses, small[0].width, small[0].height, bodies
        )
        return np.asarray(shares.mean(axis=(1, 2)))

    @cached_property
    def _splats(self) -> "SplatBodies":
        # Imported here because rollout workers load this module, and must not load PyTorch.
        import torch

        from simbridge.rendering.scene_splats import load_scene_splats

        manifest = self.world.manifest.without_fill().model_copy(update={"light": None})
        return load_scene_splats(self.world.entities.folder, manifest, torch.device("cpu"))


def _list_scan_viewpoints(manifest: Manifest, focus: np.ndarray) -> list[np.ndarray]:
    """Return the positions of the scan's cameras that saw `focus`, or of all of them if none did."""
    cameras = [camera for camera in manifest.scan_cameras if camera.mount == "scene"]
    eyes = [np.array(camera.mount_from_camera)[:3, 3] for camera in cameras]
    in_view = [eye for eye, camera in zip(eyes, cameras, strict=True) if is_in_view(camera, focus)]
    return [eye for eye in in_view or eyes if np.linalg.norm(eye - focus) > 0.05]


def _compute_elevation(offset: np.ndarray) -> float:
    return float(np.arcsin(offset[2] / np.linalg.norm(offset)))


def _make_direction(bearing: float, elevation: float) -> np.ndarray:
    return rotation_about_z(bearing) @ (np.cos(elevation), 0.0, np.sin(elevation))
