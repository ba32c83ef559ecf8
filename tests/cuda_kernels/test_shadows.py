import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from cuda_kernels.shadows import Lighting, ShadowCaster, Shadows
from cuda_kernels.views import CameraImages, Views
from reconstruct.core.pinhole import make_centered_intrinsics, make_pixel_rays
from reconstruct.core.transforms import look_at, make_pose, transform_points
from tests.cuda_kernels import reference

LIGHT = Lighting((0.6, 0.0, 0.8), 0.15, (0.5, 0.4, 0.3), (0.3, 0.3, 0.3))


def block(*half):
    planes = np.column_stack([np.vstack([np.eye(3), -np.eye(3)]), np.tile(half, 2)])
    return ShadowCaster(np.zeros(3), float(np.linalg.norm(half)), min(half), planes)


def ball(radius):
    normals = np.vstack([np.eye(3), -np.eye(3), Rotation.random(18, rng=0).as_matrix()[:, 0]])
    return ShadowCaster(np.zeros(3), 1.8 * radius, radius, np.column_stack([normals, np.full(24, radius)]))


CASTERS = [[], [block(0.05, 0.03, 0.06)], [ball(0.03)]]
POSES = np.array(
    [
        np.eye(4),
        make_pose(None, (0, 0, 0.06)),
        make_pose(Rotation.random(rng=1).as_matrix(), (0.1, 0.15, 0.2)),
    ]
)


@pytest.mark.parametrize("light", [LIGHT, LIGHT._replace(inverse_lamp_distance=1.0)])
def test_hidden_light_matches_the_reference(device, light):
    points = np.random.default_rng(0).uniform((-0.25, -0.2, 0), (0.15, 0.3, 0.02), (1500, 3))
    found = Shadows.from_casters(CASTERS, light, device).compute_occlusion(
        points, np.zeros(len(points), np.int32), POSES
    )
    expected = reference.hidden_light(points, CASTERS, POSES, light)
    assert (expected[:, 0] > 0.99).any() and 0.1 < np.mean(expected[:, 0] > 0.01) < 0.6
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_shadow_falls_away_from_the_lamp_and_its_edge_is_half_lit(device):
    edge = -0.05 - 0.12 * 0.6 / 0.8  # Under the block's upper far corner, along the light.
    points = np.array([(-0.07, 0, 0), (edge, 0, 0), (-0.3, 0, 0), (0.07, 0, 0)])
    lamp = Shadows.from_casters(CASTERS[:2], LIGHT, device).compute_occlusion(
        points, np.zeros(4, np.int32), POSES[:2]
    )[:, 0]
    assert lamp == pytest.approx([1, 0.5, 0, 0], abs=0.03)


def test_a_near_lamp_throws_a_longer_shadow(device):
    edge = -0.05 - 0.12 * (0.3 + 0.05) / (0.4 - 0.12)  # From the lamp at (0.3, 0, 0.4), past the same corner.
    shadows = Shadows.from_casters(CASTERS[:2], LIGHT._replace(inverse_lamp_distance=2.0), device)
    lamp = shadows.compute_occlusion(np.array([(edge, 0, 0)]), np.zeros(1, np.int32), POSES[:2])[0, 0]
    assert lamp == pytest.approx(0.5, abs=0.03)


def test_a_body_is_shaded_by_others_on_its_lit_side_and_never_by_itself(device):
    poses = np.array([np.eye(4), POSES[1], make_pose(None, (0.03, 0, 0.16))])
    top, far_side = (0, 0, 0.12), (-0.05, 0, 0.06)
    hidden = Shadows.from_casters(CASTERS, LIGHT, device).compute_occlusion(
        np.array([top, far_side]), np.ones(2, np.int32), poses
    )
    assert hidden == pytest.approx(np.array([(1, 0), (0, 0)]), abs=0.01)


