"""Measure the figures in docs/benchmarks.md and docs/performance.md, and print them as Markdown tables."""

import argparse
import os
import platform
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

# Each part is the function of its name in the module beside it, which is imported only if the part is run.
# It takes the data folder and the output folder, and yields `timing.Rows`.
GROUPS = {
    "product": dict.fromkeys(["builds", "held_out", "push", "demo", "lift", "correlation"], "product"),
    "scans": dict.fromkeys(["tracking", "disturbed", "long_scans"], "scans"),
    "scenes": {
        "tabletops": "objects",
        "physics": "objects",
        "robot_base": "calibration",
        "cameras": "calibration",
    },
    "learning": dict.fromkeys(["experts", "small_arm", "cloning", "reinforcement", "transfer"], "learning"),
    "ranking": dict.fromkeys(["coverage", "rate_coverage"], "studies"),
    "gap": {
        "real_logs": "identification",
        "exploration": "hidden_motors",
        "contact_exploration": "hidden_contacts",
        "identified_coverage": "identified_intervals",
        "planted_faults": "faults",
    },
    "twin": dict.fromkeys(["twin", "retrained"], "twin.study"),
    "batches": {
        "killed_batch": "kills",
        "second_worker": "workers",
        "memory": "workers",
        "installs": "installs",
    },
    "cpu": {
        "view": "simulator",
        "step": "simulator",
        "episodes": "simulator",
        "fusion": "fusion",
        "threads": "cpu_kernels",
        "cpu_limits": "cpu_kernels",
        "scaling": "scaling",
    },
    "gpu": {
        "gpu_step": "gpu_training",
        "gpu_convergence": "gpu_convergence",
        "gpu_environments": "gpu_environments",
        "gpu_fusion": "gpu_fusion",
        "gpu_limits": "gpu_limits",
        "gpu_scaling": "scaling",
    },
}
PARTS = {part: module for group in GROUPS.values() for part, module in group.items()}
PACKAGES = ("torch", "numpy", "gsplat", "cuda-core", "pybullet", "open3d", "open3d-cpu")


def machine() -> str:
    facts = [f"{_processor()}, {torch.get_num_threads()} threads on {os.cpu_count()} cores"]
    if torch.cuda.is_available():
        facts.append(torch.cuda.get_device_name())
    facts.append(f"Python {platform.python_version()}")
    for package in PACKAGES:
        try:
            facts.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return "; ".join(facts)


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds scans/ and results/")
    parser.add_argument("-o", "--out", type=Path, required=True, help="where scenes and videos are left")
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, *PARTS], default=list(GROUPS))
    options = parser.parse_args()
    if not (options.data / "scans").is_dir():
        parser.error(f"{options.data} has no scans/ folder")
    print(machine())
    for name in (part for choice in options.only for part in GROUPS.get(choice, [choice])):
        print(f"\n## {name}\n")
        if name in GROUPS["gpu"] and not torch.cuda.is_available():
            print("Not measured: there is no GPU.")
            continue
        part = getattr(import_module(f"benchmarks.{PARTS[name]}"), name)
        for index, row in enumerate(part(options.data, options.out)):
            print(f"| {' | '.join(row)} |" + ("" if index else f"\n{'|---' * len(row)}|"), flush=True)


if __name__ == "__main__":
    main()
