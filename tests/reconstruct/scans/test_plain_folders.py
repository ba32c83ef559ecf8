import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from reconstruct import InputError, read_scan
from tests.reconstruct.scans import writers
from tests.reconstruct.scans.every_format import assert_holds
from tests.reconstruct.scans.writers import COUNT, START, xyz_and_xyzw

POSES = np.array([writers.pose(step) for step in range(COUNT)])


def plain(folder, name=str, color_name=None):
    """Colour, depth and intrinsics, with no poses."""
    np.savetxt(writers.made(folder, "rgb", "depth") / "intrinsics.txt", writers.INTRINSICS)
    for step in range(COUNT):
        writers.save_color(folder / "rgb" / f"{(color_name or name)(step)}.png", writers.color(step))
        writers.save_depth(folder / "depth" / f"{name(step)}.png", 1000 * writers.depth(step))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", [str, "{:04d}_cam0".format, lambda step: f"{START + step:.3f}"])
@pytest.mark.parametrize(("suffix", "save"), [("txt", np.savetxt), ("npy", np.save)])
def test_a_pose_file_goes_with_the_image_of_its_name(tmp_path, name, suffix, save):
    folder = writers.made(plain(tmp_path, name), "poses")
    for step, pose in enumerate(POSES):
        save(folder / "poses" / f"{name(step)}.{suffix}", pose)
    assert_holds(read_scan(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", lambda pose: pose.T.ravel()),
        ("", lambda pose: pose[:3].ravel()),
        ("", xyz_and_xyzw),
        ("# x y z qw qx qy qz", lambda pose: np.array(xyz_and_xyzw(pose))[[0, 1, 2, 6, 3, 4, 5]]),
        ("x y z rx ry rz", lambda pose: [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_rotvec()]),
    ],
)
def test_a_log_of_poses_is_read_in_its_usual_layouts(tmp_path, header, row):
    np.savetxt(plain(tmp_path) / "poses.txt", [row(pose) for pose in POSES], header=header, comments="")
    assert_holds(read_scan(tmp_path))


def test_a_log_still_meets_its_frames_when_some_are_missing_or_says_that_it_cannot(tmp_path):
    np.savetxt(plain(tmp_path, lambda step: step + 1) / "poses.txt", POSES.reshape(-1, 16))
    for name in ("rgb/3.png", "depth/3.png", "depth/8.png"):
        (tmp_path / name).unlink()
    assert_holds(read_scan(tmp_path), [0, 1, 3, 4, 5, 6])
    (tmp_path / "rgb/8.png").unlink()
    with pytest.raises(InputError, match="8 poses for 6 frames"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ((str, lambda step: step + 1), "paired in order"),
        ((lambda step: f"{START + step:.3f}", lambda step: f"{START + step + 0.05:.3f}"), "50 ms apart"),
    ],
)
def test_colour_that_is_out_of_step_is_paired_with_a_warning(tmp_path, names, words):
    scan = read_scan(plain(tmp_path, *names))
    assert [frame.color[0, 0, 0] for frame in scan] == [20 * step for step in range(COUNT)]
    assert words in scan.warnings[0].text


def test_previews_and_a_users_own_notes_change_nothing(tmp_path):
    folder = writers.image_folders(tmp_path / "scan")
    (folder / "metadata.json").write_text('{"operator": "night shift"}')
    for path in list((folder / "depth").iterdir()):
        writers.save_color(path.with_suffix(".png"), writers.color(0))
    assert_holds(read_scan(folder))


@pytest.mark.parametrize("scale", [4000, 0.00025])
def test_a_depth_scale_beside_the_intrinsics_is_used(tmp_path, scale):
    path = writers.open3d(tmp_path / "scan") / "camera_intrinsic.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"depth_scale": scale}))
    np.testing.assert_allclose(
        4 * read_scan(path.parent, poses="track")[0].depth, writers.depth(0), atol=5.1e-4
    )


def test_the_users_intrinsics_leave_a_separate_depth_camera_alone(tmp_path):
    (plain(tmp_path) / "intrinsics.txt").rename(tmp_path / "intrinsics_depth.txt")
    (tmp_path / "intrinsics_color.txt").write_text("90 90 32 24")
    frame = read_scan(tmp_path, intrinsics=(80, 80, 32, 24))[0]
    assert (frame.color_intrinsics[0, 0], frame.depth_intrinsics[0, 0]) == (80, 60)


def test_the_users_intrinsics_stand_in_for_those_that_a_format_lacks(tmp_path):
    path = writers.nerfstudio(tmp_path / "scan") / "transforms.json"
    path.write_text(path.read_text().replace("fl_x", "other"))
    assert_holds(read_scan(path.parent, intrinsics=writers.INTRINSICS))


def test_ten_bit_colour_is_not_black(tmp_path):
    Image.fromarray(np.full((48, 64), 800, np.uint16)).save(plain(tmp_path) / "rgb" / "0.png")
    assert read_scan(tmp_path)[0].color[0, 0].tolist() == [200] * 3
