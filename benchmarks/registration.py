"""Measure the gain from registering color to depth, on a generated scan and on real scans."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.product import run_simbridge
from benchmarks.sensor_scans import Sensor, Shot, write_shots
from benchmarks.timing import Rows
from reconstruct.core.transforms import make_pose
from reconstruct.scans.formats import find_scans, get_scan_name, read_scan
from reconstruct.scans.validation import measure_depth_stats
from reconstruct.scene.manifest import Quality
from reconstruct.scene.reader import read_manifest
from reconstruct.tracking.color_registration.register import register_color
from simbridge.demo.tabletop import compute_orbit_pose

FRAMES = 40
REGISTERED = Sensor(640, 480)
UNREGISTERED = Sensor(640, 480, color_focal_scale=0.9, color_from_depth=make_pose(None, (-0.025, 0, 0)))
MAX_PSNR_LOSS_DB, MAX_DEPTH_ERROR_RATIO = 1.5, 1.2
MIN_WORKSPACE_PSNR_DB = {"mug": 24.0}


def registration(data: Path, out: Path) -> Rows:
    """Compare two generated scans, and build each real scan whose color needs a correction."""
    yield ["Scan", "Figure", "Measured", "Target", "Met"]
    yield from _compare_generated(out / "registration")
    for path in find_scans(data / "scans") if (data / "scans").is_dir() else []:
        scan, name = read_scan(path), get_scan_name(path)
        depth = measure_depth_stats(scan).median
        started = time.perf_counter()
        correction = register_color(scan, depth).registration
        yield [name, "Time to register", f"{time.perf_counter() - started:.1f} s", "", ""]
        if correction is None:
            yield [name, "Correction", "none", "", ""]
            continue
        yield [name, "Focal length, of the stated one", f"{correction.focal_scale:.3f}", "", ""]
        psnr = _build(path, out / "registration" / name).workspace_psnr_db
        if psnr is not None:
            floor = MIN_WORKSPACE_PSNR_DB.get(name)
            target = (
                ["", ""] if floor is None else [f"at least {floor:.0f} dB", _format_yes_no(psnr >= floor)]
            )
            yield [name, "PSNR over the workspace", f"{psnr:.1f} dB", *target]


def _compare_generated(out: Path) -> Iterator[list[str]]:
    figures = []
    for name, sensor in (("registered", REGISTERED), ("unregistered", UNREGISTERED)):
        scan = write_shots(
            out / f"{name}-scan", (Shot(sensor, compute_orbit_pose(k / FRAMES)) for k in range(FRAMES))
        )
        quality = _build(scan, out / name, "--hold-out")
        assert quality.psnr_db is not None and quality.median_depth_error_m is not None
        figures.append((quality.psnr_db, 1000 * quality.median_depth_error_m))
    (best_psnr, best_error), (psnr, error) = figures
    floor, ceiling = best_psnr - MAX_PSNR_LOSS_DB, best_error * MAX_DEPTH_ERROR_RATIO
    name = "Generated, registered"
    yield [name, "Held-out PSNR", f"{best_psnr:.1f} dB", "", ""]
    yield [name, "Median depth error", f"{best_error:.2f} mm", "", ""]
    name = "Generated, 10% shorter and 25 mm off"
    yield [name, "Held-out PSNR", f"{psnr:.1f} dB", f"at least {floor:.1f} dB", _format_yes_no(psnr >= floor)]
    yield [
        name,
        "Median depth error",
        f"{error:.2f} mm",
        f"at most {ceiling:.2f} mm",
        _format_yes_no(error <= ceiling),
    ]


def _build(scan: Path, scene: Path, *flags: str) -> Quality:
    run_simbridge("build", scan, "-o", scene, "--force", *flags)
    return read_manifest(scene).quality


def _format_yes_no(is_met: bool) -> str:
    return "yes" if is_met else "no"
