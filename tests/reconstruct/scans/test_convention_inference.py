from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from reconstruct import InputError, read_scan
from reconstruct.core.transforms import look_at
from reconstruct.scans.convention_inference import resolve_convention
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.options import ScanOptions
from tests.reconstruct.scans.writers import TO_OPENGL, matrix, save_depth, xyz_and_xyzw
from tests.reconstruct.stages import INTRINSICS, clutter, disturb, write_scan

pytestmark = pytest.mark.slow

TO_ROS = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
IN_MILLIMETRES = np.ones((4, 4)) + np.outer([999, 999, 999, 0], [0, 0, 0, 1])
POSE_FAULTS = {
    "--poses camera-from-world": np.linalg.inv,
    "--axes opengl": lambda pose: pose @ TO_OPENGL,
    "--axes ros": lambda pose: pose @ TO_ROS,
    "--poses camera-from-world --axes opengl": lambda pose: np.linalg.inv(pose @ TO_OPENGL),
    "--pose-unit mm": lambda pose: pose * IN_MILLIMETRES,
}


def change_poses(folder, change):
    for path in sorted(folder.glob("*.pose.txt")):
        np.savetxt(path, change(np.loadtxt(path)))


def change_depth(folder, factor):
    for path in folder.glob("*.depth.png"):
        save_depth(path, np.array(Image.open(path)) * float(factor))


@pytest.mark.parametrize("flags", POSE_FAULTS)
def test_poses_in_another_convention_are_read_right_with_a_warning(orbit_folder, true_scan, flags):
    true = true_scan.poses
    change_poses(orbit_folder, POSE_FAULTS[flags])
    scan = read_scan(orbit_folder)
    np.testing.assert_allclose(scan.poses, true, atol=1e-6)
    assert len(scan.warnings) == 1 and f"read with {flags}." in scan.warnings[0].text
    words = flags.replace("--", "").replace("-unit", "_unit").split()
    stated = read_scan(orbit_folder, **dict(zip(words[::2], words[1::2], strict=True)))
    np.testing.assert_allclose(stated.poses, true, atol=1e-6)
    assert stated.warnings == []


@pytest.mark.parametrize(("factor", "unit"), [(4, "0.00025"), (10, "0.0001"), (0.1, "cm")])
def test_depth_in_another_usual_unit_is_read_right_with_a_warning(orbit_folder, true_scan, factor, unit):
    true = true_scan[3].depth
    change_depth(orbit_folder, factor)
    scan = read_scan(orbit_folder)
    np.testing.assert_allclose(scan[3].depth, true, atol=0.0051)
    assert f"--depth-unit {unit}." in scan.warnings[0].text


@pytest.mark.parametrize("factor", [0.8, 2, 8])
def test_depth_in_an_odd_unit_is_refused_with_the_flag_that_reads_it(orbit_folder, true_scan, factor):
    true = true_scan[3].depth
    change_depth(orbit_folder, factor)
    with pytest.raises(InputError, match="--depth-unit") as refusal:
        read_scan(orbit_folder)
    estimate = float(str(refusal.value).partition("(about ")[2].partition(")")[0])
    assert estimate == pytest.approx(0.001 / factor, rel=0.06)
    np.testing.assert_allclose(read_scan(orbit_folder, depth_unit=0.001 / factor)[3].depth, true, atol=0.0011)


def test_depth_and_poses_both_in_millimetres_are_read_in_metres(orbit_folder, true_scan):
    change_poses(orbit_folder, POSE_FAULTS["--pose-unit mm"])
    for path in orbit_folder.glob("*.depth.png"):
        np.save(path.with_suffix(".npy"), np.array(Image.open(path), np.float32))
        path.unlink()
    scan = read_scan(orbit_folder)
    np.testing.assert_allclose(scan.poses, true_scan.poses, atol=1e-6)
    np.testing.assert_allclose(scan[3].depth, true_scan[3].depth, atol=1e-6)
    with pytest.raises(InputError, match="--depth-unit"):
        read_scan(orbit_folder, poses="track")


@pytest.mark.parametrize("factor", [0.7, 1.4])
def test_a_wrong_focal_length_is_refused(orbit_folder, factor):
    np.savetxt(orbit_folder / "camera-intrinsics.txt", INTRINSICS @ np.diag([factor, factor, 1]))
    with pytest.raises(InputError, match=r"--intrinsics \(fx is about 2[01]\d\)"):
        read_scan(orbit_folder)
    assert read_scan(orbit_folder, intrinsics="210,210,119.5,89.5").warnings == []


@pytest.mark.parametrize("poses", [None, "track"])
def test_intrinsics_for_images_of_half_the_size_are_scaled(orbit_folder, poses):
    (orbit_folder / "camera-intrinsics.txt").write_text("105 105 59.5 44.5")
    scan = read_scan(orbit_folder, poses=poses)
    np.testing.assert_allclose(scan[0].depth_intrinsics, INTRINSICS)
    assert "intrinsics scaled by 2" in scan.warnings[0].text


def test_poses_that_fit_in_no_way_are_refused_unless_the_user_insists(orbit_folder):
    turns = iter(Rotation.random(30, rng=0).as_rotvec())
    change_poses(orbit_folder, lambda pose: pose @ matrix(0.3 * next(turns)))
    with pytest.raises(InputError, match="--poses track"):
        read_scan(orbit_folder)
    assert "agree at only" in read_scan(orbit_folder, poses="world-from-camera").warnings[0].text


def test_rough_poses_are_read_as_they_are(orbit_folder):
    assert read_scan(disturb(orbit_folder)).warnings == []
    scan = read_scan(disturb(orbit_folder, 0.01, 1))
    np.testing.assert_allclose(scan.poses[5], np.loadtxt(orbit_folder / "frame-000005.pose.txt"), atol=1e-9)
    assert scan.stored[5].depth_unit == 0.001


