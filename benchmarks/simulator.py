"""The simulator on the CPU against PyBullet's TinyRenderer: a view, a step, and a whole evaluation."""

import csv
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.camera_policy import Wanderer
from benchmarks.data_folder import real_scans
from benchmarks.product import built, simbridge
from benchmarks.scene_mesh import write_meshes
from benchmarks.timing import RACE_COLUMNS, Rows, Times, agreement, in_turns, race_cells
from benchmarks.tiny_renderer import TinyCameras, TinyScene, metres
from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_centered_intrinsics
from simbridge.core.poses import apply_pose_delta
from simbridge.envs.env import SceneEnv, make_env
from simbridge.envs.simulation import Simulation
from simbridge.policies.runner import PolicyRunner
from simbridge.rollout.episode import Episode, Trial, derive_episode_seed
from simbridge.rollout.rollout import run_rollout
from simbridge.scene import Scene, load_scene

WIDTH, HEIGHT = 640, 480
VIEWS = 40
CHECKED_VIEWS = 5
WANDERING = np.repeat([0.02, 0.03], 3)  # How far poses stray from the scan's, in metres and radians.

STEPS = 100

EVALUATED_TASK, HORIZON_S = "reach", 4
ROUNDS, EPISODES, PEER_EPISODES = 3, 20, 2

# A mesh with one colour to a triangle cannot match splats closely. Errors are in metres and in 8-bit levels.
LEAST_OVERLAP, MOST_DEPTH_ERROR, MOST_COLOR_ERROR = 0.7, 0.025, 30

Picture = tuple[np.ndarray, np.ndarray]  # Colour, and depth in metres.


def view(data: Path, out: Path) -> Rows:
    yield ["Scene", "Splats", *RACE_COLUMNS]
    for scan in real_scans(data):
        with _meshed(built(scan, out)) as (scene, meshes):
            yield [scan.name, f"{len(scene.splats.gaussians):,}", *_race_views(scene, meshes)]


def step(data: Path, out: Path) -> Rows:
    yield ["Scene", "Task", *RACE_COLUMNS]
    for scan in real_scans(data):
        with _meshed(built(scan, out)) as (scene, meshes):
            if not scene.manifest.objects:
                continue
            try:
                ours = make_env(scene, "push", observations=Wanderer.observations)
            except InputError:
                ours = make_env(scene, "reach", observations=Wanderer.observations)
            with closing(ours), closing(_drawn_by_peer(ours, meshes)) as peer:
                yield [scan.name, ours.task.name, *_race_steps(ours, peer)]


def episodes(data: Path, out: Path) -> Rows:
    """In the first scan's scene. Ours is the whole command; the peer's loop is timed once it is set up."""
    yield ["Workers", "Episodes an hour", "The peer's", *RACE_COLUMNS]
    counts = sorted({1, torch.get_num_threads()})
    with (
        _meshed(built(real_scans(data)[0], out)) as (scene, meshes),
        closing(
            make_env(scene, EVALUATED_TASK, horizon=HORIZON_S, observations=Wanderer.observations)
        ) as ours,
        closing(_drawn_by_peer(ours, meshes)) as peer,
        TemporaryDirectory() as folder,
    ):
        ours.reset(seed=0), peer.reset(seed=0)
        finding = _compare(_camera_pairs(ours, peer))
        played: list[Episode] = []
        commands = [partial(_evaluate, scene.folder, count, Path(folder, str(count))) for count in counts]
        *times, loops = in_turns(*commands, partial(_plain_loop, peer, played), rounds=ROUNDS, warm_up=0)
        theirs = Times([seconds / PEER_EPISODES for seconds in loops.seconds])
        for count, whole in zip(counts, times, strict=True):
            _check_same_episodes(Path(folder, str(count), "episodes.csv"), played)
            each = Times([seconds / EPISODES for seconds in whole.seconds])
            rates = (f"{3600 / one.median:,.0f}" for one in (each, theirs))
            yield [str(count), *rates, *race_cells(each, theirs, f"the same episodes; {finding}")]


@contextmanager
def _meshed(folder: Path) -> Iterator[tuple[Scene, list[Path]]]:
    scene = load_scene(folder, "cpu")
    with TemporaryDirectory() as meshes:
        yield scene, write_meshes(scene, Path(meshes))


