import numpy as np

from reconstruct.core.transforms import look_at
from reconstruct.splats.floaters import FloaterFinder
from tests.reconstruct.splats.wall import make_wall, photograph


def test_splats_in_space_that_depth_saw_through_are_floaters_and_a_thing_without_depth_is_not():
    wall = make_wall()
    poses = [look_at((x, 0, 0.45), (x, 0, 0), up=(0, 1, 0)) for x in (-0.02, 0, 0.02)]
    views = [photograph(wall, pose) for pose in poses]
    for view in views:
        view.depth[:, 110:] = 0
    finder = FloaterFinder(views, wall.means.numpy(), np.zeros(3), 0.003, 0.45)
    in_the_air, by_the_camera = (-0.05, 0, 0.1), (0.08, 0, 0.43)
    on_the_table, without_depth, unseen = (-0.05, 0, 0.005), (0.12, 0, 0.1), (0, 0.35, 0.2)
    found = finder.find(np.array([in_the_air, by_the_camera, on_the_table, without_depth, unseen]))
    assert found.tolist() == [True, True, False, False, False]
