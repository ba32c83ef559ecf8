"""Ranges for every setting in a scene, and the drawing of an episode's conditions from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from reconstruct.scene.manifest import Manifest
from simbridge.gap.conditions import AS_STORED, Conditions
from simbridge.gap.settings import SETTINGS, Range, parts_of


@dataclass(frozen=True)
class Ranges:
    by_key: Mapping[str, Range]

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """Centred on the scene's values: narrow where they are known, and wide where they are assumed."""
        return cls(
            {
                setting.key(name): setting.around(subject)
                for setting in SETTINGS.values()
                for name, subject in setting.subjects(manifest).items()
            }
        )

    def exact(self) -> "Ranges":
        """With nothing left to vary."""
        return Ranges({key: Range(*[nominal] * 3) for key, (nominal, _, _) in self.by_key.items()})

    def overridden(self, ends: Mapping[str, tuple[float, float]]) -> "Ranges":
        return Ranges({key: Range(own.nominal, *ends.get(key, own[1:])) for key, own in self.by_key.items()})

    def varied(self) -> dict[str, tuple[float, float]]:
        """The ends of each range that holds anything but the scene's value. `overridden` takes them back."""
        return {key: (low, high) for key, (own, low, high) in self.by_key.items() if not own == low == high}

    def draw(self, rng: np.random.Generator) -> Conditions:
        """Each setting has its own place in the stream, so fixing one leaves the others' values alone."""
        seed, shares, values = int(rng.integers(2**63)), rng.random(len(self.by_key)), {}
        for (key, (nominal, low, high)), share in zip(self.by_key.items(), shares.tolist(), strict=True):
            if not nominal == low == high:
                whole = parts_of(key)[0].whole
                value = float(int(low + share * (high + 1 - low))) if whole else low + share * (high - low)
                if value != nominal:
                    values[key] = value
        return Conditions(values, seed) if values else AS_STORED
