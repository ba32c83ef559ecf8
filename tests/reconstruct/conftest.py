import shutil

import pytest

from tests.reconstruct.stages import clutter, orbit, write_scan


@pytest.fixture(scope="session")
def circled_once(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("circled") / "scan", clutter(), orbit(30, elevations=(45,)))


@pytest.fixture
def circled(circled_once, tmp_path):
    """A level orbit of 30 frames around a table, to be changed at will."""
    return shutil.copytree(circled_once, tmp_path / "scan")
