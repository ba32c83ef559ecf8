"""Find the up direction and the main support by RANSAC plane fitting. The scan's own axes are not used."""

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
# the boards on it, 18 mm thick and seen from half a meter.
INLIER_DEPTH_SHARE = 0.007
MIN_INLIER_COSINE = np.cos(np.radians(30))

MIN_PARALLEL_COSINE = np.cos(np.radians(8))
TYPICAL_ROLL_RAD = 0.25  # How far off level a hand-held camera is, in landscape or in portrait.
MIN_RIVAL_SHARE = 0.25  # A level plane with fewer inliers, relative to the largest one, is ignored.

# These lengths are multiples of the distance from the camera to the subject.
LOAD_HEIGHT_RANGE = (0.02, 0.25)  # Points at these heights above a plane count as objects on it.
MIN_SUPPORT_DROP = 0.3  # A plane that is less far above another is the top of an object.
MIN_BARE_TABLE_WIDTH = 0.9  # A bare surface is a table if it is this wide, and else the top of an object.
MIN_SUPPORT_WIDTH = 0.3  # A narrower plane may be a patch of a curved surface.
MAX_FOCUS_RADIUS = 0.65  # Half of the points lie this near the origin, unless the scan sweeps a room.

MIN_TABLE_HEIGHT_M = 0.35

# These are shares of the points in the region of interest.
MIN_LOAD_SHARE = 0.03  # The least share for objects on a plane. A knob on a lid has less.
MIN_TABLE_LOAD_SHARE = 0.002
MIN_SUPPORT_SHARE = 0.03


@dataclass(frozen=True)
class Plane:
    normal: np.ndarray  # The normal points toward the cameras that saw the plane.
    offset: float
    inliers: np.ndarray  # A mask over the points of the region of interest.
    share: float  # The inliers' share of those points.

    def heights(self, points: np.ndarray) -> np.ndarray:
        return points @ self.normal - self.offset


def find_planes(region: RegionOfInterest) -> list[Plane]:
    """Fit planes to the region of interest by sequential RANSAC. Return them with the largest first."""
    random = np.random.default_rng(0)
    planes: list[Plane] = []
    unassigned = np.ones(len(region.points), bool)
    while len(planes) < MAX_PLANES and np.count_nonzero(unassigned) >= RANSAC_HYPOTHESES:
        rows = random.choice(np.flatnonzero(unassigned), 20 * RANSAC_HYPOTHESES)
        normals = region.normals[rows[:RANSAC_HYPOTHESES]]
        offsets = np.einsum("ij,ij->i", normals, region.points[rows[:RANSAC_HYPOTHESES]])
        votes = _find_inliers(region, rows, normals, offsets).sum(axis=0)
        best = np.argsort(-votes)[:3]
        fits = [_refine_plane(region, unassigned, normals[index], offsets[index]) for index in best]
        plane = max(fits, key=lambda fit: fit.share)
        if plane.share < MIN_PLANE_SHARE:
            break
        planes.append(plane)
        unassigned &= ~plane.inliers
    return sorted(planes, key=lambda plane: -plane.share)


