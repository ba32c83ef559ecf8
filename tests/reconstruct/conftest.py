import shutil

import pytest

from reconstruct import read_scan
from tests.reconstruct.stages import clutter, orbit, write_scan


@pytest.fixture(scope="session")
def shared_orbit_folder(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("orbit") / "scan", clutter(), orbit(30, elevations=(45,)))


@pytest.fixture(scope="session")
def true_scan(shared_orbit_folder):
    """The unchanged orbit, as it is read."""
    return read_scan(shared_orbit_folder)


@pytest.fixture
def orbit_folder(shared_orbit_folder, tmp_path):
    """A level orbit of 30 frames around a table, to be changed at will."""
    return shutil.copytree(shared_orbit_folder, tmp_path / "scan")
