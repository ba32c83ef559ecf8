"""Ranges for every setting in a scene, and the drawing of an episode's conditions from them."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.config_files import check_nesting, read_toml_table
from reconstruct.scene.manifest import Manifest, PhysicalValue, SceneObject, Support
from reconstruct.scene.supports import find_support_under
from simbridge.randomization.domain_params import NOMINAL_PARAMS, DomainParams
from simbridge.randomization.parameters import (
    DOMAIN_PARAMETERS,
    GAP_SOURCES,
    DomainParameter,
    Range,
    parse_parameter_key,
)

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


Randomize = bool | str | PathLike[str] | Mapping[str, Any] | None

OTHERS_CHOICES = ("randomized", "exact")


def resolve_ranges(usual: Ranges, randomize: Randomize) -> Ranges:
    """What the argument `randomize` asks for, in a scene whose own ranges are `usual`."""
    if randomize is None or isinstance(randomize, bool):
        return usual if randomize else usual.to_nominal()
    if isinstance(randomize, Mapping):
        where, table = "randomize", dict(randomize)
    elif isinstance(randomize, str | PathLike):
        where, table = str(randomize), read_toml_table(Path(randomize).expanduser())
    else:
        raise InputError(f"randomize is {randomize!r:.60}. Give True, False, a TOML file or a dict.")
    others = table.pop("others", OTHERS_CHOICES[0])
    if others not in OTHERS_CHOICES:
        raise InputError(f"{where}: others is {others!r:.60}. Give 'randomized' or 'exact'.")
    return (usual if others == OTHERS_CHOICES[0] else usual.to_nominal()).override(
        parse_range_overrides(table, usual, where)
    )


def parse_range_overrides(table: Any, usual: Ranges, where: str) -> dict[str, tuple[float, float]]:
    """By key. What is said of one subject wins over what is said of all."""
    if not isinstance(table, Mapping):
        raise InputError(f"{where} is {table!r:.60}. Give a dict, such as {{'motors.delay_s': 0.05}}.")
    check_nesting(table, where)
    for_all, for_one = dict[str, tuple[float, float]](), {}
    try:
        for key, value in _flatten_table(table):
            if key in usual.by_key:
                for_one[key] = _parse_bounds(parse_parameter_key(key)[0], key, value)
            else:
                setting, keys = _expand_key(key, usual)
                for_all |= dict.fromkeys(keys, _parse_bounds(setting, key, value))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return for_all | for_one


def format_ranges_toml(ranges: Ranges) -> str:
    """A file that gives these ranges again."""
    lines = [
        f"{json.dumps(key, ensure_ascii=False)} = {low if low == high else [low, high]}"
        for key, (low, high) in ranges.get_varied().items()
    ]
    return "\n".join(['others = "exact"', *lines, ""])


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_table(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _expand_key(key: str, usual: Ranges) -> tuple[DomainParameter, list[str]]:
    """What a key without a subject stands for. Any other key that the scene lacks is refused."""
    source, _, rest = key.partition(".")
    subject, _, name = rest.rpartition(".")
    if (setting := DOMAIN_PARAMETERS.get(name or source)) is not None and setting.source != source:
        raise InputError(f"{setting.name} belongs under [{setting.source}].")
    if source not in GAP_SOURCES:
        raise unknown_name_error("source", source, GAP_SOURCES)
    if setting is None:
        raise unknown_name_error(
            "setting", name, [each.name for each in DOMAIN_PARAMETERS.values() if each.source == source]
        )
    keys = [own for own in usual.by_key if parse_parameter_key(own)[0] is setting]
    if subject:
        subjects = (
            ", ".join(parse_parameter_key(own)[1] or "the whole scene" for own in keys)
            or "nothing in this scene"
        )
        raise InputError(f"{subject!r} has no setting {name}. It can be set for: {subjects}.")
    return setting, keys


def _parse_bounds(setting: DomainParameter, key: str, value: Any) -> tuple[float, float]:
    ends = list(value) if isinstance(value, list | tuple) else [value, value]
    least, most = setting.bounds
    numbers = all(isinstance(end, Real) and not isinstance(end, bool) and math.isfinite(end) for end in ends)
    if len(ends) != 2 or not numbers or not least <= ends[0] <= ends[1] <= most:
        raise InputError(
            f"{key} is {value!r:.60}. Give a number or [low, high], from {least:.4g} to {most:.4g}."
        )
    if setting.is_integer and any(end % 1 for end in ends):
        raise InputError(f"{key} is {value!r:.60}. Give whole numbers.")
    return float(ends[0]), float(ends[1])
