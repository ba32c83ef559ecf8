"""Run the twin test through simbridge's commands. Their outputs are kept, so a second run resumes."""

import csv
import json
import os
import shutil
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("MUJOCO_GL", "egl")  # It is read on import. Without a display, Mesa draws on the CPU.
os.environ.setdefault("EGL_PLATFORM", "surfaceless")

from benchmarks.learning import run_once
from benchmarks.product import run_simbridge
from benchmarks.timing import Rows
from benchmarks.twin import controllers, recordings
from benchmarks.twin import model as truth
from benchmarks.twin.stand_in import HORIZONS_S, StandIn
from reconstruct.core.transforms import invert, make_pose, rotation_about_z
from reconstruct.runtime.progress import track
from reconstruct.scene.reader import read_manifest
from simbridge.policies.loaders import open_policy
from simbridge.tables.writing import write_csv

TASKS, EPISODES, SEED = ("reach", "lift"), 200, 2026
IMAGE_SIZE, DEMONSTRATIONS = 64, 100

SCRIPTED = {name: f"{controllers.__name__}:{name}" for name in ("steady", "careless", "wild", "timid")}
# The cameras that each learned policy sees through, and its steps of training.
LEARNED = {
    "both": (("fixed", "wrist"), 1500),
    "hasty": (("fixed", "wrist"), 300),
    "fixed": (("fixed",), 1500),
    "wrist": (("wrist",), 1000),
}
VARIANTS = {"whole": (True, True), "without colours": (False, True), "without identification": (True, False)}
OTHER_SEEDS = (11, 12, 13)


def twin(data: Path, out: Path) -> Rows:
    yield ["Scene", "Task", "r", "MMRV", "Bias", "r among the camera policies", "Policies at 20% to 80%"]
    (out := out / "twin").mkdir(parents=True, exist_ok=True)
    with closing(StandIn()) as world:
        scenes, target = _build_variants(world, out)
        for (variant, scene), task in product(scenes.items(), TASKS):
            policies = {
                name: str(_train_policy(out, scenes["whole"], task, target, name)) for name in LEARNED
            }
            # The scripted policies ignore color, so they keep their results from the fully calibrated scene.
            policies |= SCRIPTED if variant != "without colours" else {}
            name, real = f"{scene.name}-{task}", out / f"real-{task}.csv"
            words = [word for pair in policies.items() for word in ("--policy", "=".join(pair))]
            words += ["--horizon", str(HORIZONS_S[task])]
            words += [
                "--episodes",
                str(EPISODES),
                "--real-starts",
                str(EPISODES if variant == "whole" else 0),
            ]
            run_once(
                out,
                name,
                "eval",
                scene,
                "--task",
                task,
                "--target",
                target,
                *words,
                "--seed",
                SEED,
                "--videos",
                0,
            )
            _run_sheet(world, scene, target, out / name, policies, real)
            rates = _read_rows(out / f"whole-{task}" / "results.csv") + _read_rows(out / name / "results.csv")
            write_csv(out / "sim.csv", list({row["policy"]: row for row in rates}.values()))
            yield [variant, task, *_correlate_results(out / "sim.csv", real)]


def retrained(data: Path, out: Path) -> Rows:
    """Retrain the fixed-camera policy, which has the widest sim-to-real gap, with other seeds."""
    yield ["Seed", f"Reaches in {EPISODES // 2}, simulated", "In the stand-in"]
    (out := out / "twin").mkdir(parents=True, exist_ok=True)
    with closing(StandIn()) as world:
        scenes, target = _build_variants(world, out)
        scene = scenes["whole"]
        for seed in OTHER_SEEDS:
            policy = _train_policy(out, scene, "reach", target, "fixed", seed)
            name, real = f"whole-{policy.name}", out / f"real-{policy.name}.csv"
            where = scene, "--task", "reach", "--target", target, "--policy", f"fixed={policy}"
            starts = "--episodes", EPISODES // 2, "--real-starts", EPISODES // 2, "--seed", seed
            run_once(out, name, "eval", *where, *starts, "--horizon", HORIZONS_S["reach"], "--videos", 0)
            _run_sheet(world, scene, target, out / name, {"fixed": str(policy)}, real)
            (simulated,) = _read_rows(out / name / "results.csv")
            yield [
                str(seed),
                simulated["successes"],
                str(sum(int(row["success"]) for row in _read_rows(real))),
            ]


