"""The `--device` option, which every command that computes has."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from reconstruct.runtime.devices import choose_device, resolve_device_name, use_device

DEVICE_PARAMETER = inspect.Parameter(
    "device",
    inspect.Parameter.KEYWORD_ONLY,
    default="auto",
    annotation=Annotated[
        str,
        typer.Option(
            metavar="auto|cpu|cuda", help="auto takes a GPU that passes the kernels' checks, or else the CPU."
        ),
    ],
)


def with_device_option(command: Callable[..., None]) -> Callable[..., None]:
    """Return a command with `--device`, which every "auto" within it and its workers then follows.

    A command that declares a `device` parameter keeps that declaration, and is given the value.
    """
    parameters = dict(inspect.signature(command).parameters)
    takes_device = "device" in parameters
    parameters.setdefault("device", DEVICE_PARAMETER)

    @wraps(command)
    def run_on_device(**arguments: Any) -> None:
        device = arguments["device"] if takes_device else arguments.pop("device")
        with use_device(device or "auto"):
            # Refuse before any work, unless Ray is on or is left to a study's file: its nodes have the GPUs.
            if resolve_device_name() == "cuda" and arguments.get("ray", False) is False:
                choose_device()
            command(**arguments)

    run_on_device.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run_on_device.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return run_on_device


def add_device_option(group: typer.Typer) -> typer.Typer:
    """Give `--device` to each command of a group, and return the group."""
    for command in group.registered_commands:
        assert command.callback is not None
        command.callback = with_device_option(command.callback)
    return group
