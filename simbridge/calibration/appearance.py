"""Fit a robot's colors and gloss, and the light on it, to its pixels in one photo.

One image cannot tell a gray robot from a dim light, so priors keep the light near the scene's estimate.
Links of one material share a color, unless the photo clearly shows a link in another.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from cuda_kernels.illumination import Illumination
from cuda_kernels.meshes import MAX_MATERIALS
from reconstruct.scene.manifest import ColorMap
from simbridge.calibration.robot_pixels import RobotPixels, RobotSighting

MAX_FIT_PIXELS = 3000
MIN_PATCH_PIXELS = 30  # A patch is one material on one link.
CAUCHY_SCALE = 0.04  # Of the robust loss, for colors from 0 to 1.
INDEPENDENT_PIXELS = 150  # Neighbors share their errors, so the photo weighs as much as this many pixels.

# Two colors differ if their logarithms differ by more than this in hue, or in brightness.
MAX_HUE_DIFFERENCE, MAX_BRIGHTNESS_DIFFERENCE = 0.15, 0.5
DARK_OFFSET = 0.08  # This is added before the logarithm, so that noise does not tell blacks apart.
MIN_AGREEING_SHARE = 0.6  # Of a patch's pixels, for it to have a color of its own.
MAX_SURROUNDING_SHARE = 0.5  # If more of its surroundings have that color too, something covers the patch.

# The standard deviations of the priors. The light's parameters are listed in `_change_light`.
COLOR_SIGMA, GLOSS_SIGMA = 0.4, 0.4
LEVEL_SIGMAS = (0.4, 0.6, 0.5, 0.5, 0.4, 0.1, 0.1, 0.1, 0.1)
KNOWN_LAMP_SIGMA_RAD, ASSUMED_LAMP_SIGMA_RAD, SKY_SIGMA_RAD = 0.15, 0.7, 0.3
LAMP_TURN = slice(9, 11)
LAMP_STARTS_RAD = ((0, 0), (0.8, 0), (-0.8, 0), (0, 0.8), (0, -0.8))


class AppearanceFit(NamedTuple):
    material_colors: dict[int, np.ndarray]  # For each material that the photo shows.
    link_colors: dict[tuple[int, int], np.ndarray]  # The exceptions, by body and material.
    gloss: float
    illumination: Illumination

    def paint(self, pixels: RobotPixels, palette: np.ndarray) -> np.ndarray:
        """Return the (N, 3) colors that the fit gives to pixels of the model."""
        colors = palette[pixels.materials]
        for material, color in self.material_colors.items():
            colors[pixels.materials == material] = color
        for (body, material), color in self.link_colors.items():
            colors[(pixels.bodies == body) & (pixels.materials == material)] = color
        return np.asarray(colors + pixels.colors - palette[pixels.materials])


class PhotoModel(NamedTuple):
    """The effects that turn the shaded colors of some pixels into the photo's colors."""

    pixels: RobotPixels
    shadow_gains: np.ndarray  # (N, 3)
    color_map: ColorMap | None

    def select(self, rows: np.ndarray) -> "PhotoModel":
        return PhotoModel(self.pixels.select(rows), self.shadow_gains[rows], self.color_map)

    def predict(self, colors: np.ndarray, gloss: float, light: Illumination) -> np.ndarray:
        pixels = self.pixels
        shaded = light.shade(pixels.normals, pixels.to_eye, colors.clip(0, 1), pixels.openness, gloss)
        shaded *= self.shadow_gains
        if self.color_map is None:
            return shaded
        mixed = shaded @ np.transpose(self.color_map.matrix) + self.color_map.offset
        return np.asarray(mixed.clip(1e-6, 1) ** self.color_map.power)


