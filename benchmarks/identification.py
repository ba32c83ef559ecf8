"""Identification from real logs."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.learning import so101_description, table_scene
from benchmarks.product import simbridge
from benchmarks.timing import Rows
from reconstruct.scene.reader import read_manifest

HELD_LOGS, FIRST_HELD_TOSS = ("pick_place", "random_waypoints"), 100
CUBE_M, CUBE_KG, CUBE_KG_M2 = 0.1048, 0.37, 0.00081


def real_logs(data: Path, out: Path) -> Rows:
    yield ["Logs", "Held-out error", "Before", "After", "Time"]
    scene = _with_arm_and_cube(data, out)
    logs = sorted((data / "logs" / "so101").glob("*.csv.gz"))
    words = [w for log in logs for w in ["--hold-out"] * (log.name.partition(".")[0] in HELD_LOGS) + [log]]
    run = simbridge("calibrate", "actuators", scene, *words, "--json")
    (out / "actuators.json").write_text(run.stdout)
    errors = json.loads(run.stdout)["held_out_error_rad"].values()
    yield ["SO-101", "Joints, RMS", *(f"{error:.4f} rad" for error in errors), f"{run.seconds:.0f} s"]
    header, *lines = (
        gzip.decompress((data / "logs/cube_tosses/tosses.csv.gz").read_bytes()).decode().splitlines()
    )
    for name, held in (("fitted", False), ("held", True)):
        own = [line for line in lines if (int(line.partition(",")[0]) >= FIRST_HELD_TOSS) == held]
        (out / f"tosses-{name}.csv").write_text("\n".join([header, *own]))
    files = out / "tosses-fitted.csv", "--hold-out", out / "tosses-held.csv"
    run = simbridge("calibrate", "contact", scene, *files, "--json")
    misses = json.loads(run.stdout)["held_out_miss_m"].values()
    yield [
        "Cube",
        "Last position, median",
        *(f"{1000 * miss:.1f} mm" for miss in misses),
        f"{run.seconds:.0f} s",
    ]


def _with_arm_and_cube(data: Path, out: Path) -> Path:
    """A generated table, cleared, with the SO-101 and the cube of the tosses, whose inertia was published."""
    scene, folder = out / "logged-table", out / "generated"
    shutil.rmtree(scene, ignore_errors=True)
    shutil.copytree(table_scene(out, 0), scene)
    trimesh.creation.box([CUBE_M] * 3).export(folder / "tossed.obj")
    edits = "".join(f"[objects.{entry.name}]\ndrop = true\n" for entry in read_manifest(scene).objects)
    edits += f'[[add]]\nname = "cube"\nmesh = "tossed.obj"\nposition = [0, 0]\nmass = {CUBE_KG}\n'
    (folder / "tossed.toml").write_text(edits + so101_description(data, folder))
    simbridge("edit", scene, folder / "tossed.toml")
    stored = json.loads((scene / "scene.json").read_text())
    stored["objects"][0]["inertia"] = {"value": (CUBE_KG_M2 * np.eye(3)).tolist(), "source": "measured"}
    (scene / "scene.json").write_text(json.dumps(stored))
    return scene
