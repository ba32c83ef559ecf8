"""Install the last commit into new environments outside the checkout, and use it there."""

import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.data_folder import list_real_scans
from benchmarks.timing import Rows

ROOT = Path(__file__).resolve().parents[1]


def installs(data: Path, out: Path) -> Rows:
    """Install from a wheel made from the sdist, and from a git URL, over this environment's PyTorch build."""
    scan = list_real_scans(data)[0].absolute()
    yield ["From", "Install", "`doctor`", "`demo`", f"`build` of `{scan.name}`, as a draft"]
    with TemporaryDirectory() as folder:
        _time_command(Path(folder), "git", "clone", ROOT, "clone")
        _time_command(Path(folder), sys.executable, "-m", "build", "--outdir", "dist", "clone")
        sources = {"The wheel": next(Path(folder).glob("dist/*.whl")), "A git URL": f"git+{ROOT.as_uri()}"}
        for label, source in sources.items():
            with TemporaryDirectory() as name:
                home = Path(name)
                _time_command(home, sys.executable, "-m", "venv", "env")
                _time_command(home, "env/bin/pip", "install", f"torch=={version('torch')}")
                steps = (
                    ("env/bin/pip", "install", source),
                    ("env/bin/simbridge", "doctor"),
                    ("env/bin/simbridge", "demo", "-o", (out / f"demo-{home.name}").resolve()),
                    ("env/bin/simbridge", "build", scan, "--quality", "draft", "-o", "scene"),
                )
                yield [label, *(f"{_time_command(home, *step):.0f} s" for step in steps)]


def _time_command(folder: Path, *line: object) -> float:
    began, environment = time.monotonic(), {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    subprocess.run(list(map(str, line)), cwd=folder, env=environment, stdout=sys.stderr, check=True)
    return time.monotonic() - began
