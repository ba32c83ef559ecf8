"""The options that follow a checkpoint or a server, as in `model.pt?control_rate=10`."""

from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import parse_qsl

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from simbridge.core.arguments import ImageSize, check_image_size
from simbridge.envs.observations import PROPRIOCEPTION_NAMES
from simbridge.policies.protocol import PolicySpec
from simbridge.robots.control_modes import ControlMode

SPEC_OPTIONS = ("observations", "action_space", "control_rate", "image_size")
TRUST_OPTION = "trust_code"


class PolicyOptions:
    def __init__(self, place: str, query: str, own: Collection[str]) -> None:
        """`own` are those that this kind of policy takes beside the `SPEC_OPTIONS`."""
        self.place, self.given = place, dict(parse_qsl(query, keep_blank_values=True))
        for name in self.given:
            if name not in (*SPEC_OPTIONS, *own):
                raise InputError(f"{place}: {unknown_name_error('option', name, [*SPEC_OPTIONS, *own])}")

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        """The first is the default."""
        if (value := self.given.get(name, choices[0])) not in choices:
            raise InputError(f"{self.place}: {unknown_name_error(name, value, filter(None, choices))}")
        return value

    def number(self, name: str, kind: type[int | float]) -> Any:
        """None where it is not given."""
        try:
            value = kind(self.given[name]) if name in self.given else None
        except ValueError:
            value = 0
        if value is not None and not value > 0:
            wanted = "a whole number" if kind is int else "a number"
            raise InputError(f"{self.place}: {name} is {self.given[name]!r}. Give {wanted} above 0.")
        return value

    def trusts_code(self) -> bool:
        """Whether the user has agreed to run the code in this file."""
        return self.choice(TRUST_OPTION, ("false", "true")) == "true"

    def refuse_code(self, reason: str) -> InputError:
        """Return the refusal of a file that cannot be loaded without running its code."""
        return InputError(
            f"{self.place} is not loaded: {reason}. "
            f"If you trust it as you would a program, add {'&' if self.given else '?'}{TRUST_OPTION}=true."
        )

    def observations(self) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, self.given.get("observations", "").split(","))))

    def make_spec(self, observations: tuple[str, ...], image_size: ImageSize | None) -> PolicySpec:
        """Combine these options with the observations and the image size that the policy's file shows."""
        default = ControlMode()
        if "image_size" in self.given:
            image_size = check_image_size(self.given["image_size"], f"{self.place}: image_size")
        return PolicySpec(
            tuple(dict.fromkeys(self.observations() + observations)),
            self.given.get("action_space", default.space),
            self.number("control_rate", float) or default.rate,
            image_size,
        )


def infer_image_size(shapes: Mapping[str, tuple[int, ...]]) -> ImageSize | None:
    """Return the width and height of a network's image inputs, or their longest side if they differ."""
    sizes = set()
    for name, shape in shapes.items():
        if name.startswith(("rgb_", "depth_", "segmentation_")):
            has_channels_last = name.startswith("rgb_") and shape[-1] == 3
            height, width = shape[-3:-1] if has_channels_last else shape[-2:]
            sizes.add((int(width), int(height)))
    return sizes.pop() if len(sizes) == 1 else max(map(max, sizes), default=None)


def flatten_observation(
    observation: Mapping[str, np.ndarray], named: tuple[str, ...], size: int | None
) -> np.ndarray:
    """One vector, for a network with one input: the `named` observations in their order.

    Without any it is `state`, or what Gymnasium's FlattenObservation gives, whichever has the right `size`.
    """
    guesses = (
        [named]
        if named
        else [("state",), sorted(PROPRIOCEPTION_NAMES), sorted((*PROPRIOCEPTION_NAMES, "state"))]
    )
    vectors = [np.concatenate([observation[name].ravel() for name in names]) for names in guesses]
    for vector in vectors:
        if size in (None, len(vector)):
            return vector.astype(np.float32)
    sizes = ", ".join(f"{name} has {value.size}" for name, value in observation.items())
    raise InputError(f"The network takes {size} values, and {sizes}. List its inputs: ?observations=a,b")
