"""Where results that can be worked out again are kept."""

import os
import shlex
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path


def get_cache_home() -> Path:
    """Raises `RuntimeError` for a user without a home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "simbridge"


def format_install_command(extra: str, keep_torch: bool = False) -> str:
    """It names what the extra needs, since what simbridge was installed from may be gone.

    With `keep_torch`, the installed PyTorch takes the place of the one that the extra asks for.
    """
    wanted = []
    with suppress(PackageNotFoundError):
        wanted = _list_requirements(extra)
    if keep_torch:
        wanted = [f"torch=={version('torch')}" if need.startswith("torch") else need for need in wanted]
    return shlex.join([sys.executable, "-m", "pip", "install", *(wanted or [f".[{extra}]"])])


def _list_requirements(extra: str) -> list[str]:
    found = []
    for line in distribution("simbridge").requires or []:
        needed, _, marker = (part.strip() for part in line.partition(";"))
        if marker.replace("'", '"') == f'extra == "{extra}"':
            inner = needed.removeprefix("simbridge[").removesuffix("]")
            found += _list_requirements(inner) if needed.startswith("simbridge[") else [needed]
    return found
