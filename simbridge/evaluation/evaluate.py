"""Run every policy on the same seeded episodes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from os.path import commonpath
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import report_if_slow
from simbridge.core.arguments import episode_count, whole_number
from simbridge.envs.env import make_env
from simbridge.evaluation.evaluator import Evaluator
from simbridge.evaluation.grades import grade_scenes
from simbridge.evaluation.results import Results
from simbridge.policies.names import Policies, PolicyLike, by_name
from simbridge.randomization.overrides import Randomize
from simbridge.rollout.episode import Place, Trial, episode_seed
from simbridge.rollout.pool import Refused, stop
from simbridge.scene import Scene, SceneLike, scene_folder
from simbridge.tasks.catalog import TaskLike, task_class
from simbridge.tasks.task import Task, check_horizon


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
    workers: int | None = None,
    ray: bool = False,
    timeout: float = 60.0,
    isolate: bool = False,
    journal: str | PathLike[str] | None = None,
    horizon: float | None = None,
    assume_unchanged: bool = False,
) -> Results:
    """Rank `policies` on `episodes` episodes of each task in each scene.

    `policies` is a list, or a dict by name, of callables or of what docs/policies.md lists. The episodes
    depend on `seed` alone, whatever the policies and the number of `workers`. They last up to `horizon`
    simulated seconds, by default the task's own limit.

    A policy that raises, gives a bad action or none within `timeout` seconds fails that episode. With several
    workers, or to `isolate` it in one, so does one that crashes. There is one worker by default, and on a
    `ray` cluster as many as it has room for.

    A `journal` file keeps the episodes, and a later call reuses those that are known to be unchanged. With
    `assume_unchanged` it also reuses those of servers, and of Python code that may load weights.
    """
    plan = EvaluationConfig(
        [scene] if isinstance(scene, str) or not isinstance(scene, Iterable) else list(scene),
        [task] if isinstance(task, str) or not isinstance(task, Iterable) else list(task),
        by_name(policies),
        episodes,
        target,
        destination,
        randomize,
        seed,
        1 if workers is None and not ray else workers,
        ray,
        timeout,
        horizon,
        assume_unchanged,
    )
    with closing(plan.arena(isolate, journal)) as arena:
        return replace(plan.play(arena, plan.trials(arena)), settings=arena.unpin_settings())


@dataclass(frozen=True)
class EvaluationConfig:
    """What `evaluate` is given."""

    scenes: Sequence[Any]
    tasks: Sequence[Any]
    policies: Mapping[str, PolicyLike]
    episodes: int
    target: str | None
    destination: str | None
    randomize: Randomize
    seed: int
    workers: int | None  # None for as many as there is room for.
    ray: bool
    timeout: float
    horizon: float | None
    assume_unchanged: bool

    def arena(self, isolate: bool, journal: str | PathLike[str] | None, refused: Refused = stop) -> Evaluator:
        tasks, episodes = _by_task_name(self.tasks), episode_count("episodes", self.episodes)
        total = episodes * len(self.policies) * len(self.scenes) * len(tasks)
        episode_count("episodes times the number of policies, scenes and tasks", total, at_least=0)
        if self.horizon is not None:
            check_horizon("horizon", self.horizon)
        whole_number("seed", self.seed, at_least=0)
        names = self._name_scenes()
        placing = [name for name, (_, kind) in tasks.items() if kind.takes_destination] or list(tasks)
        openers = {
            Place(name, task_name): partial(
                make_env,
                scene,
                task,
                self.target,
                destination=self.destination if task_name in placing else None,
                randomize=self.randomize,
                horizon=self.horizon,
            )
            for name, scene in zip(names, self.scenes, strict=True)
            for task_name, (task, _) in tasks.items()
        }
        return Evaluator(
            openers,
            self.policies,
            self.workers,
            self.timeout,
            isolate,
            journal,
            ray=self.ray,
            most=total,
            refused=refused,
            assume_unchanged=self.assume_unchanged,
        )

    def trials(self, arena: Evaluator) -> list[Trial]:
        """Policies take turns, so that a faulty one shows at once and the time left is estimated well."""
        with report_if_slow("Seeding episodes"):
            seeds = [episode_seed(int(self.seed), number) for number in range(int(self.episodes))]
            return [
                Trial(*place, policy, number, seed)
                for place in arena.settings
                for number, seed in enumerate(seeds)
                for policy in arena.drivers
            ]

    def list_refused(self, arena: Evaluator) -> list[str]:
        """Name the policies, and the tasks in scenes, that were refused and are not in the arena."""
        places = (Place(scene, task) for scene in self._name_scenes() for task in _by_task_name(self.tasks))
        absent = [f"{place.task} in {place.scene}" for place in places if place not in arena.settings]
        return [name for name in self.policies if name not in arena.drivers] + absent

    def play(self, arena: Evaluator, trials: Sequence[Trial]) -> Results:
        """The scenes are graded first, so that a poor one is known before a long run."""
        grades = grade_scenes(arena.settings)
        return Results(arena.settings, arena.play(trials), grades)

    def _name_scenes(self) -> list[str]:
        return _scene_names([s.folder if isinstance(s, Scene) else scene_folder(s) for s in self.scenes])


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
    for folder, count in Counter(folders).items():
        if count > 1:
            raise InputError(
                f"The scene {folder} is given twice, which would repeat its episodes. Give it once."
            )
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    root = commonpath([folder.parent for folder in folders])
    return [folder.relative_to(root).as_posix() for folder in folders]
