"""Measure system identification on real logs of an SO-101 and a tossed cube."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.learning import build_table_scene, write_so101_description
from benchmarks.product import run_simbridge
from benchmarks.timing import Rows
from reconstruct.scene.reader import read_manifest

HELD_OUT_LOGS, FIRST_HELD_OUT_TOSS = ("pick_place", "random_waypoints"), 100
CUBE_M, CUBE_KG, CUBE_KG_M2 = 0.1048, 0.37, 0.00081


def real_logs(data: Path, out: Path) -> Rows:
    yield ["Logs", "Held-out error", "Before", "After", "Time"]
    scene = _make_arm_and_cube_scene(data, out)
    logs = sorted((data / "logs" / "so101").glob("*.csv.gz"))
    arguments: list[object] = []
    for log in logs:
        arguments += ["--hold-out", log] if log.name.partition(".")[0] in HELD_OUT_LOGS else [log]
    run = run_simbridge("calibrate", "actuators", scene, *arguments, "--json")
    (out / "actuators.json").write_text(run.stdout)
    errors = json.loads(run.stdout)["held_out_error_rad"].values()
    yield ["SO-101", "Joints, RMS", *(f"{error:.4f} rad" for error in errors), f"{run.seconds:.0f} s"]
    header, *lines = (
        gzip.decompress((data / "logs/cube_tosses/tosses.csv.gz").read_bytes()).decode().splitlines()
    )
    for name, held in (("fitted", False), ("held", True)):
        own = [line for line in lines if (int(line.partition(",")[0]) >= FIRST_HELD_OUT_TOSS) == held]
        (out / f"tosses-{name}.csv").write_text("\n".join([header, *own]))
    files = out / "tosses-fitted.csv", "--hold-out", out / "tosses-held.csv"
    run = run_simbridge("calibrate", "contact", scene, *files, "--json")
    misses = json.loads(run.stdout)["held_out_miss_m"].values()
    yield [
        "Cube",
        "Last position, median",
        *(f"{1000 * miss:.1f} mm" for miss in misses),
        f"{run.seconds:.0f} s",
    ]


def _make_arm_and_cube_scene(data: Path, out: Path) -> Path:
    """Clear a generated table, and add the SO-101 and the tossed cube with its published inertia."""
    scene, folder = out / "logged-table", out / "generated"
    shutil.rmtree(scene, ignore_errors=True)
    shutil.copytree(build_table_scene(out, 0), scene)
    trimesh.creation.box([CUBE_M] * 3).export(folder / "tossed.obj")
    edits = "".join(f"[objects.{entry.name}]\ndrop = true\n" for entry in read_manifest(scene).objects)
    edits += f'[[add]]\nname = "cube"\nmesh = "tossed.obj"\nposition = [0, 0]\nmass = {CUBE_KG}\n'
    (folder / "tossed.toml").write_text(edits + write_so101_description(data, folder))
    run_simbridge("edit", scene, folder / "tossed.toml")
    stored = json.loads((scene / "scene.json").read_text())
    stored["objects"][0]["inertia"] = {"value": (CUBE_KG_M2 * np.eye(3)).tolist(), "source": "measured"}
    (scene / "scene.json").write_text(json.dumps(stored))
    return scene
