"""The table of capture formats, and `read_scan`, which detects a scan's format and reads it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Unpack

from reconstruct.core.errors import InputError
from reconstruct.scans.convention_inference import resolve_convention
from reconstruct.scans.files import (
    TemporaryFolder,
    has_magic_bytes,
    list_folder,
    may_hold_a_scan,
    normalize_file_name,
    unpack_archive,
)
from reconstruct.scans.intrinsics import apply_calibrations
from reconstruct.scans.listing import Listing, assemble_scan
from reconstruct.scans.options import AS_STATED, TRACK, Location, ScanKeywords, ScanOptions
from reconstruct.scans.pairing import verify_pairs, verify_pairs_by_texture
from reconstruct.scans.readers import (
    bop,
    folders,
    frame_files,
    nerfstudio,
    polycam,
    realsense,
    record3d,
    replica,
    ros,
    scanner_app,
    stray,
    tum,
)
from reconstruct.scans.scan import Scan
from reconstruct.scans.sidecars import apply_pose_log, apply_tool_poses, warn_of_unused_files


class ScanFormat(NamedTuple):
    name: str
    matches: Callable[[Path], bool]  # True even for an incomplete scan, so its reader can say what it lacks.
    read: Callable[[Path, ScanOptions], Listing]
    may_be_a_file: bool = False


# The first match is used, so formats with weak signatures come last.
FORMATS = (
    ScanFormat("realsense-bag", realsense.matches, realsense.read, may_be_a_file=True),
    ScanFormat("ros-bag", ros.matches, ros.read, may_be_a_file=True),
    ScanFormat("frame-files", frame_files.matches, frame_files.read),
    ScanFormat("tum", tum.matches, tum.read),
    ScanFormat("3d-scanner-app", scanner_app.matches, scanner_app.read),
    ScanFormat("record3d", record3d.matches_r3d, record3d.read_r3d),
    ScanFormat("record3d-export", record3d.matches_export, record3d.read_export),
    ScanFormat("stray-scanner", stray.matches, stray.read),
    ScanFormat("polycam", polycam.matches, polycam.read),
    ScanFormat("bop", bop.matches, bop.read),
    ScanFormat("replica", replica.matches, replica.read),
    ScanFormat("nerfstudio", nerfstudio.matches, nerfstudio.read),
    ScanFormat("scannet", folders.matches_scannet, folders.read),
    ScanFormat("open3d", folders.matches_open3d, folders.read),
    ScanFormat("image-folders", folders.matches, folders.read),
)
ZIP_MAGIC = b"PK\x03\x04"

# Unpacking an archive often adds a folder around a scan, and sometimes two.
MAX_ENCLOSING_FOLDERS = 2
MAX_NESTED_ARCHIVES = 2  # A Record3D file is a zip, and may be sent in one.
SKIMMED_FRAMES = 300


def read_scan(path: Location, **options: Unpack[ScanKeywords]) -> Scan:
    """Read an RGB-D scan in any supported format.

    Args:
        path: A folder, a zip or a bag.
        **options: Facts that the files omit or state wrongly. docs/scans.md lists them.

    Returns:
        The usable frames in order, decoded on demand, in meters and OpenCV axes.

    Raises:
        InputError: If the scan is missing, damaged or ambiguous, or an option is invalid.
    """
    return _read(Path(path).expanduser(), ScanOptions(**options), MAX_NESTED_ARCHIVES)


def skim_scan(path: Location, **options: Unpack[ScanKeywords]) -> Scan:
    """Read a scan, checking only a sample of its images. The rest may raise `BrokenFrameError` later."""
    return _read(Path(path).expanduser(), ScanOptions(**options), MAX_NESTED_ARCHIVES, SKIMMED_FRAMES)


def read_scan_of_known_object(path: Location, **options: Unpack[ScanKeywords]) -> Scan:
    """Read a scan without checking its depth unit, for a caller that fits a model of known size."""
    return _read(Path(path).expanduser(), ScanOptions(**options, has_known_object=True), MAX_NESTED_ARCHIVES)


def find_scans(path: Location) -> list[Path]:
    """Return `[path]` if it is or encloses a single scan, and otherwise the scans inside it."""
    path = Path(path).expanduser()
    scans = [scan for scan, _ in _require_scans(path)]
    if len(scans) == 1:
        return [path]
    outer = [path / scan.relative_to(path).parts[0] for scan in scans]
    return [top if outer.count(top) == 1 else scan for top, scan in zip(outer, scans, strict=True)]


def get_scan_name(path: Path) -> str:
    """Return a scan's name: a folder's name, or a file's stem. A symbolic link keeps its own name."""
    whole = Path(*path.absolute().parts) if path.name not in ("", "..") else path.resolve()
    return whole.stem if path.is_file() else whole.name


