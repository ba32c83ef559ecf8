"""Batches on each device. These tests need no PyBullet, trimesh, Open3D or Gymnasium."""

import pickle

import numpy as np
import pytest
import torch

from cuda_kernels.batch_renderer import BatchRenderer
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z, transform_points
from reconstruct.scene.manifest import Background, Manifest, SceneObject
from reconstruct.scene.splat_operations import make_disc_splats
from simbridge import InputError
from simbridge.rendering.images import Supersampler, View, back_project_batch, subsample_points
from simbridge.rendering.markers import BallMarker, DiskMarker
from simbridge.rendering.scene_splats import MAX_STATIC_LAYERS, SplatBodies
from simbridge.scene import Scene

SIZE = (75, 53)
INTRINSICS = make_centered_intrinsics(70, *SIZE)
CAMERAS = np.array([look_at(eye, (0, 0, 0)) for eye in [(0.4, 0, 0.4), (0, 0.3, 0.5), (-0.2, -0.2, 0.3)]])
POSES = np.array(
    [make_pose(rotation_about_z(step), (0.05 * step, 0, 0.03 + 0.02 * step)) for step in range(3)]
)


def plate(half_side, count):
    rng = np.random.default_rng(count)
    points = rng.uniform(-half_side, half_side, (count, 3)) * (1, 1, 0)
    normals = np.tile([0.0, 0, 1], (count, 1))
    return make_disc_splats(points, normals, rng.uniform(0, 1, (count, 3)), 2 * half_side / count**0.5)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def scene(request, tmp_path):
    """A floor, a tile that stays where it is and a lid that is moved."""
    device = torch.device(request.param)
    objects = [
        SceneObject.model_construct(
            name=name, splats="", scene_from_object=make_pose(translation=(-0.1, y, 0.02)).tolist()
        )
        for name, y in [("tile", 0.0), ("lid", 0.1)]
    ]
    splats = SplatBodies.from_parts(
        [plate(0.4, 3000), plate(0.03, 200), plate(0.05, 300)], (0.2, 0.3, 0.4), device
    )
    background = Background.model_construct(splats="")
    manifest = Manifest.model_construct(background=background, objects=objects, supports=[])
    return Scene(tmp_path, manifest, device, splats)


def assert_same(view, other):
    for name in ("rgb", "depth", "ids"):
        np.testing.assert_array_equal(getattr(view, name), getattr(other, name), strict=True)


def test_each_view_of_a_batch_equals_a_render_of_its_own(scene):
    lenses = np.array([make_centered_intrinsics(focal, *SIZE) for focal in (50, 70, 90)])
    views = scene.render_batch(lenses, CAMERAS, *SIZE, {"lid": POSES, "tile": POSES[0] @ POSES[0]})
    assert set(np.unique(views.ids)) == {0, 1, 2}
    for index, (lens, camera, pose) in enumerate(zip(lenses, CAMERAS, POSES, strict=True)):
        assert_same(
            views[index], scene.render(lens, camera, *SIZE, {"lid": pose, "tile": POSES[0] @ POSES[0]})
        )
    assert scene.render_batch(INTRINSICS, CAMERAS[0], *SIZE).rgb.shape == (1, 53, 75, 3)


def test_a_fixed_camera_has_its_background_drawn_once_and_equals_a_full_render(scene, monkeypatch):
    made, cache_static_layer = [], BatchRenderer.cache_static_layer
    monkeypatch.setattr(
        BatchRenderer,
        "cache_static_layer",
        lambda renderer, view: made.append(view) or cache_static_layer(renderer, view),
    )
    for camera, poses in [(CAMERAS[0], POSES), (CAMERAS[1], POSES), (CAMERAS[0], POSES[::-1])]:
        views = scene.render_batch(INTRINSICS, camera, *SIZE, {"lid": poses})
        for index, pose in enumerate(poses):
            assert_same(views[index], scene.render(INTRINSICS, camera, *SIZE, {"lid": pose}))
    assert len(made) == 2
    for focal in range(1, MAX_STATIC_LAYERS + 1):
        scene.render_batch(make_centered_intrinsics(focal, *SIZE), CAMERAS[0], *SIZE, {"lid": POSES})
    scene.render_batch(INTRINSICS, CAMERAS[0], *SIZE, {"lid": POSES})
    assert len(made) == 2 + MAX_STATIC_LAYERS + 1


