"""Check that a change alters no result: `python -m benchmarks.digests OUT`, before it and after it.

On one machine, builds and seeded episodes repeat bit for bit. The first run records their SHA-256 digests in
`OUT/digests.json`, and each later run compares with those. The wording of messages is not part of a digest.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import simbridge
from simbridge.demo.tabletop import make_tabletop, write_scan
from simbridge.policies import ScriptedExpert

Digests = Iterator[tuple[str, str]]

TASKS = ("reach", "push", "lift", "pick_place", "stack")
ACTION_SPACES = ("tool_delta", "tool_pose", "joint_position", "joint_velocity")
OBSERVATIONS = ("state", "rgb_fixed", "rgb_wrist", "depth_fixed", "points")
RESULT_SUFFIXES = {".ply", ".obj", ".urdf", ".jpg", ".png", ".parquet", ".xml", ".usda", ".glb"}
MANIFEST_PARTS = ("scene_from_scan", "supports", "objects", "light", "workspace", "cameras", "robot")


def hash_values(*values: Any) -> str:
    text = json.dumps(values, sort_keys=True, default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()


def hash_files(folder: Path) -> Digests:
    for path in sorted(folder.rglob("*")):
        if path.suffix in RESULT_SUFFIXES:
            yield path.relative_to(folder.parent).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest()


def run_command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "simbridge", *map(str, arguments)], check=True, stdout=sys.stderr)


def hash_scene(scene: Path) -> Digests:
    yield from hash_files(scene)
    manifest = json.loads((scene / "scene.json").read_text())
    for part in MANIFEST_PARTS:
        yield f"{scene.name}/{part}", hash_values(manifest[part])


def hash_build(scan: Path, scene: Path, segmenter: str) -> Digests:
    run_command("build", scan, "-o", scene, "--quality", "draft", "--segmenter", segmenter, "--device", "cpu")
    yield from hash_scene(scene)


def hash_episodes(scene: Path, tasks: tuple[str, ...] = TASKS) -> Digests:
    """Hash the actions and outcomes of an exact and a noisy expert, with and without randomization."""
    policies = {"exact": ScriptedExpert(), "noisy": ScriptedExpert(aim_error=0.02, action_noise=0.3)}
    for task in tasks:
        for randomize in (False, True):
            results = simbridge.evaluate(scene, task, policies, 1, horizon=7, randomize=randomize, workers=1)
            episodes = [(each.success, each.progress, each.actions) for each in results.episodes]
            failures = [row["failure"] for row in results.episode_rows()]
            yield f"{scene.name}/{task}/{randomize=}", hash_values(episodes, failures)


def hash_observations(scene: Path) -> Digests:
    for seed, space in enumerate(ACTION_SPACES):
        env = simbridge.make_env(
            scene, "push", observations=OBSERVATIONS, action_space=space, image_size=64, randomize=seed > 1
        )
        with closing(env):
            env.action_space.seed(seed)
            steps = [env.reset(seed=seed)[0], *(env.step(env.action_space.sample())[:4] for _ in range(5))]
        yield f"observations/{space}", hash_values(steps)


def hash_outputs(scene: Path, scratch: Path) -> Digests:
    options = ["--task", "reach", "--episodes", 2, "--image-size", 48, "--lossless", "--workers", 1]
    run_command("collect", scene, "-o", scratch / "dataset", *options)
    yield from hash_files(scratch / "dataset")
    run_command("export", scene, "--to", "mjcf", "-o", scratch / "mjcf")
    yield from hash_files(scratch / "mjcf")


def hash_robot(scene: Path, description: Path, scratch: Path) -> Digests:
    edited = shutil.copytree(scene, scratch / "own_robot")
    corrections = scratch / "robot.toml"
    corrections.write_text(f"[robot]\ndescription = {json.dumps(str(description.resolve()))}\n")
    run_command("edit", edited, corrections)
    yield from hash_scene(edited)
    yield from hash_episodes(edited, ("reach", "lift"))


def hash_part(part: str, options: argparse.Namespace, scratch: Path) -> Digests:
    """Hash one part. All but the builds use the scene that the first run stored, so each can run alone."""
    scan, scene = options.out / "scan", options.out / "tabletop"
    if part == "build":
        if not scan.exists():
            write_scan(make_tabletop(), scan, frames=16, width=320, height=240)
        yield from hash_build(scan, scratch / scene.name, "geometry")
        if not scene.exists():
            shutil.copytree(scratch / scene.name, scene)
    elif part == "episodes":
        yield from hash_episodes(scene)
    elif part == "observations":
        yield from hash_observations(scene)
    elif part == "outputs":
        yield from hash_outputs(scene, scratch)
    elif part == "robot" and options.robot:
        yield from hash_robot(scene, options.robot, scratch)
    elif part == "scan" and options.scan:
        yield from hash_build(options.scan, scratch / "own_scan", "sam2")


def main() -> None:
    parts = ["build", "episodes", "observations", "outputs", "robot", "scan"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.digests", description=__doc__)
    parser.add_argument("out", type=Path, help="where the digests and their scene are kept")
    parser.add_argument("--scan", type=Path, help="a scan of your own to build as well")
    parser.add_argument("--robot", type=Path, help="a robot description to run episodes with as well")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    record = options.out / "digests.json"
    changed = []
    for part in options.only:
        with TemporaryDirectory() as scratch:
            found = dict(hash_part(part, options, Path(scratch)))
        recorded = json.loads(record.read_text()) if record.exists() else {}
        if part in recorded and found:
            differing = sorted({name for name, _ in found.items() ^ recorded[part].items()})
            print(f"{part}: {len(differing)} of {len(found)} digests changed.", *differing)
            changed += differing
        elif found:
            record.write_text(json.dumps(recorded | {part: found}, indent=1) + "\n")
            print(f"{part}: {len(found)} digests recorded.")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
