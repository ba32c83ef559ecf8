"""Open a worker pool, assign jobs to its workers as they become idle, and retry the jobs of lost workers."""

import logging
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from simbridge.parallel.file_transfer import FileBundle
from simbridge.parallel.pool import ProcessPool, W, WorkerDiedError, WorkerPool
from simbridge.parallel.resources import WorkerResources, plan_local_workers

logger = logging.getLogger(__name__)

Key = TypeVar("Key")  # Identifies a job to the caller.

# Attempts per job, by the worker's exit code. These exits have outside causes, unless a job exhausts memory.
MAX_JOB_ATTEMPTS = {None: 4, -signal.SIGKILL: 2, -signal.SIGTERM: 2}


@dataclass(frozen=True, eq=False)
class WorkerSetup(Generic[W]):
    """A call that prepares a worker for jobs. A worker that is already prepared does not repeat it."""

    call: Callable[[W], object]
    files: tuple[FileBundle, ...] = ()


@dataclass(frozen=True, eq=False)
class JobGroup(Generic[W, Key]):
    """Jobs that need the same worker setups. `jobs` lazily yields a key and a call for each."""

    setups: tuple[WorkerSetup[W], ...]
    jobs: Iterator[tuple[Key, Callable[[W], object]]]


@dataclass(frozen=True)
class _Job:
    group: JobGroup[Any, Any]
    key: Any
    call: Callable[[Any], object]
    attempts: int = 1


class Scheduler(Generic[W]):
    """A job scheduler for one pool, which remembers the setups that each worker has run."""

    def __init__(self, pool: WorkerPool[W]) -> None:
        self._pool = pool
        self._setups: dict[int, tuple[WorkerSetup[W], ...]] = {}

    def run(self, groups: Iterable[JobGroup[W, Key]]) -> Iterator[tuple[Key, Any]]:
        """Yield each job's key and result as it finishes. An abandoned job yields its `WorkerDiedError`."""
        waiting = list(groups)
        retries: deque[_Job] = deque()
        running: dict[int, _Job] = {}
        while True:
            for index in self._pool.list_idle():
                job = retries.popleft() if retries else self._choose_job(index, waiting, running)
                if job is None:
                    break
                self._submit(index, job)
                running[index] = job
            if not (running or retries or waiting):
                return
            for index, result in self._pool.collect().items():
                job = running.pop(index)
                if isinstance(result, WorkerDiedError):
                    del self._setups[index]
                    if job.attempts < MAX_JOB_ATTEMPTS.get(result.code, 1):
                        logger.warning("A worker %s. Its job is run again.", result.description)
                        retries.append(replace(job, attempts=job.attempts + 1))
                        continue
                yield job.key, result

    def _choose_job(
        self, index: int, waiting: list[JobGroup[W, Key]], running: dict[int, _Job]
    ) -> _Job | None:
        """Take a job from a group that this worker is set up for, or else the group with fewest workers."""
        worker_counts = Counter(job.group for job in running.values())
        setups = self._setups.get(index)
        while waiting:
            chosen = min(waiting, key=lambda group: (group.setups != setups, worker_counts[group]))
            if job := next(chosen.jobs, None):
                return _Job(chosen, *job)
            waiting.remove(chosen)
        return None

    def _submit(self, index: int, job: _Job) -> None:
        missing = [setup for setup in job.group.setups if setup not in self._setups.get(index, ())]
        self._setups[index] = job.group.setups
        files = [bundle for setup in missing for bundle in setup.files]
        self._pool.submit(index, partial(_set_up_and_call, [s.call for s in missing], job.call), files)


def _set_up_and_call(setups: list[Callable[[W], object]], call: Callable[[W], object], worker: W) -> object:
    for set_up in setups:
        set_up(worker)
    return call(worker)


def open_pool(
    make_worker: Callable[[], W],
    workers: int | None,
    resources: WorkerResources,
    device: str,
    *,
    ray: bool,
    max_workers: int | None = None,
    single_use: bool = False,
    shared_paths: Sequence[Path] = (),
) -> WorkerPool[W]:
    """Start `workers` workers, by default as many as `resources` leave room for, and up to `max_workers`.

    With `single_use`, each call gets a new process. A Ray node is used only if it sees the `shared_paths`.
    """
    if ray:
        from simbridge.parallel.ray_pool import RayPool  # Ray is an optional dependency.

        return RayPool(make_worker, workers, resources, device, max_workers, single_use, shared_paths)
    count = len(plan_local_workers(workers, resources, device)[:max_workers])
    return ProcessPool(make_worker, plan_local_workers(count, resources, device), single_use=single_use)
