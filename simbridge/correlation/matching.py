"""Load the rates of all tables, and match simulated with real ones by policy, task and trial setup."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from os import PathLike

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import report_if_slow
from simbridge.correlation.layouts import fill_missing_names, to_long_rows
from simbridge.correlation.rates import (
    SETUP_FIELDS,
    Measure,
    Rate,
    RateKey,
    TrialSetup,
    has_result,
    merge_rates,
    pool_results,
    read_rates,
    read_value,
)
from simbridge.correlation.scales import resolve_scales
from simbridge.correlation.totals import drop_totals, find_total_labels
from simbridge.tables.result_columns import OTHER_SIDE, RESULTS_LAYOUT, read_domain
from simbridge.tables.rows import Row, Table, join_first, read_rows

SETUP_ADVICE = (
    "Evaluate the policies on what the real trials used. If only a name differs, correct it in the table."
)

MAX_RESULTS = 10_000  # Over all tables. A result is one policy on one task, in one domain.
MAX_TASKS = 500
MAX_HINTED_NAMES = 200  # Suggesting the closest name takes quadratic time.

KeyedRates = list[tuple[RateKey, Rate]]


def load_rates(
    tables: Sequence[tuple[Table, str | None]], warnings: list[str]
) -> tuple[dict[RateKey, Rate], Measure]:
    """Return the tables' rates, and whether they measure success or progress. A table's domain may be None.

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
        listed = _unify_spellings(listed, "task", warnings)
        for key, rate in _unify_spellings(listed, "policy", warnings):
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
    descriptions = [
        f"{label} has {rows[0].list_headings():.300}"
        for rows, label in zip(tables, labels, strict=True)
        if rows
    ]
    return f"The columns: {join_first(descriptions)}."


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
    """Choose the measure to compare: success, unless one domain has only progress."""
    domains: dict[Measure, set[str]] = {"success": set(), "progress": set()}
    for rows, side in zip(tables, sides, strict=True):
        totals = find_total_labels(rows)
        for index, row in enumerate(rows):
            domain = side if index in totals else read_domain(row, side)
            for measure, measured in domains.items():
                if domain and domain not in measured and side in (None, domain) and has_result(row, measure):
                    measured.add(domain)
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
    """Normalize a name's letter case and scientific notation, since a workbook shows 1e-4 as 1.00E-04."""
    is_scientific = re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,6})?[eE][-+]?[0-9]{1,2}", name)
    return f"{float(name):.8e}" if is_scientific else name.casefold()


def _unify_spellings(listed: KeyedRates, part: str, warnings: list[str]) -> KeyedRates:
    """Give one spelling to names that differ only in case or notation, unless the tables distinguish them."""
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
        names = join_first(merged)
        warnings.append(f"Taken as the same {part}, since only letter case or notation differs: {names}.")
    return [
        (key._replace(**{part: chosen.get(getattr(key, part), getattr(key, part))}), rate)
        for key, rate in listed
    ]


def _are_distinct(members: KeyedRates, part: str) -> bool:
    """Return whether two spellings of a name have conflicting results, and so name different things."""
    together: dict[RateKey, Rate] = {}
    for key, rate in members:
        same = key._replace(**{part: ""})
        try:
            together[same] = merge_rates(key, together[same], rate) if same in together else rate
        except InputError:
            return True
    return False


def _describe_unmatched(rates: Mapping[RateKey, Rate]) -> list[str]:
    """Return a warning for each domain and task that has policies which the other domain lacks."""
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
    """Quote a name and suggest the closest of `others`. Leading zeros are ignored: spreadsheets drop them."""
    if len(others) > MAX_HINTED_NAMES:
        return repr(name)
    by_folded = {other.lower().lstrip("0"): other for other in others}
    nearest = get_close_matches(name.lower().lstrip("0"), by_folded, n=1, cutoff=0.75)
    return f"{name!r} (is it {by_folded[nearest[0]]!r}?)" if nearest else repr(name)


def _describe_no_match(rates: Mapping[RateKey, Rate]) -> str:
    sides = []
    for side in OTHER_SIDE:
        keys = [key for key in rates if key.domain == side]
        names = join_first([f"{key.policy!r} on {key.task!r}" for key in keys], 3)
        results = f"{names} (from {rates[keys[0]].place})" if keys else "no results"
        sides.append(f"{side} has {results}")
    return (
        f"No policy has both a sim and a real result on the same task: {', and '.join(sides)}. "
        "Give both sides, with the same policy and task names."
    )


