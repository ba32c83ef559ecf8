"""Run the twin test through simbridge's commands.

Every step is seeded, and its output is kept. Running the test again in the same folder resumes it, and
repeats no finished step or trial.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.learning import run_once
from benchmarks.records import read_record, update_record
from benchmarks.success_rates import read_rows
from benchmarks.timing import Rows
from benchmarks.twin import analysis
from benchmarks.twin.preparation import BUILT_SCENE, list_false_objects, locate_object, prepare_scene
from benchmarks.twin.protocol import (
    ACTION_CHUNK,
    BLIND,
    CAMERA_POLICIES,
    CONTROL_RATE_HZ,
    HORIZON_S,
    REHEARSAL,
    RENDER_SIZE_PX,
    SCRIPTED_POLICIES,
    Protocol,
)
from benchmarks.twin.stand_in import StandIn
from benchmarks.twin.workspace import TARGET, sample_workspace
from reconstruct.core.transforms import invert, make_pose, rotation_about_z
from reconstruct.runtime.hashing import hash_file, hash_value
from reconstruct.runtime.progress import track
from reconstruct.scene.reader import read_manifest
from simbridge.core.poses import compute_heading
from simbridge.policies.loaders import open_policy
from simbridge.tables.writing import write_csv

TASK_OPTIONS = ("--task", "lift", "--target", TARGET, "--horizon", HORIZON_S)
SOURCE_FOLDERS = ("cuda_kernels", "reconstruct", "simbridge", "benchmarks/twin")
SOURCE_SUFFIXES = (".py", ".h", ".hpp", ".cpp", ".cu", ".cuh")


def twin(data: Path, out: Path) -> Rows:
    return run_study(BLIND, out / "twin")


def twin_rehearsal(data: Path, out: Path) -> Rows:
    """Check that every step of the twin test works, in another workspace. Its figures mean nothing."""
    return run_study(REHEARSAL, out / "twin-rehearsal")


def run_study(protocol: Protocol, out: Path) -> Rows:
    yield analysis.COLUMNS
    versions = register_run(protocol, out)
    workspace = sample_workspace(protocol.seed)
    with closing(StandIn(workspace)) as world:
        scene, refusals = prepare_scene(world, protocol.quality, out)
        sources = _train_policies(protocol, scene, out) | SCRIPTED_POLICIES
        simulated = _evaluate_policies(protocol, scene, sources, out)
        target_from_object = locate_object(workspace, scene, TARGET)
        real = run_trials(world, simulated, sources, target_from_object, out / "real.csv")
    yield from analysis.compare_sides(simulated, real)
    built, dropped = (
        read_manifest(out / BUILT_SCENE).objects,
        list_false_objects(workspace, out / BUILT_SCENE),
    )
    yield ["Objects built", str(len(built)), f"{len(workspace.items)} true ones", f"{len(dropped)} dropped"]
    for step, reason in refusals.items():
        yield [f"The step `{step}`", reason, "", "Refused"]
    if versions > 1:
        yield ["Versions of the code", str(versions), "1", "The code changed before the run resumed"]


def register_run(protocol: Protocol, out: Path) -> int:
    """Record the protocol and a digest of the code. Return how many versions have run in `out`."""
    path, root = out / "registration.json", Path(__file__).parents[2]
    design = json.loads(json.dumps([asdict(protocol), CAMERA_POLICIES, SCRIPTED_POLICIES, TASK_OPTIONS]))
    record = read_record(path)
    if record.get("design", design) != design:
        raise ValueError(f"{out} holds a run of another protocol, which cannot be resumed with this one.")
    files = (file for folder in SOURCE_FOLDERS for file in sorted((root / folder).rglob("*")))
    digest = hash_value([hash_file(file) for file in files if file.suffix in SOURCE_SUFFIXES])
    versions = list(dict.fromkeys([*record.get("code", []), digest]))
    update_record(path, design=design, code=versions)
    return len(versions)


def run_trials(
    world: StandIn,
    episodes: Sequence[Mapping[str, Any]],
    sources: Mapping[str, str],
    target_from_object: np.ndarray,
    path: Path,
) -> list[dict[str, Any]]:
    """Repeat each simulated episode in the stand-in, unless the table at `path` already has its outcome."""
    trials = read_rows(path) if path.exists() else []
    policies = {name: open_policy(source) for name, source in sources.items()}
    for episode in track(episodes[len(trials) :], "Trials in the stand-in"):
        joints, position = (np.array(json.loads(episode[key])) for key in ("joints_rad", "target_xyz_m"))
        base_from_object = make_pose(rotation_about_z(float(episode["target_yaw_rad"])), position)
        pose = world.workspace.table_from_base @ base_from_object @ invert(target_from_object)
        on_table = make_pose(rotation_about_z(compute_heading(pose[:3, 0])), (*pose[:2, 3], 0))
        seed = int(episode["seed"])
        world.reset(joints, on_table, seed)
        success = world.run_trial(policies[episode["policy"]], episode["instruction"], HORIZON_S, seed)
        names = {key: episode[key] for key in ("policy", "task", "episode", "seed")}
        trials.append(names | {"success": str(int(success))})
        write_csv(path, trials)
    return trials


def _train_policies(protocol: Protocol, scene: Path, out: Path) -> dict[str, str]:
    """Train the camera policies on one set of randomized demonstrations, and return their folders."""
    collecting: list[object] = ["--episodes", protocol.demonstrations, "--seed", protocol.seed, "--randomize"]
    collecting += ["--image-size", RENDER_SIZE_PX, "--control-rate", CONTROL_RATE_HZ, "--noise", 0.8]
    run_once(out, "data", "collect", scene, *TASK_OPTIONS, *collecting)
    for number, (name, training) in enumerate(CAMERA_POLICIES.items()):
        options: list[object] = ["--data", out / "data", "--evaluations", 0, "--chunk", ACTION_CHUNK]
        options += ["--image-size", training.image_size, "--seed", protocol.seed + number]
        options += ["--steps", round(protocol.training_share * training.steps)]
        for camera in training.cameras:
            options += ["--observation", f"rgb_{camera}"]
        run_once(out, f"policy-{name}", "train", scene, *TASK_OPTIONS, *options)
    return {name: str(out / f"policy-{name}") for name in CAMERA_POLICIES}


def _evaluate_policies(
    protocol: Protocol, scene: Path, sources: Mapping[str, str], out: Path
) -> list[dict[str, Any]]:
    """Return the policies' episodes in simbridge. Policies with equally many share one command."""
    episodes = []
    for count, names in groupby(sorted(sources, key=protocol.count_episodes), key=protocol.count_episodes):
        options: list[object] = [
            "--episodes",
            count,
            "--seed",
            protocol.seed,
            "--videos",
            0,
            "--real-starts",
            0,
        ]
        for name in names:
            options += ["--policy", f"{name}={sources[name]}"]
        # The scripted policies load no weights, so their episodes can be reused after an interruption.
        run_once(out, f"simulated-{count}", "eval", scene, *TASK_OPTIONS, *options, "--assume-unchanged")
        episodes += read_rows(out / f"simulated-{count}" / "episodes.csv")
    return episodes
