"""Facts about this installation: its cache folder, and the pip command that adds an extra to it."""

import os
import shlex
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path


def get_cache_home() -> Path:
    """Return simbridge's cache folder. Raise `RuntimeError` if the user has no home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simbridge"


def format_install_command(extra: str, keep_torch: bool = False) -> str:
    """Return the pip command that installs an extra's requirements, even if simbridge's source is gone.

    With `keep_torch`, the command pins the installed PyTorch instead of the version that the extra requires.
    """
    packages = []
    with suppress(PackageNotFoundError):
        packages = _list_requirements(extra)
    if keep_torch:
        packages = [f"torch=={version('torch')}" if name.startswith("torch") else name for name in packages]
    return shlex.join([sys.executable, "-m", "pip", "install", *(packages or [f".[{extra}]"])])


def _list_requirements(extra: str) -> list[str]:
    requirements = []
    for line in distribution("simbridge").requires or []:
        requirement, _, marker = (part.strip() for part in line.partition(";"))
        if marker.replace("'", '"') == f'extra == "{extra}"':
            inner = requirement.removeprefix("simbridge[").removesuffix("]")
            requirements += (
                _list_requirements(inner) if requirement.startswith("simbridge[") else [requirement]
            )
    return requirements
