import os
import shutil

import pytest

from reconstruct.core.errors import InputError
from simbridge.batches.discovery import choose_scene_folders, discover_scans, discover_scenes
from tests.reconstruct.scans.writers import Capture, frame_files
from tests.released.samples import SAMPLES


def found_in(tmp_path, scans, files=()):
    """The names of what is taken for a scan, and of what is passed over."""
    top = tmp_path / "scans"
    for name in scans:
        frame_files(top / name, capture=Capture(count=2))
    for name in files:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("<html>")
    found = discover_scans([top], tmp_path / "out")
    return [[path.relative_to(top).as_posix() for path in paths] for paths in (found.scans, found.skipped)]


def test_whatever_was_meant_as_a_scan_is_accounted_for(tmp_path):
    files = ["cut.zip", "old.tar.gz", "a.zip", "mon/broken/0.jpg", "notes/a.txt", "README.md"]
    assert found_in(tmp_path, ["a", "mon/b", "mon/c"], files) == [
        ["a", "mon/b", "mon/c", "cut.zip", "mon/broken", "old.tar.gz"],
        ["notes"],
    ]


def test_one_scan_beside_a_broken_one_is_a_batch(tmp_path):
    assert found_in(tmp_path, ["good"], ["cut.zip"]) == [["good", "cut.zip"], []]


def test_one_scan_beside_its_archive_and_some_photos_is_one_scan(tmp_path):
    assert found_in(tmp_path, ["good"], ["good.tar.gz", "photos/a.jpg"]) == [["."], []]


def test_names_that_differ_only_in_case_are_refused_and_not_dropped(tmp_path):
    scans, _ = found_in(tmp_path, ["Desk", "desk", "shelf"])
    with pytest.raises(InputError, match="would both be built"):
        choose_scene_folders([tmp_path / name for name in scans], tmp_path / "out")


def test_a_name_that_is_not_utf8_gives_a_scene_whose_name_is(tmp_path):
    assert choose_scene_folders([tmp_path / os.fsdecode(b"caf\xe9")], tmp_path) == [tmp_path / "caf_xe9"]


def test_a_scene_without_its_manifest_is_not_passed_over(tmp_path):
    scenes = [shutil.copytree(SAMPLES / "scene", tmp_path / name) for name in "ab"]
    (scenes[1] / "scene.json").unlink()
    assert discover_scenes([tmp_path]) == scenes
