"""The experts, and policies that are trained with the commands as a user would. All is simulated.

What a run leaves is kept with its time, so a later run of a part goes on where an interrupted one stopped.
"""

import csv
import json
import shutil
from pathlib import Path

import trimesh

from benchmarks.product import simbridge
from benchmarks.timing import Rows
from simbridge.demo.tabletop import make_tabletop, write_scan
from simbridge.tasks.catalog import TASKS

SCENES, FRAMES, SIZE = range(5), 30, (640, 480)
EXPERT_EPISODES, TEST_EPISODES, TRANSFER_EPISODES = 20, 100, 200
DEMONSTRATIONS, REAL_DEMONSTRATIONS = 400, 20
SHIFT = Path(__file__).with_name("shift.toml")

BOX = ("--task", "lift", "--target", "object_3")  # In the first scene.
COLOUR = ("--observation", "rgb_fixed", "--observation", "rgb_wrist")
DEPTH = ("--observation", "depth_fixed", "--observation", "depth_wrist")
POINTS = ("--observation", "points")
REINFORCED = {("reach", "ppo"): 30_000, ("reach", "sac"): 8000, ("push", "sac"): 36_000}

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
        scene = table_scene(out, seed)
        scores = (
            _score(out, f"expert-{seed}-{task}", scene, "expert", EXPERT_EPISODES, "--task", task)
            for task in TASKS
        )
        yield [str(seed), *scores]


def small_arm(data: Path, out: Path) -> Rows:
    """The first scene's table, cleared, with a cube on it."""
    yield ["Robot", "Lifts a 25 mm cube"]
    scene, folder = out / "so101-table", out / "generated"
    if not scene.exists():
        names = [
            entry["name"] for entry in json.loads((table_scene(out, 0) / "scene.json").read_text())["objects"]
        ]
        trimesh.creation.box([CUBE_M] * 3).export(folder / "cube.obj")
        dropped = "".join(f"[objects.{name}]\ndrop = true\n" for name in names)
        added = '[[add]]\nname = "cube"\nmesh = "cube.obj"\nposition = [0, 0]\n'
        added += so101_description(data, folder)
        (folder / "cube.toml").write_text(dropped + added)
        simbridge("edit", shutil.copytree(table_scene(out, 0), scene), folder / "cube.toml")
    yield ["SO-101", _score(out, "expert-so101", scene, "expert", TEST_EPISODES // 2, "--task", "lift")]


def cloning(data: Path, out: Path) -> Rows:
    yield ["Collecting", "Episodes an hour", "Training", "Successes"]
    collecting = _collected(out, "plain-data", DEMONSTRATIONS, *COLOUR)
    training = _cloned(out, "plain", "plain-data", *COLOUR)
    score = _score(out, "plain-as-stored", table_scene(out, 0), out / "plain", TEST_EPISODES, *BOX)
    yield [_minutes(collecting), f"{3600 * DEMONSTRATIONS / collecting:,.0f}", _minutes(training), score]


def reinforcement(data: Path, out: Path) -> Rows:
    yield ["Task", "Method", "Steps", "Training", "Successes"]
    for (task, method), steps in REINFORCED.items():
        name, scene = f"{task}-{method}", table_scene(out, 0)
        seconds = once(out, name, "train", scene, "--task", task, "--method", method, "--steps", steps)
        score = _score(out, f"{name}-test", scene, out / name, TEST_EPISODES, "--task", task)
        yield [task, method, f"{steps:,}", _minutes(seconds), score]


def transfer(data: Path, out: Path) -> Rows:
    yield ["Policy", "Training", "Successes in the shifted world"]
    _collected(out, "plain-data", DEMONSTRATIONS, *COLOUR)
    _collected(out, "randomised-data", DEMONSTRATIONS, *COLOUR, *DEPTH, *POINTS, "--randomize")
    # As a person would give them: few, and without nudges.
    _collected(
        out, "shifted-data", REAL_DEMONSTRATIONS, *COLOUR, "--ranges", SHIFT, "--seed", 1, "--noise", 0
    )
    policies: dict[str, tuple[object, ...]] = {
        "plain": ("plain-data", *COLOUR),
        "randomised": ("randomised-data", *COLOUR, "--randomize"),
        "depth": ("randomised-data", *DEPTH, "--randomize"),
        "points": ("randomised-data", *POINTS, "--randomize"),
        "co-trained": ("plain-data", *COLOUR, "--real", out / "shifted-data"),
    }
    for name, (dataset, *options) in policies.items():
        seconds = _cloned(out, name, str(dataset), *options)
        score = _score(
            out,
            f"{name}-shifted",
            table_scene(out, 0),
            out / name,
            TRANSFER_EPISODES,
            *BOX,
            "--ranges",
            SHIFT,
        )
        yield [name, _minutes(seconds), score]


def plain_policy(out: Path) -> Path:
    """The camera policy for the first scene's box, trained without randomisation."""
    _collected(out, "plain-data", DEMONSTRATIONS, *COLOUR)
    _cloned(out, "plain", "plain-data", *COLOUR)
    return out / "plain"


def so101_description(data: Path, folder: Path) -> str:
    """Writes it into `folder`, and gives the lines of an edit there that put the arm in a scene."""
    urdf = (data / "robots" / "so101" / "so101_new_calib.urdf").resolve()
    (folder / "so101.toml").write_text(SO101.format(urdf=json.dumps(str(urdf))))
    return '[robot]\ndescription = "so101.toml"\n'


def table_scene(out: Path, seed: int) -> Path:
    """A generated box, can, cup and bowl, built at draft quality."""
    scan, scene = out / "generated" / f"table-{seed}", out / f"table-{seed}"
    if not scene.exists():
        write_scan(make_tabletop(seed), scan, FRAMES, *SIZE)
        simbridge("build", scan, "-o", scene, "--quality", "draft")
    return scene


def _collected(out: Path, name: str, episodes: int, *options: object) -> float:
    usual = "--episodes", episodes, "--image-size", 64, "--noise", 0.8
    return once(out, name, "collect", table_scene(out, 0), *BOX, *usual, *options)


def _cloned(out: Path, name: str, dataset: str, *options: object) -> float:
    return once(
        out, name, "train", table_scene(out, 0), *BOX, "--data", out / dataset, "--evaluations", 1, *options
    )


def _score(out: Path, name: str, scene: Path, policy: object, episodes: int, *options: object) -> str:
    once(out, name, "eval", scene, "--policy", policy, "--episodes", episodes, "--videos", 0, *options)
    (row,) = csv.DictReader((out / name / "results.csv").read_text().splitlines())
    return f"{row['successes']}/{row['trials']}"


def once(out: Path, name: str, *arguments: object) -> float:
    """How long the command that makes `name` took, from its start to its exit."""
    timing = out / f"{name}.seconds"
    if not timing.exists():
        shutil.rmtree(out / name, ignore_errors=True)  # A run that was resumed would be timed too short.
        timing.write_text(str(simbridge(*arguments, "-o", out / name).seconds))
    return float(timing.read_text())


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:.1f} min"
