"""Run every policy on the same seeded episodes."""

from collections.abc import Iterable
from contextlib import closing
from os import PathLike

from simbridge.evaluation.config import EvaluationConfig
from simbridge.evaluation.evaluator import Evaluator
from simbridge.evaluation.grades import grade_scenes
from simbridge.evaluation.results import Results
from simbridge.policies.names import Policies, name_policies
from simbridge.randomization.overrides import Randomize
from simbridge.scene import SceneLike
from simbridge.tasks.catalog import TaskLike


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
    config = EvaluationConfig(
        [scene] if isinstance(scene, str) or not isinstance(scene, Iterable) else list(scene),
        [task] if isinstance(task, str) or not isinstance(task, Iterable) else list(task),
        name_policies(policies),
        episodes,
        target=target,
        destination=destination,
        randomize=randomize,
        seed=seed,
        workers=1 if workers is None and not ray else workers,
        ray=ray,
        timeout=timeout,
        horizon=horizon,
        assume_unchanged=assume_unchanged,
    )
    with closing(Evaluator(config, isolate=isolate, journal=journal)) as evaluator:
        grades = grade_scenes(evaluator.settings)  # First, so that a poor scene is known before a long run.
        finished = evaluator.run(evaluator.list_trials())
        return Results(evaluator.unpin_settings(), finished, grades)
