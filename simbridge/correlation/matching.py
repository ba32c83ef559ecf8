"""Gather the rates of all tables, and find which names on the two sides mean the same."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from reconstruct.errors import InputError
from simbridge.correlation.rates import LAYOUT, OTHER_SIDE, Key, Rate, joined, read_rates
from simbridge.correlation.scenes import in_shared_scenes
from simbridge.tables.rows import Table, read_rows, some

Listed = list[tuple[Key, Rate]]


def gather(tables: Sequence[tuple[Table, str | None]], warnings: list[str]) -> dict[Key, Rate]:
    """Each table comes with its side, or None. Refuses tables that have no result in common."""
    if not tables:
        raise InputError("No table was given. Give one with a domain column, or one each as sim and real.")
    listed: Listed = []
    for number, (table, side) in enumerate(tables, start=1):
        rows = read_rows(table, LAYOUT, f"the {side} table" if side else f"table {number}", warnings.append)
        listed += read_rates(rows, side, warnings).items()
    rates: dict[Key, Rate] = {}
    for key, rate in _spelled_alike(_spelled_alike(listed, "task", warnings), "policy", warnings):
        rates[key] = joined(key, rates[key], rate) if key in rates else rate
    if not any(key._replace(domain=OTHER_SIDE[key.domain]) in rates for key in rates):
        raise InputError(_nothing_matches(rates))
    warnings += _unmatched(rates)
    return in_shared_scenes(dict(sorted(rates.items())), warnings)


def _spelled_alike(listed: Listed, part: str, warnings: list[str]) -> Listed:
    """Names that differ only in letter case become one, unless the tables themselves tell them apart."""
    groups = defaultdict(list)
    for key, rate in sorted(listed, key=lambda pair: pair[0].domain != "sim"):
        groups[getattr(key, part).casefold()].append((key, rate))
    chosen, merged = dict[str, str](), []
    for members in groups.values():
        spellings = list(dict.fromkeys(getattr(key, part) for key, _ in members))
        if len(spellings) > 1 and not _told_apart(members, part):
            chosen |= dict.fromkeys(spellings, spellings[0])
            merged.append(" and ".join(map(repr, spellings)))
    if merged:
        warnings.append(f"Taken as the same {part}, since only their letter case differs: {some(merged)}.")
    return [
        (key._replace(**{part: chosen.get(getattr(key, part), getattr(key, part))}), rate)
        for key, rate in listed
    ]


def _told_apart(members: Listed, part: str) -> bool:
    """Whether two spellings have results side by side that could not be added up."""
    together: dict[Key, Rate] = {}
    for key, rate in members:
        same = key._replace(**{part: ""})
        try:
            together[same] = joined(key, together[same], rate) if same in together else rate
        except InputError:
            return True
    return False


def _unmatched(rates: Mapping[Key, Rate]) -> list[str]:
    """A warning for each side and task that has policies which the other side lacks."""
    alone = defaultdict(list)
    for key in sorted(rates):
        if key._replace(domain=OTHER_SIDE[key.domain]) not in rates:
            alone[key.domain, key.task].append(key.policy)
    warnings = []
    for (side, task), policies in alone.items():
        other = OTHER_SIDE[side]
        tasks = {key.task for key in rates if key.domain == other}
        names = ", ".join(_hinted(policy, alone.get((other, task), [])) for policy in policies)
        where = _hinted(task, [] if task in tasks else sorted(tasks))
        warnings.append(f"Left out of the figures for {where}, for having no {other} result: {names}.")
    return warnings


def _hinted(name: str, others: Sequence[str]) -> str:
    """A spreadsheet may also have made 7 of 007."""
    by_folded = {other.lower().lstrip("0"): other for other in others}
    nearest = get_close_matches(name.lower().lstrip("0"), by_folded, n=1, cutoff=0.75)
    return f"{name!r} (is it {by_folded[nearest[0]]!r}?)" if nearest else repr(name)


def _nothing_matches(rates: Mapping[Key, Rate]) -> str:
    sides = []
    for side in OTHER_SIDE:
        keys = [key for key in rates if key.domain == side]
        names = some([f"{key.policy!r} on {key.task!r}" for key in keys], most=3)
        sides.append(
            f"{side} has {names} (from {rates[keys[0]].place})" if keys else f"{side} has no results"
        )
    return (
        f"No policy has both a sim and a real result on the same task: {', and '.join(sides)}. "
        "Give both sides, with the same policy and task names."
    )
