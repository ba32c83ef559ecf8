"""Each depth image must get its own photo and its own pose, in the order of the capture."""

import shutil
import struct
from datetime import datetime, timedelta

import cv2
import numpy as np
import pytest
from PIL import Image

from reconstruct import InputError, read_scan
from reconstruct.core.transforms import look_at, rotation_about_z
from tests.reconstruct.scans import phone_writers, writers
from tests.reconstruct.scans.every_format import assert_holds
from tests.reconstruct.scans.test_plain_folders import POSES, plain
from tests.reconstruct.scans.writers import COUNT, START, xyz_and_xyzw
from tests.reconstruct.stages import INTRINSICS, block, clutter, write_scan

FRAMES = 16


def unsteady_path():
    """No frame's pose suits its neighbor."""
    random, poses = np.random.default_rng(0), []
    for angle in np.cumsum(random.uniform(0.1, 0.4, FRAMES)):
        eye = rotation_about_z(angle) @ (random.uniform(0.35, 0.45), 0, random.uniform(0.28, 0.4))
        poses.append(look_at(eye, random.uniform(-0.04, 0.04, 3)))
    return poses


@pytest.fixture(scope="module")
def handheld(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("handheld") / "scan", clutter(), unsteady_path())


def renumbered(source, folder, color=lambda n: n, pose=lambda n: n):
    """Copy frame files into plain folders. A function gives each file's new number, or None to drop it."""
    writers.made(folder, "rgb", "depth", "poses")
    shutil.copy(source / "camera-intrinsics.txt", folder)
    kinds = (("color.png", "rgb", color), ("depth.png", "depth", lambda n: n), ("pose.txt", "poses", pose))
    for index in range(FRAMES):
        for end, name, number in kinds:
            if number(index) is not None:
                shutil.copy(
                    source / f"frame-{index:06d}.{end}", folder / name / f"{number(index)}.{end[-3:]}"
                )
    return folder


def assert_paired(scan, source, min_photos, min_frames=FRAMES):
    assert len(scan) >= min_frames and len(scan.color_frames) >= min_photos
    for stored, frame in zip(scan.stored, scan, strict=True):
        stem = source / f"frame-{int(stored.images.depth.path.stem):06d}"
        np.testing.assert_allclose(frame.world_from_camera, np.loadtxt(f"{stem}.pose.txt"), atol=1e-6)
        assert frame.color is None or np.array_equal(frame.color, Image.open(f"{stem}.color.png"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("color", "photos"),
    [
        (lambda n: n - 1 if n else None, FRAMES - 1),
        (lambda n: None if n == 9 else n + 5, FRAMES - 1),
        (lambda n: None if n == 9 else n + 1000, FRAMES - 1),
        (lambda n: None if n == 10 else n - (n > 10), FRAMES - 1),
        (lambda n: None if n < 3 else n + 1000, FRAMES - 3),
    ],
    ids=["first lost", "starts at 5", "starts at 1000", "one lost midway", "starts late and apart"],
)
def test_photos_whose_counter_is_out_of_step_are_paired_by_content(handheld, tmp_path, color, photos):
    scan = read_scan(renumbered(handheld, tmp_path, color))
    assert_paired(scan, handheld, photos)
    assert any("paired" in warning.text for warning in scan.warnings)


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """A printed table, whose depth has no contours."""
    return write_scan(tmp_path_factory.mktemp("flat") / "scan", [block((4, 4, 0.001))], unsteady_path())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("color", "photos"),
    [
        (lambda n: n, FRAMES),
        (lambda n: n - 1 if n else None, FRAMES - 1),
        (lambda n: None if n == 8 else n - (n > 8), FRAMES - 1),
    ],
    ids=["in step", "first lost", "one lost midway"],
)
def test_photos_of_a_flat_scene_are_paired_by_their_texture(flat, tmp_path, color, photos):
    scan = read_scan(renumbered(flat, tmp_path, color))
    assert_paired(scan, flat, photos)
    assert len(scan.warnings) == (photos < FRAMES)


