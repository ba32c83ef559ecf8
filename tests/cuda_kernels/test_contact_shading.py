import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cuda_kernels.contact_shading import UNIT_GAIN, UPSAMPLING, ContactMap, ContactShading
from cuda_kernels.views import CameraImages, Views
from reconstruct.core.pinhole import make_centered_intrinsics, make_pixel_rays
from reconstruct.core.transforms import invert, look_at, make_pose, transform_points

WIDTH, HEIGHT, GRAY = 150, 70, 180
INTRINSICS = make_centered_intrinsics(140, WIDTH, HEIGHT)
CAMERA = look_at((0.1, -0.3, 0.4), (0, 0, 0))
NOISE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(18, 28, 3)), (2, 2, 0))
GAINS = np.pad(100 + 150 * NOISE, ((1, 1), (1, 1), (0, 0)), constant_values=UNIT_GAIN).astype(np.uint8)
CONTACT = ContactMap(GAINS, 0.01, make_pose(None, (0.02, 0.01, 0)))
RAYS = make_pixel_rays(INTRINSICS, (HEIGHT, WIDTH))
DEPTH = -CAMERA[2, 3] / (RAYS @ CAMERA[2, :3])


def shade_floor(device, poses, shown=0, other_height=0.0):
    """Return a view of a gray floor, which belongs to the body `shown`, for each pose of body 1."""
    other = make_pose(None, (0, 0, other_height))
    bodies = np.array([[np.eye(4), pose, other, other] for pose in poses])
    depth = torch.tensor(np.tile(DEPTH, (len(poses), 1, 1)), dtype=torch.float32, device=device)
    rgb = torch.full((*depth.shape, 3), GRAY, dtype=torch.uint8, device=device)
    images = CameraImages(rgb, depth, torch.full_like(depth, shown, dtype=torch.int32))
    views = Views.from_poses(INTRINSICS, np.tile(CAMERA, (len(poses), 1, 1)), WIDTH, HEIGHT, bodies)
    ContactShading({1: CONTACT}, [True, True, True, False], rgb.device).cast_on(images, views)
    return rgb.cpu().numpy().astype(float)


def test_a_map_follows_its_body_as_the_reference_does(device):
    poses = [np.eye(4), make_pose(Rotation.from_euler("z", 0.7).as_matrix(), (0.1, 0.05, 0))]
    floor = transform_points(CAMERA, RAYS * DEPTH[..., None])
    for pose, image in zip(poses, shade_floor(device, poses), strict=True):
        x, y, _ = np.moveaxis(transform_points(invert(pose @ CONTACT.body_from_map), floor), 2, 0) / 0.01
        x, y = ((np.floor(UPSAMPLING * values) + 0.5) / UPSAMPLING for values in (x, y))
        planes = np.moveaxis(GAINS / UNIT_GAIN, 2, 0)
        gains = np.dstack([ndimage.map_coordinates(p, [9.5 - y, 14.5 + x], order=1, cval=1) for p in planes])
        errors = np.abs(image - GRAY * gains)
        assert gains.min() < 0.7 and np.quantile(errors, 0.999) < 1.3


def test_a_map_fades_as_its_body_lifts_or_tilts(device):
    lifted = [make_pose(None, (0, 0, height)) for height in (0, 0.021, 0.04, -1e3)]
    tilted = [make_pose(Rotation.from_euler("x", angle).as_matrix()) for angle in (0.4, np.pi)]
    losses = (GRAY - shade_floor(device, lifted + tilted)).mean(axis=(1, 2, 3))
    assert losses[1] == pytest.approx(losses[0] / 2, rel=0.15) and losses[0] > 3
    assert not losses[2:].any()


@pytest.mark.parametrize(
    ("shown", "height", "is_shaded"), [(1, -0.1, False), (2, 0, False), (2, -0.1, True), (3, -0.1, False)]
)
def test_of_the_other_bodies_only_an_object_underneath_is_shaded(device, shown, height, is_shaded):
    assert (shade_floor(device, [np.eye(4)], shown, height) != GRAY).any() == is_shaded
