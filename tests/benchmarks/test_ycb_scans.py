from itertools import permutations

import numpy as np
import open3d
import pytest
import trimesh

from benchmarks.ycb.captures import generate_scans, plan_shots, read_truth
from benchmarks.ycb.piles import drop_pile, load_models
from benchmarks.ycb.rendering import IdealView
from benchmarks.ycb.stereo import SIZE, StereoCamera
from benchmarks.ycb.textures import make_texture
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.scans.formats import read_scan

pytestmark = pytest.mark.slow

SEED = 100


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ycb")


@pytest.fixture(scope="module")
def meshes(real_data, folder):
    """Four nearly convex meshes and a concave one, so that only one needs a convex decomposition."""
    (folder / "meshes").mkdir()
    for name in ("banana", "gelatin_box", "pear", "potted_meat_can", "tomato_soup_can"):
        (folder / "meshes" / f"{name}.ply").symlink_to(real_data / "trials/grasps/meshes" / f"{name}.ply")
    return folder / "meshes"


def signed_distances(mesh, points):
    scene = open3d.t.geometry.RaycastingScene()
    scene.add_triangles(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32))
    return scene.compute_signed_distance(np.array(points, np.float32), nsamples=3).numpy()


def measure(depth, occluded=False, seed=0):
    random = np.random.default_rng(seed)
    blank = np.zeros((*depth.shape, 3))
    view = IdealView(blank, depth, blank, np.ones_like(depth))
    return StereoCamera.draw(random).measure_depth(view, occluded, random) / 1000


def test_a_pile_is_seeded_and_its_meshes_touch_without_sinking_into_each_other(meshes, folder):
    models = load_models(meshes, folder / "collision")
    pile, again = drop_pile(models, SEED), drop_pile(models, SEED)
    assert np.array_equal(*([each.table_from_object for each in one] for one in (pile, again)))
    posed = [each.posed_mesh() for each in pile]
    gaps = np.array([signed_distances(a, b.vertices).min() for a, b in permutations(posed, 2)])
    assert 5 <= len(pile) <= 7
    assert gaps.min() > -0.002
    assert (gaps.reshape(len(pile), -1).min(axis=1) < 0.004).mean() >= 0.6
    assert abs(min(mesh.bounds[0, 2] for mesh in posed)) < 0.001


def test_four_fixed_cameras_are_read_with_their_own_intrinsics_and_agree_with_the_truth(meshes, folder):
    path = generate_scans(meshes, folder, SEED, ("fixed",))["fixed"]
    scan, truth = read_scan(path), trimesh.util.concatenate(read_truth(path).values())
    assert len({frame.depth_intrinsics[0, 0] for frame in scan}) == 4
    assert not scan.warnings
    for frame in scan:
        points = (make_pixel_rays(frame.depth_intrinsics, frame.depth.shape) * frame.depth[..., None])[
            frame.depth > 0
        ]
        distances = np.abs(signed_distances(truth, transform_points(frame.world_from_camera, points[::40])))
        assert (distances < 0.01).mean() > 0.05
        assert 0.0005 < np.median(distances[distances < 0.01]) < 0.005

    written = (path / "scene_camera.json").stat().st_mtime_ns
    generate_scans(meshes, folder, SEED, ("fixed",))
    assert (path / "scene_camera.json").stat().st_mtime_ns == written


@pytest.mark.parametrize(("capture", "degrees"), [("arc", 30), ("orbit", 345)])
def test_a_moving_camera_sweeps_its_angle(capture, degrees):
    eyes = np.array([shot.table_from_camera[:3, 3] for shot in plan_shots(capture, np.random.default_rng(0))])
    assert np.degrees(np.ptp(np.unwrap(np.arctan2(eyes[:, 1], eyes[:, 0])))) == pytest.approx(degrees)


def test_noise_is_correlated_and_grows_with_the_square_of_depth():
    near, far = (measure(np.full(SIZE[::-1], depth)) for depth in (0.6, 1.2))
    assert near[near > 0].std() == pytest.approx(0.0016, rel=0.15)
    assert far[far > 0].std() == pytest.approx(4 * near[near > 0].std(), rel=0.05)
    assert 0.01 < (near == 0).mean() < 0.03
    both = (near[1:] > 0) & (near[:-1] > 0)
    assert np.corrcoef(near[1:][both], near[:-1][both])[0, 1] > 0.8


def test_each_camera_has_its_own_bias():
    images = [measure(np.full(SIZE[::-1], 0.6), seed=seed) for seed in range(12)]
    assert 0.001 < np.std([image[image > 0].mean() for image in images]) < 0.003


def test_the_foreground_bleeds_over_its_edge_and_leaves_a_shadow_without_depth():
    depth, occluded = np.full(SIZE[::-1], 0.6), np.zeros(SIZE[::-1], bool)
    depth[:, 300:340], occluded[:, 290:300] = 0.5, True
    measured = measure(depth, occluded)
    is_foreground = (measured > 0) & (measured < 0.55)
    assert 1 < is_foreground[:, 340:].sum(axis=1).mean() < 3
    assert not is_foreground[:, 346:].any()
    assert not measured[:, 290:295].any()


def test_a_mesh_keeps_its_own_colors_and_a_bare_carton_gets_a_label():
    carton = trimesh.creation.box((0.03, 0.08, 0.1))
    points, faces = trimesh.sample.sample_surface(carton, 500, seed=0)
    normals = carton.face_normals[faces]
    assert make_texture(carton, np.random.default_rng(0))(points, normals).std(axis=0).max() > 0.1
    carton.visual.vertex_colors = (255, 0, 51, 255)
    assert np.allclose(make_texture(carton, np.random.default_rng(0))(points, normals), (1, 0, 0.2))
