"""Run every policy on the same seeded episodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from os.path import commonpath
from pathlib import Path

from reconstruct.errors import InputError
from reconstruct.progress import track
from simbridge.arguments import whole_number
from simbridge.environment import SceneEnv, make_env
from simbridge.evaluation.episodes import Episode, Trial, episode_seed, play
from simbridge.evaluation.players import Troupe
from simbridge.evaluation.results import Results
from simbridge.evaluation.settings import Setting
from simbridge.gap.overrides import Randomize
from simbridge.policies.driver import Driver
from simbridge.policies.loading import Policies, by_name
from simbridge.scene import Scene, SceneLike, scene_folder
from simbridge.tasks.catalog import TaskLike, task_class
from simbridge.vector.environment import SceneVectorEnv


def evaluate(
    scene: SceneLike | Iterable[SceneLike],
    task: TaskLike,
    policies: Policies,
    episodes: int = 50,
    *,
    target: str | None = None,
    destination: str | None = None,
    randomize: Randomize = False,
    seed: int = 0,
    workers: int = 1,
) -> Results:
    """Rank `policies` on `episodes` episodes of `task` in a scene, or in each of several.

    `policies` is a list, or a dict by name, of "expert", "random", folders, "module:function" or callables.
    The episodes depend on `seed` alone, whatever the policies and the number of `workers`.
    """
    task_class(task)
    episodes = whole_number("episodes", episodes, at_least=1)
    seed = whole_number("seed", seed, at_least=0)
    workers = whole_number("workers", workers, at_least=1)
    scenes = [scene] if isinstance(scene, str) or not isinstance(scene, Iterable) else list(scene)
    names = _scene_names([s.folder if isinstance(s, Scene) else scene_folder(s) for s in scenes])
    sources = by_name(policies)
    # Policies take turns, so that a faulty one shows at once and the time left is estimated well.
    trials = [
        Trial(name, policy, number, episode_seed(seed, number))
        for name in names
        for number in range(episodes)
        for policy in sources
    ]
    opener = partial(make_env, task=task, target=target, destination=destination, randomize=randomize)
    with closing(Troupe(sources, min(workers, episodes * len(sources)))) as troupe:
        settings, first = _prepare(dict(zip(names, scenes, strict=True)), opener, troupe.drivers)
        played = _play_all(trials, settings, first, troupe)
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
    scenes: Mapping[str, SceneLike], opener: Callable[[SceneLike], SceneEnv], drivers: Mapping[str, Driver]
) -> tuple[dict[str, Setting], SceneEnv]:
    """Settle the robots and the targets, and meet every refusal before any episode is run.

    The first scene's environment comes too, closed, which spares reading it again.
    """
    settings, first = {}, None
    for name, scene in scenes.items():
        with closing(opener(scene)) as env:
            for driver in drivers.values():
                driver.check(env)
            settings[name], first = Setting.of(env), first or env
    assert first is not None
    return settings, first


def _play_all(
    trials: Sequence[Trial], settings: Mapping[str, Setting], first: SceneEnv, troupe: Troupe
) -> Iterator[Episode]:
    """Scene by scene, as they end. The crew serves all scenes, so a worker loads each policy only once."""
    for index, (name, setting) in enumerate(settings.items()):
        envs = SceneVectorEnv(
            setting.open() if index else first, len(troupe.crew), troupe.crew, owns_crew=False
        )
        jobs = [troupe.job(trial.policy, partial(play, trial)) for trial in trials if trial.scene == name]
        for _, episode in envs.run(jobs):
            yield episode
