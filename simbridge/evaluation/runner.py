"""Run every policy on the same seeded episodes."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from numbers import Real
from os import PathLike
from os.path import commonpath
from pathlib import Path
from typing import Any

from reconstruct.errors import InputError
from reconstruct.progress import track
from simbridge.arguments import whole_number
from simbridge.environment import SceneEnv, make_env
from simbridge.evaluation.episodes import Episode, Place, Trial, episode_seed, play, unplayed
from simbridge.evaluation.journal import Journal
from simbridge.evaluation.players import Troupe
from simbridge.evaluation.results import Results
from simbridge.evaluation.settings import Setting
from simbridge.gap.overrides import Randomize
from simbridge.policies.driver import Driver
from simbridge.policies.guard import Guard, PolicyError
from simbridge.policies.loading import Policies, by_name, stamp_of
from simbridge.scene import Scene, SceneLike, scene_folder
from simbridge.tasks.catalog import TaskLike, task_class
from simbridge.tasks.task import Task
from simbridge.vector.environment import SceneVectorEnv
from simbridge.vector.processes import WorkerDiedError

logger = logging.getLogger(__name__)

LONGEST_TIMEOUT = 1e6
# These errors take a while each, so a policy that has had so many in a row is given up.
SLOW_ERRORS, MOST_IN_A_ROW = ("hung", "disconnected"), 5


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
    if not isinstance(timeout, Real) or not 0 < timeout <= LONGEST_TIMEOUT:
        raise InputError(
            f"timeout is {timeout!r:.60}. Give seconds, above 0 and up to {LONGEST_TIMEOUT:,.0f}."
        )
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
    # Policies take turns, so that a faulty one shows at once and the time left is estimated well.
    trials = [
        Trial(*place, policy, number, episode_seed(seed, number))
        for place in openers
        for number in range(episodes)
        for policy in sources
    ]
    with closing(Troupe(sources, min(workers, episodes * len(sources)), isolate=isolate)) as troupe:
        settings, first = _prepare(openers, troupe.drivers)
        stamps = {name: stamp_of(source) for name, source in sources.items()}
        kept = Journal(None if journal is None else Path(journal).expanduser(), settings, stamps)
        ended = {trial: episode for trial in trials if (episode := kept.find(trial))}
        if ended:
            logger.info("Going on from %d of %d episodes that were played before.", len(ended), len(trials))
        waiting = [trial for trial in trials if trial not in ended]
        played = _Rounds(troupe, Guard(timeout, troupe.apart)).play(waiting, settings, first)
        for episode in track(played, "Running episodes", len(waiting)):
            kept.add(episode)
            ended[episode.trial] = episode
    return Results(settings, [ended[trial] for trial in trials])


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


def _prepare(
    openers: Mapping[Place, partial[SceneEnv]], drivers: Mapping[str, Driver]
) -> tuple[dict[Place, Setting], SceneEnv]:
    """Settle the robots and the targets, and meet every refusal before any episode is run.

    The first environment comes too, closed, which spares reading its scene again.
    """
    settings, first = {}, None
    for place, opener in openers.items():
        with closing(opener()) as env:
            for driver in drivers.values():
                driver.check(env)
            settings[place], first = Setting.of(env), first or env
    assert first is not None
    return settings, first


class _Rounds:
    """Plays trials place by place. One crew serves all, so a worker loads each policy only once."""

    def __init__(self, troupe: Troupe, guard: Guard) -> None:
        self._troupe, self._guard = troupe, guard
        self._in_a_row: Counter[str] = Counter()
        self._given_up: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def play(
        self, trials: Sequence[Trial], settings: Mapping[Place, Setting], first: SceneEnv
    ) -> Iterator[Episode]:
        for index, (place, setting) in enumerate(settings.items()):
            if own := [trial for trial in trials if trial.place == place]:
                yield from self._play_in(setting.open() if index else first, own)

    def _play_in(self, env: SceneEnv, trials: Sequence[Trial]) -> Iterator[Episode]:
        troupe, begun, skipped = self._troupe, [], []

        def jobs() -> Iterator[Any]:
            for trial in trials:
                if trial.policy in self._given_up:
                    skipped.append(trial)
                else:
                    begun.append(trial)
                    yield troupe.job(trial.policy, partial(play, trial, guard=self._guard))

        troupe.deliver()
        envs = SceneVectorEnv(env, len(troupe.crew), troupe.crew, owns_crew=False)
        for index, outcome in envs.run(jobs(), survive=True):
            episode = (
                self._of_death(begun[index], outcome) if isinstance(outcome, WorkerDiedError) else outcome
            )
            self._note(episode)
            yield episode
        reason = f"It hung or was out of reach in {MOST_IN_A_ROW} episodes in a row."
        yield from (unplayed(trial, PolicyError("skipped", reason)) for trial in skipped)

    def _of_death(self, trial: Trial, death: WorkerDiedError) -> Episode:
        crash = PolicyError("crashed", f"Its process {death.how}.")
        return unplayed(trial, self._guard.overdue() if death.by_alarm else crash)

    def _note(self, episode: Episode) -> None:
        policy, error = episode.trial.policy, episode.error
        self._in_a_row[policy] = self._in_a_row[policy] + 1 if error and error.kind in SLOW_ERRORS else 0
        if self._in_a_row[policy] >= MOST_IN_A_ROW:
            self._given_up.add(policy)
        if error and (policy, error.kind) not in self._warned:
            self._warned.add((policy, error.kind))
            logger.warning(
                "Policy %r loses episode %d (%s): %s", policy, episode.trial.number, error.kind, error
            )
