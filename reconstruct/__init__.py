"""Reconstruct a simulation scene from an RGB-D scan: `read_scan` opens one, and `build` writes its scene."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reconstruct.core.errors import InputError

if TYPE_CHECKING:
    from reconstruct.building.build import build
    from reconstruct.scans.formats import read_scan

__all__ = ["InputError", "build", "read_scan"]

# These are imported on first use, so that importing the package loads neither PyTorch nor Open3D.
_LAZY_EXPORTS = {"build": "reconstruct.building.build", "read_scan": "reconstruct.scans.formats"}


def __dir__() -> list[str]:
    """List the public names, so that a notebook can complete them before they are imported."""
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)