def _race_views(scene: Scene, meshes: Sequence[Path]) -> list[str]:
    cameras, rng = scene.manifest.scan_cameras, np.random.default_rng(0)
    focal = cameras[0].intrinsics[0][0] * WIDTH / max(cameras[0].width, cameras[0].height)
    intrinsics = make_centered_intrinsics(focal, WIDTH, HEIGHT)
    near = (cameras[index].mount_from_camera for index in rng.integers(len(cameras), size=VIEWS))
    poses = [apply_pose_delta(np.array(pose), rng.normal(0, WANDERING)) for pose in near]
    peer = TinyScene(
        meshes, np.array([np.eye(4), *(entry.scene_from_object for entry in scene.manifest.objects)])
    )
    pairs = []
    for pose in poses[:CHECKED_VIEWS]:
        drawn = scene.render(intrinsics, pose, WIDTH, HEIGHT)
        rgb, buffer = peer.draw(intrinsics, pose, WIDTH, HEIGHT)
        pairs.append(((drawn.rgb, drawn.depth), (rgb, metres(buffer))))
    finding = _compare(pairs)
    our_poses, their_poses = iter(poses), iter(poses)
    ours, theirs = in_turns(
        lambda: scene.render(intrinsics, next(our_poses), WIDTH, HEIGHT),
        lambda: peer.draw(intrinsics, next(their_poses), WIDTH, HEIGHT),
        rounds=VIEWS - 2,
        warm_up=2,
    )
    return race_cells(ours, theirs, finding)


def _drawn_by_peer(env: SceneEnv, meshes: Sequence[Path]) -> Simulation:
    peer = Simulation(env.config)
    peer.rig = cast(Any, TinyCameras(meshes, peer.context))
    return peer


def _race_steps(ours: SceneEnv, peer: Simulation) -> list[str]:
    """Every step of the expert's episodes, which bring the wrist camera close to the scene."""
    our_seconds: list[float] = []
    their_seconds: list[float] = []
    seed = 0
    while len(our_seconds) < STEPS:
        actions = run_rollout(
            Trial("", "", "expert", seed, seed), PolicyRunner("expert", "expert"), ours
        ).actions
        ours.reset(seed=seed), peer.reset(seed=seed)
        finding = _compare(_camera_pairs(ours, peer))
        steppers = (partial(next, map(env.step, actions)) for env in (ours, peer))
        mine, theirs = in_turns(*steppers, rounds=len(actions), warm_up=0)
        agreement(
            np.array_equal(ours.snapshot().scene_from_body, peer.snapshot().scene_from_body), "in physics"
        )
        our_seconds += mine.seconds
        their_seconds += theirs.seconds
        seed += 1
    return race_cells(Times(our_seconds), Times(their_seconds), finding)


def _camera_pairs(ours: Simulation, peer: Simulation) -> Iterator[tuple[Picture, Picture]]:
    def picture(env: Simulation, camera: str) -> Picture:
        rgb, depth = env.observe([f"rgb_{camera}", f"depth_{camera}"]).values()
        return rgb, depth

    for camera in ours.world.manifest.cameras:
        yield picture(ours, camera.name), picture(peer, camera.name)


def _compare(pairs: Iterable[tuple[Picture, Picture]]) -> str:
    """The worst of the pairs' median differences, over the pixels where both have a surface."""
    overlaps, depth_errors, color_errors = [], [], []
    for (rgb, depth), (their_rgb, their_depth) in pairs:
        both = (depth > 0) & (their_depth > 0)
        overlaps.append(both.sum() / np.count_nonzero(depth + their_depth))
        depth_errors.append(np.median(np.abs(their_depth - depth)[both]))
        color_errors.append(np.median(np.abs(their_rgb.astype(int) - rgb)[both]))
    overlap, depth_error, color_error = np.min(overlaps), np.max(depth_errors), np.max(color_errors)
    return agreement(
        overlap > LEAST_OVERLAP and depth_error < MOST_DEPTH_ERROR and color_error < MOST_COLOR_ERROR,
        f"{overlap:.0%} overlap, {1000 * depth_error:.1f} mm and {color_error:.0f} levels apart",
    )


def _evaluate(scene: Path, workers: int, out: Path) -> None:
    policy = f"{Wanderer.__module__}:{Wanderer.__name__}"
    options = ["--task", EVALUATED_TASK, "--policy", policy, "--episodes", EPISODES, "--videos", 0]
    options += ["--horizon", HORIZON_S]
    shutil.rmtree(out, ignore_errors=True)
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        simbridge("eval", scene, *options, "--real-starts", 0, "--workers", workers, "-o", out)


def _plain_loop(env: Simulation, played: list[Episode]) -> None:
    """The next few of the evaluation's episodes."""
    for number in range(len(played), len(played) + PEER_EPISODES):
        played.append(
            run_rollout(
                Trial("", "", "peer", number, derive_episode_seed(0, number)),
                PolicyRunner("peer", Wanderer()),
                env,
            )
        )


def _check_same_episodes(table: Path, played: Sequence[Episode]) -> None:
    rows = csv.DictReader(table.read_text().splitlines())
    ours = [(int(row["seed"]), int(row["steps"]), float(row["progress"])) for row in rows]
    theirs = [(episode.trial.seed, len(episode.actions), episode.progress) for episode in played]
    agreement(np.allclose(ours[: len(theirs)], theirs, rtol=0, atol=1e-4), "in their episodes")