@pytest.mark.parametrize("size", [(101, 75), (1, 1), (4, 9)])
def test_pictures_are_darkened_as_their_points_are(device, size):
    (width, height), cameras = size, np.array([look_at((0, y, 0.5), (-0.08, 0, 0)) for y in (-0.2, 0.1)])
    intrinsics = make_centered_intrinsics(250, width, height)
    ways = np.array([make_pixel_rays(intrinsics, (height, width)) @ camera[:3, :3].T for camera in cameras])
    depth = -cameras[:, 2, 3, None, None] / ways[..., 2]
    points = np.array(
        [
            transform_points(c, make_pixel_rays(intrinsics, d.shape) * d[..., None])
            for c, d in zip(cameras, depth, strict=True)
        ]
    )
    images = (
        np.full((*depth.shape, 3), 200, np.uint8),
        depth.astype(np.float32),
        np.zeros(depth.shape, np.int32),
    )
    pictures, shadows = (
        CameraImages(*(torch.tensor(each, device=device) for each in images)),
        Shadows.from_casters(CASTERS, LIGHT._replace(inverse_lamp_distance=0.5), device),
    )
    shadows.cast_on(pictures, Views.from_poses(intrinsics, cameras, width, height, POSES))
    hidden = shadows.compute_occlusion(points.reshape(-1, 3), np.zeros(depth.size, np.int32), POSES)
    errors = pictures.rgb.cpu().numpy().astype(int) - 200 * LIGHT.compute_gains(hidden).reshape(points.shape)
    assert pictures.rgb.min() < 180
    assert np.abs(errors[:, ::4, ::4]).max() < 1 and np.median(np.abs(errors)) < 1


def shade_under_a_roof(device, depth, ids, camera, roof_height):
    """Return the gains of an image of the block, under an overhead lamp and a roof that is not drawn."""
    height, width = depth.shape
    light = Lighting((0, 0, 1), 0.05, (0.75, 0.75, 0.75), (0, 0, 0))
    poses = np.array([*POSES[:2], make_pose(None, (0, 0, roof_height))])
    shadows = Shadows.from_casters([*CASTERS[:2], [block(1, 1, 0.02)]], light, device)
    images = np.full((height, width, 3), 250, np.uint8), depth.astype(np.float32), ids.astype(np.int32)
    pictures = CameraImages(*(torch.tensor(each[None], device=device) for each in images))
    intrinsics = make_centered_intrinsics(250, width, height)
    shadows.cast_on(pictures, Views.from_poses(intrinsics, camera, width, height, poses))
    return pictures.rgb[0, ..., 0].cpu().numpy() / 250


def test_rough_depth_leaves_no_bright_dots_along_a_silhouette_in_shadow(device):
    camera = look_at((0.01, -0.02, 0.4), (0, 0, 0.12))
    ways = make_pixel_rays(make_centered_intrinsics(250, 120, 120), (120, 120)) @ camera[:3, :3].T
    to_top, to_floor = ((level - 0.4) / ways[..., 2] for level in (0.12, 0))
    # Splats reach a little past a body's hull, and their depth is rough.
    on_top = (np.abs(camera[:2, 3] + ways[..., :2] * to_top[..., None]) < (0.052, 0.032)).all(axis=2)
    depth = np.where(on_top, to_top, to_floor) + np.random.default_rng(0).normal(0, 0.002, on_top.shape)
    gains = shade_under_a_roof(device, depth, on_top, camera, roof_height=0.19)
    assert 0.2 < on_top.mean() < 0.8
    np.testing.assert_allclose(gains, 0.5, atol=0.02)


def test_a_shadow_reaches_through_a_narrow_gap_and_onto_the_pixels_that_mix_with_it(device):
    depth, ids = np.full((24, 24), 0.38), np.ones((24, 24))  # The lit top of the block, above the roof.
    depth[:, 14:], ids[:, 14:] = 0.5, 0
    depth[:, 5:8], ids[:, 5:8] = 0.5, 0  # The gap lies between two columns of nodes.
    depth[9, 18], ids[9, 18] = 0.38, 1  # A speck.
    gains = shade_under_a_roof(device, depth, ids, look_at((0, 0, 0.5), (0, 0, 0), (0, 1, 0)), 0.06)
    expected = [1] * 4 + [0.875] + [0.5] * 3 + [0.875] + [1] * 4 + [0.875] + [0.5] * 10
    np.testing.assert_allclose(gains, np.tile(expected, (24, 1)), atol=0.01)
