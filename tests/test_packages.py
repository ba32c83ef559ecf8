"""What the sdist and the wheel hold. `benchmarks/installs.py` compiles, installs and runs them."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("cuda_kernels", "reconstruct", "simbridge")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The names in each. The wheel is made from the sdist, and its kernels are left uncompiled."""
    folder = tmp_path_factory.mktemp("dist")
    line = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "-Cwheel.cmake=false"]
    subprocess.run([*line, "--outdir", folder, ROOT], check=True)
    with tarfile.open(*folder.glob("*.tar.gz")) as sdist, zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
        return {name.partition("/")[2] for name in sdist.getnames()}, set(wheel.namelist())


@pytest.fixture(scope="module")
def sources():
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.is_file())
    return {path.relative_to(ROOT).as_posix() for path in files if path.suffix not in (".pyc", ".so")}


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(built, sources):
    assert {name for name in built[1] if ".dist-info/" not in name} == sources
    assert {Path(name).suffix for name in sources} >= {".py", ".typed", ".cu", ".h", ".html", ".css"}


def test_the_sdist_holds_what_it_takes_to_compile_and_nothing_that_was_built(built, sources):
    assert sources | {"CMakeLists.txt", "pyproject.toml", "LICENSE", "README.md"} <= built[0]
    assert not [name for name in built[0] if name.endswith((".so", ".pyc")) or name.startswith(".venv")]
