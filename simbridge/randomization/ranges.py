"""A scene's domain randomization ranges: their defaults, a user's overrides, and sampling from them."""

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

Randomize = bool | str | PathLike[str] | Mapping[str, Any] | None

PAIRWISE_PARAMETERS = ("friction", "restitution")  # A contact uses the product of the two bodies' values.


@dataclass(frozen=True)
class Ranges:
    """The range of every parameter in a scene, by key. Sampling is uniform, except for `log_uniform`."""

    by_key: Mapping[str, Range]
    log_uniform: frozenset[str] = frozenset()  # Masses from the prior, whose errors are multiplicative.

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Return the default ranges, which are narrow about measured values and wide about assumed ones."""
        by_key = {
            parameter.key(name): parameter.default_range(subject)
            for parameter in DOMAIN_PARAMETERS.values()
            for name, subject in parameter.list_subjects(manifest).items()
        }
        for support, name in product(manifest.supports, PAIRWISE_PARAMETERS):
            by_key |= _fix_assumed_support(manifest, support, name)
        from_prior = (entry.name for entry in manifest.objects if entry.mass.range is not None)
        return cls(by_key, frozenset(map(DOMAIN_PARAMETERS["mass_kg"].key, from_prior)))

    def to_nominal(self) -> "Ranges":
        """Return a copy in which every parameter is fixed at its nominal value."""
        return self.override({key: (nominal, nominal) for key, (nominal, _, _) in self.by_key.items()})

    def override(self, ends: Mapping[str, tuple[float, float]]) -> "Ranges":
        by_key = {key: Range(old.nominal, *ends.get(key, old[1:])) for key, old in self.by_key.items()}
        return replace(self, by_key=by_key)

    def get_varied(self) -> dict[str, tuple[float, float]]:
        """Return (low, high) for each key that is not fixed at its nominal value, as `override` takes it."""
        return {key: (low, high) for key, (own, low, high) in self.by_key.items() if not own == low == high}

    def sample(self, rng: np.random.Generator) -> DomainParams:
        """Sample an episode's values. Every key uses one random number, so fixing one changes no other."""
        seed = int(rng.integers(2**63))
        fractions = rng.random(len(self.by_key)).tolist()
        values = {}
        for (key, (nominal, low, high)), fraction in zip(self.by_key.items(), fractions, strict=True):
            if nominal == low == high:
                continue
            if parse_parameter_key(key)[0].is_integer:
                value = float(int(low + fraction * (high + 1 - low)))
            elif key in self.log_uniform:
                value = low * (high / low) ** fraction
            else:
                value = low + fraction * (high - low)
            if value != nominal:
                values[key] = value
        return DomainParams(values, seed) if values else NOMINAL_PARAMS


def find_object_support(manifest: Manifest, entry: SceneObject) -> Support:
    return manifest.supports[find_support_under(manifest, np.array(entry.scene_from_object)[:3, 3])]


def _fix_assumed_support(manifest: Manifest, support: Support, name: str) -> dict[str, Range]:
    """Return ranges that hold a support's assumed coefficient constant if an object was fitted on it.

    `name` is "friction" or "restitution". The support's other objects get wider ranges, so that the product
    of their coefficient and the support's varies as much as before.
    """
    parameter, stored = DOMAIN_PARAMETERS[name], getattr(support, name)
    supported = [entry for entry in manifest.objects if find_object_support(manifest, entry) is support]
    others = [entry for entry in supported if getattr(entry, name).source != "identified"]
    is_assumed = stored.source == "assumed" or stored.uncertainty == 0  # Older scenes use 0 for assumed.
    if len(others) == len(supported) or not is_assumed or stored.value == 0:
        return {}
    assumed_support = support.model_copy(update={name: PhysicalValue[float](value=stored.value)})
    _, *ends = parameter.default_range(assumed_support)
    ranges = {parameter.key(support.name): Range(*[stored.value] * 3)}
    for entry in others:
        nominal, *own = parameter.default_range(entry)
        low, high = (np.multiply(own, ends) / stored.value).tolist()
        ranges[parameter.key(entry.name)] = Range(nominal, low, min(high, max(parameter.bounds[1], own[1])))
    return ranges


