"""Scan in, scene folder out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reconstruct.core.errors import InputError

if TYPE_CHECKING:
    from reconstruct.building.build import build
    from reconstruct.scans.formats import read_scan

__all__ = ["InputError", "build", "read_scan"]

# Loaded on first use, so that importing the package costs neither PyTorch nor Open3D.
_HOMES = {"build": "reconstruct.building.build", "read_scan": "reconstruct.scans.formats"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
