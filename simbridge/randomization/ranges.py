"""Ranges for every setting in a scene, and the drawing of an episode's conditions from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from reconstruct.scene.manifest import Manifest, PhysicalValue, SceneObject, Support
from reconstruct.scene.supports import find_support_under
from simbridge.randomization.domain_params import NOMINAL_PARAMS, DomainParams
from simbridge.randomization.parameters import DOMAIN_PARAMETERS, Range, parse_parameter_key

PAIRWISE_PARAMETERS = ("friction", "restitution")  # What acts is the product of the two bodies' values.


@dataclass(frozen=True)
class Ranges:
    by_key: Mapping[str, Range]
    log_uniform: frozenset[str] = frozenset()  # The masses from the prior, whose errors are factors.

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Centred on the scene's values: narrow where they are known, and wide where they are assumed."""
        by_key = {
            setting.key(name): setting.default_range(subject)
            for setting in DOMAIN_PARAMETERS.values()
            for name, subject in setting.list_subjects(manifest).items()
        }
        for support, name in product(manifest.supports, PAIRWISE_PARAMETERS):
            by_key |= _fix_assumed_support(manifest, support, name)
        from_prior = (entry.name for entry in manifest.objects if entry.mass.range is not None)
        return cls(by_key, frozenset(map(DOMAIN_PARAMETERS["mass_kg"].key, from_prior)))

    def to_nominal(self) -> "Ranges":
        """With nothing left to vary."""
        return replace(
            self, by_key={key: Range(*[nominal] * 3) for key, (nominal, _, _) in self.by_key.items()}
        )

    def override(self, ends: Mapping[str, tuple[float, float]]) -> "Ranges":
        return replace(
            self,
            by_key={key: Range(own.nominal, *ends.get(key, own[1:])) for key, own in self.by_key.items()},
        )

    def get_varied(self) -> dict[str, tuple[float, float]]:
        """The ends of each range that holds anything but the scene's value. `overridden` takes them back."""
        return {key: (low, high) for key, (own, low, high) in self.by_key.items() if not own == low == high}

    def sample(self, rng: np.random.Generator) -> DomainParams:
        """Each setting has its own place in the stream, so fixing one leaves the others' values alone."""
        seed, shares, values = int(rng.integers(2**63)), rng.random(len(self.by_key)), {}
        for (key, (nominal, low, high)), share in zip(self.by_key.items(), shares.tolist(), strict=True):
            if not nominal == low == high:
                if parse_parameter_key(key)[0].is_integer:
                    value = float(int(low + share * (high + 1 - low)))
                elif key in self.log_uniform:
                    value = low * (high / low) ** share
                else:
                    value = low + share * (high - low)
                if value != nominal:
                    values[key] = value
        return DomainParams(values, seed) if values else NOMINAL_PARAMS


def find_object_support(manifest: Manifest, entry: SceneObject) -> Support:
    return manifest.supports[find_support_under(manifest, np.array(entry.scene_from_object)[:3, 3])]


def _fix_assumed_support(manifest: Manifest, support: Support, name: str) -> dict[str, Range]:
    """An object's value is identified against its support's, which must then hold still if it is a guess.

    The other objects on that support take over its doubt, so that their products range as widely as before.
    """
    setting, held = DOMAIN_PARAMETERS[name], getattr(support, name)
    on_it = [entry for entry in manifest.objects if find_object_support(manifest, entry) is support]
    others = [entry for entry in on_it if getattr(entry, name).source != "identified"]
    guessed = held.source == "assumed" or held.uncertainty == 0  # Some stored scenes mark such a guess so.
    if len(others) == len(on_it) or not guessed or held.value == 0:
        return {}
    _, *ends = setting.default_range(
        support.model_copy(update={name: PhysicalValue[float](value=held.value)})
    )
    found = {setting.key(support.name): Range(*[held.value] * 3)}
    for entry in others:
        nominal, *own = setting.default_range(entry)
        low, high = (np.multiply(own, ends) / held.value).tolist()
        found[setting.key(entry.name)] = Range(nominal, low, min(high, max(setting.bounds[1], own[1])))
    return found
