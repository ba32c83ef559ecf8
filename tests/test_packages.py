"""What the sdist and the wheel hold. `benchmarks/installs.py` compiles, installs and runs them."""

import os
import re
import subprocess
import sys
import tarfile
import tomllib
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


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_packages_and_no_other(built, sources):
    assert {name for name in built[1] if ".dist-info/" not in name} == sources
    assert {Path(name).suffix for name in sources} >= {".py", ".typed", ".cu", ".h", ".html", ".css"}


@pytest.mark.slow
def test_the_sdist_holds_what_it_takes_to_compile_and_nothing_that_was_built(built, sources):
    assert sources | {"CMakeLists.txt", "pyproject.toml", "LICENSE", "README.md"} <= built[0]
    assert not [name for name in built[0] if name.endswith((".so", ".pyc")) or name.startswith(".venv")]


@pytest.mark.parametrize(
    ("gpus", "major"),
    [
        (["580.65.06, 9.0"], 13),
        (["595.45.04, 12.0"], 13),
        (["535.183.01, 8.6"], 12),
        (["580.65.06, 8.0", "580.65.06, 7.0"], 12),
        ([], 13),
    ],
)
def test_setup_chooses_the_extra_that_suits_the_driver_and_the_cards(tmp_path, gpus, major):
    listing = "".join(f"echo '{gpu}'; " for gpu in gpus)
    stand_in = tmp_path / "nvidia-smi"
    stand_in.write_text(f"#!/bin/sh\n[ $1 = -L ] && echo 'GPU 0'; [ $1 = -L ] || {{ {listing}true; }}\n")
    stand_in.chmod(0o755)
    functions = re.search(r"(?ms)^say\(\).*?(?=^wanted=)", (ROOT / "scripts" / "setup").read_text())[0]
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    script = f"set -euo pipefail\n{functions}\ncuda_extra"
    extra = subprocess.check_output(["bash", "-c", script], env=environment, text=True).strip()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any(need.startswith(f"cuda-core[cu{major}]") for need in extras[extra])
    assert not any("cuda" in need for need in extras["dev"])
