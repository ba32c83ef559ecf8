"""Time a training step on one and two threads, and compare the CPU kernels with the hardware's limits."""

import ctypes
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.cpu_work import KernelCost, count_fusion_cost, count_rendering_cost, count_training_cost
from benchmarks.fusion_frames import TRUNCATION_M, VOXEL_SIZE_M, read_fusion_views
from benchmarks.product import build_real_scene
from benchmarks.splat_scenes import SplatScene
from benchmarks.timing import Rows, Times, read_clock, require_agreement, time_alternately
from benchmarks.training_step import TrainingStep, compute_step_gradients
from cuda_kernels.backends.cpu import CPU, CpuBackend
from cuda_kernels.batch_renderer import BatchRenderer
from cuda_kernels.morton import compute_morton_order
from cuda_kernels.tsdf import DepthView, TsdfVolume
from reconstruct.scans.views import transform_views
from reconstruct.splats.photos import make_photos
from simbridge.scene import load_scene

IMAGE_SHAPE = (480, 640)
FRAMES = 8
ROUNDS = 15
STREAMED_FLOATS = 1 << 26  # In each of two arrays: far more than any cache holds.


def threads(data: Path, out: Path) -> Rows:
    """Time a training step on one thread and on two, after checking that the gradients are equal."""
    yield ["Splats", "One thread", "Two threads", "Ratio", "Agreement"]
    for splats, _ in _load_backgrounds(data, out):
        gradients = partial(compute_step_gradients, splats.gaussians, splats.photos[0])
        pairs = zip(
            *(_run_on_threads(count, gradients).parameters.tensors() for count in (1, 2)), strict=True
        )
        equal = all(torch.equal(*pair) for pair in pairs)
        finding = require_agreement(equal, "gradients equal bit for bit" if equal else "the gradients differ")
        works = (partial(_run_on_threads, count, TrainingStep(splats)) for count in (1, 2))
        one, two = time_alternately(*works, rounds=ROUNDS, calls=len(splats.photos), warm_up=1)
        yield [str(splats), str(one), str(two), f"{one.median / two.median:.2f}x", finding]


def cpu_limits(data: Path, out: Path) -> Rows:
    """Compare each kernel with the memory and arithmetic limits, on the first scene with 640x480 frames."""
    yield ["Work", "Kernel", "Time", "Bytes", "Operations", "Of the memory limit", "Of the arithmetic limit"]
    bytes_a_second, operations_a_second = _measure_hardware_limits()
    yield [
        "The limits",
        "",
        "1 s",
        f"{bytes_a_second / 1e9:.1f} GB",
        f"{operations_a_second / 1e9:.0f} G",
        "",
        "",
    ]
    for splats, views in _load_backgrounds(data, out):
        for name, run, counted in _list_operations(splats, views[0]):
            times = _time_kernels(run)
            for kernel, work in counted.items():
                seconds = times[kernel].median
                amounts = [f"{work.bytes / 1e6:.0f} MB", f"{work.operations / 1e6:.0f} M"]
                shares = (work.bytes / bytes_a_second, work.operations / operations_a_second)
                cells = [str(times[kernel]), *amounts, *(f"{share / seconds:.0%}" for share in shares)]
                yield [f"{splats.name}: {name}", kernel, *cells]
        return


def _load_backgrounds(data: Path, out: Path) -> Iterator[tuple[SplatScene, list[DepthView]]]:
    """Yield the background splats of each scan with 640x480 frames, in Morton order as in training."""
    for name, views in read_fusion_views(data, FRAMES):
        if views[0].depth.shape == IMAGE_SHAPE:
            scene = load_scene(build_real_scene(data / "scans" / name, out), device="cpu")
            gaussians = scene.splats.gaussians[scene.splats.bodies == 0]
            photos = make_photos(transform_views(views, np.array(scene.manifest.scene_from_scan)), CPU)
            yield SplatScene(name, gaussians[compute_morton_order(gaussians.means)], photos, 1.0), views


def _list_operations(
    splats: SplatScene, view: DepthView
) -> Iterator[tuple[str, Callable[[], object], dict[str, KernelCost]]]:
    gaussians, photo = splats.gaussians, splats.photos[0]
    yield (
        "a training step",
        TrainingStep(replace(splats, photos=[photo])),
        count_training_cost(gaussians, photo),
    )
    renderer = BatchRenderer(gaussians, torch.zeros(len(gaussians), dtype=torch.int32), 1, (0, 0, 0))
    yield "a picture", partial(renderer.render, photo.camera), count_rendering_cost(gaussians, photo.camera)
    volume = TsdfVolume(VOXEL_SIZE_M, TRUNCATION_M)
    volume.integrate(view)
    yield "fusing a frame", partial(volume.integrate, view), count_fusion_cost(volume, view)


def _run_on_threads(count: int, work: Callable[[], Any]) -> Any:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return work()
    finally:
        torch.set_num_threads(before)


def _measure_hardware_limits() -> tuple[float, float]:
    """Return the peak bytes per second of an array sum, and the peak multiply-adds per second."""
    total, term = torch.ones(2, STREAMED_FLOATS)
    with TemporaryDirectory() as folder, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        source, library = Path(__file__).with_name("multiply_adds.cpp"), Path(folder, "multiply_adds.so")
        flags = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        loop = ctypes.CDLL(str(library)).multiply_adds
        loop.restype = ctypes.c_double

        def multiply() -> float:
            return sum(pool.map(loop, [(ctypes.c_float * 256)(0.5) for _ in range(torch.get_num_threads())]))

        streaming, multiplying = time_alternately(lambda: total.add_(term), multiply)
        return 3 * total.nbytes / min(streaming.seconds), multiply() / min(multiplying.seconds)


def _time_kernels(work: Callable[[], object]) -> dict[str, Times]:
    """Time each kernel that `work` calls. Several calls of one kernel are summed."""
    rounds: list[dict[str, float]] = []
    call = CpuBackend.call

    def timed(backend: CpuBackend, kernel: str, *arguments: Any) -> None:
        started = read_clock()
        call(backend, kernel, *arguments)
        rounds[-1][kernel] += read_clock() - started

    work()
    with patch.object(CpuBackend, "call", timed):
        for _ in range(ROUNDS):
            rounds.append(defaultdict(float))
            work()
    return {kernel: Times([each[kernel] for each in rounds]) for kernel in rounds[0]}
