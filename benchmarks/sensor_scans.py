"""Scans of the demo's table from sensors whose calibration is not what their files state."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from reconstruct.core.pinhole import make_centered_intrinsics, make_pixel_rays
from reconstruct.core.transforms import look_at, rotation_about_z
from simbridge.demo.ray_casting import RayCaster
from simbridge.demo.tabletop import (
    COLOR_NOISE_LEVELS,
    FOCAL_LENGTH_WIDTHS,
    SUBPIXEL_OFFSETS,
    make_ray_caster,
    make_tabletop,
)

TARGET = np.array([0.0, 0.0, 0.03])
MIN_FACING = 0.15  # The cosine of the most grazing angle that gives depth.


@dataclass(frozen=True)
class Sensor:
    """The two cameras as they really are. Everything after the size and the focal length is not stated."""

    width: int = 320
    height: int = 240
    focal_length: float = FOCAL_LENGTH_WIDTHS  # In image widths.
    color_focal_scale: float = 1.0
    color_shift_px: tuple[float, float] = (0.0, 0.0)
    depth_focal_scale: float = 1.0
    color_from_depth: np.ndarray = field(default_factory=lambda: np.eye(4))
    depth_scale: float = 1.0
    depth_offset_m: float = 0.0

    @property
    def intrinsics(self) -> np.ndarray:
        return make_centered_intrinsics(self.focal_length * self.width, self.width, self.height)


class Shot(NamedTuple):
    """Poses are in the table's frame, and are the depth camera's."""

    sensor: Sensor
    pose: np.ndarray
    pose_at_photo: np.ndarray | None = None  # If the photo is taken at another moment.
    stated_pose: np.ndarray | None = None  # If the file gives another than the true one.


def look_from(azimuth_degrees: float, elevation_degrees: float, distance_m: float = 0.55) -> np.ndarray:
    """Return the pose of a camera that faces the middle of the table."""
    azimuth, elevation = np.radians([azimuth_degrees, elevation_degrees])
    outward = rotation_about_z(azimuth) @ (np.cos(elevation), 0, np.sin(elevation))
    return look_at(TARGET + distance_m * outward, TARGET)


def write_shots(folder: Path, shots: Iterable[Shot], seed: int = 0) -> Path:
    """Write frame files, each with an intrinsics file of its own, and return the folder."""
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for index, (sensor, pose, pose_at_photo, stated_pose) in enumerate(shots):
        stem = folder / f"frame-{index:06d}"
        color = _take_photo(sensor, pose if pose_at_photo is None else pose_at_photo, random)
        Image.fromarray(color).save(f"{stem}.color.jpg", quality=95, subsampling=0)
        Image.fromarray(_measure_depth(sensor, pose, random)).save(f"{stem}.depth.png", compress_level=1)
        np.savetxt(f"{stem}.intrinsics.txt", sensor.intrinsics)
        np.savetxt(f"{stem}.pose.txt", pose if stated_pose is None else stated_pose)
    return folder


def render_true_depth(intrinsics: np.ndarray, shape: tuple[int, ...], pose: np.ndarray) -> np.ndarray:
    """Return the depth that a perfect camera would measure."""
    return np.nan_to_num(
        _studio().cast(pose[:3, 3], make_pixel_rays(intrinsics, shape) @ pose[:3, :3].T)[1], posinf=0
    )


@cache
def _studio() -> RayCaster:
    return make_ray_caster(make_tabletop())


def _make_subpixel_rays(sensor: Sensor, intrinsics: np.ndarray, pose: np.ndarray) -> list[np.ndarray]:
    """Return the (H, W, 3) ray directions, in the table's frame, at each of several offsets in a pixel."""
    centers = make_pixel_rays(intrinsics, (sensor.height, sensor.width))
    return [
        (centers + np.append(offset, 0) / intrinsics[0, 0]) @ pose[:3, :3].T for offset in SUBPIXEL_OFFSETS
    ]


def _take_photo(sensor: Sensor, pose: np.ndarray, random: np.random.Generator) -> np.ndarray:
    intrinsics = sensor.intrinsics @ np.diag([sensor.color_focal_scale, sensor.color_focal_scale, 1])
    intrinsics[:2, 2] += sensor.color_shift_px
    pose = pose @ np.linalg.inv(sensor.color_from_depth)
    samples = [_studio().cast(pose[:3, 3], rays)[0] for rays in _make_subpixel_rays(sensor, intrinsics, pose)]
    color = 255 * np.mean(samples, axis=0)
    return (
        (color + COLOR_NOISE_LEVELS * random.standard_normal(color.shape))
        .round()
        .clip(0, 255)
        .astype(np.uint8)
    )


def _measure_depth(sensor: Sensor, pose: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return millimeters, with 1 mm of noise at half a meter, and holes on edges and at grazing angles."""
    intrinsics = sensor.intrinsics @ np.diag([sensor.depth_focal_scale, sensor.depth_focal_scale, 1])
    directions = _make_subpixel_rays(sensor, intrinsics, pose)
    _, distances, normals = zip(*(_studio().cast(pose[:3, 3], rays) for rays in directions), strict=True)
    depths = np.nan_to_num(np.array(distances), posinf=0)
    facing = np.abs((normals[0] * directions[0]).sum(axis=2)) / np.linalg.norm(directions[0], axis=2)
    depth = depths[0]
    known = (np.ptp(depths, axis=0) < 0.02 * depth) & (facing > MIN_FACING)
    noise = (0.0005 + 0.002 * depth**2) * random.standard_normal(depth.shape)
    return (
        (1000 * known * (sensor.depth_scale * depth + sensor.depth_offset_m + noise))
        .round()
        .astype(np.uint16)
    )
