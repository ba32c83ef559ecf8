"""The description of an evaluation: its scenes, tasks, policies and options."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os.path import commonpath

from reconstruct.core.errors import InputError
from simbridge.core.arguments import check_episode_count, check_integer
from simbridge.policies.names import PolicyLike
from simbridge.randomization.overrides import Randomize
from simbridge.scene import Scene, SceneLike, resolve_scene_folder
from simbridge.tasks.catalog import TaskLike, resolve_task
from simbridge.tasks.task import check_horizon

MAX_TIMEOUT_S = 1e6


@dataclass(frozen=True)
class EvaluationConfig:
    """The arguments of `evaluate`, which documents them. `workers=None` starts as many as fit."""

    scenes: Sequence[SceneLike]
    tasks: Sequence[TaskLike]
    policies: Mapping[str, PolicyLike]
    episodes: int = 50
    _: KW_ONLY
    target: str | None = None
    destination: str | None = None
    randomize: Randomize = False
    seed: int = 0
    workers: int | None = 1
    ray: bool = False
    timeout: float = 60.0
    horizon: float | None = None
    assume_unchanged: bool = False

    def validate(self) -> None:
        """Raise an `InputError` if a number is out of range."""
        check_episode_count(
            "episodes times the number of policies, scenes and tasks", self.count_episodes(), at_least=0
        )
        if self.horizon is not None:
            check_horizon("horizon", self.horizon)
        check_integer("seed", self.seed, at_least=0)
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= MAX_TIMEOUT_S:
            raise InputError(
                f"timeout is {self.timeout!r:.60}. Give seconds, above 0 and up to {MAX_TIMEOUT_S:,.0f}."
            )

    def count_episodes(self) -> int:
        """Return the number of episodes of all policies, in all scenes and tasks."""
        combinations = len(self.policies) * len(self.scenes) * len(self.tasks)
        return check_episode_count("episodes", self.episodes) * combinations

    def name_tasks(self) -> dict[str, TaskLike]:
        """Return the tasks by name."""
        tasks: dict[str, TaskLike] = {}
        for task in self.tasks:
            name = resolve_task(task).name
            if name in tasks:
                raise InputError(f"The task {name!r} is given twice. Give it once.")
            tasks[name] = task
        if not tasks:
            raise InputError("There is no task to evaluate on. Give at least one, such as 'lift'.")
        return tasks

    def name_scenes(self) -> dict[str, SceneLike]:
        """Return the scenes by their folders' names, or by as much of their paths as tells them apart."""
        folders = [
            scene.folder if isinstance(scene, Scene) else resolve_scene_folder(scene) for scene in self.scenes
        ]
        if not folders:
            raise InputError("There is no scene to evaluate in. Give at least one scene folder.")
        for folder, count in Counter(folders).items():
            if count > 1:
                raise InputError(
                    f"The scene {folder} is given twice, which would repeat its episodes. Give it once."
                )
        names = [folder.name for folder in folders]
        if len(set(names)) < len(names):
            root = commonpath([folder.parent for folder in folders])
            names = [folder.relative_to(root).as_posix() for folder in folders]
        return dict(zip(names, self.scenes, strict=True))
