import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import (
    invert,
    is_rigid,
    look_at,
    make_pose,
    rotation_about_z,
    transform_points,
)

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=50)

numbers = st.floats(-10, 10)
vectors = st.tuples(numbers, numbers, numbers).map(np.array)
transforms = st.builds(
    lambda turn, shift: make_pose(Rotation.from_rotvec(turn).as_matrix(), shift), vectors, vectors
)


@repeatable
@given(transforms)
def test_invert_is_the_matrix_inverse(a_from_b):
    assert_allclose(invert(a_from_b), np.linalg.inv(a_from_b), atol=1e-9)


@repeatable
@given(transforms, transforms, vectors)
def test_names_chain_as_matrices_multiply(a_from_b, b_from_c, point):
    points = np.tile(point, (2, 4, 1))
    in_a = transform_points(a_from_b, transform_points(b_from_c, points))
    assert in_a.shape == points.shape
    assert_allclose(in_a[1, 3], (a_from_b @ b_from_c @ (*point, 1))[:3], atol=1e-9)


@repeatable
@given(numbers)
def test_about_z_turns_counter_clockwise(angle):
    assert_allclose(rotation_about_z(angle), Rotation.from_euler("z", angle).as_matrix(), atol=1e-12)


@repeatable
@given(vectors, vectors)
def test_a_camera_has_its_target_on_its_axis_and_stands_upright(eye, target):
    distance = np.linalg.norm(target - eye)
    assume(distance > 1e-3)
    world_from_camera = look_at(eye, target)
    assert is_rigid(world_from_camera, tolerance=1e-9)
    assert_allclose(transform_points(invert(world_from_camera), target), (0, 0, distance), atol=1e-9)
    right, down = world_from_camera[2, :2]
    assert abs(right) < 1e-5 and down < 1e-5


@pytest.mark.parametrize("height", [1, -1])
def test_a_camera_may_look_straight_down_or_up(height):
    assert is_rigid(look_at((0, 0, height), (0, 0, 0)), tolerance=1e-9)


@repeatable
@given(transforms)
def test_rounding_is_rigid_but_scale_mirrors_and_other_shapes_are_not(a_from_b):
    assert is_rigid(a_from_b.round(4))
    for diagonal in ((1.1, 1.1, 1.1, 1), (1, 1, -1, 1), (1, 1, 1, 2), (1, 1, 1, np.nan)):
        assert not is_rigid(a_from_b @ np.diag(diagonal))
    assert not is_rigid(a_from_b[:3])