def _fit_plane(points: np.ndarray, weights: np.ndarray, towards: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the normal and offset of the weighted least-squares plane. The normal faces `towards`."""
    center = np.average(points, axis=0, weights=weights)
    normal = np.linalg.eigh((points - center).T @ ((points - center) * weights[:, None]))[1][:, 0]
    normal = normal if normal @ towards > 0 else -normal
    return normal, float(normal @ center)


def _find_inliers(
    region: RegionOfInterest, rows: np.ndarray | slice, normals: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    near = np.abs(region.points[rows] @ normals.T - offsets) < INLIER_DEPTH_SHARE * region.depths[rows, None]
    return near & (region.normals[rows] @ normals.T > MIN_INLIER_COSINE)


def _refine_plane(region: RegionOfInterest, free: np.ndarray, normal: np.ndarray, offset: float) -> Plane:
    for _ in range(8):
        inliers = _find_inliers(region, slice(None), normal[None], np.array([offset]))[:, 0] & free
        if np.count_nonzero(inliers) < 3:
            break
        normal, offset = _fit_plane(region.points[inliers], region.depths[inliers] ** -2.0, normal)
    return Plane(normal, offset, inliers, float(inliers.mean()))


@dataclass(frozen=True)
class GroundPlane:
    scene_from_scan: np.ndarray
    noise: float  # The RMS distance of the support's surface from z = 0, in meters.
    warnings: list[BuildWarning]


def find_ground_plane(region: RegionOfInterest) -> GroundPlane:
    """Choose the main support, and return the scene frame that puts it at z = 0, with any warning."""
    cameras = region.cameras[:, :3, 3]
    planes = [plane for plane in find_planes(region) if np.median(plane.heights(cameras)) > 0]
    if not planes:
        up = -region.cameras[:, :3, 1].sum(axis=0) + 1e-9
        up /= np.linalg.norm(up)
        frame = _make_scene_frame(region, up, float(np.quantile(region.points @ up, 0.01)))
        text = "The scan shows no flat support. Up is taken from how the camera was held."
        warning = BuildWarning("unclear_support", f"{text} Scan the table or floor too.")
        return GroundPlane(frame, INLIER_DEPTH_SHARE * region.distance, [warning])
    up = max(planes, key=lambda plane: _score_as_support(plane, region, planes)).normal
    levels = [plane for plane in planes if plane.normal @ up > MIN_PARALLEL_COSINE]
    support = _choose_main_support(levels, region, planes)
    frame = _make_scene_frame(region, support.normal, support.offset)
    points = transform_points(frame, region.points)
    spread = region.quantile(np.linalg.norm(points[:, :2], axis=1), 0.5)
    warnings = []
    is_sweep = spread > MAX_FOCUS_RADIUS * region.distance
    if is_sweep or support.share < MIN_SUPPORT_SHARE or _measure_width(support, region) < MIN_SUPPORT_WIDTH:
        text = (
            "The scan has no one clear support, as in a sweep of a room. "
            f"The surface {np.median(support.heights(cameras)):.2f} m below the camera is taken. "
            "For a table or a bench, keep it in the middle of the view and circle it."
        )
        warnings.append(BuildWarning("unclear_support", text))
    return GroundPlane(frame, float(np.sqrt(np.mean(points[support.inliers, 2] ** 2))), warnings)


def _score_as_support(plane: Plane, region: RegionOfInterest, planes: list[Plane]) -> float:
    """Score how likely a plane is to be a table or floor.

    The score rises if the plane is well observed, lies below the cameras and the scene, and carries objects,
    and if the cameras are level and upright relative to it.
    """
    in_camera = plane.normal @ region.cameras[:, :3, :3]
    roll = np.sqrt(np.mean(in_camera[:, :2] ** 2, axis=0)).min()
    held_level = 0.1 + np.exp(-0.5 * (roll / TYPICAL_ROLL_RAD) ** 2)
    held_upright = 1 - 0.7 * in_camera[:, 1].mean()
    cameras_above = np.mean(plane.heights(region.cameras[:, :3, 3]) > 0)
    scene_above = np.mean(plane.heights(region.points) > -4 * INLIER_DEPTH_SHARE * region.depths)
    evidence = plane.share**0.5 * (0.01 + _measure_load(plane, region, planes)) ** 0.25
    return float(evidence * held_level * held_upright * cameras_above**4 * scene_above)


def _choose_main_support(levels: list[Plane], region: RegionOfInterest, planes: list[Plane]) -> Plane:
    """Return the highest of the parallel planes `levels` that is not merely the top of an object."""
    largest_share = max(plane.share for plane in levels)
    rivals = [
        plane
        for plane in levels
        if not any(_is_bend_of(plane, other, region) for other in levels)
        and (plane.share >= MIN_RIVAL_SHARE * largest_share or _measure_load(plane, region, planes) > 0.1)
    ]
    rivals.sort(key=lambda plane: -np.median(region.points[plane.inliers] @ levels[0].normal))
    for plane, lower in pairwise(rivals):
        drop = -np.median(plane.heights(region.points[lower.inliers]))
        min_load = MIN_TABLE_LOAD_SHARE if drop > MIN_TABLE_HEIGHT_M else MIN_LOAD_SHARE
        is_loaded = _measure_load(plane, region, planes) > min_load
        is_table = is_loaded or _measure_width(plane, region) > MIN_BARE_TABLE_WIDTH
        if is_table and drop > MIN_SUPPORT_DROP * region.distance:
            return plane
    return rivals[-1]


def _is_bend_of(plane: Plane, other: Plane, region: RegionOfInterest) -> bool:
    """Return whether `plane` is a part of the larger plane `other` that depth distortion has bent away."""
    gap = abs(np.median(other.heights(region.points[plane.inliers])))
    max_gap = 3 * INLIER_DEPTH_SHARE * np.median(region.depths[plane.inliers])
    return bool(other.share > 2 * plane.share and gap < max_gap)


def _outline_plane(plane: Plane, region: RegionOfInterest) -> tuple[ConvexHull, np.ndarray]:
    """Return the 2D hull of a plane's central 98% of inliers, and all points projected onto the plane."""
    projected = transform_points(invert(look_at((0, 0, 0), plane.normal)), region.points)[:, :2]
    inliers = projected[plane.inliers]
    distances = np.linalg.norm(inliers - np.median(inliers, axis=0), axis=1)
    return convex_hull_2d(inliers[distances <= np.quantile(distances, 0.98)]), projected


def _measure_width(plane: Plane, region: RegionOfInterest) -> float:
    return float(np.sqrt(_outline_plane(plane, region)[0].volume)) / region.distance


def _measure_load(plane: Plane, region: RegionOfInterest, planes: list[Plane]) -> float:
    """Return the fraction of the region's points that lie just above a plane, as objects on it do."""
    hull, projected = _outline_plane(plane, region)
    heights = plane.heights(region.points) / region.distance
    standing = (heights > LOAD_HEIGHT_RANGE[0]) & (heights < LOAD_HEIGHT_RANGE[1])
    for other in planes:
        if other.share > plane.share / 3 and other.normal @ plane.normal < MIN_PARALLEL_COSINE:
            standing &= ~other.inliers
    return np.count_nonzero(distance_outside_hull(hull, projected[standing]) < 0) / len(projected)


def _make_scene_frame(region: RegionOfInterest, up: np.ndarray, offset: float) -> np.ndarray:
    """Return scene_from_scan: z is up, the origin is under `region`, and x is the first camera's right."""
    right = next(axis for axis in region.cameras[0, :3, :3].T if abs(axis @ up) < 0.7)
    y = np.cross(up, right) / np.linalg.norm(np.cross(up, right))
    rotation = np.stack([np.cross(y, up), y, up])
    focus = region.quantile(region.points @ rotation.T, 0.5)
    return make_pose(rotation, (-focus[0], -focus[1], -offset))
