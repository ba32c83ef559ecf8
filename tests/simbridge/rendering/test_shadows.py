import numpy as np
import pytest

from reconstruct.core.transforms import look_at, make_pose
from reconstruct.scene.manifest import Light
from reconstruct.scene.writer import write_manifest
from simbridge import load_scene
from tests.simbridge.scenes import INTRINSICS, Thing, block

ABOVE = look_at((0, 0, 1), (0, 0, 0), (0, 1, 0))
LIGHT = Light(to_lamp=[0.6, 0, 0.8], lamp_radius=0.1, lamp_share=[0.51] * 3, sky_share=[0] * 3)


@pytest.fixture
def scenes_without_and_with_light(scene_of):
    plain = scene_of({"box": Thing(block(0.06, 0.06, 0.06))})
    write_manifest(plain.folder, plain.manifest.model_copy(update={"light": LIGHT}))
    return plain, load_scene(plain.folder, "cpu")


def test_a_shadow_follows_its_object_in_single_and_batched_views(scenes_without_and_with_light):
    plain, lit = scenes_without_and_with_light
    poses = np.array([make_pose(None, (0.1, y, 0.17)) for y in (-0.1, 0.1)])
    batch = lit.render_batch(INTRINSICS, ABOVE, 160, 120, {"box": poses})
    for view, pose, row in zip(batch.rgb, poses, (80, 40), strict=True):
        ratio = view[..., 1] / plain.render(INTRINSICS, ABOVE, 160, 120, {"box": pose}).rgb[..., 1]
        assert np.argwhere(ratio < 0.85).mean(axis=0) == pytest.approx((row, 69.5), abs=2)
        assert ratio.min() == pytest.approx(0.7, abs=0.02) and ((ratio > 0.75) & (ratio < 0.95)).sum() > 50
        assert np.array_equal(view, lit.render(INTRINSICS, ABOVE, 160, 120, {"box": pose}).rgb)


@pytest.mark.slow
def test_the_robot_casts_a_shadow(scenes_without_and_with_light, open_env):
    images = []
    for scene in scenes_without_and_with_light:
        env = open_env(scene, "reach")
        env.reset(seed=0)
        env.world.place_object(0, make_pose(None, (0, 0, -5)))
        camera = env.world.manifest.scan_cameras[1]
        images.append(env.rig.render(camera, [env.snapshot()]).rgb[0].astype(int))
    assert np.mean((images[0] - images[1]).min(axis=2) > 10) > 0.02
