"""Run every policy on the same seeded episodes."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from os.path import commonpath
from pathlib import Path
from typing import Any

from reconstruct.errors import InputError
from simbridge.arguments import whole_number
from simbridge.environment import make_env
from simbridge.evaluation.arena import Arena
from simbridge.evaluation.episodes import Place, Trial, episode_seed
from simbridge.evaluation.results import Results
from simbridge.gap.overrides import Randomize
from simbridge.policies.loading import Policies, by_name
from simbridge.scene import Scene, SceneLike, scene_folder
from simbridge.tasks.catalog import TaskLike, task_class
from simbridge.tasks.task import Task


def evaluate(
    scene: SceneLike | Iterable[SceneLike],
    task: TaskLike | Iterable[TaskLike],
    policies: Policies,
    episodes: int = 50,
    *,
    target: str | None = None,
    destination: str | None = None,
    randomize: Randomize = False,
    seed: int = 0,
    workers: int = 1,
    timeout: float = 60.0,
    isolate: bool = False,
    journal: str | PathLike[str] | None = None,
) -> Results:
    """Rank `policies` on `episodes` episodes of each task in each scene.

    `policies` is a list, or a dict by name, of callables or of what docs/policies.md lists. The episodes
    depend on `seed` alone, whatever the policies and the number of `workers`. A policy that raises, gives a
    bad action or none within `timeout` seconds loses that episode only; with several workers, or to `isolate`
    it in one, so does one that crashes. A `journal` file keeps the episodes, so a later call can go on.
    """
    given: list[Any] = [task] if isinstance(task, str) or not isinstance(task, Iterable) else list(task)
    tasks = _by_task_name(given)
    episodes = whole_number("episodes", episodes, at_least=1)
    seed = whole_number("seed", seed, at_least=0)
    workers = whole_number("workers", workers, at_least=1)
    scenes = [scene] if isinstance(scene, str) or not isinstance(scene, Iterable) else list(scene)
    names = _scene_names([s.folder if isinstance(s, Scene) else scene_folder(s) for s in scenes])
    sources = by_name(policies)
    placing = [name for name, (_, kind) in tasks.items() if kind.takes_destination] or list(tasks)
    openers = {
        Place(name, task_name): partial(
            make_env,
            own,
            task,
            target,
            destination=destination if task_name in placing else None,
            randomize=randomize,
        )
        for name, own in zip(names, scenes, strict=True)
        for task_name, (task, _) in tasks.items()
    }
    workers = min(workers, episodes * len(sources))
    with closing(Arena(openers, sources, workers, timeout, isolate, journal)) as arena:
        # Policies take turns, so that a faulty one shows at once and the time left is estimated well.
        trials = [
            Trial(*place, policy, number, episode_seed(seed, number))
            for place in openers
            for number in range(episodes)
            for policy in sources
        ]
        return Results(arena.settings, arena.play(trials))


def _by_task_name(tasks: Sequence[TaskLike]) -> dict[str, tuple[TaskLike, type[Task]]]:
    found: dict[str, tuple[TaskLike, type[Task]]] = {}
    for task in tasks:
        if (kind := task_class(task)).name in found:
            raise InputError(f"The task {kind.name!r} is given twice. Give it once.")
        found[kind.name] = task, kind
    if not found:
        raise InputError("There is no task to evaluate on. Give at least one, such as 'lift'.")
    return found


def _scene_names(folders: Sequence[Path]) -> list[str]:
    """The folders' own names, or as much of their paths as tells them apart."""
    if not folders:
        raise InputError("There is no scene to evaluate in. Give at least one scene folder.")
    for folder in folders:
        if folders.count(folder) > 1:
            raise InputError(
                f"The scene {folder} is given twice, which would repeat its episodes. Give it once."
            )
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    root = commonpath([folder.parent for folder in folders])
    return [folder.relative_to(root).as_posix() for folder in folders]