@pytest.fixture(scope="module")
def poster(flat, tmp_path_factory):
    """The flat scan with a print that does not repeat, so that its features can be matched."""
    folder = shutil.copytree(flat, tmp_path_factory.mktemp("poster") / "scan")
    spots = np.random.default_rng(0).integers(256, size=(100, 100, 3), dtype=np.uint8)
    picture = cv2.resize(spots, (800, 800), interpolation=cv2.INTER_CUBIC)
    table_from_picture = np.array([[0.002, 0, -0.8], [0, 0.002, -0.8], [0, 0, 0.001], [0, 0, 1]])
    for path, pose in zip(sorted(folder.glob("*.color.png")), unsteady_path(), strict=True):
        homography = INTRINSICS @ np.linalg.inv(pose)[:3] @ table_from_picture
        Image.fromarray(cv2.warpPerspective(picture, homography, Image.open(path).size)).save(path)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("color", "photos"),
    [
        (lambda n: n, FRAMES),
        (lambda n: n - 1 if n else None, FRAMES - 1),
        (lambda n: None if n == 8 else n - (n > 8), FRAMES - 1),
        (lambda n: n - 7 if n >= 7 else None, FRAMES - 7),
    ],
    ids=["in step", "first lost", "one lost midway", "seven lost"],
)
def test_photos_of_a_flat_scene_without_poses_are_paired_by_their_features(poster, tmp_path, color, photos):
    scan = read_scan(renumbered(poster, tmp_path, color), poses="track")
    assert len(scan.color_frames) == photos and len(scan.warnings) == (photos < FRAMES)
    for index in scan.color_frames:
        assert np.array_equal(scan[index].color, Image.open(poster / f"frame-{index:06d}.color.png"))


@pytest.mark.slow
def test_shuffled_photos_of_a_flat_scene_without_poses_are_refused(poster, tmp_path):
    with pytest.raises(InputError, match=r"not in the order of its depth.*--pairs stated"):
        read_scan(renumbered(poster, tmp_path, lambda n: (7 * n + 3) % FRAMES), poses="track")


@pytest.mark.slow
def test_a_repeating_print_without_poses_keeps_its_photos(flat):
    assert read_scan(flat, poses="track").warnings == []


@pytest.mark.slow
@pytest.mark.parametrize("focal", [150, 300])
def test_a_wrong_focal_length_does_not_move_the_photos_of_a_flat_scene(poster, focal):
    assert read_scan(poster, poses="track", intrinsics=f"{focal},{focal},119.5,89.5").warnings == []


@pytest.mark.slow
def test_a_dropped_photo_is_found_in_a_real_scan_with_faint_contours(real_data, tmp_path):
    source = real_data / "scans" / "box"
    photos, depths = (sorted(source.glob(f"*.{end}")) for end in ("color.jpg", "depth.png"))
    shutil.copy(next(source.glob("*intrinsics*")), writers.made(tmp_path, "rgb", "depth"))
    for name, paths in (("rgb", photos[:25] + photos[26:]), ("depth", depths)):
        for number, path in enumerate(paths):
            (tmp_path / name / f"{number}{path.suffix}").symlink_to(path)
    pairs = [(frame.images.color, frame.images.depth) for frame in read_scan(tmp_path).stored]
    numbers = [{image.path.resolve().name[:12] for image in pair} for pair in pairs if pair[0]]
    assert [len(own) for own in numbers] == [1] * 49


@pytest.mark.slow
def test_streams_that_only_look_shifted_keep_their_numbers(handheld, tmp_path):
    folder = renumbered(handheld, tmp_path, lambda n: n or None)
    for name in ("depth/15.png", "poses/15.txt"):
        (folder / name).unlink()
    assert_paired(read_scan(folder), handheld, FRAMES - 2, FRAMES - 1)


@pytest.mark.slow
def test_shuffled_photos_are_refused_unless_the_user_insists(handheld, tmp_path):
    folder = renumbered(handheld, tmp_path, lambda n: (7 * n + 3) % FRAMES)
    with pytest.raises(InputError, match=r"not in the order of its depth.*--pairs stated"):
        read_scan(folder)
    scan = read_scan(folder, pairs="stated", poses="track")
    assert [frame.images.color.path.stem for frame in scan.stored] == list(map(str, range(FRAMES)))


@pytest.mark.slow
def test_photos_that_are_merely_unregistered_keep_their_frames(tmp_path):
    """On a steady pan, a later photo makes up for a shifted principal point."""
    poses = [look_at((0.0, -0.4, 0.35), (x, 0, 0)) for x in 0.012 * np.arange(-6, 6)]
    folder = write_scan(tmp_path / "scan", clutter(), poses)
    for path in folder.glob("*.color.png"):
        Image.fromarray(np.roll(Image.open(path), 10, axis=1)).save(path)
    assert read_scan(folder, poses="track").warnings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pose", "frames"), [(lambda n: n + 1, FRAMES), (lambda n: n - 1 if n else None, FRAMES - 2)]
)
def test_poses_whose_counter_is_out_of_step_go_to_their_frames(handheld, tmp_path, pose, frames):
    assert_paired(read_scan(renumbered(handheld, tmp_path, pose=pose)), handheld, frames, frames)


