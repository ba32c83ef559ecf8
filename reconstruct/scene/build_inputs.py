"""What a scene is built from: files, settings and our version. Equal inputs give an equal scene."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from os import PathLike
from os.path import isfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from reconstruct.runtime.hashing import hash_file, hash_file_stats, hash_value, walk_files
from reconstruct.scans.files import is_system_file
from reconstruct.scans.formats import get_scan_name
from reconstruct.scans.readers.frame_files import find_sequence_parent

FILE_SETTINGS = ("splats", "intrinsics", "depth_intrinsics", "tool_poses", "hand_eye")


@dataclass(frozen=True)
class BuildInputs:
    settings: dict[str, str]  # As digests, so that a scene holds no path of the user's.
    files: dict[str, Path]  # Under names that a move of the scan leaves alone.

    @classmethod
    def collect(cls, scan: Path, out: Path, settings: Mapping[str, Any]) -> Self:
        """`out` may lie inside the scan."""
        scan = scan.expanduser()
        paths = {path.relative_to(scan): path for path in walk_files(scan, [out.expanduser()])}
        files = {
            f"scan/{name}": path for name, path in paths.items() if not any(map(is_system_file, name.parts))
        }
        if (above := find_sequence_parent(scan)) is not None:
            files |= {f"above/{path.name}": path for path in sorted(above.iterdir()) if isfile(path)}  # noqa: PTH113
        plain = {"version": version("simbridge"), "name": hash_value(get_scan_name(scan))}
        for name, value in settings.items():
            named = name in FILE_SETTINGS and isinstance(value, str | PathLike)
            if named and isfile(path := Path(value).expanduser()):  # noqa: PTH113  # It never raises.
                files[name] = path
            elif name == "masks" and value is not None:
                folder = Path(value).expanduser()
                files |= {f"masks/{path.relative_to(folder)}": path for path in walk_files(folder, [])}
                plain[name] = hash_value(True)
            elif value is not None:
                plain[name] = hash_value(value.tolist() if isinstance(value, np.ndarray) else value)
        return cls(plain, files)

    def to_record(self) -> dict[str, Any]:
        """To be taken before the files are used, and stored with what is made of them."""
        return {"settings": self.settings, "glance": self._stats_digest, "contents": self._contents_digest}

    def cache_key(self) -> str:
        return hash_value([self.settings, self._contents_digest])

    def describe_changes(self, record: Mapping[str, Any]) -> list[str]:
        """In words. Files are read only if their sizes or times differ."""
        if not isinstance(earlier := record.get("settings"), dict):
            return ["it is not known what it was built from"]
        names = [name for name in self.settings | earlier if self.settings.get(name) != earlier.get(name)]
        if names:
            return [f"its {name.replace('_', ' ')} differs" for name in names]
        same = record.get("glance") == self._stats_digest or record.get("contents") == self._contents_digest
        return [] if same else ["its files have changed"]

    @cached_property
    def _stats_digest(self) -> str:
        return hash_file_stats(self.files.values())

    @cached_property
    def _contents_digest(self) -> str:
        return hash_value({name: hash_file(path) for name, path in self.files.items()})
