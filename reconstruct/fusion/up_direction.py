"""Find which way is up, and the surface under what the cameras look at. The scan's own axes are not used."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial import ConvexHull

from reconstruct.core.transforms import invert, look_at, make_pose, transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull
from reconstruct.fusion.region_of_interest import RegionOfInterest

MAX_PLANES = 10
RANSAC_HYPOTHESES = 200
MIN_PLANE_SHARE = 0.005
# A point is on a plane within this share of its depth. At 0.015 a tilted plane ran through both a floor and
# the boards on it, 18 mm thick and seen from half a metre.
INLIER_DEPTH_SHARE = 0.007
MIN_INLIER_COSINE = np.cos(np.radians(30))


@dataclass(frozen=True)
class Plane:
    normal: np.ndarray  # Towards the cameras that saw it.
    offset: float
    inliers: np.ndarray  # Which points of the sample lie on it.
    share: float  # Their share of the attention.

    def heights(self, points: np.ndarray) -> np.ndarray:
        return points @ self.normal - self.offset


def find_planes(seen: RegionOfInterest) -> list[Plane]:
    """Planes in order of the attention that they got, by RANSAC on points with normals."""
    random = np.random.default_rng(0)
    planes: list[Plane] = []
    free = np.ones(len(seen.points), bool)
    while len(planes) < MAX_PLANES and np.count_nonzero(free) >= RANSAC_HYPOTHESES:
        drawn = random.choice(np.flatnonzero(free), 20 * RANSAC_HYPOTHESES)
        normals = seen.normals[drawn[:RANSAC_HYPOTHESES]]
        offsets = np.einsum("ij,ij->i", normals, seen.points[drawn[:RANSAC_HYPOTHESES]])
        votes = _find_inliers(seen, drawn, normals, offsets).sum(axis=0)
        fits = [_refine_plane(seen, free, normals[best], offsets[best]) for best in np.argsort(-votes)[:3]]
        plane = max(fits, key=lambda fit: fit.share)
        if plane.share < MIN_PLANE_SHARE:
            break
        planes.append(plane)
        free &= ~plane.inliers
    return sorted(planes, key=lambda plane: -plane.share)


def _fit_plane(points: np.ndarray, weights: np.ndarray, towards: np.ndarray) -> tuple[np.ndarray, float]:
    """The normal, on the side of `towards`, and the offset of the least-squares plane."""
    centre = np.average(points, axis=0, weights=weights)
    normal = np.linalg.eigh((points - centre).T @ ((points - centre) * weights[:, None]))[1][:, 0]
    normal = normal if normal @ towards > 0 else -normal
    return normal, float(normal @ centre)


def _find_inliers(
    seen: RegionOfInterest, rows: np.ndarray | slice, normals: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    near = np.abs(seen.points[rows] @ normals.T - offsets) < INLIER_DEPTH_SHARE * seen.depths[rows, None]
    return near & (seen.normals[rows] @ normals.T > MIN_INLIER_COSINE)


def _refine_plane(seen: RegionOfInterest, free: np.ndarray, normal: np.ndarray, offset: float) -> Plane:
    for _ in range(8):
        members = _find_inliers(seen, slice(None), normal[None], np.array([offset]))[:, 0] & free
        if np.count_nonzero(members) < 3:
            break
        normal, offset = _fit_plane(seen.points[members], seen.depths[members] ** -2.0, normal)
    return Plane(normal, offset, members, float(members.mean()))


MIN_PARALLEL_COSINE = np.cos(np.radians(8))
TYPICAL_ROLL_RAD = 0.25  # Radians off level, in landscape or in portrait.
MIN_RIVAL_SHARE = 0.25  # A level surface with less attention than this share of another's does not count.

# In units of the subject's distance.
LOAD_HEIGHT_RANGE = (0.02, 0.25)  # What is this high above a plane stands on it.
MIN_SUPPORT_DROP = 0.3  # A surface that is less high above another is the top of something that lies on it.
MIN_BARE_TABLE_WIDTH = 0.9  # A bare surface is a table if it is this wide, and else the top of an object.
MIN_SUPPORT_WIDTH = 0.3  # What is narrower than this may be a patch of something round.
MAX_FOCUS_RADIUS = 0.65  # Half of the attention lies within this of the focus, unless the scan is a sweep.

MIN_TABLE_HEIGHT_M = 0.35

# Shares of the attention.
MIN_LOAD_SHARE = 0.03  # More than a knob on a lid.
MIN_TABLE_LOAD_SHARE = 0.002
MIN_SUPPORT_SHARE = 0.03


@dataclass(frozen=True)
class GroundPlane:
    scene_from_scan: np.ndarray
    noise: float  # How far the support's surface strays from z = 0.
    warnings: list[BuildWarning]


def find_ground_plane(seen: RegionOfInterest) -> GroundPlane:
    planes = [plane for plane in find_planes(seen) if np.median(plane.heights(seen.cameras[:, :3, 3])) > 0]
    if not planes:
        up = -seen.cameras[:, :3, 1].sum(axis=0) + 1e-9
        up /= np.linalg.norm(up)
        frame = _make_scene_frame(seen, up, float(np.quantile(seen.points @ up, 0.01)))
        problem = "The scan shows no flat support. Up is taken from how the camera was held."
        return GroundPlane(
            frame,
            INLIER_DEPTH_SHARE * seen.distance,
            [BuildWarning("unclear_support", f"{problem} Scan the table or floor too.")],
        )
    up = max(planes, key=lambda plane: _score_as_support(plane, seen, planes)).normal
    support = _choose_main_support(
        [plane for plane in planes if plane.normal @ up > MIN_PARALLEL_COSINE], seen, planes
    )
    frame = _make_scene_frame(seen, support.normal, support.offset)
    points = transform_points(frame, seen.points)
    spread = seen.quantile(np.linalg.norm(points[:, :2], axis=1), 0.5)
    warnings = []
    if (
        spread > MAX_FOCUS_RADIUS * seen.distance
        or support.share < MIN_SUPPORT_SHARE
        or _measure_width(support, seen) < MIN_SUPPORT_WIDTH
    ):
        height = np.median(support.heights(seen.cameras[:, :3, 3]))
        warnings.append(
            BuildWarning(
                "unclear_support",
                f"The scan has no one clear support, as in a sweep of a room. "
                f"The surface {height:.2f} m below the camera is taken. "
                "For a table or a bench, keep it in the middle of the view and circle it.",
            )
        )
    return GroundPlane(frame, float(np.sqrt(np.mean(points[support.inliers, 2] ** 2))), warnings)


def _score_as_support(plane: Plane, seen: RegionOfInterest, planes: list[Plane]) -> float:
    """A support is well seen, has the cameras and the scene above it, and carries things.

    People also hold a camera level with it, and more often upright than not.
    """
    in_camera = plane.normal @ seen.cameras[:, :3, :3]
    roll = np.sqrt(np.mean(in_camera[:, :2] ** 2, axis=0)).min()
    held_level = 0.1 + np.exp(-0.5 * (roll / TYPICAL_ROLL_RAD) ** 2)
    held_upright = 1 - 0.7 * in_camera[:, 1].mean()
    cameras_above = np.mean(plane.heights(seen.cameras[:, :3, 3]) > 0)
    scene_above = np.mean(plane.heights(seen.points) > -4 * INLIER_DEPTH_SHARE * seen.depths)
    evidence = plane.share**0.5 * (0.01 + _measure_load(plane, seen, planes)) ** 0.25
    return float(evidence * held_level * held_upright * cameras_above**4 * scene_above)


def _choose_main_support(levels: list[Plane], seen: RegionOfInterest, planes: list[Plane]) -> Plane:
    """Of parallel planes, the highest that is not merely the top of an object."""
    most = max(plane.share for plane in levels)
    rivals = [
        plane
        for plane in levels
        if not any(_is_bend_of(plane, other, seen) for other in levels)
        and (plane.share >= MIN_RIVAL_SHARE * most or _measure_load(plane, seen, planes) > 0.1)
    ]
    rivals.sort(key=lambda plane: -np.median(seen.points[plane.inliers] @ levels[0].normal))
    for plane, lower in pairwise(rivals):
        drop = -np.median(plane.heights(seen.points[lower.inliers]))
        loaded = _measure_load(plane, seen, planes) > (
            MIN_TABLE_LOAD_SHARE if drop > MIN_TABLE_HEIGHT_M else MIN_LOAD_SHARE
        )
        if drop > MIN_SUPPORT_DROP * seen.distance and (
            loaded or _measure_width(plane, seen) > MIN_BARE_TABLE_WIDTH
        ):
            return plane
    return rivals[-1]


def _is_bend_of(plane: Plane, other: Plane, seen: RegionOfInterest) -> bool:
    """Whether a plane is only a part of a larger one that the sensor bent."""
    apart = abs(np.median(other.heights(seen.points[plane.inliers])))
    return bool(
        other.share > 2 * plane.share
        and apart < 3 * INLIER_DEPTH_SHARE * np.median(seen.depths[plane.inliers])
    )


def _outline_plane(plane: Plane, seen: RegionOfInterest) -> tuple[ConvexHull, np.ndarray]:
    """The plane's outline without its strays, and every point's place in the plane."""
    places = transform_points(invert(look_at((0, 0, 0), plane.normal)), seen.points)[:, :2]
    own = places[plane.inliers]
    distances = np.linalg.norm(own - np.median(own, axis=0), axis=1)
    return convex_hull_2d(own[distances <= np.quantile(distances, 0.98)]), places


def _measure_width(plane: Plane, seen: RegionOfInterest) -> float:
    return float(np.sqrt(_outline_plane(plane, seen)[0].volume)) / seen.distance


def _measure_load(plane: Plane, seen: RegionOfInterest, planes: list[Plane]) -> float:
    """The share of attention on what stands on the plane. A table does not count as standing on its wall."""
    hull, places = _outline_plane(plane, seen)
    heights = plane.heights(seen.points) / seen.distance
    standing = (heights > LOAD_HEIGHT_RANGE[0]) & (heights < LOAD_HEIGHT_RANGE[1])
    for other in planes:
        if other.share > plane.share / 3 and other.normal @ plane.normal < MIN_PARALLEL_COSINE:
            standing &= ~other.inliers
    return np.count_nonzero(distance_outside_hull(hull, places[standing]) < 0) / len(places)


def _make_scene_frame(seen: RegionOfInterest, up: np.ndarray, offset: float) -> np.ndarray:
    """The origin is under the focus, and x is to the first camera's right."""
    right = next(axis for axis in seen.cameras[0, :3, :3].T if abs(axis @ up) < 0.7)
    y = np.cross(up, right) / np.linalg.norm(np.cross(up, right))
    rotation = np.stack([np.cross(y, up), y, up])
    focus = seen.quantile(seen.points @ rotation.T, 0.5)
    return make_pose(rotation, (-focus[0], -focus[1], -offset))