def _read(path: Path, options: ScanOptions, archives_left: int, sample: int | None = None) -> Scan:
    scans = _require_scans(path)
    if len(scans) > 1:
        names = _format_paths([location.relative_to(path) for location, _ in scans])
        is_in_archive = archives_left < MAX_NESTED_ARCHIVES
        advice = "Unpack it, and give the folder." if is_in_archive else "Give one of them."
        raise InputError(f"{path} holds {len(scans)} scans ({names}). {advice}")
    location, format = scans[0]
    if format is None:
        return replace(_read_archive(location, options, archives_left, sample), path=path)
    listing = format.read(location, options)
    apply_calibrations(listing, options)
    if options.poses == TRACK:
        listing.entries = [replace(entry, pose=None) for entry in listing.entries]
    else:
        listing = apply_tool_poses(listing, location, options)
        apply_pose_log(listing, location)
    warn_of_unused_files(listing, location, options)
    scan = assemble_scan(path, format.name, listing, sample)
    scan = replace(scan, trusts_pairs=True) if options.pairs == AS_STATED else verify_pairs(scan, listing)
    scan = resolve_convention(scan, listing.convention, options)
    return (scan if scan.trusts_pairs else verify_pairs_by_texture(scan, listing)).with_held_out_frames()


def _read_archive(archive: Path, options: ScanOptions, archives_left: int, sample: int | None) -> Scan:
    if not archives_left:
        raise InputError(f"{archive} is a zip inside {MAX_NESTED_ARCHIVES} others. Unpack it.")
    scratch = TemporaryFolder()
    folder = scratch.folder / archive.stem  # The name of a TUM scan says which camera took it.
    unpack_archive(archive, folder)
    try:
        scan = _read(folder, options, archives_left - 1, sample)
    except InputError as error:
        error.args = (str(error).replace(str(folder), str(archive)),)
        raise
    return replace(scan, scratch=(scratch, scan.scratch))


def _require_scans(path: Path) -> list[tuple[Path, ScanFormat | None]]:
    """Return (path, format) for each scan at or under `path`, or raise if none. A zip's format is None."""
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the folder or the file of a scan.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if has_magic_bytes(path, ZIP_MAGIC):
        return [(path, None)]
    if scans := _search_for_scans(path, MAX_ENCLOSING_FOLDERS):
        return scans
    known = ", ".join(format.name for format in FORMATS)
    if not path.is_dir():
        raise InputError(
            f"{path} is not a zip, a ROS bag or an MCAP file. If it is one, it is damaged: copy it again. "
            "Otherwise give the folder of a scan; if this is another kind of archive, unpack it."
        )
    inside = [Path(entry.name) for entry in list_folder(path).values()]
    problem = f"is not a scan in a known format: it holds {_format_paths(inside)}" if inside else "is empty"
    raise InputError(f"{path} {problem}. Give color and depth images in one of these formats: {known}.")


def _search_for_scans(path: Path, levels: int) -> list[tuple[Path, ScanFormat | None]]:
    is_folder = path.is_dir()
    for format in FORMATS:
        if (is_folder or format.may_be_a_file) and format.matches(path):
            return [(path, format)]
    inside = list_folder(path).values() if levels >= 0 else []
    searched = (child for child in inside if levels or not child.is_dir())
    scans = [scan for child in searched for scan in _search_for_scans(child, levels - 1)]
    # An archive beside what was unpacked from it is not a second scan.
    unpacked = {normalize_file_name(location.relative_to(path).parts[0]) for location, _ in scans}
    packed = (child for child in inside if normalize_file_name(child.stem) not in unpacked)
    zips = (child for child in packed if child.suffix.lower() != ".npz" and has_magic_bytes(child, ZIP_MAGIC))
    scans += [(child, None) for child in zips if may_hold_a_scan(child)]
    return sorted(scans, key=lambda scan: scan[0])


def _format_paths(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else "")
