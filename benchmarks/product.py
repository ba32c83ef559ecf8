"""Run simbridge's commands as a user would, and tabulate their results."""

import csv
import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from benchmarks.data_folder import list_real_scans
from benchmarks.records import read_record, update_record
from benchmarks.timing import Rows
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.reader import read_manifest

EPISODES = 50
REFUSAL_EXIT_STATUS = 2


@dataclass(frozen=True)
class CommandRun:
    stdout: str
    seconds: float
    gigabytes: float  # Peak resident memory.


class RefusalError(subprocess.CalledProcessError):
    """A command refused its input. As a string, it is the reason that the command gave."""

    def __str__(self) -> str:
        return " ".join(self.stderr.rpartition("error: ")[2].split())


def run_simbridge(*arguments: object) -> CommandRun:
    """Run a command and measure it. Its progress is passed on, and a refusal raises `RefusalError`."""
    command = [sys.executable, "-m", "simbridge", *map(str, arguments)]
    started, messages = time.perf_counter(), []
    with (
        TemporaryFile("w+") as stdout,
        subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True) as process,
    ):
        assert process.stderr is not None
        for line in process.stderr:
            sys.stderr.write(line)
            messages.append(line)
        _, status, usage = os.wait4(process.pid, 0)
        stdout.seek(0)
        run = CommandRun(stdout.read(), time.perf_counter() - started, get_peak_gigabytes(usage))
    if code := os.waitstatus_to_exitcode(status):
        error = RefusalError if code == REFUSAL_EXIT_STATUS else subprocess.CalledProcessError
        raise error(code, command, run.stdout, "".join(messages))
    return run


def get_peak_gigabytes(usage: resource.struct_rusage) -> float:
    """Return the peak resident memory, which macOS counts in bytes and Linux in kibibytes."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def build_real_scene(scan: Path, out: Path, force: bool = False) -> Path:
    """Build a scan with default options and return the scene. An existing scene is reused unless forced."""
    scene = out / scan.name
    if force or not scene.exists():
        run = run_simbridge("build", scan, "-o", scene, "--force")
        update_record(_get_cost_path(scan, out), seconds=run.seconds, gigabytes=run.gigabytes)
    return scene


def build_held_out_scene(scan: Path, out: Path) -> Path:
    """Build a scan with `--hold-out` into OUT/held-out, unless that scene exists, and return the scene."""
    scene = out / "held-out" / scan.name
    if not scene.exists() or not read_manifest(scene).built_from.hold_out:
        run_simbridge("build", scan, "-o", scene, "--hold-out")
    return scene


def read_build_cost(scan: Path, out: Path) -> dict[str, Any]:
    """Return the `seconds` and `gigabytes` of a scan's build, or an empty dict if none were recorded."""
    return read_record(_get_cost_path(scan, out))


def builds(data: Path, out: Path) -> Rows:
    yield ["Scan", "Time", "Peak memory", "Splats", "Objects", "The largest"]
    for scan in list_real_scans(data):
        scene = read_manifest(build_real_scene(scan, out, force=True))
        cost = read_build_cost(scan, out)
        costs = [f"{cost['seconds']:.0f} s", f"{cost['gigabytes']:.1f} GB", f"{scene.quality.splat_count:,}"]
        largest = format_size(scene.objects[0]) if scene.objects else ""
        yield [scan.name, *costs, str(len(scene.objects)), largest]


def held_out(data: Path, out: Path) -> Rows:
    """Build each scan with `--hold-out` into OUT/held-out, and tabulate it. An existing scene is reused."""
    yield ["Scan", "Held-out frames", "PSNR", "Aligned PSNR", "Perceptual distance", "Median depth error"]
    for scan in list_real_scans(data):
        quality = read_manifest(build_held_out_scene(scan, out)).quality
        if quality.psnr_db is not None and quality.median_depth_error_m is not None:
            distance = quality.perceptual_distance
            figures = [
                f"{quality.psnr_db:.2f} dB",
                f"{quality.aligned_psnr_db:.2f} dB",
                "not measured" if distance is None else f"{distance:.3f}",
                f"{1000 * quality.median_depth_error_m:.1f} mm",
            ]
            yield [scan.name, str(quality.held_out_frames), *figures]


def push(data: Path, out: Path) -> Rows:
    """Push each object in the scene of the first scan."""
    yield from _tabulate_successes(build_real_scene(list_real_scans(data)[0], out), "push", out / "push")


def demo(data: Path, out: Path) -> Rows:
    yield ["Command", "Time", "Peak memory"]
    run = run_simbridge("demo", "-o", out / "demo")
    yield ["demo", f"{run.seconds:.0f} s", f"{run.gigabytes:.1f} GB"]


def lift(data: Path, out: Path) -> Rows:
    """Lift each object in the demo's scene, reusing the scene of the `demo` part if it exists."""
    if not (out / "demo").exists():
        run_simbridge("demo", "-o", out / "demo")
    yield from _tabulate_successes(out / "demo" / "scene", "lift", out / "lift")


def correlation(data: Path, out: Path) -> Rows:
    yield ["Table", "Over", "Pearson r", "MMRV"]
    for table in sorted((data / "results").glob("*.csv")):
        study = json.loads(run_simbridge("correlate", table, "--json").stdout)
        groups = study["tasks"] | {"mean over tasks": study["mean_over_tasks"], "pooled": study["pooled"]}
        for name, group in groups.items():
            figures = ("none" if group[key] is None else f"{group[key]:.3f}" for key in ("pearson", "mmrv"))
            yield [table.stem, name, *figures]


def count_successes(scene: Path, task: str, target: str, policies: list[str], out: Path) -> list[str]:
    """Evaluate each policy for `EPISODES` episodes, and return its successes as text such as "48/50"."""
    options = ["--task", task, "--target", target, "--episodes", EPISODES, "--workers", 2]
    run_simbridge("eval", scene, *options, *(f"--policy={policy}" for policy in policies), "-o", out)
    rows = csv.DictReader((out / "results.csv").read_text().splitlines())
    scores = {row["policy"]: f"{row['successes']}/{row['trials']}" for row in rows}
    return [scores[policy] for policy in policies]


def format_size(entry: SceneObject) -> str:
    return " x ".join(f"{1000 * side:.0f}" for side in entry.size) + " mm"


def _tabulate_successes(scene: Path, task: str, out: Path) -> Rows:
    policies = ["expert", "random"]
    yield ["Target", "Size", *policies]
    for entry in read_manifest(scene).objects:
        try:
            scores = count_successes(scene, task, entry.name, policies, out / entry.name)
        except RefusalError as refusal:
            scores = [f"Refused: {refusal}", ""]
        yield [entry.name, format_size(entry), *scores]


def _get_cost_path(scan: Path, out: Path) -> Path:
    return out / "build-costs" / f"{scan.name}.json"