def _read_rows(path: Path) -> list[dict[str, Any]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def _build_variants(world: StandIn, out: Path) -> tuple[dict[str, Path], str]:
    """Build and calibrate each variant's scene. Return the scenes and the target's name in them."""
    placed, views = out / "placed", out / "views"
    if not views.exists():
        recordings.write_scan(world, out / "scan")
        recordings.write_views(world, views)
    run_once(out, "built", "build", out / "scan", "--quality", "draft")
    if not placed.exists():
        scene = _copy(out / "built", out / "draft")
        robot = "--robot", "panda", "--joints", views / "robot.csv", "--scene", scene
        run_simbridge("calibrate", "robot", views / "robot", *robot)
        for camera, more in (("fixed", ()), ("wrist", ("--joints", views / "wrist.csv"))):
            frame = views / f"{camera}.png", "--intrinsics", views / f"{camera}.txt"
            run_simbridge("calibrate", "camera", scene, *frame, "--size", 224, *more)
        scene.rename(placed)
    offsets = {
        name: _target_from_object(placed, name) for name in (e.name for e in read_manifest(placed).objects)
    }
    target = min(offsets, key=lambda name: float(np.linalg.norm(offsets[name][:3, 3])))
    if not (out / "slides.csv").exists():
        (out / "motion.csv").unlink(missing_ok=True)
        run_simbridge("calibrate", "explore", placed, "-o", out / "motion.csv")
        recordings.write_joint_log(world, out / "motion.csv", out / "joints.csv")
        recordings.write_slides(world, offsets[target], out / "slides.csv")
    scenes = {variant: out / variant.replace(" ", "-") for variant in VARIANTS}
    for variant, (colors, identification) in VARIANTS.items():
        if not scenes[variant].exists():
            scene = _copy(placed, out / "draft")
            for camera in ("fixed", "wrist") if colors else ():
                frame = views / f"{camera}.png", "--intrinsics", views / f"{camera}.txt"
                run_simbridge("calibrate", "color", scene, *frame, "--camera", camera)
            if identification:
                run_simbridge("calibrate", "actuators", scene, out / "joints.csv")
                run_simbridge(
                    "calibrate", "contact", scene, out / "slides.csv", "--object", target, "--origin", "base"
                )
            scene.rename(scenes[variant])
    return scenes, target


def _copy(scene: Path, to: Path) -> Path:
    shutil.rmtree(to, ignore_errors=True)
    return Path(shutil.copytree(scene, to))


def _target_from_object(scene: Path, name: str) -> np.ndarray:
    manifest = read_manifest(scene)
    scene_from_target = manifest.scene_from_scan @ recordings.SCAN_FROM_TABLE @ truth.OBJECTS[truth.TARGET][1]
    return invert(scene_from_target) @ next(e for e in manifest.objects if e.name == name).scene_from_object


def _train_policy(out: Path, scene: Path, task: str, target: str, name: str, seed: int = 0) -> Path:
    where, (cameras, steps) = (scene, "--task", task, "--target", target), LEARNED[name]
    collecting = "--episodes", DEMONSTRATIONS, "--image-size", IMAGE_SIZE, "--noise", 0.8, "--randomize"
    run_once(out, f"{task}-data", "collect", *where, *collecting, "--horizon", HORIZONS_S[task])
    seen = [word for camera in cameras for word in ("--observation", f"rgb_{camera}")]
    folder = f"{task}-{name}-{seed}" if seed else f"{task}-{name}"
    training = "--steps", steps, "--evaluations", 0, "--seed", seed
    run_once(out, folder, "train", *where, "--data", out / f"{task}-data", *seen, *training)
    return out / folder


def _run_sheet(
    world: StandIn, scene: Path, target: str, evaluation: Path, sources: dict[str, str], path: Path
) -> None:
    """Fill in the trial sheet by running each row's policy from its initial state in the stand-in."""
    if path.exists():
        return
    rows = _read_rows(evaluation / "real-trials" / "sheet.csv")
    policies = {name: open_policy(source) for name, source in sources.items()}
    object_from_target = invert(_target_from_object(scene, target))
    for row in track(rows, "Trials in the stand-in"):
        joints, place, goal = (
            np.array(json.loads(row[key])) for key in ("joints_rad", "target_xyz_m", "goal_xyz_m")
        )
        pose = (
            truth.TABLE_FROM_BASE
            @ make_pose(rotation_about_z(float(row["target_yaw_rad"])), place)
            @ object_from_target
        )
        on_table = make_pose(rotation_about_z(np.arctan2(pose[1, 0], pose[0, 0])), (*pose[:2, 3], 0))
        world.reset(joints, on_table, int(row["seed"]))
        row["success"] = int(
            world.trial(policies[row["policy"]], row["task"], row["instruction"], goal, int(row["seed"]))
        )
    write_csv(path, rows)


def _correlate_results(sim: Path, real: Path) -> list[str]:
    study = json.loads(run_simbridge("correlate", "--sim", sim, "--real", real, "--json").stdout)
    learned = np.array([(pair["sim"], pair["real"]) for pair in study["pairs"] if pair["policy"] in LEARNED])
    among = np.corrcoef(learned.T)[0, 1] if np.ptp(learned, axis=0).all() else None
    figures = (*(study["pooled"][name] for name in ("pearson", "mmrv", "bias")), among)
    middling = sum(0.2 <= pair["real"] <= 0.8 for pair in study["pairs"])
    return [*("none" if figure is None else f"{figure:.3f}" for figure in figures), str(middling)]
