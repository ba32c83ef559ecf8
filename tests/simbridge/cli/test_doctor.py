import json
import os
import subprocess
import sys

import pytest

from reconstruct.runtime.extras import SYSTEM_LIBRARIES
from tests.cuda_kernels.stand_ins import build_driver
from tests.simbridge.cli.commands import COMMAND, run

pytestmark = pytest.mark.slow

WITHOUT = "import sys; sys.modules[sys.argv.pop(1)] = None; from simbridge.cli.main import main; main()"


def test_doctor_finds_all_well_here():
    result = run("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True)
    names = {finding["name"] for finding in report["findings"]}
    assert names >= {"simbridge", "SIMD", "GPU", "ray", "open3d", "rendering", "fusion", "carving"}


def test_doctor_names_an_unsupported_driver_and_card(tmp_path):
    build_driver(tmp_path, cuda_version=11040)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0,1"}
    result = subprocess.run([*COMMAND, "doctor"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "At fault: cuda:0, cuda:1." in result.stdout, result.stderr
    assert "(CUDA 11.4) is not supported" in result.stdout
    assert "GTX 1080 (compute capability 6.1)" in result.stdout and "card is not supported" in result.stdout


def test_a_missing_system_library_gives_the_line_that_installs_it(bare_scene, tmp_path):
    """The libraries' folder is seen through an overlay, from which one is taken away."""
    listed = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=True).stdout
    path = next(line.split()[-1] for line in listed.splitlines() if "libusb-1.0.so.0 " in line)
    script = 'mkdir up work && d=$(realpath "$(dirname "$0")") && '
    script += 'mount -t overlay -o "lowerdir=$d,upperdir=up,workdir=work,userxattr" none "$d"'
    script += ' && rm "$0" && exec "$@"'
    line = ["unshare", "-rm", "sh", "-c", script, path, *COMMAND, "doctor"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "At fault: open3d." in result.stdout, result.stderr
    assert f"sudo apt-get install -y {SYSTEM_LIBRARIES['libusb-1.0.so.0'][0]}" in result.stdout


@pytest.mark.parametrize(
    ("module", "command", "package"),
    [("ray", "eval --task reach --policy expert --ray", "'ray>="), ("pxr", "export --to usd", "'usd-core>=")],
)
def test_a_missing_extra_gives_the_line_that_installs_it(bare_scene, tmp_path, module, command, package):
    line = [
        sys.executable,
        "-c",
        WITHOUT,
        module,
        *command.split(),
        bare_scene.folder,
        "-o",
        tmp_path / "out",
    ]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 2 and f"{sys.executable} -m pip install " in result.stderr
    assert package in result.stderr
