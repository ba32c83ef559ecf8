"""The values that the gap's settings have in one episode."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from zlib import crc32

import numpy as np

from simbridge.randomization.parameters import DOMAIN_PARAMETERS, parse_parameter_key


@dataclass(frozen=True)
class DomainParams:
    """`values` holds, by key, only what differs from the scene as stored. With none, this is false."""

    values: Mapping[str, float] = field(default_factory=dict)
    seed: int = 0  # Of all noise.

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, name: str, subject: str = "", otherwise: float = 0.0) -> float:
        return self.values.get(DOMAIN_PARAMETERS[name].key(subject), otherwise)

    def get_vector(self, pattern: str, parts: Iterable[str], subject: str = "") -> np.ndarray:
        """The settings whose names are `pattern` filled with each of `parts`."""
        return np.array([self.get(pattern.format(part), subject) for part in parts])

    def changes(self, *names: str) -> bool:
        """Whether any subject has one of these settings changed."""
        return any(name in self._largest for name in names)

    def get_max(self, name: str) -> float:
        return self._largest.get(name, 0.0)

    def make_rng(self, purpose: str, step: int = 0) -> np.random.Generator:
        """A stream of its own for each use, so that looking at one thing changes no other."""
        return np.random.default_rng([self.seed, crc32(purpose.encode()), step])

    @cached_property
    def _largest(self) -> dict[str, float]:
        ascending = sorted(self.values.items(), key=lambda item: item[1])
        return {parse_parameter_key(key)[0].name: value for key, value in ascending}


NOMINAL_PARAMS = DomainParams()
