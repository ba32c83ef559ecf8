"""What is installed, what this machine has, and whether the kernels work on it."""

import platform
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, requires, version
from importlib.util import find_spec
from typing import Any

from cuda_kernels.installing import install_line
from reconstruct.cores import usable_cores
from reconstruct.extras import EXTRAS
from simbridge.mishaps import explained
from simbridge.workers.pools import Call, OnThisMachine

# Those with compiled parts, which can be installed and still not load.
LOADED = ("torch", "cv2", "open3d", "pybullet", "coacd", "manifold3d", "pyarrow")


@dataclass(frozen=True)
class Finding:
    topic: str
    name: str
    text: str
    is_fault: bool = False


def findings() -> Iterator[Finding]:
    """Compiled code runs in a process of its own, so that a crash is a finding too."""
    yield Finding("Versions", "simbridge", version("simbridge"))
    yield Finding(
        "Versions", "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    yield from _packages()
    with closing(OnThisMachine(object, [{}], runs_user_code=False)) as pool:

        def tried(topic: str, name: str, call: Call) -> list[Finding]:
            pool.send(0, call, ())
            try:
                result = pool.receive()[0]
            except Exception as error:
                result = error
            if isinstance(result, Exception):
                return [Finding(topic, name, explained(result) or str(result), True)]
            return list(result)

        for module in LOADED:
            yield from tried("Libraries", module, partial(_load, module))
        yield from (machine := tried("Machine", "processor", _machine))
        for finding in machine:
            if finding.name == "SIMD" or finding.name.startswith("cuda:"):
                device = "cpu" if finding.name == "SIMD" else finding.name
                yield from tried(f"Kernels on {device}", "all", partial(_kernels, device))


def _packages() -> Iterator[Finding]:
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
        has = all(map(_is_installed, modules))
        yield Finding("Extras", extra, "installed" if has else f"not installed: {install_line(extra)}")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _load(module: str, _: object) -> list[Finding]:
    from reconstruct.native_output import silenced

    with silenced():  # PyBullet says when it was built.
        import_module(module)
    return [Finding("Libraries", module, "loads")]


def _machine(_: object) -> list[Finding]:
    import psutil
    import torch

    from cuda_kernels.backends.cpu import instruction_sets
    from reconstruct.devices import why_not_cuda

    widest, *others = instruction_sets()
    facts: dict[str, Any] = {
        "cores": f"{usable_cores()} usable, and {psutil.virtual_memory().total / 1e9:.0f} GB of memory",
        "SIMD": widest + f" (also {', '.join(others)})" * bool(others),
    }
    if (obstacle := why_not_cuda()) is not None:
        facts["GPU"] = f"none is used. {obstacle}"
    for index in range(0 if obstacle else torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts[f"cuda:{index}"] = f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, sm_{gpu.major}{gpu.minor}"
    return [Finding("Machine", name, text) for name, text in facts.items()]


def _kernels(device: str, _: object) -> list[Finding]:
    import torch

    from cuda_kernels.checks import CHECKS, TOLERANCE

    found = []
    for check in CHECKS:
        try:
            error = check(torch.device(device))
            text, wrong = (
                f"{'right' if error < TOLERANCE else 'WRONG'}, within {error:.1e}",
                not error < TOLERANCE,
            )
        except Exception as mishap:
            text, wrong = f"{type(mishap).__name__}: {mishap}", True
        found.append(Finding(f"Kernels on {device}", check.__name__.replace("_", " "), text, wrong))
    return found
