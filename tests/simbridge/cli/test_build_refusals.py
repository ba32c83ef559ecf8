import pytest

from tests.reconstruct.scans.writers import frame_files
from tests.simbridge.cli.commands import refusal

pytestmark = pytest.mark.slow


@pytest.fixture
def scan(tmp_path):
    return frame_files(tmp_path / "scan")


def remove(folder, pattern):
    for path in folder.glob(pattern):
        path.unlink()


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("*", "is empty"),
        ("*.depth.png", "depth"),
        ("camera-intrinsics.txt", "intrinsics"),
        ("*.color.png", "color image"),
    ],
)
def test_an_incomplete_scan_is_refused_for_what_it_lacks(tmp_path, scan, lost, words):
    remove(scan, lost)
    assert words in refusal(tmp_path, "build", "scan", "-o", "new/scene")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--device=cuda", "--device cpu"),
        ("--device=gpu", "auto, cpu, cuda"),
        ("--rasterizer=gsplat", "leave --rasterizer out"),
        ("--rasterizer=gspalt", "Did you mean 'gsplat'"),
        ("--axes=opngl", "Did you mean 'opengl'"),
        ("--depth-unit=feet", "is not a unit"),
        ("--splats=absent.ply", "Cannot read absent.ply"),
        ("--quality=hihg", "Did you mean 'high'"),
    ],
)
def test_an_option_that_cannot_be_met_is_refused_with_the_fix(tmp_path, scan, option, words):
    assert words in refusal(tmp_path, "build", "scan", "-o", "new/scene", option)


def test_a_scene_does_not_replace_its_own_scan(tmp_path, scan):
    assert "not empty" in refusal(tmp_path, "build", "scan", "-o", "scan")


def test_a_mistake_that_would_fail_every_scan_is_refused_before_any(tmp_path, scan):
    frame_files(tmp_path / "second")
    assert "Did you mean 'high'" in refusal(
        tmp_path, "build", "scan", "second", "-o", "out", "--quality=hihg"
    )


@pytest.mark.parametrize("other", ["monday/scan", "monday/SCAN"])
def test_two_scans_of_one_name_are_refused(tmp_path, scan, other):
    frame_files(tmp_path / other)
    assert f"scan and {other} would both" in refusal(tmp_path, "build", "scan", other, "-o", "out")


@pytest.mark.parametrize(("file", "words"), [("out", "is a file"), ("out/scene.json", "is a scene")])
def test_several_scenes_go_neither_into_a_file_nor_into_a_scene(tmp_path, scan, file, words):
    frame_files(tmp_path / "second")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    assert words in refusal(tmp_path, "build", "scan", "second", "-o", "out")
