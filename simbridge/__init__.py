"""Scene in, scores out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reconstruct.errors import InputError
from simbridge.registration import register as _register

if TYPE_CHECKING:
    from simbridge.correlation.study import correlate
    from simbridge.environment import make_env
    from simbridge.evaluation.runner import evaluate
    from simbridge.learned.policy import load_policy
    from simbridge.scene import load_scene
    from simbridge.tasks.custom import Task
    from simbridge.vector.environment import make_vector_env

__all__ = [
    "InputError",
    "Task",
    "correlate",
    "evaluate",
    "load_policy",
    "load_scene",
    "make_env",
    "make_vector_env",
]

# Loaded on first use, so that `--help` and `correlate` cost neither PyTorch nor PyBullet.
_HOMES = {
    "Task": "simbridge.tasks.custom",
    "correlate": "simbridge.correlation.study",
    "evaluate": "simbridge.evaluation.runner",
    "load_policy": "simbridge.learned.policy",
    "load_scene": "simbridge.scene",
    "make_env": "simbridge.environment",
    "make_vector_env": "simbridge.vector.environment",
}

_register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
