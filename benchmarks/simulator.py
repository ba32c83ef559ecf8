"""Time the CPU simulator against PyBullet's TinyRenderer, for a view, a step and a whole evaluation."""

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

from benchmarks.camera_policy import RandomCameraPolicy
from benchmarks.data_folder import list_real_scans
from benchmarks.product import build_real_scene, run_simbridge
from benchmarks.scene_mesh import write_meshes
from benchmarks.timing import (
    COMPARISON_COLUMNS,
    Rows,
    Times,
    format_comparison,
    require_agreement,
    time_alternately,
)
from benchmarks.tiny_renderer import TinyCameras, TinyScene, buffer_to_depth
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
POSE_NOISE = np.repeat([0.02, 0.03], 3)  # Standard deviations about the scan's poses, in meters and radians.

STEPS = 100

EVALUATED_TASK, HORIZON_S = "reach", 4
ROUNDS, EPISODES, PEER_EPISODES = 3, 20, 2

# A mesh with one color per triangle cannot match splats closely.
MIN_OVERLAP, MAX_DEPTH_ERROR_M, MAX_COLOR_ERROR_LEVELS = 0.7, 0.025, 30

RgbdImage = tuple[np.ndarray, np.ndarray]  # Color, and depth in meters.


def view(data: Path, out: Path) -> Rows:
    yield ["Scene", "Splats", *COMPARISON_COLUMNS]
    for scan in list_real_scans(data):
        with _open_scene_with_meshes(build_real_scene(scan, out)) as (scene, meshes):
            yield [scan.name, f"{len(scene.splats.gaussians):,}", *_time_views(scene, meshes)]


def step(data: Path, out: Path) -> Rows:
    yield ["Scene", "Task", *COMPARISON_COLUMNS]
    for scan in list_real_scans(data):
        with _open_scene_with_meshes(build_real_scene(scan, out)) as (scene, meshes):
            if not scene.manifest.objects:
                continue
            try:
                ours = make_env(scene, "push", observations=RandomCameraPolicy.observations)
            except InputError:
                ours = make_env(scene, "reach", observations=RandomCameraPolicy.observations)
            with closing(ours), closing(_make_peer_simulation(ours, meshes)) as peer:
                yield [scan.name, ours.task.name, *_time_steps(ours, peer)]


def episodes(data: Path, out: Path) -> Rows:
    """Time the whole `eval` command in the first scan's scene, against the peer's loop without its setup."""
    yield ["Workers", "Episodes an hour", "The peer's", *COMPARISON_COLUMNS]
    counts = sorted({1, torch.get_num_threads()})
    with (
        _open_scene_with_meshes(build_real_scene(list_real_scans(data)[0], out)) as (scene, meshes),
        closing(
            make_env(scene, EVALUATED_TASK, horizon=HORIZON_S, observations=RandomCameraPolicy.observations)
        ) as ours,
        closing(_make_peer_simulation(ours, meshes)) as peer,
        TemporaryDirectory() as folder,
    ):
        ours.reset(seed=0), peer.reset(seed=0)
        finding = _compare_images(_render_camera_pairs(ours, peer))
        played: list[Episode] = []
        commands = [partial(_evaluate, scene.folder, count, Path(folder, str(count))) for count in counts]
        *times, loops = time_alternately(
            *commands, partial(_run_peer_rollouts, peer, played), rounds=ROUNDS, warm_up=0
        )
        theirs = Times([seconds / PEER_EPISODES for seconds in loops.seconds])
        for count, whole in zip(counts, times, strict=True):
            _check_same_episodes(Path(folder, str(count), "episodes.csv"), played)
            each = Times([seconds / EPISODES for seconds in whole.seconds])
            rates = (f"{3600 / one.median:,.0f}" for one in (each, theirs))
            yield [str(count), *rates, *format_comparison(each, theirs, f"the same episodes; {finding}")]


@contextmanager
def _open_scene_with_meshes(folder: Path) -> Iterator[tuple[Scene, list[Path]]]:
    scene = load_scene(folder, "cpu")
    with TemporaryDirectory() as meshes:
        yield scene, write_meshes(scene, Path(meshes))


def _time_views(scene: Scene, meshes: Sequence[Path]) -> list[str]:
    cameras, rng = scene.manifest.scan_cameras, np.random.default_rng(0)
    focal = cameras[0].intrinsics[0][0] * WIDTH / max(cameras[0].width, cameras[0].height)
    intrinsics = make_centered_intrinsics(focal, WIDTH, HEIGHT)
    near = (cameras[index].mount_from_camera for index in rng.integers(len(cameras), size=VIEWS))
    poses = [apply_pose_delta(np.array(pose), rng.normal(0, POSE_NOISE)) for pose in near]
    peer = TinyScene(
        meshes, np.array([np.eye(4), *(entry.scene_from_object for entry in scene.manifest.objects)])
    )
    pairs = []
    for pose in poses[:CHECKED_VIEWS]:
        drawn = scene.render(intrinsics, pose, WIDTH, HEIGHT)
        rgb, buffer = peer.draw(intrinsics, pose, WIDTH, HEIGHT)
        pairs.append(((drawn.rgb, drawn.depth), (rgb, buffer_to_depth(buffer))))
    finding = _compare_images(pairs)
    our_poses, their_poses = iter(poses), iter(poses)
    ours, theirs = time_alternately(
        lambda: scene.render(intrinsics, next(our_poses), WIDTH, HEIGHT),
        lambda: peer.draw(intrinsics, next(their_poses), WIDTH, HEIGHT),
        rounds=VIEWS - 2,
        warm_up=2,
    )
    return format_comparison(ours, theirs, finding)