def test_a_few_millimeters_of_error_in_a_short_path_are_not_taken_for_a_scale(tmp_path):
    poses = [look_at((x, -0.35, 0.3), (x, 0, 0)) for x in np.linspace(0, 0.016, 4)]
    folder = write_scan(tmp_path / "scan", clutter(), poses)
    change_poses(folder, lambda pose: matrix((0, 0, 0), (-0.4 * pose[0, 3], 0, 0)) @ pose)
    scan = read_scan(folder)
    assert scan.warnings == [] and scan.stored[0].depth_unit == 0.001
    change_depth(folder, 4)
    with pytest.raises(InputError, match="--depth-unit"):
        read_scan(folder)


def test_placeholder_poses_are_ignored(orbit_folder):
    change_poses(orbit_folder, lambda pose: np.eye(4))
    scan = read_scan(orbit_folder)
    assert scan.poses is None and "tracked" in scan.warnings[0].text


def test_frames_whose_pose_froze_are_skipped(orbit_folder):
    for index in range(21, 30):
        np.savetxt(
            orbit_folder / f"frame-{index:06d}.pose.txt", np.loadtxt(orbit_folder / "frame-000020.pose.txt")
        )
    scan = read_scan(orbit_folder)
    assert len(scan) == 21 and "Skipped 9 of 30" in scan.warnings[0].text


def test_a_stray_pose_is_skipped(orbit_folder):
    np.savetxt(orbit_folder / "frame-000007.pose.txt", matrix((0, 0, 0), (9000, 0, 0)))
    scan = read_scan(orbit_folder)
    assert len(scan) == 29 and "Skipped 1 of 30" in scan.warnings[0].text


@pytest.mark.parametrize("inverted", [False, True])
def test_a_wrist_camera_gets_its_poses_from_the_tool(orbit_folder, true_scan, tmp_path, inverted):
    true, tool_from_camera = true_scan.poses, matrix((0.3, -0.2, 1.5), (0.04, -0.03, 0.08))
    for path in orbit_folder.glob("*.pose.txt"):
        path.unlink()
    rows = [xyz_and_xyzw(pose @ np.linalg.inv(tool_from_camera)) for pose in true]
    np.savetxt(tmp_path / "tool.csv", rows, delimiter=",", header="x,y,z,qx,qy,qz,qw", comments="")
    np.savetxt(tmp_path / "mount.txt", np.linalg.inv(tool_from_camera) if inverted else tool_from_camera)
    scan = read_scan(orbit_folder, tool_poses=tmp_path / "tool.csv", hand_eye=tmp_path / "mount.txt")
    np.testing.assert_allclose(scan.poses, true, atol=1e-6)
    assert ["hand-eye" in warning.text for warning in scan.warnings] == [True] * inverted
    with pytest.raises(InputError, match="--hand-eye"):
        read_scan(orbit_folder, tool_poses=tmp_path / "tool.csv")


@pytest.mark.parametrize(
    "respelled",
    [
        lambda lines: [line.replace(",", ";").replace(".", ",") for line in lines],
        lambda lines: [lines[0], "m,m,m,,,,", *lines[1:]],
        lambda lines: [f"{number or ''},{line}" for number, line in enumerate(lines)],
        lambda lines: [line.replace("-", "\N{MINUS SIGN}") for line in lines],
    ],
    ids=["decimal commas", "a row of units", "an unnamed first column", "typeset minus signs"],
)
def test_a_log_of_poses_from_a_spreadsheet_reads_the_same(orbit_folder, true_scan, respelled):
    true = true_scan.poses
    lines = ["x,y,z,qx,qy,qz,qw", *(",".join(f"{n:.8f}" for n in xyz_and_xyzw(pose)) for pose in true)]
    (orbit_folder / "tool_poses.csv").write_text("\n".join(respelled(lines)), encoding="utf-8")
    np.savetxt(orbit_folder / "hand_eye.txt", np.eye(4))
    scan = read_scan(orbit_folder)
    np.testing.assert_allclose(scan.poses, true, atol=1e-6)
    assert scan.warnings == []


@pytest.mark.parametrize(
    ("name", "faults", "depth_factors"),
    [
        ("boards", ["--axes opengl", "--pose-unit mm"], [0.001, 0.5, 1.25, 10]),
        ("box", ["--poses camera-from-world", "--axes ros"], [0.1, 0.8, 4, 1000]),
        ("rgbd_dataset_freiburg3_cabinet", ["--poses camera-from-world --axes opengl"], [0.2, 2, 5]),
    ],
    ids=["boards", "box", "cabinet"],
)
def test_real_scans_in_another_convention_are_read_right_or_refused(real_data, name, faults, depth_factors):
    true = read_scan(real_data / "scans" / name)
    for flags in faults:
        poses = dict(enumerate(map(POSE_FAULTS[flags], true.poses)))
        scan = resolve_convention(true.with_frame_poses(poses), ScanConvention(), ScanOptions())
        np.testing.assert_allclose(scan.poses, true.poses, atol=1e-6)
        assert flags in scan.warnings[0].text
    for factor in depth_factors:
        wrong = replace(true, stored=[replace(f, depth_unit=factor * f.depth_unit) for f in true.stored])
        try:
            scan = resolve_convention(wrong, ScanConvention(), ScanOptions())
        except InputError as error:
            assert "--depth-unit" in str(error)
        else:
            assert scan.warnings and scan.stored[0].depth_unit == pytest.approx(true.stored[0].depth_unit)
