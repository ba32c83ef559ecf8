"""Measure the time and the peak memory that the default segmenter adds to a build."""

import resource
import time
from pathlib import Path

from benchmarks.data_folder import list_real_scans
from benchmarks.geometry_stages import reconstruct_bodies, start_worker
from benchmarks.product import get_peak_gigabytes
from benchmarks.timing import Rows
from reconstruct.core.errors import InputError


def segmentation_cost(data: Path, out: Path) -> Rows:
    """Run each scan's geometry stages with and without the default segmenter, each time in a new process.

    The time includes loading the model, so download its weights first by building any scan.
    """
    header = ["Scan", "Segmenter", "Time", "Without it", "Added", "Peak memory", "Without it", "Added"]
    yield header
    for scan in list_real_scans(data):
        try:
            segmenter, seconds, gigabytes = _measure_in_worker(scan, geometry_only=False)
            _, base_seconds, base_gigabytes = _measure_in_worker(scan, geometry_only=True)
        except InputError as refusal:
            yield [scan.name, f"Refused: {refusal}", *[""] * (len(header) - 2)]
            continue
        times = (seconds, base_seconds, seconds - base_seconds)
        peaks = (gigabytes, base_gigabytes, gigabytes - base_gigabytes)
        costs = [f"{each:.0f} s" for each in times] + [f"{each:.2f} GB" for each in peaks]
        yield [scan.name, segmenter, *costs]


def _measure_in_worker(scan: Path, geometry_only: bool) -> tuple[str, float, float]:
    with start_worker() as worker:
        return worker.submit(_measure, scan, geometry_only).result()


def _measure(scan: Path, geometry_only: bool) -> tuple[str, float, float]:
    """Return the segmenter that ran, the seconds taken, and the largest peak memory of any process."""
    started = time.perf_counter()
    _, segmenter = reconstruct_bodies(scan, geometry_only)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return segmenter, time.perf_counter() - started, max(map(get_peak_gigabytes, usages))
