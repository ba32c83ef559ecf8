import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconstruct import InputError, read_scan
from tests.reconstruct.scans.every_format import WRITERS, assert_holds
from tests.reconstruct.scans.writers import COUNT, Capture

pytestmark = pytest.mark.parametrize("format", WRITERS)


def snapshot(folder):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")
    }


def test_it_reads_back_in_metres_and_opencv_axes_and_is_left_as_it_was(tmp_path, format):
    folder = WRITERS[format](tmp_path / "scan")
    before, scan = snapshot(tmp_path), read_scan(str(folder))
    assert (scan.format, scan.warnings) == (format.split()[0], [])
    assert_holds(scan)
    assert scan.color_frames == [index for index, frame in enumerate(scan) if frame.color is not None]
    assert len(scan.color_frames) == (COUNT / 2 if format == "3d-scanner-app" else COUNT)
    assert (np.diff([frame.timestamp for frame in scan]) > 0).all()
    assert_holds(scan[::-3], range(COUNT)[::-3])
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_a_zip_reads_the_same(tmp_path, format):
    WRITERS[format](tmp_path / "packed" / "my scan")
    archive = Path(shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "packed"))
    assert_holds(read_scan(archive.rename(tmp_path / "no suffix")))


@pytest.mark.slow
def test_a_copy_that_passed_through_windows_and_a_mac_reads_the_same(tmp_path, format):
    folder = WRITERS[format](tmp_path / "Téléchargements" / "my scan")
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.suffix in (".txt", ".json", ".csv", ".log", ".yaml"):
            text = path.read_text().replace("/", "\\\\" if path.suffix == ".json" else "\\")
            path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        path.rename(path.with_name(path.name.upper()))
    (folder.parent / ".DS_Store").write_bytes(b"\0")
    shutil.copytree(folder, folder.parent / "__MACOSX")
    scan = read_scan(folder.parent)
    assert_holds(scan)
    assert scan.warnings == [] and len(scan.color_frames) >= COUNT / 2


@st.composite
def captures(draw):
    width, height = 8 * draw(st.integers(5, 10)), 8 * draw(st.integers(4, 8))
    focal, (x, y) = draw(st.floats(1.0, 1.6)) * max(width, height), draw(st.tuples(*[st.floats(-2, 2)] * 2))
    camera = (focal, focal * draw(st.floats(0.98, 1.02)), width / 2 + x, height / 2 + y)
    world = (draw(st.tuples(*[st.floats(-most, most)] * 3)) for most in (3, 50))
    return Capture(width, height, camera, draw(st.integers(2, 12)), draw(st.floats(-0.3, 0.3)), *world)


@pytest.mark.slow
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(captures().filter(lambda capture: abs(capture.turn) > 0.01))
def test_any_scan_reads_back_the_same(format, capture):
    with tempfile.TemporaryDirectory() as folder:
        assert_holds(read_scan(WRITERS[format](Path(folder) / "scan", capture=capture)), capture=capture)


def damaged(data, random):
    place, way = random.integers(len(data)), random.integers(4)
    if way == 0:
        return data[:place]
    if way == 1:
        return data[:place] + random.choice([b"nan", b"-", b"1e999", b'"', b"\n", b"0"]) + data[place:]
    changed = np.frombuffer(data, np.uint8).copy()
    changed[random.integers(len(data), size=3 * way)] = random.integers(256, size=3 * way)
    return changed.tobytes()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_damaged_or_missing_file_gives_readable_frames_or_a_refusal(tmp_path, format):
    folder = WRITERS[format](tmp_path / "scan", capture=Capture(count=3))
    random = np.random.default_rng(0)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for turn, path in enumerate(np.resize(files, max(2 * len(files), 16))):
        original = path.read_bytes()
        path.unlink()
        if turn % 5:
            path.write_bytes(damaged(original, random))
        try:
            scan = read_scan(folder)
        except InputError as error:
            assert str(folder) in str(error)
        else:
            assert all(np.isfinite(frame.depth).all() for frame in scan)
            assert scan.poses is None or np.isfinite(scan.poses).all()
        path.write_bytes(original)
