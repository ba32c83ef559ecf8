"""Each worker's share of a machine's cores and GPUs."""

import logging
import math
from dataclasses import dataclass

from reconstruct.runtime.cores import usable_cores
from reconstruct.runtime.devices import list_usable_gpus

logger = logging.getLogger(__name__)

THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


@dataclass(frozen=True)
class WorkerResources:
    """Those of one worker, when nobody says how many there are to be."""

    cores: int
    gigabytes: float
    on_a_gpu: int  # The most workers that one is given. With 0, they do not use it, and it sets no limit.

    def room_in(self, cores: float, memory: float, gpus: int) -> int:
        by_gpus = self.on_a_gpu * gpus or math.inf
        return max(1, int(min(cores // self.cores, memory / 1e9 // self.gigabytes, by_gpus)))


BUILD_RESOURCES = WorkerResources(cores=4, gigabytes=3.0, on_a_gpu=2)
ROLLOUT_RESOURCES = WorkerResources(cores=1, gigabytes=1.0, on_a_gpu=8)


def environment_for(threads: int, gpu: str | None) -> dict[str, str]:
    counts = dict.fromkeys(THREAD_COUNTS, str(threads))
    return counts if gpu is None else counts | {"CUDA_VISIBLE_DEVICES": gpu}


def plan_local_workers(
    workers: int | None, needs: WorkerResources, device: str = "auto"
) -> list[dict[str, str]]:
    """The environment of each worker. Without a number, there are as many as this machine has room for."""
    import psutil

    cores, gpus = usable_cores(), list_usable_gpus(device)
    count = len(gpus)
    workers = workers or needs.room_in(cores, psutil.virtual_memory().available, count)
    if workers > needs.on_a_gpu * count > 0:
        logger.info(
            "A GPU takes %d workers, so there are %d.", needs.on_a_gpu, workers := needs.on_a_gpu * count
        )
    return [
        environment_for(max(1, (cores + number) // workers), gpus[number % count] if gpus else None)
        for number in range(workers)
    ]
