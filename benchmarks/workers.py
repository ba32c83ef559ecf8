"""Measure the speedup from a second worker, the cost of an episode and memory growth. Use idle cores."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.camera_policy import ChunkedCameraPolicy, RandomCameraPolicy
from benchmarks.learning import LIFT_BOX_OPTIONS, build_table_scene
from benchmarks.product import run_simbridge
from benchmarks.timing import Rows, time_alternately
from simbridge.evaluation.journal import get_journal_path

ROUNDS, LONG_RUN_EPISODES, INTERVAL_ENDS = 2, 2000, (100, 500, 1000, 1500, 2000)
NO_MEDIA_OPTIONS = ("--videos", 0, "--real-starts", 0)
WORKLOADS = {
    "`expert`, which sees no camera": ("expert", 400),
    "Two cameras at 224 pixels, at every step": (
        f"{RandomCameraPolicy.__module__}:{RandomCameraPolicy.__name__}",
        16,
    ),
}


def second_worker(data: Path, out: Path) -> Rows:
    """Time whole `eval` commands on `lift`, including startup, with one thread in every process."""
    yield [
        "Policy",
        "Episodes",
        "One worker",
        "Two",
        "Ratio",
        "Core-seconds an episode",
        "Bytes stored of each",
    ]
    scene = build_table_scene(out, 0)
    for label, (policy, episodes) in WORKLOADS.items():
        folders = [out / f"workers-{count}" for count in (1, 2)]
        arguments = (
            "eval",
            scene,
            *LIFT_BOX_OPTIONS,
            "--policy",
            policy,
            "--episodes",
            episodes,
            "--horizon",
            8,
            *NO_MEDIA_OPTIONS,
        )
        commands = [
            partial(_run_from_scratch, folder, *arguments, "--workers", n)
            for n, folder in enumerate(folders, 1)
        ]
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            one, two = (times.median for times in time_alternately(*commands, rounds=ROUNDS, warm_up=0))
        if len({(folder / "episodes.csv").read_bytes() for folder in folders}) > 1:
            raise RuntimeError("The episodes differ with the number of workers.")
        stored = sum(path.stat().st_size for path in folders[0].rglob("*.*")) / episodes
        costs = f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}x", f"{2 * two / episodes:.2f}"
        yield [label, str(episodes), *costs, f"{stored:,.0f}"]


def memory(data: Path, out: Path) -> Rows:
    """Tabulate median resident memory over each interval of a long, randomized evaluation with cameras."""
    yield ["After episodes", "The command", "Its two workers"]
    folder = out / "long-run"
    journal = get_journal_path(folder)
    shutil.rmtree(folder, ignore_errors=True)
    journal.unlink(missing_ok=True)
    policy = f"{ChunkedCameraPolicy.__module__}:{ChunkedCameraPolicy.__name__}"
    arguments = (
        "eval",
        build_table_scene(out, 0),
        "--task",
        "reach",
        "--policy",
        policy,
        "--randomize",
        *NO_MEDIA_OPTIONS,
    )
    more = "--horizon", 4, "--episodes", LONG_RUN_EPISODES, "--workers", 2, "-o", folder
    samples = []
    with psutil.Popen(
        [sys.executable, "-m", "simbridge", *map(str, arguments + more)], stdout=sys.stderr
    ) as run:
        while run.poll() is None:
            time.sleep(1)
            with suppress(FileNotFoundError, psutil.Error):
                played = journal.read_bytes().count(b"\n") - 1
                theirs = sum(child.memory_info().rss for child in run.children())
                samples.append((played, run.memory_info().rss / 1e6, theirs / 1e6))
    if not (folder / "episodes.csv").exists():
        raise subprocess.CalledProcessError(1, "simbridge eval")
    table = np.array(samples)
    for first, last in zip((1, *INTERVAL_ENDS), INTERVAL_ENDS, strict=False):
        within = table[(table[:, 0] >= first) & (table[:, 0] < last), 1:]
        yield [f"{first:,} to {last:,}", *(f"{size:,.0f} MB" for size in np.median(within, axis=0))]


def _run_from_scratch(folder: Path, *arguments: object) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    run_simbridge(*arguments, "-o", folder)
