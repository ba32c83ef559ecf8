"""A user's own ranges, from a TOML file or a dict of the same shape."""

import json
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError, unknown_name
from reconstruct.runtime.config_files import check_nesting, read_table
from simbridge.randomization.parameters import SETTINGS, SOURCES, Setting, parts_of
from simbridge.randomization.ranges import Ranges

Randomize = bool | str | PathLike[str] | Mapping[str, Any] | None

OTHERS = ("randomized", "exact")


def ranges_for(usual: Ranges, randomize: Randomize) -> Ranges:
    """What the argument `randomize` asks for, in a scene whose own ranges are `usual`."""
    if randomize is None or isinstance(randomize, bool):
        return usual if randomize else usual.to_nominal()
    if isinstance(randomize, Mapping):
        where, table = "randomize", dict(randomize)
    elif isinstance(randomize, str | PathLike):
        where, table = str(randomize), read_table(Path(randomize).expanduser())
    else:
        raise InputError(f"randomize is {randomize!r:.60}. Give True, False, a TOML file or a dict.")
    others = table.pop("others", OTHERS[0])
    if others not in OTHERS:
        raise InputError(f"{where}: others is {others!r:.60}. Give 'randomized' or 'exact'.")
    return (usual if others == OTHERS[0] else usual.to_nominal()).override(ends_in(table, usual, where))


def ends_in(table: Any, usual: Ranges, where: str) -> dict[str, tuple[float, float]]:
    """By key. What is said of one subject wins over what is said of all."""
    if not isinstance(table, Mapping):
        raise InputError(f"{where} is {table!r:.60}. Give a dict, such as {{'motors.delay_s': 0.05}}.")
    check_nesting(table, where)
    for_all, for_one = dict[str, tuple[float, float]](), {}
    try:
        for key, value in _flattened(table):
            if key in usual.by_key:
                for_one[key] = _ends(parts_of(key)[0], key, value)
            else:
                setting, keys = _all_subjects(key, usual)
                for_all |= dict.fromkeys(keys, _ends(setting, key, value))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return for_all | for_one


def as_toml(ranges: Ranges) -> str:
    """A file that gives these ranges again."""
    lines = [
        f"{json.dumps(key, ensure_ascii=False)} = {low if low == high else [low, high]}"
        for key, (low, high) in ranges.get_varied().items()
    ]
    return "\n".join(['others = "exact"', *lines, ""])


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _all_subjects(key: str, usual: Ranges) -> tuple[Setting, list[str]]:
    """What a key without a subject stands for. Any other key that the scene lacks is refused."""
    source, _, rest = key.partition(".")
    subject, _, name = rest.rpartition(".")
    if (setting := SETTINGS.get(name or source)) is not None and setting.source != source:
        raise InputError(f"{setting.name} belongs under [{setting.source}].")
    if source not in SOURCES:
        raise unknown_name("source", source, SOURCES)
    if setting is None:
        raise unknown_name(
            "setting", name, [each.name for each in SETTINGS.values() if each.source == source]
        )
    keys = [own for own in usual.by_key if parts_of(own)[0] is setting]
    if subject:
        subjects = ", ".join(parts_of(own)[1] or "the whole scene" for own in keys) or "nothing in this scene"
        raise InputError(f"{subject!r} has no setting {name}. It can be set for: {subjects}.")
    return setting, keys


def _ends(setting: Setting, key: str, value: Any) -> tuple[float, float]:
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
