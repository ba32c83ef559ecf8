"""The planes among what the cameras looked at."""

from dataclasses import dataclass

import numpy as np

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
