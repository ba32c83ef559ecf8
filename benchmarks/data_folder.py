"""Find the real scans in the benchmarks' data folder. A GPU host without pydantic can import this."""

from pathlib import Path

from reconstruct.scans.formats import find_scans

chosen_scans: set[str] = set()  # The names given to `--scans`. Without any, every scan is used.


def list_real_scans(data: Path) -> list[Path]:
    """Return the scans in `data/scans` in the order of their names, even if there is only one."""
    folder = data / "scans"
    if chosen_scans:
        return [folder / name for name in sorted(chosen_scans)]
    scans = find_scans(folder)
    if scans != [folder]:
        return scans
    inside = [path for path in folder.iterdir() if path.is_dir()]
    return inside if len(inside) == 1 else scans
