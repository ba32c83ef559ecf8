"""Estimate the light from the objects' shadows on the support, and remove those shadows from splats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize, nnls

from cuda_kernels.gaussians import SH_DC, Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.shadows import Lighting, ShadowCaster, Shadows
from cuda_kernels.views import CameraImages, Views
from reconstruct.scene.manifest import Light
from reconstruct.scene.shadow_casters import make_lighting

MAX_LIGHT_FIT_POINTS, MIN_LIGHT_FIT_POINTS = 5000, 200
LIT_QUANTILE, MAX_BRIGHTNESS_RATIO = 0.7, 1.4  # This quantile of the support's brightness counts as lit.
SHADOW_REACH_RADII = 3.0  # Shadows are searched for within this many radii of an object.
LAMP_DIRECTIONS, INITIAL_LAMP_RADIUS = 120, 0.2
MIN_LAMP_ELEVATION_RAD = np.radians(25)
LAMP_RADIUS_RANGE = (0.03, 0.5)
MIN_EXPLAINED_VARIANCE = 0.1  # A lamp must explain this share of the variance that sky light leaves.
MAX_UNSHADOWED_COLOR, MAX_CLIPPED_SHARE = 1.02, 0.01
MIN_LAMP_SHARE, MAX_SHADOWED_SHARE = 0.08, 0.85  # These are shares of all the light.

# The default if no lamp is found. Its shadows lie under the objects, so removing them harms nothing.
OVERHEAD_LIGHT = Light(to_lamp=[0, 0, 1], lamp_radius=0.2, lamp_share=[0.25] * 3, sky_share=[0.0] * 3)

MIN_SHADOW_GAIN = 0.3


def estimate_light(
    points: np.ndarray,
    colors: np.ndarray,
    casters: Sequence[Sequence[ShadowCaster]],
    scene_from_body: np.ndarray,
) -> Light:
    """Fit a lamp and a uniform sky to the support's (N, 3) points and colors. Body 0 is the background."""
    near = np.zeros(len(points), bool)
    for body_casters, pose in zip(casters, scene_from_body, strict=True):
        for caster in body_casters:
            center = pose[:3, :3] @ caster.center + pose[:3, 3]
            near |= np.linalg.norm(points - center, axis=1) < SHADOW_REACH_RADII * caster.radius
    if near.any():  # Shadows only darken, so a much brighter spot is a mark or a glare.
        brightness = np.square(colors).mean(axis=1)
        near &= brightness <= MAX_BRIGHTNESS_RATIO * np.quantile(brightness[near], LIT_QUANTILE)
    if near.sum() < MIN_LIGHT_FIT_POINTS:
        return OVERHEAD_LIGHT
    rows = np.random.default_rng(0).permutation(np.flatnonzero(near))[:MAX_LIGHT_FIT_POINTS]
    points, light = points[rows], colors[rows].astype(float) ** 2
    gray, positions = light.mean(axis=1), points[:, :2] - points[:, :2].mean(axis=0)

    def compute_occlusion(lamp: np.ndarray) -> np.ndarray:
        lighting = Lighting(*_unpack_lamp(lamp), [0] * 3, [0] * 3)
        shadows = Shadows.from_casters(casters, lighting, torch.device("cpu"))
        return shadows.compute_occlusion(points, np.zeros(len(points), np.int32), scene_from_body)

    def misfit(lamp: np.ndarray) -> float:
        return fit_light_shares(gray, compute_occlusion(lamp), positions)[1]

    turns = np.arange(LAMP_DIRECTIONS) + 0.5  # A Fibonacci spiral over the slopes x / z and y / z.
    slants = np.tan((np.pi / 2 - MIN_LAMP_ELEVATION_RAD) * np.sqrt(turns / LAMP_DIRECTIONS))
    radii = np.full(LAMP_DIRECTIONS, INITIAL_LAMP_RADIUS)
    guesses = np.column_stack([slants * np.cos(2.4 * turns), slants * np.sin(2.4 * turns), radii])
    first = min(guesses, key=misfit)
    simplex = [first, *(first + np.diag([0.15, 0.15, -0.08]))]
    options = {"initial_simplex": simplex, "maxfev": 100, "xatol": 0.005}
    lamp = minimize(misfit, first, method="Nelder-Mead", options=options).x
    occlusion = compute_occlusion(lamp)
    (shares, residual) = fit_light_shares(gray, occlusion, positions)
    sky_residual = fit_light_shares(gray, occlusion * (0, 1), positions)[1]
    has_lamp = residual <= (1 - MIN_EXPLAINED_VARIANCE) * sky_residual and shares[0] >= MIN_LAMP_SHARE
    if not has_lamp:
        if sky_residual > (1 - MIN_EXPLAINED_VARIANCE) * fit_light_shares(gray, 0 * occlusion, positions)[1]:
            return OVERHEAD_LIGHT
        lamp = np.array([0, 0, OVERHEAD_LIGHT.lamp_radius])  # Sky light alone explains the shadows.
        occlusion = compute_occlusion(lamp)
    rgb_shares = np.array([fit_light_shares(channel, occlusion, positions)[0] for channel in light.T])
    rgb_shares[:, 0] = np.maximum(rgb_shares[:, 0], MIN_LAMP_SHARE)
    rgb_shares[:, 1] = np.median(rgb_shares[:, 1])  # Light reflected by the objects would tint the sky's.
    rgb_shares *= MAX_SHADOWED_SHARE / np.maximum(rgb_shares.sum(axis=1, keepdims=True), MAX_SHADOWED_SHARE)
    # Removing too deep a shadow would push colors above white, so the shares are limited to avoid that.
    headroom = (1 - light / MAX_UNSHADOWED_COLOR**2) / np.maximum(occlusion @ rgb_shares.T, 1e-6)
    rgb_shares *= np.clip(np.quantile(headroom, MAX_CLIPPED_SHARE), 0, 1)
    to_lamp, radius = _unpack_lamp(lamp)
    return Light(
        to_lamp=to_lamp,
        lamp_radius=radius,
        lamp_share=rgb_shares[:, 0].tolist(),
        sky_share=rgb_shares[:, 1].tolist(),
        source="identified" if has_lamp else "assumed",
    )


