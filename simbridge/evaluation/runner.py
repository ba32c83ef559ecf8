"""Run every policy on the same seeded episodes."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from os.path import commonpath
from pathlib import Path

from reconstruct.errors import InputError
from reconstruct.progress import track
from simbridge.arguments import whole_number
from simbridge.environment import make_env
from simbridge.evaluation.episodes import Setting, Trial, episode_seed
from simbridge.evaluation.results import Results
from simbridge.evaluation.workers import play_here, play_in_workers
from simbridge.policies.driver import Driver
from simbridge.policies.loading import Policies, by_name
from simbridge.scene import Scene, SceneLike, as_scene, scene_folder
from simbridge.tasks.catalog import task_class


def evaluate(
    scene: SceneLike | Iterable[SceneLike],
    task: str,
    policies: Policies,
    episodes: int = 50,
    *,
    target: str | None = None,
    seed: int = 0,
    workers: int = 1,
) -> Results:
    """Rank `policies` on `episodes` episodes of `task` in a scene, or in each of several.

    `policies` is a list, or a dict by name, of "expert", "random", "module:function" or callables.
    The episodes depend on `seed` alone, whatever the policies and the number of `workers`.
    """
    task_class(task)
    episodes = whole_number("episodes", episodes, at_least=1)
    seed = whole_number("seed", seed, at_least=0)
    workers = whole_number("workers", workers, at_least=1)
    scenes = [scene] if isinstance(scene, str) or not isinstance(scene, Iterable) else list(scene)
    names = _scene_names([s.folder if isinstance(s, Scene) else scene_folder(s) for s in scenes])
    sources = by_name(policies)
    drivers = {name: Driver(name, source) for name, source in sources.items()}
    settings = {
        name: _prepare(name, as_scene(source), task, target, drivers.values())
        for name, source in zip(names, scenes, strict=True)
    }
    # Policies take turns, so that a faulty one shows at once and the time left is estimated well.
    trials = [
        Trial(name, policy, number, episode_seed(seed, number))
        for name in settings
        for number in range(episodes)
        for policy in drivers
    ]
    if workers == 1:
        played = play_here(trials, settings, drivers)
    else:
        played = play_in_workers(trials, settings, sources, min(workers, len(trials)))
    return Results(settings, list(track(played, "Running episodes", len(trials))))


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


def _prepare(name: str, scene: Scene, task: str, target: str | None, drivers: Collection[Driver]) -> Setting:
    """Settle the robot and the target, and meet every refusal before any episode is run."""
    with closing(make_env(scene, task, target)) as env:
        for driver in drivers:
            driver.observations(env)
        manifest = env.world.manifest.model_dump_json()
        return Setting(name, scene.folder, manifest, scene.device.type, task, env.task.version, env.target)
