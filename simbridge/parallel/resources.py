"""Decide how many workers fit on a machine, and divide its cores and GPUs among them."""

import logging
import math
from dataclasses import dataclass

import psutil

from reconstruct.runtime.devices import list_usable_gpus
from reconstruct.runtime.threads import count_usable_cores

logger = logging.getLogger(__name__)

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


@dataclass(frozen=True)
class WorkerResources:
    """The resources that one worker needs. They decide the number of workers unless the user gives one."""

    cores: int
    gigabytes: float
    max_per_gpu: int  # With 0, the workers use no GPU, so GPUs set no limit.

    def count_fitting(self, cores: float, memory: float, gpus: int) -> int:
        """Return how many workers fit on a machine with `memory` bytes, and at least one."""
        by_gpus = self.max_per_gpu * gpus or math.inf
        return max(1, int(min(cores // self.cores, memory / 1e9 // self.gigabytes, by_gpus)))


BUILD_RESOURCES = WorkerResources(cores=4, gigabytes=3.0, max_per_gpu=2)
ROLLOUT_RESOURCES = WorkerResources(cores=1, gigabytes=1.0, max_per_gpu=8)


def make_worker_environment(threads: int, gpu: str | None) -> dict[str, str]:
    counts = dict.fromkeys(THREAD_VARIABLES, str(threads))
    return counts if gpu is None else counts | {"CUDA_VISIBLE_DEVICES": gpu}


def plan_local_workers(
    workers: int | None, resources: WorkerResources, device: str = "auto"
) -> list[dict[str, str]]:
    """Return each worker's environment variables. By default there are as many workers as fit here."""
    cores, gpus = count_usable_cores(), list_usable_gpus(device)
    count = len(gpus)
    workers = workers or resources.count_fitting(cores, psutil.virtual_memory().available, count)
    if workers > resources.max_per_gpu * count > 0:
        workers = resources.max_per_gpu * count
        logger.info("A GPU takes %d workers, so there are %d.", resources.max_per_gpu, workers)
    return [
        make_worker_environment(max(1, (cores + number) // workers), gpus[number % count] if gpus else None)
        for number in range(workers)
    ]
