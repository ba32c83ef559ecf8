import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import invert, make_pose, rotation_about_z
from reconstruct.scene.reader import read_manifest
from simbridge.demo.ground_truth import compare_with_ground_truth
from simbridge.demo.tabletop import make_tabletop
from tests.simbridge.scenes import Thing, block, write_scene

SIZES = {
    "box": (0.08, 0.05, 0.11),
    "can": (0.055, 0.055, 0.085),
    "cup": (0.068, 0.068, 0.09),
    "bowl": (0.14, 0.14, 0.058),
}
SCENE_FROM_TABLE = make_pose(rotation_about_z(2.0), (0.3, -0.1, 0))


@pytest.fixture(scope="module")
def tabletop():
    return make_tabletop(seed=2)


@pytest.fixture(scope="module")
def places(tabletop):
    middles = {true.name: true.mesh.bounds.mean(axis=0) for true in tabletop.objects}
    return {name: (SCENE_FROM_TABLE @ (*middle, 1))[:2] for name, middle in middles.items()}


def compare(tabletop, folder, things, scene_from_table=SCENE_FROM_TABLE):
    manifest = read_manifest(write_scene(folder, things))
    scene_from_scan = scene_from_table @ invert(tabletop.scan_from_table)
    return compare_with_ground_truth(
        tabletop, manifest.model_copy(update={"scene_from_scan": scene_from_scan.tolist()})
    )


def test_objects_are_matched_by_place_and_the_rest_are_reported(tabletop, places, tmp_path):
    things = {
        "stray": Thing(block(0.02, 0.02, 0.02), (2.0, 2.0)),
        "box": Thing(block(0.068, 0.065, 0.091), places["cup"] + (0.003, 0.004)),
        "second": Thing(block(*SIZES["box"]), places["box"]),
    }
    comparison = compare(tabletop, tmp_path, things)
    assert [comparison.found_name(name) for name in SIZES] == ["second", None, "box", None]
    assert [entry.name for entry in comparison.extras] == ["stray"]
    box, _, cup, _ = comparison.matches
    assert (box.size_error, box.offset) == pytest.approx((0, 0), abs=1e-6)
    assert (cup.size_error, cup.offset) == pytest.approx((0.003, 0.005), abs=3e-4)


def test_true_sizes_and_the_table_are_measured_even_with_nothing_found(tabletop, tmp_path):
    askew = make_pose(Rotation.from_euler("x", 0.02).as_matrix(), (0, 0, -0.004))
    comparison = compare(tabletop, tmp_path, {}, askew)
    sizes = np.array([match.true_size for match in comparison.matches])
    assert sizes == pytest.approx(np.array(list(SIZES.values())), abs=6e-4)
    assert (comparison.tilt, comparison.height_error) == pytest.approx((0.02, 0.004))
