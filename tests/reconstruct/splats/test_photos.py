import weakref
from dataclasses import replace

import numpy as np
import torch

from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.splats.photos import PhotoCache


def grey_view(level):
    depth = np.ones((8, 12), np.float32)
    return DepthView(
        depth, make_centered_intrinsics(10, 12, 8), np.eye(4), depth, np.full((8, 12, 3), level, np.uint8)
    )


def test_an_album_makes_only_the_photos_that_it_lacks_and_follows_the_scale():
    album, dark, light = PhotoCache(torch.device("cpu")), grey_view(0), grey_view(255)
    (first,) = album.get_photos([dark, replace(light, color=None)], 1.0)
    added, kept = album.get_photos([light, dark], 1.0)
    assert kept is first
    assert (kept.color.max(), added.color.min()) == (0, 1)
    assert album.get_photos([dark], 0.5)[0].color.shape == (1, 3, 4, 6)


def test_the_photos_of_replaced_views_are_freed():
    cache = PhotoCache(torch.device("cpu"))
    replaced = weakref.ref(cache.get_photos([grey_view(0)], 1.0)[0])
    assert replaced() is not None
    cache.get_photos([grey_view(255)], 1.0)
    assert replaced() is None
