"""Estimate the brightness and tint of a scene's light from its splats, and find scanned surfaces' normals."""

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.illumination import Illumination
from reconstruct.scene.manifest import Light, Manifest
from reconstruct.scene.splat_operations import get_splat_colors

UP = np.array([0.0, 0.0, 1.0])
MAX_SAMPLED_SPLATS = 8000
MIN_OPACITY_LOGIT = -1.0
SUPPORT_THICKNESS_M = 0.02
MIN_SUPPORT_SPLATS = 50

# The level of white is a weighted geometric mean of the white-patch and the gray-world estimates.
WHITE_PATCH_QUANTILE, WHITE_PATCH_ALBEDO = 0.95, 0.85
GRAY_WORLD_ALBEDO, GRAY_WORLD_WEIGHT = 0.2, 0.3
WHITE_RANGE = (0.01, 1.0)
# The tint is likewise a mean of that of the grayest bright splats, of all splats, and of no tint.
GRAYEST_FRACTION, GRAYEST_TINT_WEIGHT, MEAN_TINT_WEIGHT, MAX_TINT_RATIO = 0.3, 0.5, 0.3, 1.6
GROUND_COLOR_SHARE = 0.35  # Light from below has this much of the support's hue, since the room adds its own.
MAX_GROUND_RATIO = 0.7  # Of the sky's light.

ASSUMED_LAMP_SHARE, ASSUMED_LAMP_RADIUS_RAD = 0.4, 0.4
LAMP_SHARE_RANGE = (0.25, 0.55)
MIN_LAMP_HEIGHT = 0.6  # The sine of its elevation. A lower lamp's share would make walls far too bright.

SURFACE_SAMPLES, NORMAL_NEIGHBORS = 2000, 6


def get_illumination(manifest: Manifest, background: Gaussians) -> Illumination:
    """Return the light that was fitted to a photo of the robot, or else an estimate from the background."""
    if (fitted := manifest.illumination) is None:
        return estimate_illumination(background, manifest.light)
    directions = (np.divide(each, np.linalg.norm(each) + 1e-12) for each in (fitted.to_lamp, fitted.to_sky))
    to_lamp, to_sky = directions
    lamp, sky, ground = np.array([fitted.lamp, fitted.sky, fitted.ground]).clip(0)
    return Illumination(to_lamp, to_sky, lamp, sky, ground, fitted.lamp_radius)


def estimate_illumination(background: Gaussians, light: Light | None) -> Illumination:
    """Estimate the light from the background's colors. `light` gives the lamp, if shadows showed one."""
    sample = background[:: len(background) // MAX_SAMPLED_SPLATS + 1].to("cpu")
    is_solid = sample.opacity_logits.numpy() > MIN_OPACITY_LOGIT
    colors = get_splat_colors(sample)[is_solid].astype(float) ** 2 + 1e-4
    on_support = np.abs(sample.means.numpy()[is_solid, 2]) < SUPPORT_THICKNESS_M
    if not len(colors):
        colors, on_support = np.full((1, 3), WHITE_PATCH_ALBEDO), np.ones(1, bool)
    white = _estimate_white(colors)
    below = colors[on_support if on_support.sum() >= MIN_SUPPORT_SPLATS else slice(None)].mean(axis=0)
    below = (below + colors.mean(axis=0)) / 2
    ground = GROUND_COLOR_SHARE * below + (1 - GROUND_COLOR_SHARE) * white * below.mean() / white.mean()
    to_lamp, share, radius = UP, ASSUMED_LAMP_SHARE, ASSUMED_LAMP_RADIUS_RAD
    if light is not None and light.source == "identified":
        to_lamp = np.divide(light.to_lamp, np.linalg.norm(light.to_lamp) + 1e-12)
        share, radius = float(np.clip(np.mean(light.lamp_share), *LAMP_SHARE_RANGE)), light.lamp_radius
    lamp = share * white / max(to_lamp[2], MIN_LAMP_HEIGHT)
    sky = white - lamp * max(to_lamp[2], 0)
    found = Illumination(to_lamp, UP, lamp, sky, np.minimum(ground, MAX_GROUND_RATIO * sky), radius)
    # The scene's brightest surfaces face the light, so no surface may receive more than they show.
    gain = white.sum() / found.compute_irradiance(np.array([UP, to_lamp])).sum(axis=1).max()
    return found._replace(lamp=gain * lamp, sky=gain * sky, ground=gain * found.ground)


def _estimate_white(colors: np.ndarray) -> np.ndarray:
    """Return the linear RGB of a well lit, matte white surface, from a scene's (N, 3) linear colors."""
    grays = colors.mean(axis=1)
    white_patch = np.quantile(colors.max(axis=1), WHITE_PATCH_QUANTILE) / WHITE_PATCH_ALBEDO
    gray_world = min(grays.mean() / GRAY_WORLD_ALBEDO, 1.0)
    level = np.clip(white_patch ** (1 - GRAY_WORLD_WEIGHT) * gray_world**GRAY_WORLD_WEIGHT, *WHITE_RANGE)
    brighter = colors[grays >= np.median(grays)]
    saturations = np.ptp(brighter, axis=1) / brighter.max(axis=1)
    grayest = brighter[saturations <= np.quantile(saturations, GRAYEST_FRACTION)]
    tint = grayest.mean(axis=0) ** GRAYEST_TINT_WEIGHT * colors.mean(axis=0) ** MEAN_TINT_WEIGHT
    return np.asarray(level * (tint / tint.max()).clip(1 / MAX_TINT_RATIO))


def sample_triangles(areas: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Spread samples evenly over triangles. Return each one's face and its (count, 3) barycentric weights."""
    faces = np.searchsorted(areas.cumsum(), (np.arange(count) + 0.5) / count * areas.sum())
    return faces.clip(max=len(areas) - 1), np.random.default_rng(0).dirichlet(np.ones(3), count)


def find_surface_normals(points: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Return the smoothed unit normals of a mesh with (F, 3, 3) corners, nearest to (N, 3) points.

    A splat's own axes are too noisy for shading, and do not tell its outside from its inside.
    """
    products = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    areas = np.linalg.norm(products, axis=1)
    faces, weights = sample_triangles(areas, SURFACE_SAMPLES)
    samples = np.einsum("nc,ncd->nd", weights, triangles[faces])
    normals, tree = products[faces] / areas[faces, None].clip(1e-30), KDTree(samples)
    # Neighbors on the far side of a thin wall are left out.
    neighbors = normals[tree.query(samples, NORMAL_NEIGHBORS)[1]]
    is_same_side = np.einsum("nkd,nd->nk", neighbors, normals) > -0.3
    normals = (neighbors * is_same_side[..., None]).sum(axis=1)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-9)
    return np.asarray(normals[tree.query(points)[1]])
