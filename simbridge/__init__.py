"""Scene in, scores out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reconstruct.errors import InputError

if TYPE_CHECKING:
    from simbridge.correlation.study import correlate
    from simbridge.environment import make_env
    from simbridge.evaluation.runner import evaluate
    from simbridge.scene import load_scene

__all__ = ["InputError", "correlate", "evaluate", "load_scene", "make_env"]

# Loaded on first use, so that `--help` and `correlate` cost neither PyTorch nor PyBullet.
_HOMES = {
    "correlate": "simbridge.correlation.study",
    "evaluate": "simbridge.evaluation.runner",
    "load_scene": "simbridge.scene",
    "make_env": "simbridge.environment",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