def dated(form, seconds, start=datetime(2024, 1, 31, 23, 59, 57)):
    return lambda step: (start + timedelta(seconds=seconds * step)).strftime(form)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        [dated("%Y-%m-%d_%H-%M-%S", 1)],
        [dated("%Y%m%d_%H%M%S", 1)],
        [dated("%d-%m-%Y_%H-%M-%S", 1)],
        [dated("%d.%m.%y %H.%M.%S", 1, datetime(2024, 2, 4, 23, 59, 57))],
        [dated("%m-%d-%Y_%H-%M-%S", 1, datetime(2024, 12, 31, 23, 59, 57))],
        [dated("%b %d %Y %H-%M-%S", 1)],
        [dated("%a_%b_%d_%H_%M_%S_%Y", 1)],
        [dated("%Y-%m-%d at %I.%M.%S %p", 1, datetime(2024, 1, 31, 12, 59, 57))],
        [dated("%H-%M-%S", 1)],
        [dated("%H-%M-%S-%f", 0.7), dated("%H-%M-%S-%f", 0.701)],
        [lambda step: f"{int(START) + step // 3}.{step % 3 * 333_000_000 + 5_000_000}"],
        [lambda step: f"scan ({step + 1})"],
        [lambda step: f"IMG_{(9997 + step) % 10_000:04d}"],
        [dated("%H%M%S", 1)],
        [dated("%Y-%m-%d %H.%M.%S", 1)],
        [dated("%Y%m%d_%H%M%S", 5), dated("%Y%m%d_%H%M%S", 5.2)],
        [lambda step: f"10_{14 + (57 + step) // 60}_{(57 + step) % 60:02d}.250"],
        [dated("%Y-%m-%dT%H-%M-%S.%f", 0.7)],
        [dated("shot_%Y%m%d_%H%M%S_%f", 0.7)],
        [lambda step: f"{int(START) + step // 3}_{step % 3 * 333_000_000}"],
        [lambda step: f"{step}_{(900 + 33 * step) % 1000}"],
        [lambda step: 5000 + 33 * step + step % 2, lambda step: 5004 + 33 * step + step % 3],
        [
            lambda step: f"{1000 * START + 33.3 * step:.4f}",
            lambda step: f"{1000 * START + 33.3 * step + 2:.4f}",
        ],
        [lambda step: f"{5000 + 33.3 * step:.2f}", lambda step: f"{5002 + 33.3 * step:.2f}"],
    ],
    ids=lambda names: str(names[0](1)),
)
def test_names_that_are_dates_or_milliseconds_are_paired_in_time_order(tmp_path, names):
    np.savetxt(plain(tmp_path, *names) / "poses.txt", POSES.reshape(-1, 16))
    scan = read_scan(tmp_path)
    assert_holds(scan)
    assert len(scan.color_frames) == COUNT and scan.warnings == []


def test_a_log_at_its_own_rate_meets_frames_that_are_named_in_milliseconds(tmp_path):
    rows = [[5 + step / 10, *xyz_and_xyzw(writers.pose(step))] for step in np.arange(-0.03, COUNT, 0.1)]
    np.savetxt(plain(tmp_path, lambda step: 5000 + 100 * step) / "poses.txt", rows)
    assert_holds(read_scan(tmp_path))


def leave_out_first_frame(path):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, (256, 192))
    for step in range(1, COUNT):
        video.write(np.ascontiguousarray(writers.color(step, 4)[..., ::-1]))
    video.release()


def hide_first_frame(path):
    """Start the edit list one frame into the media, as a frame with a negative time makes a recorder do."""
    data = bytearray(path.read_bytes())
    (frame_duration,) = struct.unpack_from(">I", data, data.index(b"stts") + 16)
    struct.pack_into(">i", data, data.index(b"elst") + 16, frame_duration)
    path.write_bytes(data)


@pytest.mark.parametrize("change", [leave_out_first_frame, hide_first_frame])
def test_a_stray_video_without_its_first_frame_gives_the_others_their_own_photos(tmp_path, change):
    change(phone_writers.stray(tmp_path) / "rgb.mp4")
    scan = read_scan(tmp_path)
    assert_holds(scan)
    assert scan.color_frames == list(range(1, COUNT)) and scan.warnings == []
