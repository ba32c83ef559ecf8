"""Who runs the physics: `EnvWorker`s in worker processes, or one in this process."""

from collections.abc import Callable, Sequence
from typing import Any

from simbridge.envs.env_worker import EnvWorker
from simbridge.parallel.worker_process import Worker


class WorkerGroup:
    """With no `workers`, all is done in this process, and nothing is pickled."""

    def __init__(self, workers: int) -> None:
        self._here = EnvWorker()
        self._workers = [Worker(EnvWorker, runs_user_code=False) for _ in range(workers)]

    def __len__(self) -> int:
        return len(self._workers) or 1

    def each(self, calls: Sequence[Callable[[EnvWorker], Any]]) -> list[Any]:
        """Make one call at each worker, all at the same time."""
        if not self._workers:
            return [call(self._here) for call in calls]
        for worker, call in zip(self._workers, calls, strict=True):
            worker.send(call)
        return [worker.receive() for worker in self._workers]

    def close(self) -> None:
        self._here.close()
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.stop()
