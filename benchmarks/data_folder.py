"""Find the real scans in the benchmarks' data folder. A GPU host without pydantic can import this."""

from pathlib import Path

from reconstruct.scans.formats import find_scans


def list_real_scans(data: Path) -> list[Path]:
    """Return the scans in `data/scans` in the order of their names, even if there is only one."""
    folder = data / "scans"
    scans = find_scans(folder)
    if scans != [folder]:
        return scans
    inside = [path for path in folder.iterdir() if path.is_dir()]
    return inside if len(inside) == 1 else scans
