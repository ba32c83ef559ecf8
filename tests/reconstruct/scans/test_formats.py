import pickle

import numpy as np
import pytest
from PIL import Image

from reconstruct import InputError, read_scan
from reconstruct.scans.formats import find_scans
from tests.reconstruct.scans import phone_writers, writers
from tests.reconstruct.scans.every_format import WRITERS, assert_holds
from tests.reconstruct.scans.writers import COUNT

some_formats = pytest.mark.parametrize("format", ["frame-files", "tum", "3d-scanner-app"])


def images(folder, word):
    return sorted(path for path in folder.rglob("*g") if word in str(path.relative_to(folder)))


@some_formats
def test_broken_images_are_skipped_and_counted(tmp_path, format):
    folder = WRITERS[format](tmp_path / "scan")
    depths = images(folder, "depth")
    color = images(folder, {"frame-files": "color", "tum": "rgb", "3d-scanner-app": "jpg"}[format])[0]
    for path in (color, depths[1]):
        path.write_bytes(path.read_bytes()[:-30])
    writers.save_depth(depths[3], np.zeros((48, 64)))
    depths[5].unlink()
    writers.save_depth(depths[7], np.ones((10, 10)))
    scan = read_scan(folder)
    assert_holds(scan, [2, 4, 6])
    assert "Skipped 5 of 8" in scan.warnings[0].text and color.name in scan.warnings[0].text


def test_unpadded_numbers_with_gaps_are_in_numeric_order(tmp_path):
    assert_holds(read_scan(writers.frame_files(tmp_path / "scan", [2, 9, 10], "frame-{}")), [2, 9, 10])


@pytest.mark.slow
@pytest.mark.parametrize("lost", [np.full((4, 4), -np.inf), np.full((4, 4), np.nan), np.zeros((4, 4)), [1]])
def test_a_frame_with_a_lost_pose_is_skipped(tmp_path, lost):
    scan = read_scan(writers.frame_files(tmp_path / "scan", poses=lambda n: writers.pose(n) if n else lost))
    assert_holds(scan, range(1, COUNT))
    assert "frame-000000.pose.txt" in scan.warnings[0].text


def test_saturated_depth_is_unknown(tmp_path):
    folder = writers.frame_files(tmp_path / "scan", [0])
    writers.save_depth(folder / "frame-000000.depth.png", np.resize([65535, 700], (48, 64)))
    np.testing.assert_allclose(read_scan(folder)[0].depth[0, :2], [0, 0.7])


@pytest.mark.parametrize(
    ("pixel", "dtype", "expected"),
    [((1, 2, 3, 255), np.uint8, [1, 2, 3]), (77, np.uint8, [77] * 3), (77 * 257, np.uint16, [77] * 3)],
)
def test_rgba_and_grey_colour_become_rgb(tmp_path, pixel, dtype, expected):
    folder = writers.frame_files(tmp_path / "scan", [0])
    Image.fromarray(np.full((48, 64, *np.shape(pixel)), pixel, dtype)).save(folder / "frame-000000.color.png")
    color = read_scan(folder)[0].color
    assert color.dtype == np.uint8 and color[0, 0].tolist() == expected


def test_sequences_share_the_intrinsics_above_them_and_form_one_scan(tmp_path):
    for name, steps in (("seq-01", range(3)), ("seq-02", range(3, COUNT))):
        folder = writers.frame_files(tmp_path / name, steps)
        (folder / "camera-intrinsics.txt").replace(tmp_path / "camera-intrinsics.txt")
    assert_holds(read_scan(tmp_path))
    assert_holds(read_scan(tmp_path / "seq-01"), range(3))
    assert find_scans(tmp_path) == [tmp_path]


@pytest.mark.parametrize("given", [writers.INTRINSICS, writers.LARGE_INTRINSICS])
def test_one_calibration_serves_colour_and_depth_of_different_sizes(tmp_path, given):
    folder = writers.frame_files(tmp_path / "scan", [0])
    Image.fromarray(writers.color(0, scale=4)).save(folder / "frame-000000.color.png")
    np.savetxt(folder / "camera-intrinsics.txt", given)
    assert_holds(read_scan(folder), [0])
    np.testing.assert_allclose(read_scan(folder)[0].color_intrinsics, writers.LARGE_INTRINSICS)


