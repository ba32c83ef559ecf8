"""Choose where a pool's workers run: on this machine or on a Ray cluster."""

from collections.abc import Callable, Sequence
from pathlib import Path

from simbridge.parallel.pool import ProcessPool, W, WorkerPool
from simbridge.parallel.resources import WorkerResources, plan_local_workers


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
