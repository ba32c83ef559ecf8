"""A training step on one thread and on two, and how near each main CPU kernel is to the machine's limits."""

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

from benchmarks.cpu_work import Work, drawing_work, fusion_work, training_work
from benchmarks.fusion_frames import TRUNCATION, VOXEL, scans_to_fuse
from benchmarks.product import built
from benchmarks.scenes import Splats
from benchmarks.steps import OurStep
from benchmarks.timing import Rows, Times, agreement, in_turns, now
from cuda_kernels.backends.cpu import CPU, CpuBackend
from cuda_kernels.batch_renderer import BatchRenderer
from cuda_kernels.morton import compute_morton_order
from cuda_kernels.tsdf import DepthView, TsdfVolume
from reconstruct.scans.views import transform_views
from reconstruct.splats.photos import make_photos
from reconstruct.splats.training import DEFAULT_RASTERIZER, compute_gradients
from simbridge.scene import load_scene

SIZE = (480, 640)
FRAMES = 8
ROUNDS = 15
STREAMED_FLOATS = 1 << 26  # In each of two arrays: far more than any cache holds.


def threads(data: Path, out: Path) -> Rows:
    yield ["Splats", "One thread", "Two threads", "Ratio", "Agreement"]
    for splats, _ in _scenes(data, out):
        gradients = partial(
            compute_gradients, splats.gaussians, splats.photos[0], (0, 0, 0), DEFAULT_RASTERIZER
        )
        pairs = zip(*(_on(count, gradients).parameters.tensors() for count in (1, 2)), strict=True)
        equal = all(torch.equal(*pair) for pair in pairs)
        finding = agreement(equal, "gradients equal bit for bit" if equal else "the gradients differ")
        works = (partial(_on, count, OurStep(splats)) for count in (1, 2))
        one, two = in_turns(*works, rounds=ROUNDS, calls=len(splats.photos), warm_up=1)
        yield [str(splats), str(one), str(two), f"{one.median / two.median:.2f}x", finding]


def cpu_limits(data: Path, out: Path) -> Rows:
    """On the first scene that fits. `cpu_work.py` does the counting."""
    yield ["Work", "Kernel", "Time", "Bytes", "Operations", "Of the memory limit", "Of the arithmetic limit"]
    bytes_a_second, operations_a_second = _limits()
    yield [
        "The limits",
        "",
        "1 s",
        f"{bytes_a_second / 1e9:.1f} GB",
        f"{operations_a_second / 1e9:.0f} G",
        "",
        "",
    ]
    for splats, views in _scenes(data, out):
        for name, run, counted in _works(splats, views[0]):
            times = _kernel_times(run)
            for kernel, work in counted.items():
                seconds = times[kernel].median
                amounts = [f"{work.bytes / 1e6:.0f} MB", f"{work.operations / 1e6:.0f} M"]
                shares = (work.bytes / bytes_a_second, work.operations / operations_a_second)
                cells = [str(times[kernel]), *amounts, *(f"{share / seconds:.0%}" for share in shares)]
                yield [f"{splats.name}: {name}", kernel, *cells]
        return


def _scenes(data: Path, out: Path) -> Iterator[tuple[Splats, list[DepthView]]]:
    """The background of each built scene whose frames are 640x480, in the order that training keeps."""
    for name, views in scans_to_fuse(data, FRAMES):
        if views[0].depth.shape == SIZE:
            scene = load_scene(built(data / "scans" / name, out), device="cpu")
            gaussians = scene.splats.gaussians[scene.splats.bodies == 0]
            photos = make_photos(transform_views(views, np.array(scene.manifest.scene_from_scan)), CPU)
            yield Splats(name, gaussians[compute_morton_order(gaussians.means)], photos, 1.0), views


def _works(splats: Splats, view: DepthView) -> Iterator[tuple[str, Callable[[], object], dict[str, Work]]]:
    gaussians, photo = splats.gaussians, splats.photos[0]
    yield "a training step", OurStep(replace(splats, photos=[photo])), training_work(gaussians, photo)
    stage = BatchRenderer(gaussians, torch.zeros(len(gaussians), dtype=torch.int32), 1, (0, 0, 0))
    yield "a picture", partial(stage.render, photo.camera), drawing_work(gaussians, photo.camera)
    volume = TsdfVolume(VOXEL, TRUNCATION)
    volume.integrate(view)
    yield "fusing a frame", partial(volume.integrate, view), fusion_work(volume, view)


def _on(count: int, work: Callable[[], Any]) -> Any:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return work()
    finally:
        torch.set_num_threads(before)


def _limits() -> tuple[float, float]:
    """The best of several tries: bytes a second in a sum of arrays, and multiply-adds on every thread."""
    total, term = torch.ones(2, STREAMED_FLOATS)
    with TemporaryDirectory() as folder, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        source, library = Path(__file__).with_name("multiply_adds.cpp"), Path(folder, "multiply_adds.so")
        flags = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        loop = ctypes.CDLL(str(library)).multiply_adds
        loop.restype = ctypes.c_double

        def multiply() -> float:
            return sum(pool.map(loop, [(ctypes.c_float * 256)(0.5) for _ in range(torch.get_num_threads())]))

        streaming, multiplying = in_turns(lambda: total.add_(term), multiply)
        return 3 * total.nbytes / min(streaming.seconds), multiply() / min(multiplying.seconds)


def _kernel_times(work: Callable[[], object]) -> dict[str, Times]:
    """The calls of a kernel in one piece of work are summed."""
    rounds: list[dict[str, float]] = []
    call = CpuBackend.call

    def timed(backend: CpuBackend, kernel: str, *arguments: Any) -> None:
        started = now()
        call(backend, kernel, *arguments)
        rounds[-1][kernel] += now() - started

    work()
    with patch.object(CpuBackend, "call", timed):
        for _ in range(ROUNDS):
            rounds.append(defaultdict(float))
            work()
    return {kernel: Times([each[kernel] for each in rounds]) for kernel in rounds[0]}
