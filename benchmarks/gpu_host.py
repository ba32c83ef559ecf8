"""Check and time the CUDA kernels in one call: `python -m benchmarks.gpu_host -o OUT`, in a checkout.

The checks and the timings need only PyTorch, NumPy and cuda-core, and no install of the project. The tests
and the comparisons with peers follow where their packages are present. Each result is saved as it arrives.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.timing import Rows, read_clock, time_alternately
from cuda_kernels.adam import VisibleAdam
from cuda_kernels.backends.cuda import CudaBackend
from cuda_kernels.backends.interface import KernelArgument, get_backend
from cuda_kernels.batch_renderer import BatchRenderer
from cuda_kernels.checks import CHECKS
from cuda_kernels.gpus.driver import query_driver
from cuda_kernels.gpus.toolchain import read_toolchain
from cuda_kernels.gpus.verification import verify_gpu
from cuda_kernels.known_answers.fusion import TRUNCATION_VOXELS, generate_frames
from cuda_kernels.known_answers.splats import BACKGROUND, BODY_COUNT, generate_scene
from cuda_kernels.known_answers.workload import REALISTIC_WORKLOAD, Workload
from cuda_kernels.loss import compute_color_loss, compute_depth_gradient
from cuda_kernels.rasterize import render, render_backward
from cuda_kernels.tsdf import TsdfVolume

ROOT = Path(__file__).parents[1]
LARGE_WORKLOAD = replace(REALISTIC_WORKLOAD, width=1280, height=720, gaussians=1_000_000, environments=64)
POLICY_IMAGE_PX = 224
NEGLIGIBLE_RATE = 1e-8  # The Gaussians barely move, so every step does the same work.

# The GPU parts of `python -m benchmarks`, with the packages that each needs in addition to SCAN_PACKAGES.
SCAN_PACKAGES = ("scipy", "cv2", "PIL", "rich", "psutil", "chardet")
PARTS = {
    "gpu_fusion": (),
    "gpu_scaling": (),
    "gpu_step": ("gsplat",),
    "gpu_environments": ("gsplat",),
    "gpu_limits": (),
    "gpu_convergence": ("gsplat",),
}


def time_kernels(device: torch.device, workload: Workload) -> Rows:
    """Time every launch of the checks, waiting for the GPU before and after it. A first pass warms up."""
    backend = get_backend(device)
    assert isinstance(backend, CudaBackend)
    launch = backend.launcher
    seconds: defaultdict[str, float] = defaultdict(float)
    launches: Counter[str] = Counter()

    def launch_timed(kernel: str, blocks: int, arguments: Sequence[KernelArgument | None]) -> None:
        started = read_clock()
        launch(kernel, blocks, arguments)
        seconds[kernel] += read_clock() - started
        launches[kernel] += 1

    try:
        for launcher in (launch, launch_timed):
            backend.launcher = launcher
            for check in CHECKS.values():
                check(device, workload)
    finally:
        backend.launcher = launch
    yield ["Kernel", "Launches", "Mean time"]
    for kernel, count in sorted(launches.items()):
        yield [kernel, str(count), f"{1000 * seconds[kernel] / count:.3f} ms"]


def time_operations(device: torch.device, workloads: Sequence[Workload], rounds: int = 9) -> Rows:
    yield ["Work", "Gaussians", "Time"]
    for workload in workloads:
        for name, work in _prepare_operations(device, workload):
            yield [name, f"{workload.gaussians:,}", str(time_alternately(work, rounds=rounds, warm_up=1)[0])]


def _prepare_operations(
    device: torch.device, workload: Workload
) -> Iterator[tuple[str, Callable[[], object]]]:
    size = f"{workload.width}x{workload.height}"
    gaussians, bodies, view = generate_scene(workload, view_count=1)
    optimizer, bodies, view = VisibleAdam(gaussians.to(device)), bodies.to(device), view.to(device)
    photo = render(optimizer.gaussians, view, bodies, BACKGROUND)

    def train() -> None:
        rendering = render(optimizer.gaussians, view, bodies)
        _, d_color = compute_color_loss(rendering.color, photo.color)
        d_opacity, d_depth = compute_depth_gradient(rendering, photo.depth, weight=1.0, knee=0.1)
        optimizer.step(render_backward(rendering, d_color, d_opacity, d_depth), [NEGLIGIBLE_RATE] * 6)

    yield f"A training step at {size}", train

    side = min(POLICY_IMAGE_PX, workload.height)
    scene = generate_scene(replace(workload, width=side, height=side), workload.environments)
    renderer = BatchRenderer(scene.gaussians.to(device), scene.bodies, BODY_COUNT, BACKGROUND)
    static_layer = renderer.cache_static_layer(scene.views[:1])
    environments = f"{workload.environments} environments at {side}x{side}"
    yield environments, lambda: renderer.render(scene.views)
    yield f"{environments}, over a backdrop", lambda: renderer.render(scene.views, static_layer)

    frames = [frame.to(device) for frame in generate_frames(workload)]
    volume = TsdfVolume(workload.voxel_size_m, TRUNCATION_VOXELS * workload.voxel_size_m, device)
    yield f"Integrating {len(frames)} frames of {size}", lambda: volume.integrate(*frames)
    yield f"Carving a frame into {volume.block_count:,} blocks", lambda: volume.carve(frames[0])
    yield "Extracting their mesh", volume.extract


def list_commands(data: Path | None, out: Path) -> Iterator[tuple[str, Sequence[str], list[str]]]:
    """Yield each further step's name, the packages that it needs and its arguments to Python."""
    tests = ["-m", "pytest", "-q", "-m", "gpu", "tests/cuda_kernels"]
    yield "tests", ("pytest", "scipy", "psutil"), tests
    for part, packages in PARTS.items():
        arguments = ["-m", "benchmarks", str(data or out), "-o", str(out), "--only", part]
        yield part, (*SCAN_PACKAGES, *packages), arguments


