"""Run every policy on the same seeded episodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from os.path import commonpath
from pathlib import Path

import torch

from reconstruct.errors import InputError
from reconstruct.progress import track
from simbridge.arguments import whole_number
from simbridge.environment import SceneEnv, make_env
from simbridge.evaluation.episodes import Episode, Trial, episode_seed, play
from simbridge.evaluation.players import delivery, play_delivered
from simbridge.evaluation.results import Results
from simbridge.evaluation.settings import Setting
from simbridge.policies.driver import Driver
from simbridge.policies.loading import Policies, by_name
from simbridge.scene import Scene, SceneLike, scene_folder
from simbridge.simulation import Simulation
from simbridge.tasks.catalog import task_class
from simbridge.vector.crews import Crew, hire
from simbridge.vector.environment import SceneVectorEnv

Player = Callable[[Trial, Simulation], Episode]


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
    # Policies take turns, so that a faulty one shows at once and the time left is estimated well.
    trials = [
        Trial(name, policy, number, episode_seed(seed, number))
        for name in names
        for number in range(episodes)
        for policy in drivers
    ]
    processes = 0 if workers == 1 else min(workers, episodes * len(drivers))
    with closing(hire(processes, runs_user_code=True)) as crew:  # They start while the scenes are read.
        settings, first = _prepare(dict(zip(names, scenes, strict=True)), task, target, drivers)
        if processes:
            crew.each([delivery(sources, max(1, torch.get_num_threads() // processes))] * processes)
        player = play_delivered if processes else partial(_play_own, drivers)
        played = _play_all(trials, settings, first, crew, player)
        by_trial = {episode.trial: episode for episode in track(played, "Running episodes", len(trials))}
    return Results(settings, [by_trial[trial] for trial in trials])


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


def _prepare(
    scenes: Mapping[str, SceneLike], task: str, target: str | None, drivers: Mapping[str, Driver]
) -> tuple[dict[str, Setting], SceneEnv]:
    """Settle the robots and the targets, and meet every refusal before any episode is run.

    The first scene's environment comes too, closed, which spares reading it again.
    """
    settings, first = {}, None
    for name, scene in scenes.items():
        with closing(make_env(scene, task, target)) as env:
            for driver in drivers.values():
                driver.observations(env)
            settings[name], first = Setting.of(env), first or env
    assert first is not None
    return settings, first


def _play_all(
    trials: Sequence[Trial], settings: Mapping[str, Setting], first: SceneEnv, crew: Crew, player: Player
) -> Iterator[Episode]:
    """Scene by scene, as they end. The crew serves all scenes, so a worker loads each policy only once."""
    for index, (name, setting) in enumerate(settings.items()):
        envs = SceneVectorEnv(setting.open() if index else first, len(crew), crew, owns_crew=False)
        for _, episode in envs.run(partial(player, trial) for trial in trials if trial.scene == name):
            yield episode


def _play_own(drivers: Mapping[str, Driver], trial: Trial, simulation: Simulation) -> Episode:
    return play(drivers[trial.policy], trial, simulation)
