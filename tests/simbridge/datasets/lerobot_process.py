"""LeRobot's own loader and writer, run in a process that has the packages which it pins."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

LEROBOT = Path(sys.prefix) / "lerobot"


def load_with_lerobot(folder):
    """Every frame as LeRobotDataset gives it, stacked, with images as (N, H, W, 3) uint8.

    A feature of shape (1,) comes as (N,). There are also "task", the index columns, and "stats/<key>/<name>".
    """
    with tempfile.TemporaryDirectory() as scratch:
        _run(scratch, "load", folder, Path(scratch) / "frames.npz")
        with np.load(Path(scratch) / "frames.npz") as frames:
            return dict(frames)


def write_with_lerobot(folder, fps, features, episodes, episodes_per_file):
    """`features` is as in info.json, and each episode has (T, *shape) for each of them."""
    with tempfile.TemporaryDirectory() as scratch:
        for number, episode in enumerate(episodes):
            np.savez(Path(scratch) / f"{number:03d}.npz", **episode)
        _run(scratch, "write", folder, scratch, json.dumps([fps, features, episodes_per_file]))


def _run(scratch, *arguments):
    if not LEROBOT.is_dir():
        pytest.skip("LeRobot is not installed; run scripts/setup --for-tests")
    settings = {"PYTHONPATH": str(LEROBOT), "HF_HOME": scratch, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", Path(__file__).with_name("lerobot_script.py"), *arguments]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
