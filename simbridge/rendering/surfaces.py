"""Change how surfaces look in a finished view: their colours, and the direction of their light.

Colours are stored as roughly the square root of light, so a factor on light enters as its root.
"""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from cuda_kernels.shadows import Lighting
from reconstruct.core.transforms import invert
from reconstruct.scene.manifest import Support
from reconstruct.scene.supports import is_over_support
from simbridge.randomization.domain_params import DomainParams

GRAY_AXIS = np.ones(3) / np.sqrt(3)
SUPPORT_TOLERANCE_M = 0.012  # Scanned depth is rough, so what is this near a support's top counts as it.
NORMAL_SMOOTHING_FRACTION = 0.01  # Of normals, as a share of the picture's width.
MIN_AMBIENT_FRACTION = (
    0.3  # Of the light, which keeps a surface that faced away from the lamp from flaring up.
)

# For a scene that has no light of its own.
DEFAULT_LIGHTING = Lighting((0.0, 0.0, 1.0), 0.2, (0.25,) * 3, (0.0,) * 3)


def make_color_matrix(hue: float, brightness_ev: float) -> np.ndarray:
    """The 3x3 matrix on colours that turns them about the grey axis, and brightens them."""
    return Rotation.from_rotvec(hue * GRAY_AXIS).as_matrix() * 2 ** (brightness_ev / 2)


def is_on_support_top(points: np.ndarray, support: Support) -> np.ndarray:
    """Which of (..., 3) points in the scene frame lie on its top."""
    height_from_scene = invert(np.array(support.scene_from_support))[2]
    level = np.abs(points @ height_from_scene[:3] + height_from_scene[3]) < SUPPORT_TOLERANCE_M
    level[level] = is_over_support(support, points[level])
    return np.asarray(level)


def tilt_lamp(lighting: Lighting, conditions: DomainParams) -> Lighting:
    """Tilted towards the scene's x and y axes."""
    towards_x, towards_y = conditions.get_vector("light_{}_rad", "xy")
    to_lamp = Rotation.from_rotvec((-towards_y, towards_x, 0)).apply(np.array(lighting.to_lamp))
    return lighting._replace(to_lamp=to_lamp.tolist())


def compute_relighting_gains(points: np.ndarray, eye: np.ndarray, old: Lighting, new: Lighting) -> np.ndarray:
    """(H, W) factors on colour, for matte surfaces whose normals come from (H, W, 3) points."""
    across, down = (cv2.Sobel(points, -1, *order, ksize=3) for order in ((1, 0), (0, 1)))
    normals = np.cross(down, across)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True) + 1e-20
    normals *= np.sign(((eye - points) * normals).sum(axis=-1, keepdims=True))
    normals = cv2.GaussianBlur(normals, (0, 0), max(NORMAL_SMOOTHING_FRACTION * points.shape[1], 0.7))
    agreement = np.linalg.norm(normals, axis=-1) + 1e-9  # Low where depth is rough, and would give speckle.
    normals = normals / agreement[..., None]
    lamp = min(float(np.mean(old.lamp_share)), 1 - MIN_AMBIENT_FRACTION)
    strength = lamp / max(old.to_lamp[2], MIN_AMBIENT_FRACTION)
    before, after = (1 - lamp + strength * (normals @ np.array(each.to_lamp)).clip(0) for each in (old, new))
    return (after / before) ** (agreement**4 / 2)
