"""What a real camera does to a picture (exposure, white balance, flicker, blur, noise) and to its depth."""

import cv2
import numpy as np

from simbridge.randomization.domain_params import DomainParams

# Planck's second constant over the wavelengths of red, green and blue, in units of a mired.
LOG_GAIN_PER_MIRED = 0.014388 / np.array([0.61, 0.55, 0.465])

MAX_BLUR_SAMPLES = 9
DEPTH_NOISE_CELLS = 64  # Depth noise is alike over about this share of the image's width.
DEPTH_HOLE_CELLS = 16  # Likewise.
MIN_EDGE_DEPTH_FRACTION, EDGE_HOLE_BIAS_SIGMAS = (
    0.03,
    1.5,
)  # A jump in depth of this share makes a hole likelier by so many deviations.


def apply_exposure(rgb: np.ndarray, conditions: DomainParams, camera: str, time: float) -> np.ndarray:
    """(H, W, 3) float32 levels. A positive shift of the white balance is warmer."""
    phase = conditions.make_rng("flicker").uniform(0, 2 * np.pi)
    wave = np.sin(2 * np.pi * conditions.get("flicker_hz", otherwise=100.0) * time + phase)
    light = 2 ** conditions.get("exposure_ev", camera) * (1 + conditions.get("flicker") * wave)
    balance = np.exp(
        conditions.get("white_balance_mired", camera) * (LOG_GAIN_PER_MIRED[1] - LOG_GAIN_PER_MIRED)
    )
    return rgb * np.sqrt(light * balance).astype(np.float32)


def apply_motion_blur(rgb: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Smeared along (H, W, 2) pixels, by which each surface has moved while the shutter was open."""
    samples = min(int(np.abs(flow).max() + 1.5), MAX_BLUR_SAMPLES)
    if samples < 2:
        return rgb
    grid = np.stack(np.meshgrid(*map(np.arange, rgb.shape[1::-1])), axis=-1)
    total = np.zeros_like(rgb)
    for share in ((np.arange(samples) + 0.5) / samples - 0.5).tolist():
        columns, rows = np.moveaxis(grid + share * flow, -1, 0).astype(np.float32, order="C")
        total += cv2.remap(rgb, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return total / samples


def add_pixel_noise(rgb: np.ndarray, conditions: DomainParams, camera: str, step: int) -> np.ndarray:
    """Shot noise grows with the root of light, so in stored colours it is the same at every level."""
    if levels := conditions.get("noise_levels", camera):
        rgb = rgb + levels * conditions.make_rng(f"rgb_{camera}", step).standard_normal(rgb.shape, np.float32)
    return round_to_uint8(rgb)


def round_to_uint8(rgb: np.ndarray) -> np.ndarray:
    return np.rint(rgb).clip(0, 255).astype(np.uint8)


def add_depth_noise(depth: np.ndarray, conditions: DomainParams, camera: str, step: int) -> np.ndarray:
    """As by triangulation: errors are even in disparity, so they grow with the square of the distance."""
    noise, quantum, holes = conditions.get_vector("depth_{}", ("noise_m", "step_m", "holes"), camera).tolist()
    if not (noise or quantum or holes):
        return depth
    rng, known = conditions.make_rng(f"depth_{camera}", step), depth > 0
    disparity = 1 / np.where(known, depth, 1) + noise * _sample_smooth_noise(
        rng, depth.shape, DEPTH_NOISE_CELLS
    )
    if quantum:
        disparity = np.rint(disparity / quantum) * quantum
    known &= disparity > 0
    if holes:
        at_edge = (
            cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
            > MIN_EDGE_DEPTH_FRACTION * depth
        )
        risk = _sample_smooth_noise(rng, depth.shape, DEPTH_HOLE_CELLS) + EDGE_HOLE_BIAS_SIGMAS * at_edge
        known &= risk < np.quantile(risk, 1 - holes)
    return np.where(known, 1 / np.where(known, disparity, 1), 0).astype(np.float32)


def _sample_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], cells: int) -> np.ndarray:
    """Smooth noise with a deviation of 1."""
    coarse = rng.standard_normal((min(cells, shape[0]), min(cells, shape[1])), np.float32)
    field = cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)
    return field / (field.std() + 1e-9)
