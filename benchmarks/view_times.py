"""Time the policy's cameras through an episode of the scripted expert.

To compare two versions of simbridge, run `python -P benchmarks/view_times.py SCENE...` with each one
installed, on the scenes that it built.
"""

import argparse
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.data_folder import list_real_scans
from benchmarks.product import build_real_scene
from benchmarks.timing import Rows
from reconstruct.core.errors import InputError
from simbridge.envs.env import SceneEnv, make_env
from simbridge.rendering.snapshots import Snapshot

TASKS = ("lift", "reach")
CAMERAS = ("fixed", "wrist")
SIZES = ((224, 224), (640, 480))
VIEWS_PER_EPISODE = 8
ROUNDS = (
    3  # Each view counts with its shortest time, which leaves out loading and a fixed camera's first view.
)


def view_times(data: Path, out: Path) -> Rows:
    return time_scenes(build_real_scene(scan, out) for scan in list_real_scans(data))


def time_scenes(scenes: Iterable[Path]) -> Rows:
    """Yield the mean processor time of a view in each scene, and then the mean over the scenes."""
    cases = [(camera, size) for camera in CAMERAS for size in SIZES]
    yield ["Scene", "Task", *(f"`{camera}`, {width}x{height}" for camera, (width, height) in cases)]
    table = []
    for scene in scenes:
        with record_episode(scene) as (task, env, snapshots):
            seconds = [_time_views(env, camera, size, snapshots) for camera, size in cases]
        table.append(seconds)
        yield [scene.name, task, *map(_format_time, seconds)]
    yield ["Mean", "", *map(_format_time, np.mean(table, axis=0))]


def _format_time(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"


@contextmanager
def record_episode(scene: Path) -> Iterator[tuple[str, SceneEnv, list[Snapshot]]]:
    """Yield the task, the environment and snapshots of a lift, or of a reach if the expert cannot lift."""
    for task in TASKS:
        with ExitStack() as stack:
            try:
                env = stack.enter_context(make_env(scene, task, observations=["state"], instruction=task))
                snapshots = _run_expert(env)
            except InputError:
                if task == TASKS[-1]:
                    raise
                continue
            yield task, env, snapshots
            return


def _run_expert(env: SceneEnv) -> list[Snapshot]:
    """Return snapshots that are spread evenly over one episode."""
    observation, _ = env.reset(seed=0)
    expert, snapshots, ended = env.expert(), [env.snapshot()], False
    while not ended:
        observation, _, terminated, truncated, _ = env.step(expert(observation))
        snapshots.append(env.snapshot())
        ended = terminated or truncated
    return [snapshots[round(step)] for step in np.linspace(0, len(snapshots) - 1, VIEWS_PER_EPISODE)]


def _time_views(env: SceneEnv, camera: str, size: tuple[int, int], snapshots: list[Snapshot]) -> float:
    snapshots = [replace(snapshot, image_size=size) for snapshot in snapshots]
    seconds = np.empty((ROUNDS, len(snapshots)))
    for repeat, index in np.ndindex(*seconds.shape):
        started = time.process_time()
        env.rig.observe_each([f"rgb_{camera}"], [snapshots[index]])
        seconds[repeat, index] = time.process_time() - started
    return float(seconds.min(axis=0).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+")
    for row in time_scenes(parser.parse_args().scenes):
        print(f"| {' | '.join(row)} |", flush=True)
