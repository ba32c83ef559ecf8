import os
import shutil

import pytest

from reconstruct.scene.build_inputs import BuildInputs
from tests.reconstruct.scans.writers import frame_files


@pytest.fixture
def scan(tmp_path):
    (tmp_path / "camera.txt").write_text("60 60 32 24")
    return frame_files(tmp_path / "scan")


def inputs_of(scan, **settings):
    return BuildInputs.collect(
        scan, scan / "scene", {"quality": "draft", "intrinsics": scan.parent / "camera.txt"} | settings
    )


def test_a_copy_clutter_and_the_scene_itself_change_nothing(scan, tmp_path):
    record = inputs_of(scan).to_record()
    copy = shutil.copytree(tmp_path, tmp_path.with_name("copy")) / "scan"
    (copy / "scene").mkdir()
    for name in (".DS_Store", "Thumbs.db", "scene/scene.json"):
        (copy / name).write_text("x")
    assert inputs_of(copy, axes=None).describe_changes(record) == []
    assert str(tmp_path) not in str(record)


@pytest.mark.parametrize("name", ["frame-000003.pose.txt", "../camera.txt"])
def test_a_change_that_keeps_a_files_size_and_time_is_seen(scan, name):
    record, path = inputs_of(scan).to_record(), scan / name
    before = path.stat()
    path.write_text(path.read_text().replace("0", "1", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert inputs_of(scan).describe_changes(record) == ["its files have changed"]


def test_other_settings_another_version_and_a_lost_frame_are_seen(scan):
    record = inputs_of(scan).to_record()
    assert inputs_of(scan, depth_unit="cm").describe_changes(record) == ["its depth unit differs"]
    older = record | {"settings": record["settings"] | {"version": "0.0.1"}}
    assert inputs_of(scan).describe_changes(older) == ["its version differs"]
    (scan / "frame-000003.color.png").unlink()
    assert inputs_of(scan).describe_changes(record) == ["its files have changed"]
