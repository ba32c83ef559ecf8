"""Measure the figures in docs/benchmarks.md and docs/performance.md, and print them as Markdown tables."""

import argparse
import os
import platform
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks.data_folder import chosen_scans
from benchmarks.records import update_record

# Each group maps its parts to their modules. A part is the function of that name, imported only when it runs.
# It takes the data folder and the output folder, and yields `timing.Rows`. The rows are saved in
# OUT/<part>.json, beside any details that the part itself has written there.
GROUPS = {
    "product": dict.fromkeys(["builds", "held_out", "push", "demo", "lift", "correlation"], "product"),
    "images": {
        "near_views": "near_views",
        "flat_fill": "flat_fill",
        "antialiasing": "antialiasing",
        "robot_appearance": "robot_appearance",
        "inpainting": "inpainting",
    },
    "scans": dict.fromkeys(["tracking", "disturbed", "long_scans"], "scans"),
    "scenes": {
        "tabletops": "tabletop_accuracy",
        "physics": "tabletop_accuracy",
        "robot_base": "calibration",
        "cameras": "calibration",
    },
    "objects": {
        "clutter": "labeled_clutter",
        "real_objects": "real_objects",
        "real_lifts": "real_objects",
        "generated_clutter": "generated_clutter",
        "segmentation_cost": "segmentation_cost",
        "registration": "registration",
        "masses": "masses",
        "supports": "supports",
    },
    "learning": {
        **dict.fromkeys(["experts", "small_arm", "cloning", "reinforcement"], "learning"),
        "transfer": "transfer",
        "lerobot_act": "lerobot_act",
    },
    "ranking": {
        **dict.fromkeys(["coverage", "rate_coverage"], "correlation_intervals"),
        "decisions": "decisions",
    },
    "gap": {
        "droid": "droid",
        "real_logs": "identification",
        "exploration": "hidden_motors",
        "contact_exploration": "hidden_contacts",
        "identified_coverage": "identified_intervals",
        "planted_faults": "planted_faults",
    },
    "trials": {"grasps": "trials.grasps", "pushes": "trials.pushes"},
    "twin": {"twin": "twin.study"},
    "rehearsal": {"twin_rehearsal": "twin.study"},
    "batches": {
        "killed_batch": "killed_batch",
        "second_worker": "workers",
        "memory": "workers",
        "installs": "installs",
    },
    "cpu": {
        "view": "simulator",
        "view_times": "view_times",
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
# Each subfolder of the data folder, with the parts that cannot run without it.
DATA_FOLDERS = {
    "scans": [
        *("builds", "held_out", "push", "real_objects", "real_lifts", "segmentation_cost"),
        *(
            "flat_fill",
            "near_views",
            "inpainting",
            "tracking",
            "disturbed",
            "killed_batch",
            "installs",
            "lerobot_act",
        ),
        *("antialiasing", "view", "view_times", "step", "episodes", "fusion", "threads", "cpu_limits"),
        *("gpu_step", "gpu_convergence", "gpu_environments", "gpu_fusion"),
    ],
    "clutter": ["clutter"],
    "trials/grasps/meshes": ["generated_clutter"],
    "trials/grasps": ["grasps"],
    "logs/pushes": ["pushes"],
    "results": ["correlation"],
    "logs": ["real_logs"],
    "logs/droid": ["droid"],
    "robot_views": ["robot_base", "robot_appearance"],
    "robots": ["robot_base", "robot_appearance", "real_logs", "small_arm"],
}
PACKAGES = ("torch", "numpy", "gsplat", "cuda-core", "pybullet", "open3d", "open3d-cpu")


def describe_machine() -> str:
    """Describe the processor, the GPU and the package versions in one line."""
    facts = [f"{_get_processor_name()}, {torch.get_num_threads()} threads on {os.cpu_count()} cores"]
    if torch.cuda.is_available():
        facts.append(torch.cuda.get_device_name())
    facts.append(f"Python {platform.python_version()}")
    for package in PACKAGES:
        try:
            facts.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return "; ".join(facts)


def _get_processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def find_obstacle(name: str, data: Path) -> str | None:
    """Return why a part cannot be measured here, or None if it can."""
    if name in GROUPS["gpu"] and not torch.cuda.is_available():
        return "there is no GPU"
    for folder, parts in DATA_FOLDERS.items():
        if name in parts and not (data / folder).is_dir():
            return f"{data} has no {folder}/ folder"
    return None


def run_part(name: str, data: Path, out: Path) -> None:
    """Print a part's table as it is measured, and save it in `out/<name>.json`, even if it is cut short."""
    record = out / f"{name}.json"
    if obstacle := find_obstacle(name, data):
        print(f"Not measured: {obstacle}.")
        if not record.exists():
            update_record(record, part=name, complete=False, not_measured=obstacle)
        return
    part = getattr(import_module(f"benchmarks.{PARTS[name]}"), name)
    record.unlink(missing_ok=True)
    table: list[list[str]] = []
    complete = False
    try:
        for row in part(data, out):
            print(f"| {' | '.join(row)} |" + ("" if table else f"\n{'|---' * len(row)}|"), flush=True)
            table.append(row)
        complete = True
    finally:
        cells = {"columns": table[0], "rows": table[1:]} if table else {}
        update_record(record, part=name, machine=describe_machine(), complete=complete, **cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    folders = ", ".join(f"{folder}/" for folder in DATA_FOLDERS)
    parser.add_argument("data", type=Path, help=f"the data folder; each part needs some of {folders}")
    parser.add_argument("-o", "--out", type=Path, required=True, help="the folder for results and scenes")
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, *PARTS], default=list(GROUPS))
    parser.add_argument("--scans", nargs="+", default=[], metavar="NAME", help="use only these of scans/")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    if missing := [name for name in options.scans if not (options.data / "scans" / name).exists()]:
        parser.error(f"{options.data / 'scans'} has no {', '.join(missing)}")
    chosen_scans.update(options.scans)
    options.out.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    for name in (part for choice in options.only for part in GROUPS.get(choice, [choice])):
        print(f"\n## {name}\n", flush=True)
        run_part(name, options.data, options.out)


if __name__ == "__main__":
    main()
