"""Bundles of the files that a worker needs, which are copied to it if it runs on another machine."""

import os
import site
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from reconstruct.runtime.hashing import walk_files

# In a worker on a cluster, this names the folder that bundles are unpacked in.
STAGING_VARIABLE = "SIMBRIDGE_STAGING"
OUR_PACKAGES = ("cuda_kernels", "reconstruct", "simbridge")


@dataclass(frozen=True)
class FileBundle:
    """The files `names` in `folder`, which are copied to each cluster node that needs them."""

    folder: Path
    names: tuple[str, ...] = field(repr=False)
    label: str = field(default_factory=lambda: uuid.uuid4().hex)

    def path_in(self, staging: Path) -> Path:
        return staging / self.label / (self.folder.name or "root")

    def locate(self) -> Path:
        """Return the folder that holds the files on this machine."""
        staging = os.environ.get(STAGING_VARIABLE)
        return self.folder if staging is None else self.path_in(Path(staging))


def bundle_user_code() -> list[FileBundle]:
    """Return file bundles of the user's Python code, one per import folder outside the installation."""
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages(), *site.getsitepackages())
    packages: dict[Path, set[Path]] = defaultdict(set)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        top = name.partition(".")[0]
        if not isinstance(file, str) or top in OUR_PACKAGES or top.startswith("__"):
            continue
        path = Path(file)
        depth = name.count(".") + (path.stem == "__init__")
        is_user_file = path.is_absolute() and not any(map(path.is_relative_to, installed))
        if is_user_file and path.suffix == ".py" and depth < len(path.parents):
            packages[path.parents[depth]].add(path.parents[depth] / top)
    bundles = []
    for root, folders in packages.items():
        files = [*root.glob("*.py"), *(path for folder in folders for path in walk_files(folder))]
        names = sorted(path.relative_to(root).as_posix() for path in files if path.suffix == ".py")
        bundles.append(FileBundle(root, tuple(names)))
    return bundles
