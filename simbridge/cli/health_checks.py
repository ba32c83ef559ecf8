"""What is installed, what this machine has, and whether the kernels work on it."""

import platform
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, requires, version
from importlib.util import find_spec
from typing import TYPE_CHECKING

from cuda_kernels.gpus.driver import query_driver
from cuda_kernels.installation import format_install_command
from reconstruct.runtime.devices import NO_GPU_MESSAGE, find_driver_failure, resolve_device_name
from reconstruct.runtime.extras import EXTRAS
from reconstruct.runtime.threads import count_usable_cores
from simbridge.core.system_errors import explain_system_error
from simbridge.parallel.pool import ProcessPool, run_on_each

if TYPE_CHECKING:
    from cuda_kernels.checks import CheckResult

# Those with compiled parts, which can be installed and still not load.
NATIVE_MODULES = ("torch", "cv2", "open3d", "pybullet", "coacd", "manifold3d", "pyarrow")


@dataclass(frozen=True)
class Finding:
    topic: str
    name: str
    text: str
    is_fault: bool = False


def run_health_checks(device: str = "auto") -> Iterator[Finding]:
    """Compiled code runs in a process of its own, so that a crash is a finding too."""
    device = resolve_device_name(device)
    yield Finding("Versions", "simbridge", version("simbridge"))
    yield Finding(
        "Versions", "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    yield from _check_packages()
    with closing(ProcessPool(object, [{}], runs_user_code=False)) as pool:

        def tried(topic: str, name: str, call: Callable[[object], list[Finding]]) -> list[Finding]:
            try:
                return run_on_each(pool, [call])[0]
            except Exception as error:
                return [Finding(topic, name, explain_system_error(error) or str(error), True)]

        for module in NATIVE_MODULES:
            yield from tried("Libraries", module, partial(_check_import, module))
        yield from tried("Machine", "processor", _describe_machine)
        yield from tried("Kernels on cpu", "all", _check_cpu)
        yield from tried("GPUs", "GPU", partial(_check_gpus, device))


def _check_packages() -> Iterator[Finding]:
    needed = (line for line in requires("simbridge") or [] if "extra ==" not in line)
    found = []
    for line in needed:
        name = re.split(r"[^\w.-]", line)[0]
        try:
            found.append(f"{name} {version(name)}")
        except PackageNotFoundError:
            if ";" not in line:  # Or else it may be for another platform.
                yield Finding("Versions", name, "It is missing. Install simbridge again.", True)
    yield Finding("Versions", "packages", ", ".join(found))
    for extra, modules in EXTRAS.items():
        if all(map(_is_installed, modules)):
            yield Finding("Extras", extra, "installed")
        elif "cuda.core" in modules:  # The line to run depends on the driver, so it is given with the GPU.
            yield Finding("Extras", extra, "not installed")
        else:
            yield Finding("Extras", extra, f"not installed: {format_install_command(extra)}")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _check_import(module: str, _: object) -> list[Finding]:
    from reconstruct.runtime.process import silence_native_output

    with silence_native_output():  # PyBullet says when it was built.
        import_module(module)
    return [Finding("Libraries", module, "loads")]


def _describe_machine(_: object) -> list[Finding]:
    import psutil

    from cuda_kernels.backends.cpu import instruction_sets

    widest, *others = instruction_sets()
    memory_gb = psutil.virtual_memory().total / 1e9
    return [
        Finding("Machine", "cores", f"{count_usable_cores()} usable, and {memory_gb:.0f} GB of memory"),
        Finding("Machine", "SIMD", f"{widest} (also {', '.join(others)})" if others else widest),
    ]


def _check_cpu(_: object) -> list[Finding]:
    import torch

    from cuda_kernels.checks import CHECKS, run_check

    return _list_results("cpu", (run_check(name, torch.device("cpu")) for name in CHECKS))


def _check_gpus(device: str, _: object) -> list[Finding]:
    """Check each GPU anew. One that is there and cannot be used is a fault, unless the CPU was asked for."""
    if device == "cpu":
        return [Finding("GPUs", "GPU", "not checked, since the device is cpu")]
    driver = query_driver()
    if (failure := find_driver_failure(driver)) is not None:
        return [Finding("GPUs", "driver", failure, True)]
    if not driver.gpus:
        return [Finding("GPUs", "GPU", f"none is used. {NO_GPU_MESSAGE}", device == "cuda")]

    from cuda_kernels.gpus.toolchain import read_toolchain
    from cuda_kernels.gpus.verification import verify_gpu

    found = [Finding("GPUs", "driver", str(driver)), Finding("GPUs", "libraries", str(read_toolchain()))]
    results = []
    for gpu in driver.gpus:
        name, verdict = f"cuda:{gpu.index}", verify_gpu(driver, gpu, recheck=True)
        text = f"{gpu}, {gpu.memory_bytes / 1e9:.0f} GB"
        if verdict.obstacle is not None:
            text += f", is not usable.\n{verdict.obstacle}"
        found.append(Finding("GPUs", name, text, verdict.obstacle is not None))
        results += _list_results(name, verdict.results)
    return found + results


def _list_results(device: str, results: Iterable["CheckResult"]) -> list[Finding]:
    return [Finding(f"Kernels on {device}", each.name, each.summary, not each.passed) for each in results]
