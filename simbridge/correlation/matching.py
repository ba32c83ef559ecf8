"""Gather the rates of all tables, and find which names on the two sides mean the same."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from os import PathLike

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import report_if_slow
from simbridge.correlation.comparable import keep_shared_setups
from simbridge.correlation.layouts import fill_missing_names, to_long_rows
from simbridge.correlation.rates import (
    Measure,
    Rate,
    RateKey,
    has_result,
    merge_rates,
    read_rates,
    read_value,
)
from simbridge.correlation.scales import resolve_scales
from simbridge.correlation.totals import drop_totals, find_total_labels
from simbridge.tables.result_columns import OTHER_SIDE, RESULTS_LAYOUT, read_domain
from simbridge.tables.rows import Row, Table, join_first, read_rows

MAX_RESULTS = 10_000  # Of all tables together. A result is one policy on one task, on one side.
MAX_TASKS = 500
MAX_HINTED_NAMES = 200  # Finding the nearest name takes the square of their number.

KeyedRates = list[tuple[RateKey, Rate]]


def load_rates(
    tables: Sequence[tuple[Table, str | None]], warnings: list[str]
) -> tuple[dict[RateKey, Rate], Measure]:
    """Read the tables, each with its side or None.

    Returns:
        The rates, and whether they are of success or of progress.

    Raises:
        InputError: A table cannot be read, or the tables have no result in common.
    """
    if not tables:
        raise InputError("No table was given. Give one with a domain column, or one each as sim and real.")
    sides = [side for _, side in tables]
    labels = [_label_table(number, *each) for number, each in enumerate(tables, start=1)]
    read = [
        read_rows(table, RESULTS_LAYOUT, label, warnings.append)
        for (table, _), label in zip(tables, labels, strict=True)
    ]
    with report_if_slow("Matching the results"):
        read = [resolve_scales(to_long_rows(*each), warnings) for each in zip(read, labels, strict=True)]
        fill_missing_names(read, labels, warnings)
        _check_limits(read, sides)
        headings = _describe_headings(read, labels)
        measure = _choose_measure(read, sides, headings)
        listed: KeyedRates = []
        for rows, side in zip(read, sides, strict=True):
            results = drop_totals(rows, partial(read_value, measure=measure), warnings)
            listed += read_rates(results, side, measure, warnings).items()
        rates: dict[RateKey, Rate] = {}
        for key, rate in _unify_spellings(_unify_spellings(listed, "task", warnings), "policy", warnings):
            rates[key] = merge_rates(key, rates[key], rate) if key in rates else rate
        if not any(key._replace(domain=OTHER_SIDE[key.domain]) in rates for key in rates):
            raise InputError(f"{_describe_no_match(rates)} {headings}")
        warnings += _describe_unmatched(rates)
        return keep_shared_setups(dict(sorted(rates.items())), warnings), measure


def _label_table(number: int, table: Table, side: str | None) -> str:
    if isinstance(table, str | PathLike):
        return str(table)
    return f"the {side} table" if side else f"table {number}"


def _describe_headings(tables: Sequence[Sequence[Row]], labels: Sequence[str]) -> str:
    found = [
        f"{label} has {', '.join(filter(None, rows[0].headings.values())):.300}"
        for rows, label in zip(tables, labels, strict=True)
        if rows
    ]
    return f"The columns: {join_first(found)}."


def _check_limits(tables: Sequence[Sequence[Row]], sides: Sequence[str | None]) -> None:
    results = {
        (side or row["domain"] or row.sheet, row["task"], row["policy"])
        for rows, side in zip(tables, sides, strict=True)
        for row in rows
    }
    tasks = {task for _, task, _ in results}
    for count, limit, what in ((len(results), MAX_RESULTS, "results"), (len(tasks), MAX_TASKS, "tasks")):
        if count > limit:
            raise InputError(
                f"The tables hold {count:,} {what}, and the limit is {limit:,}. Correlate a part of them, "
                "and check that the policy and task columns do not number the trials."
            )


def _choose_measure(tables: Sequence[Sequence[Row]], sides: Sequence[str | None], headings: str) -> Measure:
    """Success if both sides have it, and otherwise progress. One is never compared with the other."""
    domains: dict[Measure, set[str]] = {"success": set(), "progress": set()}
    for rows, side in zip(tables, sides, strict=True):
        totals = find_total_labels(rows)
        for index, row in enumerate(rows):
            domain = side if index in totals else read_domain(row, side)
            for measure, found in domains.items():
                if domain and domain not in found and side in (None, domain) and has_result(row, measure):
                    found.add(domain)
    only_progress = domains["progress"] - domains["success"]
    if not only_progress:
        return "success"
    lacking = domains["success"] - domains["progress"]
    if lacking:
        raise InputError(
            f"The {only_progress.pop()} results give only progress, and the {lacking.pop()} results only "
            "success. Progress is not compared with success. Give both sides the same measure: the "
            f"episodes.csv and results.csv of `simbridge eval` have both. {headings}"
        )
    return "progress"


def _fold_name(name: str) -> str:
    """Without letter case, and with one spelling of 1e-4, which a workbook shows as 1.00E-04."""
    is_scientific = re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,6})?[eE][-+]?[0-9]{1,2}", name)
    return f"{float(name):.8e}" if is_scientific else name.casefold()


def _unify_spellings(listed: KeyedRates, part: str, warnings: list[str]) -> KeyedRates:
    """Names that differ only in letter case become one, unless the tables themselves tell them apart."""
    groups = defaultdict(list)
    for key, rate in sorted(listed, key=lambda pair: pair[0].domain != "sim"):
        groups[_fold_name(getattr(key, part))].append((key, rate))
    chosen, merged = dict[str, str](), []
    for members in groups.values():
        spellings = list(dict.fromkeys(getattr(key, part) for key, _ in members))
        if len(spellings) > 1 and not _are_distinct(members, part):
            chosen |= dict.fromkeys(spellings, spellings[0])
            merged.append(" and ".join(map(repr, spellings)))
    if merged:
        warnings.append(
            f"Taken as the same {part}, since only their letter case or notation differs: {join_first(merged)}."
        )
    return [
        (key._replace(**{part: chosen.get(getattr(key, part), getattr(key, part))}), rate)
        for key, rate in listed
    ]


def _are_distinct(members: KeyedRates, part: str) -> bool:
    """Whether two spellings have results side by side that could not be added up."""
    together: dict[RateKey, Rate] = {}
    for key, rate in members:
        same = key._replace(**{part: ""})
        try:
            together[same] = merge_rates(key, together[same], rate) if same in together else rate
        except InputError:
            return True
    return False


def _describe_unmatched(rates: Mapping[RateKey, Rate]) -> list[str]:
    """A warning for each side and task that has policies which the other side lacks."""
    alone = defaultdict(list)
    for key in sorted(rates):
        if key._replace(domain=OTHER_SIDE[key.domain]) not in rates:
            alone[key.domain, key.task].append(key.policy)
    warnings = []
    tasks_by_side = {side: {key.task for key in rates if key.domain == side} for side in OTHER_SIDE}
    for (side, task), policies in alone.items():
        other = OTHER_SIDE[side]
        tasks = tasks_by_side[other]
        names = ", ".join(_quote_with_hint(policy, alone.get((other, task), [])) for policy in policies)
        where = _quote_with_hint(task, [] if task in tasks else sorted(tasks))
        warnings.append(f"Left out of the figures for {where}, for having no {other} result: {names}.")
    return warnings


def _quote_with_hint(name: str, others: Sequence[str]) -> str:
    """A spreadsheet may also have made 7 of 007."""
    if len(others) > MAX_HINTED_NAMES:
        return repr(name)
    by_folded = {other.lower().lstrip("0"): other for other in others}
    nearest = get_close_matches(name.lower().lstrip("0"), by_folded, n=1, cutoff=0.75)
    return f"{name!r} (is it {by_folded[nearest[0]]!r}?)" if nearest else repr(name)


def _describe_no_match(rates: Mapping[RateKey, Rate]) -> str:
    sides = []
    for side in OTHER_SIDE:
        keys = [key for key in rates if key.domain == side]
        names = join_first([f"{key.policy!r} on {key.task!r}" for key in keys], most=3)
        sides.append(
            f"{side} has {names} (from {rates[keys[0]].place})" if keys else f"{side} has no results"
        )
    return (
        f"No policy has both a sim and a real result on the same task: {', and '.join(sides)}. "
        "Give both sides, with the same policy and task names."
    )
