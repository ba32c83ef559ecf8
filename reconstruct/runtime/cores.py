"""How many cores this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path

CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


def count_usable_cores() -> int:
    """The least that its affinity, a container's quota and OMP_NUM_THREADS allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA_PATH.read_text().split())
        limits.append(math.ceil(quota / period))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))
