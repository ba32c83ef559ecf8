"""The shapes of the things that are strewn about a scene to distract a policy. Each is a convex solid."""

import numpy as np

from simbridge.randomization.parameters import MAX_DISTRACTORS

DISTRACTOR_DENSITY_KG_M3 = 500.0


def _make_prism(sides: int, radii: tuple[float, float], height: float, taper: float = 1.0) -> np.ndarray:
    """Its corners, about its middle."""
    angles = (np.arange(sides) + 0.5) * 2 * np.pi / sides
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * radii
    ends = [(ring, -height / 2), (taper * ring, height / 2)]
    return np.vstack([np.column_stack([points, np.full(sides, z)]) for points, z in ends])


DISTRACTOR_SHAPES = (
    _make_prism(4, (0.03, 0.03), 0.04),
    _make_prism(20, (0.024, 0.024), 0.06),
    _make_prism(4, (0.055, 0.025), 0.025),
    _make_prism(20, (0.03, 0.03), 0.055, taper=0.2),
    _make_prism(3, (0.035, 0.035), 0.035),
    _make_prism(6, (0.035, 0.035), 0.018),
)
assert len(DISTRACTOR_SHAPES) == MAX_DISTRACTORS
