"""How time and memory grow at ten times the Gaussians, and at ten times the views."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.crowds import crowd_in
from benchmarks.scenes import MILLION, Splats, generated
from benchmarks.steps import OurStep, peak_on_gpu
from benchmarks.timing import Rows, in_turns

VIEWS = 8

Maker = Callable[[], Callable[[], object]]


def scaling(data: Path, out: Path) -> Rows:
    return _table(torch.device("cpu"), _peak_in_a_new_process)


def gpu_scaling(data: Path, out: Path) -> Rows:
    return _table(torch.device("cuda"), peak_on_gpu)


def _table(device: torch.device, peak: Callable[[Maker], int]) -> Rows:
    """The smaller scene is every tenth Gaussian of the larger, so the splats are the same size in both."""
    yield ["Work", "Ten times the", "Time", "At ten times", "Growth", "Memory", "At ten times", "Growth"]
    whole = generated(MILLION, device)
    whole = replace(whole, photos=whole.photos[:1])
    tenth = replace(whole, gaussians=whole.gaussians[::10].map(torch.Tensor.contiguous))
    few = partial(_drawing, tenth, VIEWS)
    cases: list[tuple[str, str, Maker, Maker]] = [
        ("A training step", "Gaussians", partial(OurStep, tenth), partial(OurStep, whole)),
        (f"{VIEWS} environments", "Gaussians", few, partial(_drawing, whole, VIEWS)),
        (f"{VIEWS} environments", "views", few, partial(_drawing, tenth, 10 * VIEWS)),
    ]
    for work, grown, *makers in cases:
        small, large = in_turns(*(make() for make in makers), rounds=5, warm_up=1)
        less, more = map(peak, makers)
        memory = [f"{less / 1e6:.0f} MB", f"{more / 1e6:.0f} MB", f"{more / less:.1f}x"]
        yield [work, grown, str(small), str(large), f"{large.median / small.median:.1f}x", *memory]


def _drawing(splats: Splats, environments: int) -> Callable[[], object]:
    crowd = crowd_in(splats, environments, fixed=False)
    return partial(crowd.stage.render, crowd.views())


def _peak_in_a_new_process(make: Maker) -> int:
    """This one has freed memory, which it would use again unseen."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_peak_here, make).result()


def _peak_here(make: Maker) -> int:
    before = _status("VmRSS")
    work = make()
    for _ in range(2):
        work()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    """In bytes, as Linux reports it."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields[field].split()[0])
