import numpy as np
import pytest
from PIL import Image

from benchmarks.sensor_scans import Sensor, Shot, look_from, write_shots
from reconstruct import read_scan
from reconstruct.scans import keyframes
from reconstruct.scans.views import make_depth_view
from reconstruct.tracking.preparation import prepare_frames
from reconstruct.tracking.refinement import ViewRefiner
from reconstruct.tracking.twists import twist_to_pose
from tests.reconstruct.scans.writers import matrix, save_depth
from tests.reconstruct.stages import disturb, trajectory_error

pytestmark = pytest.mark.slow

TRAINING, HELD_OUT = [index for index in range(30) if index % 8 != 4], [4, 12, 20, 28]


def poses_of(views, prepared):
    return np.linalg.solve(prepared.local_from_scan, [view.world_from_camera for view in views])


def test_good_poses_and_photos_stay_as_they_are(true_scan):
    scan = true_scan
    prepared = prepare_frames(scan, 240)
    np.testing.assert_allclose(poses_of(prepared.frames.training, prepared), scan.poses[TRAINING], atol=3e-4)
    assert np.abs(prepared.frames.training[1].color - scan[1].color.astype(int)).max() <= 1


def test_disturbed_poses_are_mended_at_the_same_scale_and_in_the_same_world(orbit_folder, true_scan):
    true = true_scan.poses[TRAINING + HELD_OUT]
    scan = read_scan(disturb(orbit_folder))
    prepared = prepare_frames(scan, 240)
    poses = poses_of(prepared.frames.training + prepared.frames.held_out, prepared)
    assert trajectory_error(poses, true) < 0.0012
    assert np.linalg.norm((poses - true)[:, :3, 3], axis=1).mean() < 0.003
    spreads = [np.linalg.norm(each[:, :3, 3].std(axis=0)) for each in (poses, true)]
    assert abs(spreads[0] / spreads[1] - 1) < 0.005
    np.testing.assert_allclose(
        poses_of(prepared.frames.references, prepared), scan.poses[HELD_OUT], atol=1e-9
    )


def test_flicker_in_exposure_and_white_balance_is_evened_out(orbit_folder, true_scan):
    true, random = [frame.color for frame in true_scan], np.random.default_rng(0)
    gains = np.exp(random.uniform(-0.2, 0.1, (30, 1)) + random.uniform(-0.06, 0.06, (30, 3)))
    for index, gain in enumerate(gains):
        Image.fromarray((true[index] * gain).round().clip(0, 255).astype("u1")).save(
            orbit_folder / f"frame-{index:06d}.color.png"
        )
    frames = prepare_frames(read_scan(orbit_folder), 240).frames
    pairs = zip(frames.training + frames.held_out, TRAINING + HELD_OUT, strict=True)
    left = [view.color.mean(axis=(0, 1)) / true[index].mean(axis=(0, 1)) for view, index in pairs]
    assert np.log(left).std(axis=0).max() < 0.3 * np.log(gains).std(axis=0).min()


def test_a_frame_that_fits_no_other_is_left_out(orbit_folder, true_scan):
    true, path = true_scan.poses, orbit_folder / "frame-000009.pose.txt"
    np.savetxt(path, np.loadtxt(path) @ matrix((0.25, 0, 0.3), (0, 0.06, 0.1)))
    save_depth(orbit_folder / "frame-000009.depth.png", np.full((180, 240), 400))
    prepared = prepare_frames(read_scan(orbit_folder), 240)
    assert "Left out 1 of 26" in prepared.scan.warnings[0].text
    assert (
        trajectory_error(poses_of(prepared.frames.training, prepared), true[[k for k in TRAINING if k != 9]])
        < 0.001
    )


def test_streamed_frames_are_refined_too(orbit_folder, true_scan, monkeypatch):
    monkeypatch.setattr(keyframes, "MAX_COLOR_FRAMES", 16)
    true = true_scan.poses
    prepared = prepare_frames(read_scan(disturb(orbit_folder)), 240)
    poses = poses_of([*prepared.frames.training, *prepared.streamed], prepared)
    nearest = np.linalg.norm(poses[:, None, :3, 3] - true[:, :3, 3], axis=2).argmin(axis=1)
    assert sorted(nearest) == TRAINING and trajectory_error(poses, true[nearest]) < 0.002


def refine_unregistered(folder, jolt):
    """Return the true, given and refined poses of a scan whose color is a little off, and is left so."""
    sensor = Sensor(color_focal_scale=0.96, color_from_depth=twist_to_pose(np.array([0.006, 0, 0, 0, 0, 0])))
    true, random = np.array([look_from(10 * step, 70) for step in range(16)]), np.random.default_rng(0)
    given = true @ twist_to_pose(jolt * random.normal(size=(len(true), 6)))
    shots = [
        Shot(
            sensor, pose, pose @ twist_to_pose(np.append(0.004 * random.normal(size=2), np.zeros(4))), stated
        )
        for pose, stated in zip(true, given, strict=True)
    ]
    views = [
        make_depth_view(frame, frame.world_from_camera, 0.55, 320)
        for frame in read_scan(write_shots(folder, shots))
    ]
    refinement = ViewRefiner(views[1:], 0.55)
    refined = [refinement.refine_view(views[0]), *refinement.views]
    return true, given, np.array([view.world_from_camera for view in refined])


def test_good_poses_do_not_follow_faulty_color(tmp_path):
    true, _, refined = refine_unregistered(tmp_path, 0.0)
    assert np.linalg.norm((refined - true)[:, :3, 3], axis=1).max() < 0.0007


def test_rough_poses_are_still_mended_where_color_is_faulty(tmp_path):
    true, given, refined = refine_unregistered(tmp_path, 0.005)
    assert trajectory_error(refined, true) < 0.6 * trajectory_error(given, true)
