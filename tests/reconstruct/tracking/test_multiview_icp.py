import json
import shutil

import numpy as np
import pytest

from benchmarks.sensor_scans import Sensor, Shot, look_from, render_true_depth, write_shots
from reconstruct import read_scan
from reconstruct.core.transforms import invert
from reconstruct.inspect import inspect_scan
from reconstruct.scans.options import AXES
from reconstruct.tracking.preparation import prepare_frames
from reconstruct.tracking.twists import twist_to_pose

pytestmark = pytest.mark.slow

SIZES = ((320, 240), (424, 240), (256, 144))


def make_rig(count, biased=True):
    """Cameras all around the table, in no order. Their biases have a mean of zero."""
    random, shots = np.random.default_rng(count), []
    for number, bias in enumerate(random.permutation(np.linspace(-1, 1, count)) * biased):
        sensor = Sensor(
            *SIZES[number % 3],
            random.uniform(0.7, 1),
            depth_scale=1 + 0.015 * bias,
            depth_offset_m=0.002 * bias,
        )
        pose = look_from(360 * number / max(count, 3), random.uniform(25, 55), random.uniform(0.5, 0.8))
        jolt = twist_to_pose(biased * random.normal(size=6) * np.repeat([0.001, 0.002], 3))
        shots.append(Shot(sensor, pose, stated_pose=pose @ jolt))
    return [shots[number] for number in random.permutation(count)]


def depth_bias(depth, intrinsics, pose):
    true = render_true_depth(intrinsics, depth.shape, pose)
    return np.median((depth - true)[(depth > 0) & (true < 1)])


@pytest.fixture(scope="module")
def four_cameras(tmp_path_factory):
    return write_shots(tmp_path_factory.mktemp("rig"), make_rig(4))


@pytest.mark.parametrize("count", [2, 3, 8])
def test_every_camera_is_used_and_their_biases_are_removed(tmp_path, count):
    shots = make_rig(count)
    scan = read_scan(write_shots(tmp_path, shots))
    prepared = prepare_frames(scan, 320)
    frames = prepared.frames
    assert (len(frames.training), frames.references, prepared.scan.warnings) == (count, [], [])
    assert all(view.color is not None for view in frames.training)
    before = [depth_bias(f.depth, f.depth_intrinsics, shot.pose) for f, shot in zip(scan, shots, strict=True)]
    after = [
        depth_bias(view.depth, view.intrinsics, shot.pose)
        for view, shot in zip(frames.training, shots, strict=True)
    ]
    assert np.abs(before).max() > 0.009 and np.abs(after).max() < 0.003
    assert abs(np.mean(after)) < 0.001


def test_a_sound_rig_is_left_alone(tmp_path):
    scan = read_scan(write_shots(tmp_path, make_rig(4, biased=False)))
    kept = prepare_frames(scan, 320).scan
    np.testing.assert_array_equal(kept.poses, scan.poses)
    assert all(np.array_equal(ours.depth, theirs.depth) for ours, theirs in zip(kept, scan, strict=True))


def test_a_frame_of_a_rig_is_held_out_only_on_request(tmp_path):
    frames = prepare_frames(read_scan(write_shots(tmp_path, make_rig(6))), 320, hold_out=True).frames
    assert (len(frames.training), len(frames.references)) == (5, 1)


def test_all_frames_of_a_fixed_camera_lose_its_bias(tmp_path):
    shots = make_rig(4) * 3
    scan = prepare_frames(read_scan(write_shots(tmp_path, shots)), 320).scan
    biases = [depth_bias(f.depth, f.depth_intrinsics, shot.pose) for f, shot in zip(scan, shots, strict=True)]
    assert np.abs(biases).max() < 0.003 and scan.warnings == []


def test_a_camera_with_a_wrong_pose_is_left_out_and_named(four_cameras, tmp_path):
    path = shutil.copytree(four_cameras, tmp_path / "scan") / "frame-000002.pose.txt"
    np.savetxt(path, np.loadtxt(path) @ twist_to_pose(np.array([0, 0.1, 0.15, 0.3, 0, 0.3])))
    prepared = prepare_frames(read_scan(path.parent), 320)
    assert len(prepared.frames.training) == 3
    assert "Left out the camera of frame 2" in prepared.scan.warnings[0].text


