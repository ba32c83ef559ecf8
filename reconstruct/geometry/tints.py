"""Whether two stretches of surface differ in colour, by more than a shadow would explain."""

import cv2
import numpy as np

LIGHTNESS_WEIGHT = 0.4
LEAST_DIFFERENCE = 13.0  # In CIELAB, with lightness weighted so.


def are_unlike(first: np.ndarray, second: np.ndarray) -> bool:
    """Each is (N, 3), from 0 to 1."""
    if not len(first) or not len(second):
        return False
    medians = np.array([[np.median(first, axis=0), np.median(second, axis=0)]], np.float32)
    ours, theirs = cv2.cvtColor(medians, cv2.COLOR_RGB2Lab)[0] * (LIGHTNESS_WEIGHT, 1, 1)
    return bool(np.linalg.norm(ours - theirs) > LEAST_DIFFERENCE)
