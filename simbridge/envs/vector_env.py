"""Many copies of an environment, as one Gymnasium vector environment."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from typing import Any, Self

import numpy as np
import torch
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from reconstruct.core.errors import InputError
from simbridge.core.arguments import MAX_WORKERS, finite_array, whole_number
from simbridge.envs.env import SceneEnv, make_env
from simbridge.envs.env_worker import Order, Report, Reset
from simbridge.envs.observations import visual
from simbridge.envs.worker_group import Crew
from simbridge.randomization.overrides import ends_in
from simbridge.rendering.images import to_numpy
from simbridge.scene import SceneLike
from simbridge.tasks.blueprint import Blueprint
from simbridge.tasks.catalog import TaskLike, task_class

Batch = dict[str, Any]

MAX_ENVIRONMENTS = 16_384


class SceneVectorEnv(VectorEnv[Batch, np.ndarray, np.ndarray]):
    """`num_envs` copies of `model`, which lends its cameras and is closed. `crew` runs their physics."""

    def __init__(self, model: SceneEnv, num_envs: int, crew: Crew, *, tensors: bool = False) -> None:
        self.num_envs, self.target, self.render_mode = num_envs, model.target, model.render_mode
        self.metadata = model.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = model.observation_space, model.action_space
        self.observation_space = batch_space(model.observation_space, num_envs)
        self.action_space = batch_space(model.action_space, num_envs)
        self._model, self._crew, self._tensors = model, crew, tensors
        self._shares = np.array_split(np.arange(num_envs), len(crew))
        self._ended: np.ndarray | None = None
        blueprint = Blueprint.of(model.task)
        model.close()
        crew.each(
            [
                methodcaller("open", blueprint, model.interface, model.ranges, len(share))
                for share in self._shares
            ]
        )

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Batch, dict[str, Any]]:
        """Environment i gets `seed + i`, or `seed[i]`. `options["reset_mask"]` picks which are reset.

        `options["conditions"]` overrides ranges for these episodes: one dict for all, or a list of them.
        """
        seeds, chosen = self._seeds(seed), self._reset_mask((options or {}).get("reset_mask"))
        orders = [Reset(*pair) for pair in zip(seeds, self._options(options or {}), strict=True)]
        ended = np.zeros(self.num_envs, bool) if chosen.all() else self._running()
        reports = self._obey([order if on else None for order, on in zip(orders, chosen, strict=True)])
        super().reset(seed=seeds[0])
        self._ended = ended & ~chosen
        return self._observations(reports), self._infos(reports)

    def step(self, actions: Any) -> tuple[Batch, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """An environment whose episode has ended ignores its next action, and begins another."""
        ended, actions = self._running(), finite_array("actions", actions)
        count, size = self.num_envs, len(self._model.actions.names)
        if (
            actions.ndim not in (2, 3)
            or (len(actions), actions.shape[-1]) != (count, size)
            or not actions.size
        ):
            raise InputError(
                f"actions has shape {actions.shape}. Give ({count}, {size}), or ({count}, horizon, {size})."
            )
        reports = self._obey([Reset() if over else row for row, over in zip(actions, ended, strict=True)])
        rewards = np.array([report.reward for report in reports])
        terminated = np.array([report.terminated for report in reports])
        truncated = np.array([report.truncated for report in reports])
        self._ended = terminated | truncated
        return self._observations(reports), rewards, terminated, truncated, self._infos(reports)

    def render(self) -> tuple[Any, ...] | None:
        if self.render_mode is None:
            return None
        self._running()
        with self._working():
            shares = self._crew.each([methodcaller("snapshots")] * len(self._crew))
        return tuple(self._model.frames([snapshot for share in shares for snapshot in share]))

    def close_extras(self, **kwargs: Any) -> None:
        self._crew.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _running(self) -> np.ndarray:
        """Which episodes ended with the last step."""
        if self._ended is None:
            raise ResetNeeded("There are no episodes yet. Call reset() for all environments first.")
        return self._ended

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if not isinstance(seed, Iterable):
            first = whole_number("seed", seed, at_least=0)
            return list(range(first, first + self.num_envs))
        seeds = [None if own is None else whole_number("A seed", own, at_least=0) for own in seed]
        if len(seeds) != self.num_envs:
            raise InputError(f"There are {len(seeds)} seeds. Give one, or a list of {self.num_envs}.")
        return seeds

    def _options(self, options: dict[str, Any]) -> list[dict[str, Any] | None]:
        """Checked here, since a refusal in a worker would close them all."""
        given = options.get("conditions", {})
        each = given if isinstance(given, list) else [given] * self.num_envs
        if len(each) != self.num_envs:
            raise InputError(
                f"There are {len(each)} sets of conditions. Give one, or a list of {self.num_envs}."
            )
        return [{"conditions": ends_in(own, self._model.ranges, "conditions")} for own in each]

    def _reset_mask(self, given: Any) -> np.ndarray:
        mask = np.ones(self.num_envs) if given is None else finite_array("reset_mask", given)
        if mask.shape != (self.num_envs,) or not np.isin(mask, (0, 1)).all():
            raise InputError(f"reset_mask is {given!r:.60}. Give {self.num_envs} booleans.")
        return mask == 1

    @contextmanager
    def _working(self) -> Iterator[None]:
        """A failure or an interruption leaves the environments out of step, so it closes them."""
        if self.closed:
            raise ClosedEnvironmentError("The vector environment is closed. Make another.")
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _obey(self, orders: Sequence[Order]) -> list[Report]:
        with self._working():
            shares = self._crew.each([methodcaller("obey", [orders[i] for i in own]) for own in self._shares])
        return [report for share in shares for report in share]

    def _observations(self, reports: Sequence[Report]) -> Batch:
        model = self._model
        found = {name: np.array([r.observation[name] for r in reports]) for name in reports[0].observation}
        snapshots = [report.snapshot for report in reports if report.snapshot is not None]
        found |= model.rig.observe(visual(model.observations), snapshots)
        if self._tensors:
            return {name: torch.as_tensor(found[name], device=model.device) for name in model.observations}
        return {name: to_numpy(found[name]) for name in model.observations}

    def _infos(self, reports: Sequence[Report]) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for index, report in enumerate(reports):
            infos = self._add_info(infos, report.info, index)
        return infos


def make_vector_env(
    scene: SceneLike,
    task: TaskLike,
    target: str | None = None,
    *,
    num_envs: int,
    workers: int | None = None,
    tensors: bool = False,
    **options: Any,
) -> SceneVectorEnv:
    """`num_envs` environments like `make_env`'s, with its `options`, whose cameras are drawn together.

    Their physics is shared among `workers` processes: by default as many as PyTorch has threads, and with 0
    it runs in this one. With `tensors`, observations are tensors on the scene's device.
    """
    num_envs = whole_number("num_envs", num_envs, at_least=1, at_most=MAX_ENVIRONMENTS)
    workers = torch.get_num_threads() if workers is None else workers
    workers = whole_number("workers", workers, at_least=0, at_most=MAX_WORKERS)
    task_class(task)  # Workers inherit the path on which a user's task was found.
    with ExitStack() as on_failure:
        crew = Crew(min(workers, num_envs))  # They start while the scene is being read.
        on_failure.callback(crew.close)
        model = make_env(scene, task, target, **options)
        env = SceneVectorEnv(model, num_envs, crew, tensors=tensors)
        on_failure.pop_all()
    return env