def keep_shared_setups(rates: Mapping[RateKey, Rate], warnings: list[str]) -> dict[RateKey, Rate]:
    """Leave out results on a scene, target, destination or task version that the other domain lacks.

    A policy with results in one domain only is restricted to the setups that the other policies share.

    Raises:
        InputError: No policy is left with both results.
    """
    setups = {key: rate.list_setups() for key, rate in rates.items()}
    wanted: dict[RateKey, set[TrialSetup]] = {}
    shared_in_task: dict[tuple[str, str], set[TrialSetup]] = defaultdict(set)
    conflicts: dict[str, list[str]] = defaultdict(list)
    fields: Sequence[str] = SETUP_FIELDS
    if names := _find_two_names_of_one_scene(setups):
        fields = SETUP_FIELDS[1:]
        warnings.append(f"Taken as the same scene, since each side names only one: {names}.")
    for sim in (key for key in rates if key.domain == "sim" and key._replace(domain="real") in rates):
        real = sim._replace(domain="real")
        wanted[sim] = _find_compatible(setups[sim], setups[real], fields)
        wanted[real] = _find_compatible(setups[real], setups[sim], fields)
        if conflict := _describe_conflict(setups[sim], setups[real], fields):
            conflicts[conflict].append(f"{sim.policy!r} on {sim.task!r}")
            wanted[sim], wanted[real] = set(), set()
        for key in (sim, real):
            shared_in_task[key.domain, key.task] |= wanted[key]
    sentences = [f"{join_first(names)}, since {conflict}" for conflict, names in conflicts.items()]
    if not any(wanted.values()):
        raise InputError(f"The two sides cannot be compared for {join_first(sentences, 3)}. {SETUP_ADVICE}")
    warnings += [f"Left out of the figures: {sentence}. {SETUP_ADVICE}" for sentence in sentences]
    for key in rates.keys() - wanted.keys():
        others = shared_in_task[key.domain, key.task]
        wanted[key] = _find_compatible(setups[key], others, SETUP_FIELDS) or setups[key]
    return _keep_wanted(rates, wanted, warnings)


def _find_two_names_of_one_scene(setups: Mapping[RateKey, set[TrialSetup]]) -> str | None:
    """Return both scene names, quoted, if the sim and real tables each name one scene and they differ.

    Return None for a score sheet from `eval`, whose scene name is exact and so cannot be an alias.
    """
    sim = {setup for key in setups if key.domain == "sim" for setup in setups[key]}
    real = {setup for key in setups if key.domain == "real" for setup in setups[key]}
    simulated, measured = _collect_names(sim, "scene"), _collect_names(real, "scene")
    if len(simulated) != 1 or len(measured) != 1 or simulated == measured:
        return None
    if any(setup.is_from_eval for setup in real):
        return None
    return f"{_quote_names(sim, 'scene')} and {_quote_names(real, 'scene')}"


def _keep_wanted(
    rates: Mapping[RateKey, Rate], wanted: Mapping[RateKey, set[TrialSetup]], warnings: list[str]
) -> dict[RateKey, Rate]:
    kept, left_out = {}, defaultdict(list)
    for key, rate in rates.items():
        if not wanted[key]:
            continue
        kept[key] = rate
        if others := rate.list_setups() - wanted[key]:
            trials = [trial for trial in rate.outcomes if trial.setup in wanted[key]]
            summaries = [summary for summary in rate.summaries if summary.setup in wanted[key]]
            kept[key] = pool_results(trials, summaries, rate.place)
            left_out[key.domain, key.task, _describe_others(others, wanted[key])].append(repr(key.policy))
    warnings += [
        f"Only what both sides have is compared. Left out of {task!r}: the {side} trials {which}, "
        f"of {join_first(policies)}."
        for (side, task, which), policies in left_out.items()
    ]
    return kept


def _find_compatible(
    setups: Collection[TrialSetup], others: Collection[TrialSetup], fields: Sequence[str]
) -> set[TrialSetup]:
    return {setup for setup in setups if any(not setup.find_conflicts(other, fields) for other in others)}


def _describe_conflict(
    sim: Collection[TrialSetup], real: Collection[TrialSetup], fields: Sequence[str]
) -> str | None:
    """Explain why a policy's simulated and real setups cannot be compared, or return None if they can."""
    shared = _find_compatible(sim, real, fields), _find_compatible(real, sim, fields)
    if not shared[0]:
        conflicts = {field for one in sim for other in real for field in one.find_conflicts(other, fields)}
        differing = conflicts - {"instruction"} or conflicts
        return " and ".join(_describe_field(sim, real, field) for field in fields if field in differing)
    for field in fields:
        is_stated = all(setup.list_names(field) for side in shared for setup in side)
        if is_stated and _collect_names(shared[0], field) != _collect_names(shared[1], field):
            return f"{_describe_field(*shared, field)}, in a row that sums them up (give episodes.csv)"
    return None


def _describe_field(sim: Collection[TrialSetup], real: Collection[TrialSetup], field: str) -> str:
    simulated, measured = _quote_names(sim, field), _quote_names(real, field)
    return f"the {field} is {simulated} in simulation and {measured} in the real trials"


def _describe_others(others: Collection[TrialSetup], kept: Collection[TrialSetup]) -> str:
    differing = (name for name in SETUP_FIELDS if _collect_names(others, name) - _collect_names(kept, name))
    field = next(differing, "scene")
    return f"{'in' if field == 'scene' else f'with the {field}'} {_quote_names(others, field)}"


def _collect_names(setups: Collection[TrialSetup], field: str) -> set[str]:
    return {name for setup in setups for name in setup.list_names(field)}


def _quote_names(setups: Collection[TrialSetup], field: str) -> str:
    return ", ".join(map(repr, sorted({name for setup in setups for name in getattr(setup, field)})))