def run_commands(data: Path | None, out: Path, deadline: float) -> Rows:
    """Run each step in its own process, so that a failure or a timeout loses no other result."""
    yield ["Step", "Outcome"]
    for name, packages, arguments in list_commands(data, out):
        if missing := [package for package in packages if find_spec(package) is None]:
            yield [name, f"skipped: it needs {', '.join(missing)}"]
            continue
        with (out / f"{name}.log").open("w") as log:
            try:
                status = subprocess.run(
                    [sys.executable, "-u", *arguments],
                    cwd=ROOT,
                    stdout=log,
                    stderr=log,
                    timeout=deadline - time.monotonic(),
                ).returncode
                outcome = "failed" if status else "ran"
            except subprocess.TimeoutExpired:
                outcome = "out of time"
        yield [name, f"{outcome}: see {name}.log"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_host", description=__doc__)
    parser.add_argument(
        "data", type=Path, nargs="?", help="a folder with scans/, for the comparisons with peers"
    )
    parser.add_argument("-o", "--out", type=Path, required=True, help="the folder for results and logs")
    parser.add_argument(
        "--max-seconds", type=float, default=3600, help="when to stop the tests and comparisons"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + options.max_seconds
    driver = query_driver()
    if not driver.gpus:
        sys.exit(driver.failure or "There is no NVIDIA GPU.")
    out, gpu = options.out.resolve(), driver.gpus[0]
    out.mkdir(parents=True, exist_ok=True)
    tables: dict[str, list[list[str]]] = {}

    def report(title: str, rows: Rows) -> None:
        print(f"\n## {title}\n")
        table = tables[title] = []
        for row in rows:
            print(f"| {' | '.join(row)} |" + ("" if table else f"\n{'|---' * len(row)}|"), flush=True)
            table.append(row)
            (out / "gpu_host.json").write_text(json.dumps(tables, indent=1) + "\n")

    report("Machine", iter([["GPU", "Driver", "Libraries"], [str(gpu), str(driver), str(read_toolchain())]]))
    started = time.monotonic()
    verdict = verify_gpu(driver, gpu, recheck=True)
    header = ["Check", f"Result, after {time.monotonic() - started:.0f} s in all"]
    report("Known answers", iter([header, *([result.name, result.summary] for result in verdict.results)]))
    if verdict.obstacle is not None:
        sys.exit(f"{gpu} is not usable. {verdict.obstacle}")
    device = torch.device("cuda", gpu.index)
    report("Kernels", time_kernels(device, REALISTIC_WORKLOAD))
    report("Operations", time_operations(device, (REALISTIC_WORKLOAD, LARGE_WORKLOAD)))
    torch.cuda.empty_cache()
    report("Further steps", run_commands(options.data and options.data.resolve(), out, deadline))
    sys.exit(any(outcome.startswith("failed") for _, outcome in tables["Further steps"]))


if __name__ == "__main__":
    main()
