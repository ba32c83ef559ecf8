import subprocess
import sys

import pytest

from tests.simbridge.cli.commands import refusal

TABLE = "policy,task,success_rate\na,lift,0.9\nb,lift,0.5\nc,lift,0.1\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--help", ["demo", "inspect", "build", "eval", "correlate"]),
        ("build --help", ["draft|standard|high", "auto|cpu|cuda", "hold"]),
        ("calibrate robot --help", ["--help"]),
        ("collect --help", ["--randomize"]),
        ("demo --help", ["simbridge-demo"]),
        ("correlate --sim rates.csv --real rates.csv", ["lift"]),
    ],
)
def test_help_and_correlate_load_neither_pytorch_nor_open3d(tmp_path, monkeypatch, arguments, words):
    (tmp_path / "rates.csv").write_text(TABLE)
    monkeypatch.setenv("COLUMNS", "120")
    line = [sys.executable, "-X", "importtime", "-m", "simbridge", *arguments.split()]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "open3d"}
    assert all(word in result.stdout for word in words)
    assert "<bool>" not in result.stdout


@pytest.mark.slow
def test_the_demo_does_not_replace_a_folder_that_it_did_not_write(tmp_path):
    (tmp_path / "simbridge-demo").mkdir()
    (tmp_path / "simbridge-demo" / "notes.txt").write_text("mine")
    assert "simbridge-demo is not empty" in refusal(tmp_path, "demo")