def test_inspect_finds_no_fault_in_a_rig(four_cameras):
    summary, _ = inspect_scan(four_cameras)
    assert (summary.frames, summary.warnings) == (4, []) and summary.depth_mismatch < 0.01


def test_a_single_frame_needs_no_pose(tmp_path):
    folder = write_shots(tmp_path, [Shot(Sensor(), look_from(0, 45))])
    (folder / "frame-000000.pose.txt").unlink()
    prepared = prepare_frames(read_scan(folder), 320)
    assert len(prepared.frames.training) == 1
    assert [warning.code for warning in prepared.scan.warnings] == ["few_viewpoints"]


def as_bop(source, folder):
    records = {}
    for index, frame in enumerate(read_scan(source)):
        for kind, name, suffix in (("rgb", "color", "jpg"), ("depth", "depth", "png")):
            (folder / kind).mkdir(exist_ok=True)
            shutil.copy(
                source / f"frame-{index:06d}.{name}.{suffix}", folder / kind / f"{index:06d}.{suffix}"
            )
        extrinsics = invert(frame.world_from_camera)
        records[index] = {
            "cam_K": frame.color_intrinsics.ravel().tolist(),
            "cam_R_w2c": extrinsics[:3, :3].ravel().tolist(),
            "cam_t_w2c": (1000 * extrinsics[:3, 3]).tolist(),
        }
    (folder / "scene_camera.json").write_text(json.dumps(records))


def as_nerfstudio(source, folder):
    shutil.copytree(source, folder / "data", ignore=shutil.ignore_patterns("*.txt"))
    records = []
    for index, frame in enumerate(read_scan(source)):
        (fx, _, cx), (_, fy, cy), _ = frame.color_intrinsics
        records.append(
            {
                "file_path": f"data/frame-{index:06d}.color.jpg",
                "depth_file_path": f"data/frame-{index:06d}.depth.png",
                "transform_matrix": (frame.world_from_camera @ AXES["opengl"]).tolist(),
                **{"fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5},
                **{"w": frame.depth.shape[1], "h": frame.depth.shape[0]},
            }
        )
    (folder / "transforms.json").write_text(json.dumps({"frames": records}))


def as_sequences(source, folder):
    for path in source.iterdir():
        number, name = path.name.removeprefix("frame-").split(".", 1)
        (folder / f"seq-{number}").mkdir(exist_ok=True)
        shutil.copy(path, folder / f"seq-{number}" / (name if "intrinsics" in name else f"frame-0.{name}"))


def with_one_shared_file(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "frame-000001.intrinsics.txt").rename(folder / "camera-intrinsics.txt")


@pytest.mark.parametrize("convert", [as_bop, as_nerfstudio, as_sequences, with_one_shared_file])
def test_cameras_keep_their_own_intrinsics_and_sizes(four_cameras, tmp_path, convert):
    convert(four_cameras, tmp_path)
    scan = read_scan(tmp_path)
    assert scan.warnings == []
    for frame, shot in zip(scan, make_rig(4), strict=True):
        assert frame.depth.shape == (shot.sensor.height, shot.sensor.width)
        np.testing.assert_allclose(frame.depth_intrinsics, shot.sensor.intrinsics, atol=1e-6)
        np.testing.assert_allclose(frame.world_from_camera, shot.stated_pose, atol=1e-6)


def test_two_cameras_that_see_opposite_sides_are_read_either_way_round(tmp_path):
    poses = [look_from(20, 15, 0.45), look_from(200, 15, 0.45)]
    sensors = [Sensor(depth_scale=0.98), Sensor(depth_scale=1.02)]
    assert read_scan(write_shots(tmp_path / "direct", map(Shot, sensors, poses))).warnings == []
    inverted = [
        Shot(sensor, pose, stated_pose=invert(pose)) for sensor, pose in zip(sensors, poses, strict=True)
    ]
    np.testing.assert_allclose(read_scan(write_shots(tmp_path / "inverse", inverted)).poses, poses, atol=1e-6)