def resolve_ranges(defaults: Ranges, randomize: Randomize) -> Ranges:
    """Return the ranges that the `randomize` argument selects, given the scene's default ranges."""
    if randomize is None or isinstance(randomize, bool):
        return defaults if randomize else defaults.to_nominal()
    if isinstance(randomize, Mapping):
        origin, table = "randomize", dict(randomize)
    elif isinstance(randomize, str | PathLike):
        origin, table = str(randomize), read_toml_table(Path(randomize).expanduser())
    else:
        raise InputError(f"randomize is {randomize!r:.60}. Give True, False, a TOML file or a dict.")
    others = table.pop("others", "randomized")
    if others not in ("randomized", "exact"):
        raise InputError(f"{origin}: others is {others!r:.60}. Give 'randomized' or 'exact'.")
    overrides = parse_range_overrides(table, defaults, origin)
    return (defaults if others == "randomized" else defaults.to_nominal()).override(overrides)


def parse_range_overrides(table: Any, defaults: Ranges, origin: str) -> dict[str, tuple[float, float]]:
    """Validate a user's ranges and return (low, high) by key. Keys with a subject override general keys."""
    if not isinstance(table, Mapping):
        raise InputError(f"{origin} is {table!r:.60}. Give a dict, such as {{'motors.delay_s': 0.05}}.")
    check_nesting(table, origin)
    for_all, for_one = dict[str, tuple[float, float]](), {}
    try:
        for key, value in _flatten_table(table):
            if key in defaults.by_key:
                for_one[key] = _parse_bounds(parse_parameter_key(key)[0], key, value)
            else:
                parameter, keys = _expand_key(key, defaults)
                for_all |= dict.fromkeys(keys, _parse_bounds(parameter, key, value))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    return for_all | for_one


def format_ranges_toml(ranges: Ranges) -> str:
    """Return the text of a TOML file from which `resolve_ranges` reproduces these ranges."""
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


def _expand_key(key: str, defaults: Ranges) -> tuple[DomainParameter, list[str]]:
    """Return the parameter that a key such as "contact.friction" names, and its full key for each subject."""
    source, _, rest = key.partition(".")
    subject, _, name = rest.rpartition(".")
    if (parameter := DOMAIN_PARAMETERS.get(name or source)) is not None and parameter.source != source:
        raise InputError(f"{parameter.name} belongs under [{parameter.source}].")
    if source not in GAP_SOURCES:
        raise unknown_name_error("source", source, GAP_SOURCES)
    if parameter is None:
        names = [known.name for known in DOMAIN_PARAMETERS.values() if known.source == source]
        raise unknown_name_error("setting", name, names)
    keys = [own for own in defaults.by_key if parse_parameter_key(own)[0] is parameter]
    if subject:
        subjects = [parse_parameter_key(own)[1] or "the whole scene" for own in keys]
        listed = ", ".join(subjects) or "nothing in this scene"
        raise InputError(f"{subject!r} has no setting {name}. It can be set for: {listed}.")
    return parameter, keys


def _parse_bounds(parameter: DomainParameter, key: str, value: Any) -> tuple[float, float]:
    ends = list(value) if isinstance(value, list | tuple) else [value, value]
    minimum, maximum = parameter.bounds
    numeric = all(isinstance(end, Real) and not isinstance(end, bool) and math.isfinite(end) for end in ends)
    if len(ends) != 2 or not numeric or not minimum <= ends[0] <= ends[1] <= maximum:
        raise InputError(
            f"{key} is {value!r:.60}. Give a number or [low, high], from {minimum:.4g} to {maximum:.4g}."
        )
    if parameter.is_integer and any(end % 1 for end in ends):
        raise InputError(f"{key} is {value!r:.60}. Give whole numbers.")
    return float(ends[0]), float(ends[1])
