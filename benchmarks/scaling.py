"""Measure how time and memory grow with ten times the Gaussians, and with ten times the views."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.environment_batch import make_environment_batch
from benchmarks.splat_scenes import MILLION, SplatScene, generate_splat_scene
from benchmarks.timing import Rows, time_alternately
from benchmarks.training_step import TrainingStep, measure_gpu_peak

VIEWS = 8

OperationFactory = Callable[[], Callable[[], object]]


def scaling(data: Path, out: Path) -> Rows:
    return _tabulate_growth(torch.device("cpu"), _measure_peak_in_subprocess)


def gpu_scaling(data: Path, out: Path) -> Rows:
    return _tabulate_growth(torch.device("cuda"), measure_gpu_peak)


def _tabulate_growth(device: torch.device, peak: Callable[[OperationFactory], int]) -> Rows:
    """Compare a scene with every tenth of its Gaussians, so that the splats have the same size in both."""
    yield ["Work", "Ten times the", "Time", "At ten times", "Growth", "Memory", "At ten times", "Growth"]
    whole = generate_splat_scene(MILLION, device)
    whole = replace(whole, photos=whole.photos[:1])
    tenth = replace(whole, gaussians=whole.gaussians[::10].map(torch.Tensor.contiguous))
    few = partial(_prepare_rendering, tenth, VIEWS)
    cases: list[tuple[str, str, OperationFactory, OperationFactory]] = [
        ("A training step", "Gaussians", partial(TrainingStep, tenth), partial(TrainingStep, whole)),
        (f"{VIEWS} environments", "Gaussians", few, partial(_prepare_rendering, whole, VIEWS)),
        (f"{VIEWS} environments", "views", few, partial(_prepare_rendering, tenth, 10 * VIEWS)),
    ]
    for work, grown, *makers in cases:
        small, large = time_alternately(*(make() for make in makers), rounds=5, warm_up=1)
        less, more = map(peak, makers)
        memory = [f"{less / 1e6:.0f} MB", f"{more / 1e6:.0f} MB", f"{more / less:.1f}x"]
        yield [work, grown, str(small), str(large), f"{large.median / small.median:.1f}x", *memory]


def _prepare_rendering(splats: SplatScene, environments: int) -> Callable[[], object]:
    batch = make_environment_batch(splats, environments, fixed=False)
    return partial(batch.renderer.render, batch.views())


def _measure_peak_in_subprocess(make: OperationFactory) -> int:
    """Measure peak memory in a new process, since this process would reuse memory that it has freed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_peak, make).result()


def _measure_peak(make: OperationFactory) -> int:
    before = _read_memory_bytes("VmRSS")
    work = make()
    for _ in range(2):
        work()
    return _read_memory_bytes("VmHWM") - before


def _read_memory_bytes(field: str) -> int:
    """Read a memory field of Linux's /proc/self/status."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields[field].split()[0])