@pytest.mark.parametrize("side", [48, 64, 96])
def test_a_small_picture_is_a_large_one_scaled_down(scene, side):
    times, poses = 9, {"lid": POSES[2]}
    small, large = (
        scene.render(
            make_centered_intrinsics(size, size, size // 4 * 3), CAMERAS[0], size, size // 4 * 3, poses
        )
        for size in (side, times * side)
    )
    ids, depth = (image[times // 2 :: times, times // 2 :: times] for image in (large.ids, large.depth))
    assert (small.ids > 0).sum() == pytest.approx((ids > 0).sum(), rel=0.15)
    assert np.median(np.abs(small.depth - depth)[depth > 0]) < 0.002
    means = large.rgb.reshape(-1, times, side, times, 3).mean(axis=(1, 3))
    assert np.abs(small.rgb - means).mean() < 4


@pytest.mark.parametrize("across", [2, 3, 4])
def test_the_samples_of_a_pixel_are_centred_on_it(across):
    grid = Supersampler(across)
    (fx, _, cx), (_, fy, cy), _ = grid.intrinsics(np.eye(3))
    columns, rows = np.meshgrid(*map(np.arange, grid.size(5, 4)))
    ramp = (60 + 24 * (columns - cx) / fx + 12 * (rows - cy) / fy)[None]
    samples = View(ramp[..., None].repeat(3, 3).round().astype(np.uint8), ramp, ramp.round().astype(np.int32))
    expected = 60 + 24 * np.arange(5) + 12 * np.arange(4)[:, None]
    for view in (grid.downsample(samples)[0], grid.downsample(samples.to_tensors()).to_numpy()[0]):
        for image in (view.rgb[..., 1], view.depth, view.ids):
            np.testing.assert_allclose(image, expected)
        assert view.rgb.dtype == np.uint8 and view.rgb.flags.c_contiguous and view.depth.flags.c_contiguous


def test_images_can_stay_on_the_device(scene):
    poses = {"lid": torch.tensor(POSES, device=scene.device)}
    views = scene.render_batch(INTRINSICS, CAMERAS, *SIZE, poses, tensors=True)
    assert {images.device.type for images in (views.rgb, views.depth, views.ids)} == {scene.device.type}
    assert_same(views.to_numpy(), scene.render_batch(INTRINSICS, CAMERAS, *SIZE, {"lid": POSES}))


def test_a_scene_that_has_drawn_can_be_pickled(scene):
    arguments = (INTRINSICS, CAMERAS[0], *SIZE, {"lid": POSES})
    views = scene.render_batch(*arguments)
    assert_same(pickle.loads(pickle.dumps(scene)).render_batch(*arguments), views)


@pytest.mark.parametrize("marker", [DiskMarker(0.04), BallMarker(0.04)])
def test_a_marker_is_painted_on_tensors_as_on_arrays(scene, marker):
    plain, arrays, tensors = (
        scene.render_batch(INTRINSICS, CAMERAS, *SIZE, {"lid": POSES}, tensors=kind)
        for kind in (False, False, True)
    )
    for views in (arrays, tensors):
        marker.paint(views, INTRINSICS, np.linalg.inv(CAMERAS) @ make_pose(translation=(0.05, 0.05, 0)))
    assert (arrays.rgb != plain.rgb).any(axis=(1, 2, 3)).all()
    np.testing.assert_array_equal(tensors.to_numpy().rgb, arrays.rgb)
    np.testing.assert_allclose(tensors.to_numpy().depth, arrays.depth, rtol=1e-6)


@pytest.mark.parametrize("tensors", [False, True])
def test_points_are_an_even_selection_of_what_is_in_range(scene, tensors):
    cameras = np.array([CAMERAS[0], look_at((0, 0, 0.5), (0, 0, 1)), CAMERAS[2]])  # The second sees nothing.
    views = scene.render_batch(INTRINSICS, cameras, *SIZE, tensors=tensors)
    points = subsample_points([back_project_batch(views.depth, INTRINSICS, cameras)], 0.25, 50)
    assert type(points) is type(views.depth) and points.device == views.depth.device
    points = torch.as_tensor(points).cpu().numpy()
    assert not points[1].any()
    for index in (0, 2):
        depth = views.to_numpy().depth[index]
        rows, columns = np.nonzero(depth)
        rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(INTRINSICS).T
        seen = transform_points(cameras[index], rays * depth[rows, columns, None])
        near = seen[np.linalg.norm(seen, axis=1) < 0.25]
        assert 50 < len(near) < len(seen)
        assert points[index] == pytest.approx(near[np.linspace(0, len(near) - 1, 50).astype(int)], abs=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"poses": {"lid": POSES[:2]}}, r"differ: scene_from_camera has 3, poses\['lid'\] has 2"),
        ({"poses": {"lid": POSES * [[[1]], [[2]], [[1]]]}}, r"poses\['lid'\]\[1\] has scale"),
        ({"scene_from_camera": CAMERAS[:0]}, r"shape \(0, 4, 4\)"),
        ({"scene_from_camera": CAMERAS[None]}, r"shape \(1, 3, 4, 4\)"),
        ({"intrinsics": [INTRINSICS, INTRINSICS, INTRINSICS.T]}, r"intrinsics\[2\] is"),
    ],
)
def test_a_batch_that_does_not_add_up_is_refused(scene, change, message):
    arguments = {"intrinsics": INTRINSICS, "scene_from_camera": CAMERAS, "width": 8, "height": 8}
    with pytest.raises(InputError, match=message):
        scene.render_batch(**arguments | change)


def test_render_takes_one_camera(scene):
    with pytest.raises(InputError, match=r"shape \(3, 4, 4\)"):
        scene.render(INTRINSICS, CAMERAS, *SIZE)
