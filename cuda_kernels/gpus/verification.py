"""Run the known-answer checks in a child process, once for each GPU, driver, toolchain and kernel source."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

import torch

from cuda_kernels.checks import CHECKS, CheckResult, run_check
from cuda_kernels.gpus.child import run_in_child
from cuda_kernels.gpus.driver import Driver, Gpu
from cuda_kernels.gpus.toolchain import Toolchain, find_incompatibility, read_toolchain
from cuda_kernels.installation import get_cache_home

MAX_CHECK_SECONDS = 300.0  # For all checks together, with loading PyTorch and compiling the kernels.
PACKAGE_FOLDER = Path(__file__).parents[1]
SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".h")


@dataclass(frozen=True)
class GpuVerdict:
    obstacle: str | None  # Why the GPU must not be used. None means that it passed every check.
    results: tuple[CheckResult, ...] = ()


def verify_gpu(
    driver: Driver, gpu: Gpu, *, recheck: bool = False, on_start: Callable[[], None] = lambda: None
) -> GpuVerdict:
    """Decide whether the kernels may run on a GPU.

    Args:
        driver: The driver that listed the GPU.
        gpu: The GPU.
        recheck: Whether to run the checks even if their results are stored.
        on_start: Called if the checks have to run, before they do.
    """
    toolchain = read_toolchain()
    if (incompatibility := find_incompatibility(driver, gpu, toolchain)) is not None:
        return GpuVerdict(incompatibility)
    with ExitStack() as stack:
        record = _lock_record(compute_key(driver, gpu, toolchain), stack)
        results = None if recheck or record is None else _read_results(record)
        if results is None:
            on_start()
            results = run_checks_in_child(f"cuda:{gpu.index}")
            if record is not None:
                _write_results(record, results)
    failures = [result for result in results if not result.passed]
    if not failures:
        return GpuVerdict(None, results)
    return GpuVerdict(f"It failed the kernels' {failures[0].name} check ({failures[0].summary}).", results)


def compute_key(driver: Driver, gpu: Gpu, toolchain: Toolchain) -> str:
    """Return the cache key of a GPU's check results. It omits the GPU's index, which differs by worker."""
    identity = (gpu.uuid, gpu.name, driver.release, driver.cuda_version, toolchain)
    digest = hashlib.sha256(repr(identity).encode())
    for path in sorted(PACKAGE_FOLDER.rglob("*")):
        if path.suffix in SOURCE_SUFFIXES:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def run_checks_in_child(device: str) -> tuple[CheckResult, ...]:
    """Run the checks in a child process. If it crashes or hangs, the first unfinished check fails."""
    report = run_in_child(__name__, report_checks.__name__, device, timeout_seconds=MAX_CHECK_SECONDS)
    results = [CheckResult(**record) for record in report.records]
    if unfinished := list(CHECKS)[len(results) :]:
        summary = f"the process {report.failure or 'ended early'}"
        results.append(CheckResult(unfinished[0], False, summary, report.was_interrupted))
    return tuple(results)


def report_checks(device: str) -> Iterator[dict[str, Any]]:
    """Yield the result of each check. This runs in the child process."""
    for name in CHECKS:
        yield asdict(run_check(name, torch.device(device)))


def _lock_record(key: str, stack: ExitStack) -> TextIO | None:
    """Open and lock the file of cached check results, so that only one of several workers runs the checks.

    Returns None if there is no writable cache. Each process then runs the checks itself.
    """
    try:
        folder = get_cache_home() / "gpu-checks"
        folder.mkdir(parents=True, exist_ok=True)
        record = stack.enter_context((folder / f"{key}.json").open("a+"))
        fcntl.flock(record, fcntl.LOCK_EX)
    except (OSError, RuntimeError):  # A user without a home folder gets a RuntimeError.
        return None
    return record


def _read_results(record: TextIO) -> tuple[CheckResult, ...] | None:
    """Return the stored results, or None if the file is new or damaged."""
    record.seek(0)
    try:
        return tuple(CheckResult(**entry) for entry in json.load(record)) or None
    except (TypeError, ValueError):
        return None


def _write_results(record: TextIO, results: tuple[CheckResult, ...]) -> None:
    """Cache the check results. After a transient failure, clear the cache file so that they run again."""
    failure = next((result for result in results if not result.passed), None)
    with suppress(OSError):  # A full disk only means that the checks run again.
        record.truncate(0)
        if failure is None or not failure.is_transient:
            os.write(record.fileno(), json.dumps([asdict(result) for result in results]).encode())