def _make_peer_simulation(env: SceneEnv, meshes: Sequence[Path]) -> Simulation:
    peer = Simulation(env.config)
    peer.rig = cast(Any, TinyCameras(meshes, peer.context))
    return peer


def _time_steps(ours: SceneEnv, peer: Simulation) -> list[str]:
    """Time every step of the expert's episodes, which bring the wrist camera close to the scene."""
    our_seconds: list[float] = []
    their_seconds: list[float] = []
    seed = 0
    while len(our_seconds) < STEPS:
        actions = run_rollout(
            Trial("", "", "expert", seed, seed), PolicyRunner("expert", "expert"), ours
        ).actions
        ours.set_interface(peer.interface)  # The rollout turned the cameras off.
        ours.reset(seed=seed), peer.reset(seed=seed)
        finding = _compare_images(_render_camera_pairs(ours, peer))
        steppers = (partial(next, map(env.step, actions)) for env in (ours, peer))
        mine, theirs = time_alternately(*steppers, rounds=len(actions), warm_up=0)
        require_agreement(
            np.array_equal(ours.snapshot().scene_from_body, peer.snapshot().scene_from_body), "in physics"
        )
        our_seconds += mine.seconds
        their_seconds += theirs.seconds
        seed += 1
    return format_comparison(Times(our_seconds), Times(their_seconds), finding)


def _render_camera_pairs(ours: Simulation, peer: Simulation) -> Iterator[tuple[RgbdImage, RgbdImage]]:
    def picture(env: Simulation, camera: str) -> RgbdImage:
        rgb, depth = env.observe([f"rgb_{camera}", f"depth_{camera}"]).values()
        return rgb, depth

    for camera in ours.world.manifest.cameras:
        yield picture(ours, camera.name), picture(peer, camera.name)


def _compare_images(pairs: Iterable[tuple[RgbdImage, RgbdImage]]) -> str:
    """Check the worst median difference of any pair, over the pixels where both images have a surface."""
    overlaps, depth_errors, color_errors = [], [], []
    for (rgb, depth), (their_rgb, their_depth) in pairs:
        both = (depth > 0) & (their_depth > 0)
        overlaps.append(both.sum() / np.count_nonzero(depth + their_depth))
        depth_errors.append(np.median(np.abs(their_depth - depth)[both]))
        color_errors.append(np.median(np.abs(their_rgb.astype(int) - rgb)[both]))
    overlap, depth_error, color_error = np.min(overlaps), np.max(depth_errors), np.max(color_errors)
    return require_agreement(
        overlap > MIN_OVERLAP and depth_error < MAX_DEPTH_ERROR_M and color_error < MAX_COLOR_ERROR_LEVELS,
        f"{overlap:.0%} overlap, {1000 * depth_error:.1f} mm and {color_error:.0f} levels apart",
    )


def _evaluate(scene: Path, workers: int, out: Path) -> None:
    policy = f"{RandomCameraPolicy.__module__}:{RandomCameraPolicy.__name__}"
    options = ["--task", EVALUATED_TASK, "--policy", policy, "--episodes", EPISODES, "--videos", 0]
    options += ["--horizon", HORIZON_S]
    shutil.rmtree(out, ignore_errors=True)
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        run_simbridge("eval", scene, *options, "--real-starts", 0, "--workers", workers, "-o", out)


def _run_peer_rollouts(env: Simulation, played: list[Episode]) -> None:
    """Run the next `PEER_EPISODES` of the evaluation's episodes, and append them to `played`."""
    for number in range(len(played), len(played) + PEER_EPISODES):
        played.append(
            run_rollout(
                Trial("", "", "peer", number, derive_episode_seed(0, number)),
                PolicyRunner("peer", RandomCameraPolicy()),
                env,
            )
        )


def _check_same_episodes(table: Path, played: Sequence[Episode]) -> None:
    rows = csv.DictReader(table.read_text().splitlines())
    ours = [(int(row["seed"]), int(row["steps"]), float(row["progress"])) for row in rows]
    theirs = [(episode.trial.seed, len(episode.actions), episode.progress) for episode in played]
    require_agreement(np.allclose(ours[: len(theirs)], theirs, rtol=0, atol=1e-4), "in their episodes")