def fit_appearance(
    model: PhotoModel,
    sighting: RobotSighting,
    palette: np.ndarray,
    gloss: float,
    light: Illumination,
    is_lamp_known: bool,
) -> AppearanceFit:
    """Fit by robust least squares, with the model's `palette`, `gloss` and `light` as priors."""
    white = model.predict(np.ones((1, 3)), 0.0, light)
    albedos = model.pixels.observed / white.clip(0.02)
    owners, groups = _group_patches(model.pixels, albedos, sighting.surroundings)
    initial = np.array([np.median(albedos[groups == group], axis=0) for group in range(len(owners))])
    # Every group gets pixels, so that a small one is not left to its prior.
    shares = np.sqrt(np.bincount(groups[groups >= 0]))
    quotas = np.ceil(MAX_FIT_PIXELS * shares / shares.sum()).astype(int)
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.permutation(np.flatnonzero(groups == g))[:n] for g, n in enumerate(quotas)])
    model, groups = model.select(rows), groups[rows]
    own_colors = palette[[material for _, material in owners]]
    patterns = model.pixels.colors - own_colors[groups]
    lamp_sigma = KNOWN_LAMP_SIGMA_RAD if is_lamp_known else ASSUMED_LAMP_SIGMA_RAD
    light_sigmas = np.array([*LEVEL_SIGMAS, lamp_sigma, lamp_sigma, SKY_SIGMA_RAD, SKY_SIGMA_RAD])
    count = len(light_sigmas)
    means = np.hstack([np.zeros(count), gloss, own_colors.ravel()])
    sigmas = np.hstack([light_sigmas, GLOSS_SIGMA, np.full(own_colors.size, COLOR_SIGMA)])

    def compute_residuals(params: np.ndarray) -> np.ndarray:
        colors = params[count + 1 :].reshape(-1, 3)[groups] + patterns
        predicted = model.predict(colors, params[count], _change_light(light, params[:count]))
        errors = (predicted - model.pixels.observed) / CAUCHY_SCALE
        squares = (errors**2).mean(axis=1, keepdims=True) + 1e-12  # An occluder spoils all three channels.
        robust = errors * np.sqrt(np.log1p(squares) / squares * INDEPENDENT_PIXELS / len(errors))
        return np.append(robust, (params - means) / sigmas)

    bounds = np.zeros_like(means), np.ones_like(means)
    bounds[0][:count], bounds[1][:count] = -np.inf, np.inf
    start = np.hstack([np.zeros(count), np.append(gloss, initial).clip(0.02, 0.98)])
    fits = []
    for turn in LAMP_STARTS_RAD[:1] if is_lamp_known else LAMP_STARTS_RAD:
        start[LAMP_TURN] = turn
        fits.append(least_squares(compute_residuals, start, bounds=bounds, max_nfev=25, ftol=1e-3))
    best = min(fits, key=lambda fit: fit.cost).x
    colors = dict(zip(owners, best[count + 1 :].reshape(-1, 3), strict=True))
    return AppearanceFit(
        {material: color for (body, material), color in colors.items() if body is None},
        {(body, material): color for (body, material), color in colors.items() if body is not None},
        float(best[count]),
        _change_light(light, best[:count]),
    )


def _change_light(light: Illumination, params: np.ndarray) -> Illumination:
    """Return the light, scaled and rotated by the fit's `params`.

    The first nine are log factors: for all light, the lamp, the sky, the ground and the lamp's radius, and
    then for the red and blue of all light and of the ground's. The last four are the rotations of the lamp
    and of the sky about x and y.
    """
    level, lamp, sky, ground, radius, red, blue, ground_red, ground_blue = np.exp(params[: LAMP_TURN.start])
    tint = level * np.array([red, 1, blue])
    turns = Rotation.from_rotvec(np.pad(params[LAMP_TURN.start :].reshape(2, 2), ((0, 0), (0, 1))))
    to_lamp, to_sky = turns.apply([light.to_lamp, light.to_sky])
    below = ground * np.array([ground_red, 1, ground_blue]) * light.ground
    return Illumination(
        to_lamp,
        to_sky,
        tint * lamp * light.lamp,
        tint * sky * light.sky,
        tint * below,
        radius * light.lamp_radius,
    )


def _group_patches(
    pixels: RobotPixels, albedos: np.ndarray, surroundings: dict[int, np.ndarray]
) -> tuple[list[tuple[int | None, int]], np.ndarray]:
    """Return the body and material of each color to fit, and each pixel's index among them, or -1.

    The body is None for a material's own color, which is the one that most of its pixels agree with.
    """
    owners: list[tuple[int | None, int]] = []
    groups = np.full(len(albedos), -1)
    keys = pixels.bodies * MAX_MATERIALS + pixels.materials
    for material in np.unique(pixels.materials).tolist():
        of_material = pixels.materials == material
        found, sizes = np.unique(keys[of_material], return_counts=True)
        patches = {key // MAX_MATERIALS: keys == key for key in found[sizes >= MIN_PATCH_PIXELS].tolist()}
        if not patches:
            continue
        medians = {body: np.median(albedos[rows], axis=0) for body, rows in patches.items()}
        is_clear = {
            body: _is_one_clear_color(albedos[rows], pixels.observed[rows], surroundings[body])
            for body, rows in patches.items()
        }
        candidates = [body for body in patches if is_clear[body]] or list(patches)
        votes = [_are_alike(albedos[of_material], medians[body]).sum() for body in candidates]
        main = medians[candidates[int(np.argmax(votes))]]
        main_group = len(owners)
        owners.append((None, material))
        for body, rows in patches.items():
            if _are_alike(medians[body], main):
                groups[rows] = main_group
            elif is_clear[body]:
                groups[rows] = len(owners)
                owners.append((body, material))
    return owners, groups


def _is_one_clear_color(albedos: np.ndarray, observed: np.ndarray, surroundings: np.ndarray) -> bool:
    """Tell whether a patch is mostly of one color, and that color ends at the link's outline."""
    is_even = _are_alike(albedos, np.median(albedos, axis=0)).mean() >= MIN_AGREEING_SHARE
    continuing = _are_alike(surroundings, np.median(observed, axis=0)).sum()
    return bool(is_even and continuing <= MAX_SURROUNDING_SHARE * len(surroundings))


def _are_alike(colors: np.ndarray, other: np.ndarray) -> np.ndarray:
    ratios = np.log((colors + DARK_OFFSET) / (other + DARK_OFFSET))
    brightness = ratios.mean(axis=-1)
    hue = np.abs(ratios - brightness[..., None]).max(axis=-1)
    return np.asarray((hue < MAX_HUE_DIFFERENCE) & (np.abs(brightness) < MAX_BRIGHTNESS_DIFFERENCE))
