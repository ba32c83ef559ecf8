"""The planes among what the cameras looked at."""

from dataclasses import dataclass

import numpy as np

from reconstruct.fusion.region_of_interest import RegionOfInterest

MOST_PLANES = 10
GUESSES = 200
LEAST_SHARE = 0.005
# A point is on a plane within this share of its depth. At 0.015 a tilted plane ran through both a floor and
# the boards on it, 18 mm thick and seen from half a metre.
TOLERANCE = 0.007
LEAST_AGREEMENT = np.cos(np.radians(30))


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
    while len(planes) < MOST_PLANES and np.count_nonzero(free) >= GUESSES:
        drawn = random.choice(np.flatnonzero(free), 20 * GUESSES)
        normals = seen.normals[drawn[:GUESSES]]
        offsets = np.einsum("ij,ij->i", normals, seen.points[drawn[:GUESSES]])
        votes = _on_planes(seen, drawn, normals, offsets).sum(axis=0)
        fits = [_refined(seen, free, normals[best], offsets[best]) for best in np.argsort(-votes)[:3]]
        plane = max(fits, key=lambda fit: fit.share)
        if plane.share < LEAST_SHARE:
            break
        planes.append(plane)
        free &= ~plane.inliers
    return sorted(planes, key=lambda plane: -plane.share)


def _fit(points: np.ndarray, weights: np.ndarray, towards: np.ndarray) -> tuple[np.ndarray, float]:
    """The normal, on the side of `towards`, and the offset of the least-squares plane."""
    centre = np.average(points, axis=0, weights=weights)
    normal = np.linalg.eigh((points - centre).T @ ((points - centre) * weights[:, None]))[1][:, 0]
    normal = normal if normal @ towards > 0 else -normal
    return normal, float(normal @ centre)


def _on_planes(
    seen: RegionOfInterest, rows: np.ndarray | slice, normals: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    near = np.abs(seen.points[rows] @ normals.T - offsets) < TOLERANCE * seen.depths[rows, None]
    return near & (seen.normals[rows] @ normals.T > LEAST_AGREEMENT)


def _refined(seen: RegionOfInterest, free: np.ndarray, normal: np.ndarray, offset: float) -> Plane:
    for _ in range(8):
        members = _on_planes(seen, slice(None), normal[None], np.array([offset]))[:, 0] & free
        if np.count_nonzero(members) < 3:
            break
        normal, offset = _fit(seen.points[members], seen.depths[members] ** -2.0, normal)
    return Plane(normal, offset, members, float(members.mean()))