def _unpack_lamp(parameters: np.ndarray) -> tuple[list[float], float]:
    direction = np.array([*parameters[:2], 1])
    return (direction / np.linalg.norm(direction)).tolist(), float(np.clip(parameters[2], *LAMP_RADIUS_RANGE))


def fit_light_shares(light: np.ndarray, hidden: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit the lamp's and the sky's shares of the light, and return them with the sum of squared residuals.

    `light` is the (N,) linear brightness at the (N, 2) `places`, and `hidden` the (N, 2) occlusion of the
    lamp and the sky. The unshadowed brightness may vary linearly across the support.
    """
    smooth = np.column_stack([np.ones(len(light)), places])
    table = np.column_stack([-hidden, light])
    trends = np.linalg.solve(smooth.T @ smooth + 1e-9 * np.eye(3), smooth.T @ table)
    table = table - smooth @ trends
    losses, residual = nnls(table[:, :2], table[:, 2])
    return losses / max(trends[0, 2] - trends[0, :2] @ losses, 1e-6), float(residual**2)


@dataclass(frozen=True)
class StaticShadows:
    """The shadows of bodies at fixed poses, which can be removed from or cast on splats and photos.

    Splats are in the scene frame. `owners` gives each splat's body, and body 0 is the background.
    """

    light: Light
    casters: Sequence[Sequence[ShadowCaster]]
    scene_from_body: np.ndarray

    def remove_from(self, splats: Gaussians, owners: np.ndarray) -> Gaussians:
        return scale_splat_colors(splats, 1 / self._gains_at(splats, owners))

    def cast_on(self, splats: Gaussians, owners: np.ndarray) -> Gaussians:
        return scale_splat_colors(splats, self._gains_at(splats, owners))

    def render_gains(
        self,
        splats: Gaussians,
        owners: np.ndarray,
        intrinsics: np.ndarray,
        pose: np.ndarray,
        shape: Sequence[int],
    ) -> np.ndarray:
        """Return the (H, W, 3) factors by which the shadows multiply a view's colors."""
        camera, device = (intrinsics, pose, shape[1], shape[0]), splats.device
        unmoved = Views.from_poses(*camera, np.tile(np.eye(4), (len(self.casters), 1, 1)))
        rendering = render(splats, unmoved, torch.from_numpy(owners))
        pixels = torch.full((1, *shape[:2], 3), 255, dtype=torch.uint8, device=device)
        white = CameraImages(pixels, rendering.depth, rendering.ids)
        self._shadows(device).cast_on(white, Views.from_poses(*camera, self.scene_from_body))
        return np.maximum(white.rgb[0].cpu().numpy() / np.float32(255), np.float32(MIN_SHADOW_GAIN))

    def _gains_at(self, splats: Gaussians, owners: np.ndarray) -> np.ndarray:
        means = splats.means.cpu().numpy()
        hidden = self._shadows(splats.device).compute_occlusion(means, owners, self.scene_from_body)
        return np.maximum(make_lighting(self.light).compute_gains(hidden), MIN_SHADOW_GAIN)

    def _shadows(self, device: torch.device) -> Shadows:
        return Shadows.from_casters(self.casters, make_lighting(self.light), device)


def scale_splat_colors(splats: Gaussians, gains: np.ndarray) -> Gaussians:
    factors, middle = splats.means.new_tensor(gains), 0.5 / SH_DC
    sh_dc = torch.minimum((splats.sh_dc + middle) * factors - middle, splats.sh_dc.clamp(min=middle))
    return replace(splats, sh_dc=sh_dc, sh_rest=splats.sh_rest * factors[:, None])
