import gc
import io
import resource
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
import zlib

import numpy as np
import pytest

from reconstruct import InputError, read_scan
from tests.reconstruct.scans import writers
from tests.reconstruct.scans.every_format import assert_holds

MAX_MEMORY_BYTES = 1 << 30


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder that archives are unpacked into."""
    monkeypatch.setattr(tempfile, "tempdir", str(writers.made(tmp_path / "deep" / "scratch")))
    return tmp_path / "deep" / "scratch"


def zipped(folder, name=lambda path: path.name):
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.iterdir():
            archive.writestr(zipfile.ZipInfo(name(path)), path.read_bytes())
    return folder.with_suffix(".zip")


def refusal_under_a_cap_on_memory(path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))

    command = [sys.executable, "-m", "simbridge", "inspect", path]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
    assert result.returncode == 2, result.stderr
    return result.stderr


@pytest.mark.slow
def test_what_a_zip_unpacks_lasts_as_long_as_its_scan(tmp_path, scratch):
    part = read_scan(zipped(writers.frame_files(tmp_path / "scan"), lambda path: f"outer\\{path.name}"))[2:]
    gc.collect()
    assert_holds(part, range(2, 8))
    del part
    gc.collect()
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("name", ["../../../escaped", "..\\..\\..\\escaped", "{}/escaped"])
def test_nothing_in_a_zip_is_written_outside_its_target(tmp_path, scratch, name):
    with zipfile.ZipFile(archive := zipped(writers.frame_files(tmp_path / "scan")), "a") as opened:
        opened.writestr(zipfile.ZipInfo(name.format(tmp_path)), "text")
    with pytest.raises(InputError, match="leads out"):
        read_scan(archive)
    assert list(tmp_path.rglob("escaped")) == []


@pytest.mark.slow
def test_a_zip_that_swells_is_refused_before_it_is_unpacked(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "scan.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("depth/0.png", "w") as member,
    ):
        shutil.copyfileobj(io.BytesIO(bytes(300 << 20)), member)
    assert "unpacks to 0.3 GB" in refusal_under_a_cap_on_memory(tmp_path / "scan.zip")


@pytest.mark.slow
@pytest.mark.parametrize("side", [9000, 60_000])
def test_images_past_the_limit_are_refused_from_their_headers(tmp_path, side):
    folder = writers.frame_files(tmp_path / "scan")
    for path in folder.glob("*.depth.png"):
        data = path.read_bytes()
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert "64 million pixels" in refusal_under_a_cap_on_memory(folder)


@pytest.mark.slow
def test_too_many_frames_are_refused(tmp_path):
    folder = writers.tum(tmp_path / "scan")
    name = next((folder / "depth").iterdir()).name
    (folder / "depth.txt").write_text("".join(f"{time} depth/{name}\n" for time in range(200_001)))
    assert "limit is 200,000" in refusal_under_a_cap_on_memory(folder)


def test_a_path_of_kilometres_is_refused(tmp_path):
    folder = writers.frame_files(
        tmp_path / "scan", poses=lambda step: writers.matrix(np.zeros(3), (400 * step, 0, 0))
    )
    with pytest.raises(InputError, match="limit is 500 m"):
        read_scan(folder, poses="world-from-camera", pose_unit="m")
