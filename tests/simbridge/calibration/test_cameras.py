import json
import shutil

import numpy as np
import pytest
from PIL import Image

import simbridge
from reconstruct.core.pinhole import make_intrinsics, make_pixel_rays
from reconstruct.core.transforms import look_at
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.splat_ply import write_ply
from reconstruct.scene.writer import write_manifest
from simbridge.calibration.commands import calibrate_camera, calibrate_color
from simbridge.core.poses import compute_pose_delta
from simbridge.placement import move_robot_entry, place_robot_and_cameras
from simbridge.rendering.images import apply_color_map
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import PANDA
from tests.simbridge.cli.commands import run
from tests.simbridge.scenes import write_scene

pytestmark = pytest.mark.slow

INTRINSICS, FLAG, SHAPE = make_intrinsics(420, 425, 243, 178), "420,425,243,178", (360, 480)
CAMERA = look_at((0.15, -0.4, 0.5), (0.02, 0, 0))


def sample_cloth(points):
    """The colours of a patterned cloth."""
    waves = np.random.default_rng(0).normal(0, 90, (40, 2))
    mix = np.random.default_rng(1).normal(0, 0.022, (40, 3)) + np.random.default_rng(2).normal(
        0, 0.03, (40, 1)
    )
    return (0.45 + np.sin(points[..., :2] @ waves.T + np.arange(40)) @ mix).clip(0.02, 0.98)


def write_photo(path, pose, gains=(1, 1, 1), gamma=1.0):
    """Traced through the pattern itself, and not drawn from the splats."""
    rays = make_pixel_rays(INTRINSICS, SHAPE) @ pose[:3, :3].T
    colors = sample_cloth(pose[:3, 3] - rays * pose[2, 3] / rays[..., 2:])
    levels = 255 * (colors * gains).clip(0, 1) ** gamma + np.random.default_rng(0).normal(0, 1, colors.shape)
    Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)).save(path)
    return path


@pytest.fixture(scope="module")
def cloth(tmp_path_factory):
    folder = write_scene(tmp_path_factory.mktemp("cloth") / "scene", {})
    points = np.pad(np.mgrid[-0.7:0.7:0.004, -0.7:0.7:0.004].reshape(2, -1).T, ((0, 0), (0, 1)))
    write_ply(
        folder / "background/splats.ply",
        make_disc_splats(points, np.tile((0.0, 0, 1), (len(points), 1)), sample_cloth(points), 0.0024),
    )
    return folder


@pytest.fixture
def scene(cloth, tmp_path):
    return shutil.copytree(cloth, tmp_path / "scene")


def test_a_camera_is_placed_and_its_colours_reach_its_observations(scene, tmp_path, open_env):
    look = {"gains": (1.15, 0.95, 0.75), "gamma": 1.3}
    frame = write_photo(tmp_path / "frame.png", CAMERA, **look)
    result = run("calibrate", "camera", scene, frame, "--intrinsics", FLAG, "--size", "240", "--json")
    error = compute_pose_delta(np.array(json.loads(result.stdout)["scene_from_camera"]), CAMERA)
    assert np.linalg.norm(error[:3]) < 0.005 and np.linalg.norm(error[3:]) < np.radians(0.5)

    def observed():
        return open_env(scene, "reach", observations=["rgb_fixed"]).reset(seed=0)[0]["rgb_fixed"]

    plain = observed()
    result = calibrate_color(scene, [frame], "fixed", None)
    color_map = read_manifest(scene).cameras[0].color_map
    assert plain.shape == (180, 240, 3) and np.array_equal(observed(), apply_color_map(plain, color_map))
    assert result["error_after"] < 0.2 * result["error_before"]
    other = look_at((-0.3, 0.2, 0.6), (0, 0.1, 0))
    true, seen = (np.array(Image.open(write_photo(frame, other, **each))) for each in ({}, look))
    assert (
        np.abs(apply_color_map(true, color_map) - seen.astype(int)).mean()
        < 0.2 * np.abs(true - seen.astype(int)).mean()
    )


def test_the_frame_becomes_the_backdrop_of_a_fixed_camera_only(scene, tmp_path):
    frame = write_photo(tmp_path / "frame.png", CAMERA, gains=(1.15, 0.95, 0.75), gamma=1.3)
    for name, joints in (("wrist", None), ("other", "0,0,0,0,0,0,0")):
        with pytest.raises(simbridge.InputError, match="on the hand moves"):
            calibrate_camera(scene, frame, FLAG, name, None, joints, backdrop=True)
    run("calibrate", "camera", scene, frame, "--intrinsics", FLAG, "--backdrop")
    assert np.array_equal(simbridge.load_scene(scene).render(camera="fixed").rgb, Image.open(frame))


def test_a_camera_on_the_hand_is_stored_against_the_tool(scene, tmp_path):
    frame, joints = write_photo(tmp_path / "frame.png", CAMERA), ",".join(map(str, PANDA.rest_joints))
    with pytest.raises(simbridge.InputError, match="calibrate robot"):
        calibrate_camera(scene, frame, FLAG, "wrist", None, joints)
    manifest = place_robot_and_cameras(scene, read_manifest(scene))
    base = np.array(manifest.robot.scene_from_base)
    write_manifest(
        scene, manifest.model_copy(update={"robot": move_robot_entry(manifest.robot, base, "measured")})
    )
    calibrate_camera(scene, frame, FLAG, "wrist", None, joints)
    wrist = read_manifest(scene).cameras[1]
    tool = base @ Kinematics(PANDA).forward(PANDA.rest_joints)[0]
    assert wrist.mount == "tool" and tool @ wrist.mount_from_camera == pytest.approx(CAMERA, abs=0.008)


def test_a_frame_from_elsewhere_is_refused_and_changes_nothing(scene, tmp_path):
    frame, before = (
        write_photo(tmp_path / "frame.png", look_at((9, 9, 0.5), (9, 9.3, 0))),
        read_manifest(scene),
    )
    with pytest.raises(simbridge.InputError, match="fits nowhere"):
        calibrate_camera(scene, frame, FLAG, "fixed", None, None)
    with pytest.raises(simbridge.InputError, match="wrist is on the hand"):
        calibrate_camera(scene, frame, FLAG, "wrist", None, None)
    with pytest.raises(simbridge.InputError, match="camera fixed is not known"):
        calibrate_color(scene, [frame], "fixed", None)
    assert read_manifest(scene) == before


def test_a_calibrated_camera_does_not_undo_an_edit_of_the_robot_made_meanwhile(scene, tmp_path):
    frame = write_photo(tmp_path / "frame.png", CAMERA)
    calibrate_camera(scene, frame, FLAG, "fixed", 240, None)
    (tmp_path / "edit.toml").write_text("[robot]\nposition = [-0.55, 0.02]")

    def frames_after_an_edit():  # The frames are read once the scene has been opened.
        simbridge.edit(scene, tmp_path / "edit.toml")
        yield frame

    calibrate_color(scene, frames_after_an_edit(), "fixed", None)
    manifest = read_manifest(scene)
    assert manifest.cameras[0].color_map is not None
    assert np.array(manifest.robot.scene_from_base)[:2, 3] == pytest.approx([-0.55, 0.02])
