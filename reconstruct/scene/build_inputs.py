"""Hash the files, settings and simbridge version that a scene is built from, to tell if it is up to date."""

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
    settings: dict[str, str]  # Only digests are stored, so that a scene holds none of the user's paths.
    files: dict[str, Path]  # The keys are relative names, which stay the same when the scan is moved.

    @classmethod
    def collect(cls, scan: Path, out: Path, settings: Mapping[str, Any]) -> Self:
        """List a build's input files and hash its settings. `out` is skipped if it lies inside the scan."""
        scan = scan.expanduser()
        names = (path.relative_to(scan) for path in walk_files(scan, [out.expanduser()]))
        files = {f"scan/{name}": scan / name for name in names if not any(map(is_system_file, name.parts))}
        if (above := find_sequence_parent(scan)) is not None:
            files |= {f"above/{path.name}": path for path in sorted(above.iterdir()) if isfile(path)}  # noqa: PTH113
        digests = {"version": version("simbridge"), "name": hash_value(get_scan_name(scan))}
        for name, value in settings.items():
            is_path = name in FILE_SETTINGS and isinstance(value, str | PathLike)
            if is_path and isfile(Path(value).expanduser()):  # noqa: PTH113  # pathlib's may raise.
                files[name] = Path(value).expanduser()
            elif name == "masks" and value is not None:
                folder = Path(value).expanduser()
                files |= {f"masks/{path.relative_to(folder)}": path for path in walk_files(folder, [])}
                digests[name] = hash_value(True)
            elif value is not None:
                digests[name] = hash_value(value.tolist() if isinstance(value, np.ndarray) else value)
        return cls(digests, files)

    def to_record(self) -> dict[str, Any]:
        """Return the digests to store in the scene's receipt. Call this before the build reads the files."""
        return {"settings": self.settings, "glance": self._stats_digest, "contents": self._contents_digest}

    def cache_key(self) -> str:
        return hash_value([self.settings, self._contents_digest])

    def describe_changes(self, record: Mapping[str, Any]) -> list[str]:
        """Return phrases that say how these inputs differ from a stored `record`, or [] if they do not."""
        earlier = record.get("settings")
        if not isinstance(earlier, dict):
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
