"""Kill a batch build repeatedly, and compare its scenes with the scenes of an uninterrupted batch."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import count, cycle
from pathlib import Path

import numpy as np
import psutil

from benchmarks.data_folder import list_real_scans
from benchmarks.timing import Rows
from reconstruct.runtime.atomic_output import list_output_files
from reconstruct.runtime.hashing import hash_file
from simbridge import load_scene
from simbridge.demo.tabletop import make_tabletop, write_scan

KILLS, SEED = 20, 0
REAL_SCANS = 3
# A kill comes once a random number of results is finished, and a random time later, to reach every scan.
MAX_FINISHED_RESULTS, MAX_WAIT_S = 11, 15.0
GRACE_SECONDS = 10
REDONE = "Finished stages or scenes that were redone"
# Each signal, and whether it goes to the whole process group, as a terminal's Ctrl-C does.
SIGNALS = ((signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGINT, True), (signal.SIGTERM, False))


def killed_batch(data: Path, out: Path) -> Rows:
    """Kill and restart a batch `KILLS` times. If the batch finishes first, another one starts."""
    out, rng, signals = out / "killed", np.random.default_rng(SEED), cycle(SIGNALS)
    scans = out / "scans" if (out / "scans").exists() else _prepare_scans(data, out / "scans")
    _start_batch(scans, out / "unbroken").wait()
    marks, tally, hit = sorted(rng.integers(MAX_FINISHED_RESULTS, size=KILLS)), Counter[str](), set()
    for batch in count(1):
        scenes, finished = out / f"batch-{batch}", dict[str, tuple[int, int]]()
        shutil.rmtree(scenes, ignore_errors=True)
        while True:
            process, is_due = _start_batch(scans, scenes), tally["Kills"] < KILLS
            while is_due and process.poll() is None and len(finished) < marks[tally["Kills"]]:
                tally[REDONE] += _count_redone(scenes, finished)
                time.sleep(0.05)
            try:
                process.wait(rng.uniform(0, MAX_WAIT_S) if is_due else None)
            except subprocess.TimeoutExpired:
                tally["Kills"] += 1
                hit.add(len(list(scenes.glob("*/scene.json"))))
                tally["Processes left behind"] += _kill(process, *next(signals))
                tally[REDONE] += _count_redone(scenes, finished)
                tally["Scenes that were there but not whole"] += _count_differing_scenes(
                    scenes, out / "unbroken"
                )
            else:
                break
        tally[REDONE] += _count_redone(scenes, finished)
        tally["Stages and scenes seen finished"] += len(finished)
        tally["Scenes at the end"] += len(list(scenes.glob("*/scene.json")))
        tally["Of those, unlike the unbroken run's"] += _count_differing_scenes(scenes, out / "unbroken")
        summary = json.loads((scenes / "summary.json").read_text())
        tally["Scans refused"] += sum(scene["status"] == "refused" for scene in summary["scenes"])
        tally["Hidden files left"] += len(list(scenes.glob(".*")))
        if tally["Kills"] >= KILLS:
            break
    yield ["Batches", str(batch)]
    yield from ([name, str(number)] for name, number in tally.items())
    yield ["Scenes whose turn a kill fell in", str(len(hit))]


def _prepare_scans(data: Path, folder: Path) -> Path:
    """Collect three real scans, a generated scan, and a copy of it with truncated depth images."""
    for scan in list_real_scans(data)[:REAL_SCANS]:
        shutil.copytree(scan, folder / scan.name)
    write_scan(make_tabletop(SEED), folder / "generated", 24, 320, 240)
    for path in shutil.copytree(folder / "generated", folder / "broken").glob("*.depth.png"):
        path.write_bytes(path.read_bytes()[:100])
    return folder


def _start_batch(scans: Path, scenes: Path) -> subprocess.Popen[bytes]:
    line = [sys.executable, "-m", "simbridge", "build", str(scans), "-o", str(scenes), "--quality", "draft"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit an ignored SIGINT.
    with scenes.with_suffix(".log").open("a") as log:
        return subprocess.Popen(line, stdout=log, stderr=log, process_group=0)


def _kill(process: subprocess.Popen[bytes], number: int, whole_group: bool) -> int:
    """Send the signal, and return how many descendants outlive the process."""
    family = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if whole_group else os.kill)(process.pid, number)
    process.wait()
    _, alive = psutil.wait_procs(family, GRACE_SECONDS)
    return sum(each.status() != psutil.STATUS_ZOMBIE for each in alive)


def _count_redone(scenes: Path, finished: dict[str, tuple[int, int]]) -> int:
    """Count the `finished` stages and scenes that were rewritten or lost, and add the newly finished ones."""
    stages = (path for path in scenes.glob(".*.partial/kept/*/*.npz") if path.stem != "draft")
    try:
        now = {f"{path.parts[-4][1:].removesuffix('.partial')}/{path.stem}": path for path in stages}
        now |= {f"{path.parent.name}/": path for path in scenes.glob("*/scene.json")}
        stamps = {name: (path.stat().st_ino, path.stat().st_mtime_ns) for name, path in now.items()}
    except FileNotFoundError:  # A running build has just cleared one away.
        return _count_redone(scenes, finished)
    # A scene's stages are cleared away when it is done.
    due = [name for name in finished if name.endswith("/") or name.partition("/")[0] + "/" not in now]
    redone = sum(stamps.get(name) != finished[name] for name in due)
    finished.update(stamps)
    return redone


def _count_differing_scenes(scenes: Path, unbroken: Path) -> int:
    """Count the visible scene folders whose bytes differ from the uninterrupted batch's."""

    def contents(folder: Path) -> dict[str, str]:
        load_scene(folder, "cpu")
        return {name: hash_file(folder / name) for name in list_output_files(folder)}

    folders = (path for path in scenes.glob("[!.]*") if path.is_dir())
    return sum(contents(folder) != contents(unbroken / folder.name) for folder in folders)
