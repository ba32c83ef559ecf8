"""Compare each CUDA kernel with the hardware's limits, using the counters of Nsight Compute."""

import csv
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.environment_batch import make_environment_batch
from benchmarks.splat_scenes import MILLION, generate_splat_scene
from benchmarks.timing import Rows
from benchmarks.training_step import TrainingStep
from cuda_kernels.backends.cuda import KERNEL_FILES

DURATION_METRIC = "gpu__time_duration.sum"
UTILIZATION_METRICS = {
    "Memory bandwidth": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "Instruction slots": "sm__issue_active.avg.pct_of_peak_sustained_elapsed",
    "Shared memory and L1": "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
}
OPERATIONS = ("A training step", "64 moving cameras", "64 fixed cameras")


def gpu_limits(data: Path, out: Path) -> Rows:
    """Profile this module under `ncu`. The launches of a kernel within one operation are summed."""
    if shutil.which("ncu") is None:
        yield ["Not measured: Nsight Compute (ncu) is not installed"]
        return
    yield ["Work", "Kernel", "Time", *UTILIZATION_METRICS]
    metrics = [DURATION_METRIC, *UTILIZATION_METRICS.values()]
    options = "--csv --page raw --print-units base --clock-control none --profile-from-start off --nvtx"
    command = ["ncu", *options.split(), "--metrics", ",".join(metrics), sys.executable, "-m", __name__]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    launches = defaultdict(list)
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        if row["Kernel Name"] in KERNEL_FILES:
            work = next(work for work in OPERATIONS if any(work in cell for cell in row.values()))
            launches[work, row["Kernel Name"]].append([float(row[m].replace(",", "")) for m in metrics])
    for names, counters in launches.items():
        times, *shares = np.transpose(counters)
        yield [
            *names,
            f"{times.sum() / 1e6:.2f} ms",
            *(f"{np.average(s, weights=times):.0f}%" for s in shares),
        ]


def _run_profiled_operations() -> None:
    splats = generate_splat_scene(MILLION, torch.device("cuda"))
    moving, fixed = (make_environment_batch(splats, 64, fixed) for fixed in (False, True))
    works: tuple[Callable[[], object], ...] = (
        TrainingStep(splats),
        partial(moving.renderer.render, moving.views()),
        partial(fixed.renderer.render, fixed.views(), fixed.renderer.cache_static_layer(fixed.views()[:1])),
    )
    for name, work in zip(OPERATIONS, works, strict=True):
        work()
        with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(name):
            work()


if __name__ == "__main__":
    _run_profiled_operations()
