"""Run the commands as a user would, and tabulate what they achieve."""

import csv
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import Rows
from reconstruct.scans.formats import find_scans
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.reader import read_manifest

EPISODES = 50
REFUSED = 2


@dataclass(frozen=True)
class Run:
    stdout: str
    seconds: float
    gigabytes: float  # Peak resident memory.


def simbridge(*arguments: object) -> Run:
    command = [sys.executable, "-m", "simbridge", *map(str, arguments)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(stdout, time.perf_counter() - started, usage.ru_maxrss * unit / 1e9)


def built(data: Path, out: Path, scan: str) -> Path:
    """The scene of a scan: the one that `builds` left, if there is one."""
    if not (out / scan).exists():
        simbridge("build", data / "scans" / scan, "-o", out / scan)
    return out / scan


def builds(data: Path, out: Path) -> Rows:
    yield ["Scan", "Time", "Peak memory", "Splats", "Objects", "The largest"]
    for scan in find_scans(data / "scans"):
        run = simbridge("build", scan, "-o", out / scan.name, "--force")
        scene = read_manifest(out / scan.name)
        costs = [f"{run.seconds:.0f} s", f"{run.gigabytes:.1f} GB", f"{scene.quality.splat_count:,}"]
        yield [scan.name, *costs, str(len(scene.objects)), _size(scene.objects[0]) if scene.objects else ""]


def held_out(data: Path, out: Path) -> Rows:
    yield ["Scan", "Held-out frames", "PSNR", "Aligned PSNR", "Median depth error"]
    for scan in find_scans(data / "scans"):
        simbridge("build", scan, "-o", out / "held-out" / scan.name, "--hold-out", "--force")
        quality = read_manifest(out / "held-out" / scan.name).quality
        if quality.psnr_db is not None and quality.median_depth_error_m is not None:
            figures = [
                f"{quality.psnr_db:.2f} dB",
                f"{quality.aligned_psnr_db:.2f} dB",
                f"{1000 * quality.median_depth_error_m:.1f} mm",
            ]
            yield [scan.name, str(quality.held_out_frames), *figures]


def push(data: Path, out: Path) -> Rows:
    yield from _successes(built(data, out, "boards"), "push", out / "push")


def demo(data: Path, out: Path) -> Rows:
    yield ["Command", "Time", "Peak memory"]
    run = simbridge("demo", "-o", out / "demo")
    yield ["demo", f"{run.seconds:.0f} s", f"{run.gigabytes:.1f} GB"]


def lift(data: Path, out: Path) -> Rows:
    """Uses the scene that `demo` left, if there is one."""
    if not (out / "demo").exists():
        simbridge("demo", "-o", out / "demo")
    yield from _successes(out / "demo" / "scene", "lift", out / "lift")


def correlation(data: Path, out: Path) -> Rows:
    yield ["Table", "Over", "Pearson r", "MMRV"]
    for table in sorted((data / "results").glob("*.csv")):
        study = json.loads(simbridge("correlate", table, "--json").stdout)
        groups = study["tasks"] | {"mean over tasks": study["mean_over_tasks"], "pooled": study["pooled"]}
        for name, group in groups.items():
            figures = ("none" if group[key] is None else f"{group[key]:.3f}" for key in ("pearson", "mmrv"))
            yield [table.stem, name, *figures]


def _successes(scene: Path, task: str, out: Path) -> Rows:
    yield ["Target", "Size", "expert", "random"]
    for entry in read_manifest(scene).objects:
        options = ["--task", task, "--target", entry.name, "--episodes", EPISODES, "--workers", 2]
        try:
            simbridge(
                "eval", scene, *options, "--policy", "expert", "--policy", "random", "-o", out / entry.name
            )
        except subprocess.CalledProcessError as error:
            if error.returncode != REFUSED:
                raise
            yield [entry.name, _size(entry), "refused", ""]
            continue
        rows = csv.DictReader((out / entry.name / "results.csv").read_text().splitlines())
        scores = {row["policy"]: f"{row['successes']}/{row['trials']}" for row in rows}
        yield [entry.name, _size(entry), scores["expert"], scores["random"]]


def _size(entry: SceneObject) -> str:
    return " x ".join(f"{1000 * side:.0f}" for side in entry.size) + " mm"
