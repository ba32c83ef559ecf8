import numpy as np
import pytest

from benchmarks.flat_fill import find_flat_fill


@pytest.mark.parametrize(
    ("noise", "depth", "inferred", "is_flat"),
    [(0, 1, 1, True), (8, 0, 1, True), (8, 1, 1, False), (0, 1, 0, False)],
    ids=["smooth guess", "uncovered", "textured guess", "plain seen table"],
)
def test_flat_fill_is_what_is_uncovered_or_guessed_without_variation(noise, depth, inferred, is_flat):
    gradient = np.linspace(100, 110, 96)[:, None, None]
    rgb = np.random.default_rng(0).normal(gradient, noise, (96, 96, 3)).astype(np.uint8)
    flat = find_flat_fill(rgb, np.full((96, 96), depth), np.full((96, 96), inferred))
    assert (flat == is_flat).all()
