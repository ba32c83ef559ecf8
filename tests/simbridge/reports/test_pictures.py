from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from simbridge.pages.images import EmbeddedDepth
from simbridge.reports.outlines import outline_objects
from tests.simbridge.reports.pages import Element


def pixels(depth):
    return Element("img", {"src": depth.picture.uri}).pixels


def test_labels_of_a_crowd_in_a_corner_stay_apart_and_in_the_picture():
    ids = np.zeros((240, 320), np.int32)
    for index in range(4):
        ids[:14, 14 * index : 14 * index + 14] = index + 1
    labels = [
        outline.label for outline in outline_objects(ids, {1: "a", 2: "object_2", 3: "茶碗", 4: "object_4"})
    ]
    boxes = np.array([(a.left, a.top, a.left + a.width, a.top + a.height) for a in labels])
    assert len(boxes) == 4 and (boxes >= 0).all() and (boxes[:, 2:] <= (320, 240)).all()
    for first, second in combinations(boxes, 2):
        assert (np.minimum(first[2:], second[2:]) <= np.maximum(first[:2], second[:2])).any()


def test_stray_pixels_get_no_outline_and_a_long_name_is_cut():
    ids = np.zeros((100, 300), np.int32)
    ids[5:7, 5:7], ids[40:80, 100:150] = 1, 2
    (outline,) = outline_objects(ids, {1: "speck", 2: "w" * 200})
    assert outline.label.text.startswith("www") and outline.label.width < 300


def test_depth_colours_follow_the_legend_and_unknown_depth_is_black():
    depth = EmbeddedDepth.from_depth(np.kron([[0.0, 0.5, 1.0, 1.5]], np.ones((32, 32))))
    assert (depth.near, depth.far) == (0.5, 1.5)
    expected = [(0, 0, 0), *(to_rgb(depth.legend[index]) for index in (0, 4, 8))]
    assert pixels(depth)[16, 16::32] / 255 == pytest.approx(np.array(expected), abs=0.03)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, 0.7])
def test_depth_that_is_absent_or_flat_still_makes_a_picture(value):
    depth = EmbeddedDepth.from_depth(np.full((16, 16), value))
    assert depth.near < depth.far and pixels(depth).any() == bool(value)


def test_a_far_wall_leaves_the_colours_to_the_workspace():
    table = np.linspace(0.5, 0.8, 80)
    assert 0.8 < EmbeddedDepth.from_depth(np.tile([*table, *[4.0] * 20], (8, 1))).far < 1.2


def test_a_label_does_not_stand_on_a_neighbouring_object():
    ids = np.zeros((240, 320), np.int32)
    ids[40:90, 100:200], ids[92:140, 100:200], ids[142:190, 100:200] = 1, 2, 3
    for own, outline in enumerate(outline_objects(ids, {1: "upper", 2: "middle", 3: "lower"}), start=1):
        top = int(outline.label.top)
        assert set(ids[top : top + outline.label.height, 150]) <= {0, own}
