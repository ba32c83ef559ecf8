import numpy as np

from cuda_kernels.gaussians import concatenate
from reconstruct.scene.splat_operations import make_disc_splats, select_splats
from reconstruct.splats.guess_pruning import prune_guesses
from reconstruct.splats.separation import SeparatedSplats
from tests.reconstruct.splats.wall import ABOVE, make_wall, photograph


def test_a_guess_goes_only_if_it_covers_what_the_photos_show():
    wall = make_wall()
    holed = select_splats(wall, np.linalg.norm(wall.means.numpy() - (0.08, 0, 0), axis=1) > 0.04)
    in_front, behind_that, hidden, in_the_hole = (
        (-0.05, 0, 0.05),
        (-0.06, 0, 0.03),
        (0, 0, -0.05),
        (0.08, 0, 0),
    )
    places = np.array([in_front, behind_that, hidden, in_the_hole])
    guesses = make_disc_splats(places, np.tile((0, 0, 1.0), (4, 1)), np.zeros((4, 3)), 0.01).mark_inferred()
    splats = concatenate([holed, guesses])
    owners, masks = np.pad([1, 2, 3, 4], (len(holed), 0)), np.zeros((2, len(splats)), bool)
    pruned = prune_guesses(SeparatedSplats(splats, owners, *masks), [photograph(wall, ABOVE)])
    assert pruned.owners[len(holed) :].tolist() == [3, 4]
    assert len(pruned.splats) == len(pruned.frozen) == len(holed) + 2
