"""Camera models: exposure, white balance, flicker, motion blur, pixel noise and depth noise."""

import cv2
import numpy as np

from simbridge.randomization.domain_params import DomainParams

# The second radiation constant over the wavelengths of red, green and blue, by Wien's approximation.
LOG_GAIN_PER_MIRED = 0.014388 / np.array([0.61, 0.55, 0.465])

MAX_BLUR_SAMPLES = 9
DEPTH_NOISE_CELLS = 64  # Depth noise is smooth, with this many independent values across an image.
DEPTH_HOLE_CELLS = 16  # The pattern of holes has this many independent values across an image.
MIN_EDGE_DEPTH_FRACTION = 0.03  # A larger relative jump in depth is an edge.
EDGE_HOLE_BIAS_SIGMAS = 1.5  # Holes are likelier at edges.


def apply_exposure(rgb: np.ndarray, params: DomainParams, camera: str, time: float) -> np.ndarray:
    """Apply exposure, flicker and white balance (positive is warmer). Return (H, W, 3) float32 levels."""
    phase = params.make_rng("flicker").uniform(0, 2 * np.pi)
    wave = np.sin(2 * np.pi * params.get("flicker_hz", default=100.0) * time + phase)
    light = 2 ** params.get("exposure_ev", camera) * (1 + params.get("flicker") * wave)
    balance = np.exp(params.get("white_balance_mired", camera) * (LOG_GAIN_PER_MIRED[1] - LOG_GAIN_PER_MIRED))
    return rgb * np.sqrt(light * balance).astype(np.float32)


def apply_motion_blur(rgb: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Blur an image along `flow`, the (H, W, 2) motion in pixels while the shutter was open."""
    samples = min(int(np.abs(flow).max() + 1.5), MAX_BLUR_SAMPLES)
    if samples < 2:
        return rgb
    grid = np.stack(np.meshgrid(*map(np.arange, rgb.shape[1::-1])), axis=-1)
    total = np.zeros_like(rgb)
    for fraction in ((np.arange(samples) + 0.5) / samples - 0.5).tolist():
        columns, rows = np.moveaxis(grid + fraction * flow, -1, 0).astype(np.float32, order="C")
        total += cv2.remap(rgb, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return total / samples


def add_pixel_noise(rgb: np.ndarray, params: DomainParams, camera: str, step: int) -> np.ndarray:
    """Add shot noise, which is uniform across brightness in gamma-encoded colors, and round to uint8."""
    if levels := params.get("noise_levels", camera):
        rgb = rgb + levels * params.make_rng(f"rgb_{camera}", step).standard_normal(rgb.shape, np.float32)
    return round_to_uint8(rgb)


def round_to_uint8(rgb: np.ndarray) -> np.ndarray:
    return np.rint(rgb).clip(0, 255).astype(np.uint8)


def add_depth_noise(depth: np.ndarray, params: DomainParams, camera: str, step: int) -> np.ndarray:
    """Add a stereo camera's noise, quantization and holes. Errors are in disparity, so grow as depth^2."""
    noise, quantum, holes = params.get_vector("depth_{}", ("noise_m", "step_m", "holes"), camera).tolist()
    if not (noise or quantum or holes):
        return depth
    rng = params.make_rng(f"depth_{camera}", step)
    is_valid = depth > 0
    errors = noise * _sample_smooth_noise(rng, depth.shape, DEPTH_NOISE_CELLS)
    disparity = 1 / np.where(is_valid, depth, 1) + errors
    if quantum:
        disparity = np.rint(disparity / quantum) * quantum
    is_valid &= disparity > 0
    if holes:
        jumps = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        at_edge = jumps > MIN_EDGE_DEPTH_FRACTION * depth
        hole_score = (
            _sample_smooth_noise(rng, depth.shape, DEPTH_HOLE_CELLS) + EDGE_HOLE_BIAS_SIGMAS * at_edge
        )
        is_valid &= hole_score < np.quantile(hole_score, 1 - holes)
    return np.where(is_valid, 1 / np.where(is_valid, disparity, 1), 0).astype(np.float32)


def _sample_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], cells: int) -> np.ndarray:
    """Return Gaussian noise that is upsampled from a coarse grid, with a standard deviation of 1."""
    coarse = rng.standard_normal((min(cells, shape[0]), min(cells, shape[1])), np.float32)
    field = cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)
    return field / (field.std() + 1e-9)
