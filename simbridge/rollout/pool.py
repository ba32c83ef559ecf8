"""Policies, and the workers that play them. A worker has a copy of each, and plays one episode at a time."""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from operator import methodcaller
from pathlib import Path
from typing import Any

import cloudpickle

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.reader import files_of
from simbridge.core.arguments import MAX_WORKERS, whole_number
from simbridge.envs.observations import visual
from simbridge.parallel.file_transfer import FileBundle, bundle_user_code
from simbridge.parallel.pool import InProcessPool, ProcessPool, WorkerPool
from simbridge.parallel.resources import ROLLOUT_RESOURCES, WorkerResources, plan_local_workers
from simbridge.parallel.scheduler import JobGroup, Scheduler, Setup
from simbridge.parallel.worker_process import WorkerDiedError
from simbridge.policies.addresses import withhold_default_key
from simbridge.policies.guard import EpisodeError
from simbridge.policies.names import PolicyLike
from simbridge.policies.runner import DEFAULT_CONTROL, PolicyRunner
from simbridge.robots.control_modes import Control
from simbridge.rollout.settings import Setting
from simbridge.rollout.worker import SEND_BY_NAME, Play, RolloutWorker, SentPolicy

Job = tuple[Any, str, Play]  # A tag, a policy's name, and what to do with that.

# Is told what cannot take part, and why. If it returns, the work goes on without that.
Refused = Callable[[str, InputError], None]


def stop(what: str, error: InputError) -> None:
    raise error


class RolloutPool:
    """Unless they are `apart`, policies are played in this process, with no pickling.

    Without a number of `workers`, there are as many as there is room for, and at `most` so many. A GPU limits
    their number only if they use it: a policy does, or cameras are drawn for it or because the job `renders`.
    """

    def __init__(
        self,
        policies: Mapping[str, PolicyLike],
        workers: int | None,
        usual: Control = DEFAULT_CONTROL,
        isolate: bool = False,
        ray: bool = False,
        most: int | None = None,
        refused: Refused = stop,
        renders: bool = False,
        device: str = "auto",
    ) -> None:
        workers = workers if workers is None else whole_number("workers", workers, 1, MAX_WORKERS)
        count = len(plan_local_workers(workers, ROLLOUT_RESOURCES, "cpu")[:most]) if not ray else 0
        self.apart, self._usual, self._on_ray = ray or isolate or count > 1, usual, ray
        self.drivers: dict[str, PolicyRunner] = {}
        self._sent: dict[str, SentPolicy] = {}
        uses_gpu = renders
        for name, source in withhold_default_key(policies).items():
            try:
                gpu_bytes = _measure_gpu_memory()
                with report_if_slow(f"Loading policy {name}"):
                    driver = PolicyRunner(name, source, usual)
                uses_gpu |= bool(visual(driver.interface.observations)) or _measure_gpu_memory() > gpu_bytes
                if self.apart:
                    self._sent[name] = _packed(driver, ray)
                    driver.close()
                self.drivers[name] = driver
            except InputError as error:
                refused(f"policy {name}", error)
        self.needs: WorkerResources = (
            ROLLOUT_RESOURCES if uses_gpu else replace(ROLLOUT_RESOURCES, max_per_gpu=0)
        )
        self._scenes: dict[Path, FileBundle] = {}
        pool: WorkerPool  # Workers start while the scenes are read.
        if ray:
            from simbridge.parallel.ray_pool import RayPool

            pool = RayPool(RolloutWorker, workers, self.needs, device, most, False, ())
        elif self.apart:
            pool = ProcessPool(RolloutWorker, plan_local_workers(count, self.needs, device))
        else:
            pool = InProcessPool(RolloutWorker(self.drivers), RolloutWorker.close)
        self._pool = pool
        self._dealer, self.workers = Scheduler(pool), len(pool)

    def venue(self, setting: Setting) -> Setup:
        """Where jobs are played. A worker stays there until it is sent to another."""
        config, folder = setting.config, setting.config.folder
        if folder not in self._scenes:
            manifest = config.manifest
            self._scenes[folder] = FileBundle(folder, tuple(files_of(folder, manifest)))
        scene, device = self._scenes[folder], "auto" if self._on_ray else setting.device
        return Setup(methodcaller("enter", config, device, scene), (scene,))

    def play(self, jobs: Mapping[Setup, Iterable[Job]]) -> Iterator[tuple[Any, Any]]:
        """Each tag with its result or its `WorkerDiedError`, as they end."""
        return self._dealer.run(
            JobGroup(
                (*self._introduction, venue),
                ((tag, methodcaller("play", policy, play)) for tag, policy, play in own),
            )
            for venue, own in jobs.items()
        )

    def in_order(self, venue: Setup, policy: str, plays: Iterable[Play]) -> Iterator[Any]:
        """Their results. A worker's death is raised."""
        ended, due = {}, 0
        try:
            for number, result in self.play({venue: ((n, policy, play) for n, play in enumerate(plays))}):
                if isinstance(result, WorkerDiedError | EpisodeError):
                    raise result
                ended[number] = result
                while due in ended:
                    yield ended.pop(due)
                    due += 1
        except EpisodeError as error:
            raise InputError(f"Policy {policy!r}: {error.reason}") from None

    def close(self) -> None:
        for driver in self.drivers.values():
            driver.close()
        self._pool.close()

    @cached_property
    def _introduction(self) -> tuple[Setup, ...]:
        """Made late, when the code of the tasks has been imported too."""
        code = bundle_user_code() if self._on_ray else []
        parcels = (*code, *(sent.parcel for sent in self._sent.values() if sent.parcel))
        return (Setup(methodcaller("accept", self._sent, self._usual, code), parcels),) * self.apart


def _measure_gpu_memory() -> int:
    """Return the bytes that PyTorch's tensors hold on all GPUs, without loading it or starting CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return sum(torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count()))


def _packed(runner: PolicyRunner, travels: bool) -> SentPolicy:
    name, files = runner.name, runner.loaded_files
    policy, parcel = runner.loader.bundle(runner.source) if travels else (runner.source, None)
    try:
        return SentPolicy((cloudpickle if travels else pickle).dumps(policy), files, parcel)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"Policy {name!r} cannot be sent to a worker: {error}. {SEND_BY_NAME}") from error