def test_tum_frames_in_a_gap_of_the_tracking_are_skipped(tmp_path):
    steps = [step for step in np.arange(-0.03, 6.5, 0.1) if not 2.5 < step < 3.5]
    assert_holds(read_scan(writers.tum(tmp_path / "scan", steps)), [0, 1, 2, 4, 5, 6])


def test_tum_depth_without_colour_near_it_in_time_has_no_colour(tmp_path):
    folder = writers.tum(tmp_path / "scan")
    lines = (folder / "rgb.txt").read_text().splitlines()
    (folder / "rgb.txt").write_text("\n".join(lines[:3] + lines[4:]))
    assert read_scan(folder).color_frames == [0, *range(2, COUNT)]


@pytest.mark.parametrize(("camera", "fx"), [(1, 517.3), (2, 520.9), (3, 535.4)])
def test_tum_intrinsics_follow_the_folder_name_and_the_image_size(tmp_path, camera, fx):
    folder = writers.tum(tmp_path / f"rgbd_dataset_freiburg{camera}_desk")
    (folder / "intrinsics.txt").unlink()
    assert read_scan(folder, poses="track")[0].depth_intrinsics[0, 0] == pytest.approx(fx / 10)


def test_the_scanner_app_gives_confidence_and_no_location(tmp_path):
    scan = read_scan(phone_writers.scanner_app(tmp_path / "scan"))
    assert scan[1].confidence[0, :3].tolist() == [0, 0.5, 1]
    np.testing.assert_allclose(scan[0].color_intrinsics, writers.LARGE_INTRINSICS)
    assert b"latitude" not in pickle.dumps(scan)


def test_the_scanner_apps_intrinsics_follow_shrunken_jpegs(tmp_path):
    folder = phone_writers.scanner_app(tmp_path / "scan")
    for step in range(0, COUNT, 2):
        Image.fromarray(writers.color(step)).save(folder / f"frame_{step:05d}.jpg", quality=95)
    assert_holds(read_scan(folder))
    np.testing.assert_allclose(read_scan(folder)[0].color_intrinsics, writers.INTRINSICS)


def test_a_folder_of_scans_is_listed_and_not_read_as_one(tmp_path):
    scans = [writers.tum(tmp_path / "a"), writers.frame_files(tmp_path / "b" / "export").parent]
    (tmp_path / "notes").mkdir()
    assert find_scans(tmp_path) == scans
    with pytest.raises(InputError, match="holds 2 scans"):
        read_scan(tmp_path)


def test_what_is_not_a_scan_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_scan(tmp_path / "absent")
    with pytest.raises(InputError, match="is empty"):
        read_scan(tmp_path)
    (tmp_path / "scan.zip").touch()
    with pytest.raises(InputError, match=r"known format: it holds scan\.zip"):
        read_scan(tmp_path)
    with pytest.raises(InputError, match="unpack"):
        read_scan(tmp_path / "scan.zip")


@some_formats
@pytest.mark.parametrize("fault", ["missing", "zero", "8-bit"])
def test_a_scan_without_depth_is_refused(tmp_path, format, fault):
    folder = WRITERS[format](tmp_path / "scan")
    for path in images(folder, "depth"):
        path.unlink()
        if fault == "zero":
            writers.save_depth(path, np.zeros((48, 64)))
        elif fault == "8-bit":
            Image.new("L", (64, 48), 100).save(path)
    with pytest.raises(InputError, match=r"has no .*depth"):
        read_scan(folder)


@some_formats
def test_a_scan_without_intrinsics_is_refused(tmp_path, format):
    folder = WRITERS[format](tmp_path / "scan")
    np.savetxt(tmp_path / "camera-intrinsics.txt", writers.INTRINSICS)  # Some other camera's.
    for path in folder.glob("*intrinsics.txt"):
        path.unlink()
    for path in folder.glob("*.json"):
        path.write_text(path.read_text().replace("intrinsics", "other"))
    with pytest.raises(InputError, match=r"has no .*intrinsics"):
        read_scan(folder)


@pytest.mark.parametrize(
    "text",
    ["", "fx=60", "0 0 0 0", "nan 60 32 24", "1 0 0 0 1 0 0 0 1", "60 0 0 0 60 0 32 24 1", "600 600 320 240"],
)
def test_nonsense_intrinsics_are_refused_by_file_name(tmp_path, text):
    folder = writers.frame_files(tmp_path / "scan", [0])
    (folder / "camera-intrinsics.txt").write_text(text)
    with pytest.raises(InputError, match=r"camera-intrinsics\.txt"):
        read_scan(folder)
