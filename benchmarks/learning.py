"""Measure the experts, and policies trained through the command line, in simulation.

Each command's output is kept with its duration, so an interrupted part resumes where it stopped.
"""

import csv
import json
import shutil
from pathlib import Path

import trimesh

from benchmarks.product import run_simbridge
from benchmarks.timing import Rows
from simbridge.demo.tabletop import make_tabletop, write_scan
from simbridge.tasks.catalog import TASKS

SCENES, FRAMES, SIZE = range(5), 30, (640, 480)
EXPERT_EPISODES, TEST_EPISODES, DEMONSTRATIONS = 20, 100, 400

LIFT_BOX_OPTIONS = ("--task", "lift", "--target", "object_3")  # In the first scene.
RGB_OPTIONS = ("--observation", "rgb_fixed", "--observation", "rgb_wrist")
RL_STEPS = {("reach", "ppo"): 30_000, ("reach", "sac"): 8000, ("push", "sac"): 36_000}

CUBE_M = 0.025
SO101 = """urdf = {urdf}
tool_link = "gripper_frame_link"
[gripper]
joint = "gripper"
closed = -0.17
open = 0.8
"""


def experts(data: Path, out: Path) -> Rows:
    yield ["Scene", *TASKS]
    for seed in SCENES:
        scene = build_table_scene(out, seed)
        scores = (
            _count_successes(out, f"expert-{seed}-{task}", scene, "expert", EXPERT_EPISODES, "--task", task)
            for task in TASKS
        )
        yield [str(seed), *scores]


def small_arm(data: Path, out: Path) -> Rows:
    """Lift a cube with the SO-101, on the first scene's cleared table."""
    yield ["Robot", "Lifts a 25 mm cube"]
    scene, folder = out / "so101-table", out / "generated"
    if not scene.exists():
        names = [
            entry["name"]
            for entry in json.loads((build_table_scene(out, 0) / "scene.json").read_text())["objects"]
        ]
        trimesh.creation.box([CUBE_M] * 3).export(folder / "cube.obj")
        dropped = "".join(f"[objects.{name}]\ndrop = true\n" for name in names)
        added = '[[add]]\nname = "cube"\nmesh = "cube.obj"\nposition = [0, 0]\n'
        added += write_so101_description(data, folder)
        (folder / "cube.toml").write_text(dropped + added)
        run_simbridge("edit", shutil.copytree(build_table_scene(out, 0), scene), folder / "cube.toml")
    yield [
        "SO-101",
        _count_successes(out, "expert-so101", scene, "expert", TEST_EPISODES // 2, "--task", "lift"),
    ]


def cloning(data: Path, out: Path) -> Rows:
    yield ["Collecting", "Episodes an hour", "Training", "Successes"]
    collecting = _collect_demonstrations(out, "plain-data", DEMONSTRATIONS, *RGB_OPTIONS)
    training = _clone_behavior(out, "plain", "plain-data", *RGB_OPTIONS)
    score = _count_successes(
        out, "plain-as-stored", build_table_scene(out, 0), out / "plain", TEST_EPISODES, *LIFT_BOX_OPTIONS
    )
    yield [
        _format_minutes(collecting),
        f"{3600 * DEMONSTRATIONS / collecting:,.0f}",
        _format_minutes(training),
        score,
    ]


def reinforcement(data: Path, out: Path) -> Rows:
    yield ["Task", "Method", "Steps", "Training", "Successes"]
    for (task, method), steps in RL_STEPS.items():
        name, scene = f"{task}-{method}", build_table_scene(out, 0)
        seconds = run_once(out, name, "train", scene, "--task", task, "--method", method, "--steps", steps)
        score = _count_successes(out, f"{name}-test", scene, out / name, TEST_EPISODES, "--task", task)
        yield [task, method, f"{steps:,}", _format_minutes(seconds), score]


def train_plain_policy(out: Path) -> Path:
    """Train the camera policy that lifts the first scene's box, without domain randomization."""
    _collect_demonstrations(out, "plain-data", DEMONSTRATIONS, *RGB_OPTIONS)
    _clone_behavior(out, "plain", "plain-data", *RGB_OPTIONS)
    return out / "plain"


def write_so101_description(data: Path, folder: Path) -> str:
    """Write the SO-101's description into `folder`, and return the corrections that add it to a scene."""
    urdf = (data / "robots" / "so101" / "so101_new_calib.urdf").resolve()
    (folder / "so101.toml").write_text(SO101.format(urdf=json.dumps(str(urdf))))
    return '[robot]\ndescription = "so101.toml"\n'


def build_table_scene(out: Path, seed: int) -> Path:
    """Build a generated scan of a box, can, cup and bowl at draft quality, unless the scene exists."""
    scan, scene = out / "generated" / f"table-{seed}", out / f"table-{seed}"
    if not scene.exists():
        write_scan(make_tabletop(seed), scan, FRAMES, *SIZE)
        run_simbridge("build", scan, "-o", scene, "--quality", "draft")
    return scene


def _collect_demonstrations(out: Path, name: str, episodes: int, *options: object) -> float:
    defaults = "--episodes", episodes, "--image-size", 64, "--noise", 0.8
    return run_once(out, name, "collect", build_table_scene(out, 0), *LIFT_BOX_OPTIONS, *defaults, *options)


def _clone_behavior(out: Path, name: str, dataset: str, *options: object) -> float:
    return run_once(
        out,
        name,
        "train",
        build_table_scene(out, 0),
        *LIFT_BOX_OPTIONS,
        "--data",
        out / dataset,
        "--evaluations",
        1,
        *options,
    )


def _count_successes(
    out: Path, name: str, scene: Path, policy: object, episodes: int, *options: object
) -> str:
    run_once(out, name, "eval", scene, "--policy", policy, "--episodes", episodes, "--videos", 0, *options)
    (row,) = csv.DictReader((out / name / "results.csv").read_text().splitlines())
    return f"{row['successes']}/{row['trials']}"


def run_once(out: Path, name: str, *arguments: object) -> float:
    """Run the command that writes `out/name`, unless it has already finished. Return its duration."""
    timing = out / f"{name}.seconds"
    if not timing.exists():
        shutil.rmtree(out / name, ignore_errors=True)  # A run that was resumed would be timed too short.
        timing.write_text(str(run_simbridge(*arguments, "-o", out / name).seconds))
    return float(timing.read_text())


def _format_minutes(seconds: float) -> str:
    return f"{seconds / 60:.1f} min"
