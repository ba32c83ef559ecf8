from itertools import combinations

import numpy as np
import open3d as o3d
import pytest
from scipy.spatial import KDTree

from reconstruct import read_scan
from reconstruct.inspect import inspect_scan
from simbridge.demo.tabletop import make_tabletop, write_scan


@pytest.fixture(scope="module")
def tabletop():
    return make_tabletop(seed=3)


@pytest.fixture(scope="module")
def scan(tabletop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tabletop")
    write_scan(tabletop, folder, frames=18, width=160, height=120)
    return read_scan(folder)


@pytest.fixture(scope="module")
def points(tabletop, scan):
    """Every depth pixel, in the table's frame."""
    clouds = []
    for frame in scan:
        rows, columns = np.nonzero(frame.depth)
        rays = np.linalg.solve(frame.depth_intrinsics, [columns, rows, np.ones(len(rows))])
        pose = np.linalg.inv(tabletop.scan_from_table) @ frame.world_from_camera
        clouds.append((rays * frame.depth[rows, columns]).T @ pose[:3, :3].T + pose[:3, 3])
    return np.concatenate(clouds)


@pytest.mark.parametrize("seed", range(5))
def test_objects_are_closed_solids_that_stand_apart_on_the_table(seed):
    tabletop = make_tabletop(seed)
    assert tabletop.scan_from_table[2, 2] < np.cos(np.radians(20))
    for entry in tabletop.objects:
        assert entry.mesh.is_volume
        assert entry.mesh.bounds[0, 2] == pytest.approx(0, abs=1e-9)
        assert entry.hollow == (entry.mesh.volume < 0.6 * entry.mesh.convex_hull.volume)
    for first, second in combinations(tabletop.objects, 2):
        assert KDTree(first.mesh.vertices).query(second.mesh.vertices)[0].min() > 0.06


def test_the_seed_alone_decides_the_layout():
    first, again, other = (make_tabletop(seed).objects[0].mesh.vertices for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.allclose(first, other)


@pytest.mark.slow
def test_the_scan_passes_inspection_and_has_dropouts(scan):
    summary, _ = inspect_scan(scan.path)
    assert (summary.frames, summary.warnings) == (18, [])
    assert 0.8 < summary.depth_coverage < 0.995


@pytest.mark.slow
def test_depth_lies_on_the_true_shapes_with_a_millimetre_of_noise(tabletop, points):
    truth = o3d.t.geometry.RaycastingScene()
    for entry in tabletop.objects:
        truth.add_triangles(entry.mesh.vertices.astype(np.float32), entry.mesh.faces.astype(np.uint32))
    above = points[(points[:, 2] > 0.008) & (np.abs(points[:, :2]).max(axis=1) < 0.3)]
    errors = truth.compute_distance(above.astype(np.float32)).numpy()
    assert 0.0002 < np.median(errors) < 0.001 and errors.max() < 0.006


@pytest.mark.slow
def test_the_cameras_see_the_bottom_of_the_cup(tabletop, points):
    (cup,) = (entry.mesh for entry in tabletop.objects if entry.name == "cup")
    inside = points[np.linalg.norm(points[:, :2] - cup.centroid[:2], axis=1) < 0.018]
    assert np.median(inside[:, 2]) == pytest.approx(0.007, abs=0.001)
