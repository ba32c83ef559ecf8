"""A scan's scale is right, or the scan is refused with the flag that settles it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from reconstruct import InputError, read_scan
from reconstruct.scans.depth_scale import check_depth_unit
from reconstruct.scans.formats import read_scan_of_known_object
from reconstruct.scans.validation import measure_depth_stats
from tests.reconstruct.scans import writers
from tests.reconstruct.scans.every_format import assert_holds
from tests.reconstruct.scans.writers import Capture

FINE = Capture(192, 144, (180.0, 183.0, 97.5, 67.5), count=3)
DISTANCE_M = np.median(FINE.depth(0)[36:108, 48:144])


def without_poses(folder, distance, steps_per_meter, measure=lambda depth: depth):
    """The ball, enlarged until it is `distance` away, as a sensor `measure`s it."""
    writers.frame_files(folder, capture=FINE)
    for step in range(FINE.count):
        (folder / f"frame-{step:06d}.pose.txt").unlink()
        depth = measure(FINE.depth(step) * distance / DISTANCE_M)
        writers.save_depth(folder / f"frame-{step:06d}.depth.png", steps_per_meter * depth)
    return folder


def by_disparity(q):
    return lambda depth: q / np.rint(with_noise(1.0)(q / depth))


def before_a_wall(measure):
    wall = np.linspace(0.8, 1.0, FINE.width)
    return lambda depth: measure(np.where(np.arange(FINE.height)[:, None] < 30, wall, depth))


def with_noise(deviation):
    return lambda depth: depth + deviation * np.random.default_rng(0).standard_normal(depth.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distance", "steps", "measure", "evidence", "unit"),
    [
        (0.55, 4000, with_noise(0.001), "far for a workspace", "0.00025"),
        (0.55, 100, with_noise(0.001), "near for a workspace", "cm"),
        (0.2, 10_000, with_noise(0.0002), "far for a workspace", "0.0001"),
        (0.6, 5000, by_disparity(348), "far for a workspace", "0.0002"),
        (0.2, 4000, lambda depth: depth.round(3), "multiples of 4 mm", "0.00025"),
        (0.28, 4000, with_noise(0.0008), "noise does not grow", "0.00025"),
        (0.28, 4000, before_a_wall(by_disparity(650)), "disparity steps are finer", "0.00025"),
    ],
)
def test_a_doubtful_unit_is_refused_with_the_flag(tmp_path, distance, steps, measure, evidence, unit):
    folder = without_poses(tmp_path / "scan", distance, steps, measure)
    with pytest.raises(InputError, match=rf"{evidence}.*--depth-unit.* {unit} \("):
        read_scan(folder)
    depth = read_scan(folder, depth_unit=unit)[0].depth
    assert np.median(depth[36:108, 48:144]) == pytest.approx(distance, abs=0.01)


@pytest.mark.parametrize(
    ("distance", "measure"),
    [(0.2, with_noise(0.001)), (1.1, with_noise(0.001)), (2.2, by_disparity(348)), (2.2, by_disparity(1030))],
)
def test_millimeters_are_taken_where_sizes_or_disparity_steps_bear_them_out(tmp_path, distance, measure):
    scan = read_scan(without_poses(tmp_path / "scan", distance, 1000, measure))
    assert scan.stored[0].depth_unit == 0.001 and scan.warnings == []


def test_the_scale_is_left_to_a_caller_that_knows_the_size_of_something(tmp_path):
    assert len(read_scan_of_known_object(without_poses(tmp_path / "scan", 2.2, 1000))) == FINE.count


def test_a_unit_that_the_files_state_is_not_doubted(tmp_path):
    folder = without_poses(tmp_path / "scan", 2.2, 1000)
    (folder / "depth_scale.txt").write_text("0.001")
    assert read_scan(folder).warnings == []


def test_millimeters_in_the_tum_layout_are_refused_without_poses(tmp_path):
    folder = writers.tum(tmp_path / "scan")
    for step, path in enumerate(sorted((folder / "depth").iterdir())):
        writers.save_depth(path, 1000 * writers.depth(step))
    with pytest.raises(InputError, match="--depth-unit mm"):
        read_scan(folder, poses="track")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["box", "cases", "mug", "stool", "rgbd_dataset_freiburg3_cabinet"])
def test_real_depth_passes_in_its_own_unit_and_not_at_four_times_the_size(real_data, name):
    scan = read_scan(real_data / "scans" / name, poses="track", pairs="stated")
    with pytest.raises(InputError, match="--depth-unit"):
        check_depth_unit(replace(scan, stored=[replace(f, depth_unit=4 * f.depth_unit) for f in scan.stored]))


def as_nerfstudio(orbit_folder, scale):
    frames = []
    for path in sorted(orbit_folder.glob("*.pose.txt")):
        pose, stem = np.loadtxt(path) @ writers.TO_OPENGL, path.name.partition(".")[0]
        pose[:3, 3] *= scale
        images = {"file_path": f"{stem}.color.png", "depth_file_path": f"{stem}.depth.png"}
        frames.append({key: f"../scan/{name}" for key, name in images.items()})
        frames[-1]["transform_matrix"] = pose.tolist()
    folder = writers.made(orbit_folder.parent / "colmap")
    camera = {"fl_x": 210, "fl_y": 210, "cx": 120, "cy": 90, "w": 240, "h": 180}
    (folder / "transforms.json").write_text(json.dumps(camera | {"frames": frames}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1.6, 0.24, 31])
def test_poses_from_structure_from_motion_are_scaled_to_the_depth(orbit_folder, true_scan, scale):
    scan = read_scan(as_nerfstudio(orbit_folder, scale))
    np.testing.assert_array_equal(scan[3].depth, true_scan[3].depth)
    np.testing.assert_allclose(scan.poses[:, :3, 3], true_scan.poses[:, :3, 3], rtol=0.015)
    assert "read with --pose-unit" in scan.warnings[0].text


@pytest.mark.slow
def test_poses_that_were_scaled_to_the_depth_do_not_vouch_for_its_unit(orbit_folder, true_scan):
    factor = 1.4 / measure_depth_stats(true_scan, 5).median
    for path in orbit_folder.glob("*.depth.png"):
        writers.save_depth(path, factor * np.asarray(Image.open(path)))
    with pytest.raises(InputError, match=r"scale of .* is doubtful.*--depth-unit"):
        read_scan(as_nerfstudio(orbit_folder, 6.3))


@pytest.mark.slow
def test_where_depth_or_poses_may_be_wrong_the_refusal_offers_both(orbit_folder):
    for path in orbit_folder.glob("*.pose.txt"):
        np.savetxt(path, np.loadtxt(path)[:3] * (1, 1, 1, 2))
    with pytest.raises(InputError, match=r"--depth-unit \(about 0\.00[12].*--pose-unit \(about 0\.(49|5)"):
        read_scan(orbit_folder)


def test_instant_ngps_depth_is_read_in_its_stated_unit(tmp_path):
    path = writers.nerfstudio(tmp_path / "scan") / "transforms.json"
    index = json.loads(path.read_text().replace("depth_file_path", "depth_path").replace(".png", ""))
    path.write_text(json.dumps(index | {"integer_depth_scale": 1 / 7000}))
    for step in range(writers.COUNT):
        writers.save_depth(path.parent / "depths" / f"{step}.png", 7000 * writers.depth(step))
    scan = read_scan(path.parent)
    assert_holds(scan)
    assert scan.warnings == []
