"""Reshape a results table of any common layout into long format: one result per row, in standard columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from reconstruct.core.errors import InputError
from simbridge.correlation.totals import is_total_label
from simbridge.tables.result_columns import (
    ALIASES,
    DOMAINS,
    NAMING_COLUMNS,
    PROGRESS_COLUMNS,
    REMARK_COLUMN,
    RESULT_COLUMNS,
    RESULTS_LAYOUT,
    is_measure,
    resolve_alias,
    split_domain,
)
from simbridge.tables.rows import BLANK_WORDS, OUTCOMES, Row, join_first, to_column_name

# The column of a result whose heading does not say whether it is an outcome, a count or a rate.
BARE_VALUE = "value"
UNNAMED_TASK = "task"
NUMBER_COLUMNS = (*RESULT_COLUMNS, *PROGRESS_COLUMNS, "trials", "failures", BARE_VALUE)
# In a table with a column per policy or task, these headings name neither a policy nor a task.
NON_RESULT_COLUMN = re.compile(
    r"rank|id|no\.?|index|unnamed_[0-9]+|date|day|time|year|operator|(.*_)?(std|sd|sem|ci)"
)
PROGRESS_WORD = re.compile(r"(?<!in[ _-])progress", re.IGNORECASE)
MEASURE_SUFFIX = re.compile(
    r"(.+?)[\s_(\[:/-]+(success(?:es|[ _]rate)?|sr|progress|trials|failures|n|(?=%))[\s_(\[]*(%?)[)\]]?", re.I
)

TRIAL_HEADING = re.compile(r"(?:(trial|episode|ep|run|rollout|attempt)|t)?_?([0-9]{1,4})")
PLAIN_COUNT = re.compile(r"[0-9]+([.,][0-9]+)?")
# Such as "lift (n=20)", "successes (out of 20)" or "progress (/5)".
COUNT_SUFFIX = re.compile(
    r"(.+?) ?[(\[](?:n ?= ?(?P<trials>[0-9]{1,6})|(?:/|(?:out )?of) ?(?P<out_of>[0-9]{1,6}))[)\]]", re.I
)

# Maps what a group of columns stands for, such as (("domain", "sim"),), to its columns by standard name.
ColumnGroups = dict[tuple[tuple[str, str], ...], dict[str, str]]


def to_long_rows(rows: Sequence[Row], file: str) -> list[Row]:
    """Rename the columns to the standard names, and split each row that holds several results.

    A column headed by a policy, task or domain holds success, unless the `file` name, the sheet name or a
    `metric` column says progress. A table without results raises `InputError`.
    """
    by_header = defaultdict(list)
    for row in rows:
        by_header[row.sheet, tuple(row.cells)].append(row)
    long_rows = [long_row for group in by_header.values() for long_row in _reshape(group)]
    marked = [_apply_metric(row, file) if BARE_VALUE in row.cells else row for row in long_rows]
    results = [row for row in marked if row is not None]
    if long_rows and not results:
        metrics = join_first(list(dict.fromkeys(repr(_read_metric(row)) for row in long_rows)))
        raise InputError(f"{file} has the metrics {metrics}. It needs a success rate or progress.")
    return results


def fill_missing_names(tables: Sequence[Sequence[Row]], files: Sequence[str], warnings: list[str]) -> None:
    """Fill in the task or the policy, in place, in the rows of tables that lack that column.

    The sheet's or file's name is used if another table has such a task or policy. Otherwise, the only task or
    policy of the other tables is used.
    """
    for column in ("task", "policy"):
        known = {row[column].casefold(): row[column] for rows in tables for row in rows if row[column]}
        known = {folded: name for folded, name in known.items() if not is_total_label(name)}
        for rows, file in zip(tables, files, strict=True):
            lacking = [row for row in rows if column not in row.cells]
            names = _guess_names(lacking, column, Path(file).name.partition(".")[0], known) if lacking else {}
            for row in lacking:
                row.cells[column] = names[row.sheet]
            if names and known:
                taken = join_first([repr(name) for name in dict.fromkeys(names.values())])
                warnings.append(f"{file} has no {column} column, so its results are taken for {taken}.")


def _guess_names(rows: Sequence[Row], column: str, stem: str, known: Mapping[str, str]) -> dict[str, str]:
    """Guess the task or policy of each sheet that has no `column`, and return the names by sheet."""
    sheets = list(dict.fromkeys(row.sheet for row in rows))
    is_named_by_sheet = any(sheet.strip().casefold() in known for sheet in sheets)
    several = len([sheet for sheet in sheets if sheet.strip().lower() not in DOMAINS]) > 1
    if is_named_by_sheet or (several and not known):
        return {sheet: sheet.strip() for sheet in sheets}
    if stem.casefold() in known:
        return dict.fromkeys(sheets, known[stem.casefold()])
    if len(known) == 1 or (column == "task" and not known):
        return dict.fromkeys(sheets, next(iter(known.values()), UNNAMED_TASK))
    others = f" The other results are for {join_first(map(repr, known.values()))}." if known else ""
    raise InputError(
        f"{_describe_columns(rows[0])}, and none names the {column}.{others} Add a {column} column."
    )


def _reshape(rows: Sequence[Row]) -> Iterator[Row]:
    """Yield one long-format row for each result in rows that share a header."""
    rows, suffixes = _strip_count_suffixes(rows)
    first = rows[0]
    renamed = _choose_names(first, list(first.cells))
    _fill_group_labels(rows, renamed)
    has_counts = {"trials", "failures"} <= {*renamed.values()}
    has_metrics = BARE_VALUE in renamed and any(map(_read_metric, rows))
    groups: ColumnGroups = {}
    if not has_counts and not has_metrics and not any(map(is_measure, renamed.values())):
        groups = _find_side_by_side(first, renamed) or _find_trial_columns(rows, renamed)
        groups = groups or _find_wide_columns(rows, renamed)
        if not groups:
            raise InputError(f"{_describe_columns(first)}. It needs {RESULTS_LAYOUT.required_columns}.")
    taken = {column for fields in groups.values() for column in fields.values()}
    unread = taken if has_metrics else {*taken, BARE_VALUE}
    shared = {name: column for column, name in renamed.items() if column not in unread}
    is_wide = any(name != "domain" for key in groups for name, _ in key)
    if is_wide and shared.get("trials") == "total":
        del shared["trials"]  # In a wide table, `total` sums the other columns.
    if not groups:
        yield from (_apply_counts(_select_columns(row, shared, {}), shared, suffixes) for row in rows)
        return
    label_column = shared.get("task") or shared["policy"]
    count_rows = (row for row in rows if resolve_alias(to_column_name(row[label_column])) == "trials")
    counts = next((row for row in count_rows if not is_total_label(row[label_column])), None)
    for row in rows:
        if row is counts:
            continue
        for names, fields in groups.items():
            result = _apply_counts(_select_columns(row, shared | fields, dict(names)), fields, suffixes)
            column = next(iter(fields.values()))
            if counts is not None:
                result.cells["trials"] = counts[column]
            if any(result[name] for name in fields) or result["trial"]:
                yield replace(result, place=f"{row.place} (under {row.headings[column]!r})", separator="")


def _strip_count_suffixes(rows: Sequence[Row]) -> tuple[Sequence[Row], dict[str, re.Match[str]]]:
    """Remove suffixes such as "(n=20)" from the headings. Return the rows, and the suffixes by column."""
    old = rows[0].headings
    matches = {column: match for column in old if (match := COUNT_SUFFIX.fullmatch(old[column]))}
    names = {column: to_column_name(matches[column][1]) if column in matches else column for column in old}
    if not matches or len(set(names.values())) < len(names):
        return rows, {}
    headings = {names[column]: matches[column][1] if column in matches else old[column] for column in old}
    stripped = []
    for row in rows:
        cells = {names[column]: cell for column, cell in row.cells.items()}
        percentages = tuple(names[column] for column in row.percentages)
        stripped.append(replace(row, cells=cells, percentages=percentages, headings=headings))
    return stripped, {names[column]: match for column, match in matches.items()}


def _apply_counts(row: Row, columns: Mapping[str, str], suffixes: Mapping[str, re.Match[str]]) -> Row:
    """Add the trial counts from the headings' suffixes to a row."""
    for name, column in columns.items() if suffixes else ():
        suffix = suffixes.get(column)
        if suffix is None or not (is_measure(name) or name == BARE_VALUE):
            continue
        if suffix["trials"]:
            row.cells["trials"] = row["trials"] or suffix["trials"]
        elif PLAIN_COUNT.fullmatch(row[name]):
            row.cells[name] += f"/{suffix['out_of']}"
    return row


def _fill_group_labels(rows: Sequence[Row], renamed: Mapping[str, str]) -> None:
    """Fill in a task or policy that stands only in the first row of its group, as merged cells do in CSV."""
    columns = [column for column, name in renamed.items() if name in ("policy", "task", "trial", "episode")]
    for column in columns:
        labels = [row[column] for row in rows]
        is_repeated = any(label and label == following for label, following in pairwise(labels))
        if renamed[column] not in ("policy", "task") or is_repeated:
            continue
        for above, row in pairwise(rows):
            within = [row[other] for other in columns[columns.index(column) + 1 :]]
            if not row[column] and any(within) and not is_total_label(above[column]):
                row.cells[column] = above[column]


def _read_metric(row: Row) -> str:
    return row["metric"] or row["measure"]


def _apply_metric(row: Row, file: str) -> Row | None:
    """Move a row's value to `progress` if its metric, file or sheet says so. Unknown metrics give None."""
    metric = _read_metric(row)
    name = resolve_alias(to_column_name(metric))
    if name not in PROGRESS_COLUMNS and not PROGRESS_WORD.search(metric or f"{Path(file).name} {row.sheet}"):
        return row if not metric or is_measure(name) else None
    row.cells["progress"] = row.cells.pop(BARE_VALUE)
    return replace(row, percentages=("progress",)) if BARE_VALUE in row.percentages else row


def _select_columns(row: Row, columns: Mapping[str, str], names: Mapping[str, str]) -> Row:
    """Return a row of `columns` (new name to old) plus the extra cells `names`, with "n/a" made empty."""
    cells = {name: row[column] for name, column in columns.items()}
    for name in NUMBER_COLUMNS:
        if name in cells and cells[name].lower() in BLANK_WORDS:
            cells[name] = ""
    percentages = tuple(name for name, column in columns.items() if column in row.percentages)
    return Row(row.place, cells | dict(names), row.sheet, row.separator, percentages, row.headings)


def _choose_names(row: Row, columns: Sequence[str]) -> dict[str, str]:
    """Map each column to its standard name. An alias counts only if the table lacks the standard column."""
    renamed = {column: column for column in columns}
    has_result = any(column in RESULT_COLUMNS for column in columns)
    for name, aliases in ALIASES.items():
        matches = [column for column in columns if resolve_alias(column) == name]
        if not matches or name in columns or (has_result and name in RESULT_COLUMNS):
            continue
        if name in ("policy", "task") and len(matches) > 1:
            raise InputError(
                f"{_describe_columns(row)}. Several could name the {name}. Call one of them {name}."
            )
        renamed[min(matches, key=[*aliases, *matches].index)] = name
    return renamed


def _find_side_by_side(row: Row, renamed: Mapping[str, str]) -> ColumnGroups:
    """Group columns by domain, for headings like `sim` and `real`, or `sim_trials` and `real_trials`."""
    groups: ColumnGroups = defaultdict(dict)
    for column in renamed if "domain" not in renamed else ():
        domain, rest = split_domain(row.headings[column])
        column_name = to_column_name(rest)
        name = {"": BARE_VALUE, "%": "success_rate_%"}.get(column_name, resolve_alias(column_name))
        if domain and name in NUMBER_COLUMNS:
            _add_column(groups, (("domain", domain),), name, column, row)
    return _keep_result_groups(groups)


def _find_trial_columns(rows: Sequence[Row], renamed: Mapping[str, str]) -> ColumnGroups:
    """Find the columns that each hold one trial. A bare `1` counts only beside policy and task columns."""
    is_named = {"policy", "task"} <= {*renamed.values()}
    numbers = {
        column: match[2]
        for column in renamed
        if (match := TRIAL_HEADING.fullmatch(column)) and (match[1] or is_named)
    }
    if not any(row[column].lower() in OUTCOMES for row in rows for column in numbers):
        return {}
    groups: ColumnGroups = defaultdict(dict)
    for column, number in numbers.items():
        _add_column(groups, (("trial", number),), "success", column, rows[0])
    return groups


def _find_wide_columns(rows: Sequence[Row], renamed: Mapping[str, str]) -> ColumnGroups:
    """Find the columns that each hold one policy's or task's results, such as `pi0` or `lift (real)`."""
    first = rows[0]
    missing = [name for name in ("policy", "task") if name not in renamed.values()]
    if not missing:
        return {}
    headings = {
        column: first.headings[column]
        for column, name in renamed.items()
        if column
        and name not in (*NAMING_COLUMNS, "trials", "instruction")
        and not NON_RESULT_COLUMN.fullmatch(column)
        if not REMARK_COLUMN.search(column) or column.endswith("_failures")
        if any(_looks_like_result(row[column]) for row in rows)
    }
    sides = {column: split_domain(heading) for column, heading in headings.items()}
    rests = [{rest for domain, rest in sides.values() if domain == side} for side in ("sim", "real")]
    # Policies may be called "sim only" and "real only" after their training data.
    has_domains = "domain" not in renamed and any(rest.lower() != "only" for rest in rests[0] & rests[1])
    parts = {column: sides[column] if has_domains else ("", heading) for column, heading in headings.items()}
    stems = [match[1] if (match := MEASURE_SUFFIX.fullmatch(rest)) else rest for _, rest in parts.values()]
    groups: ColumnGroups = defaultdict(dict)
    for column, (domain, rest) in parts.items():
        label, name = rest, BARE_VALUE
        if match := MEASURE_SUFFIX.fullmatch(rest):
            measure = resolve_alias(to_column_name(f"{match[2] or 'success'} {match[3]}"))
            if is_measure(measure) or stems.count(match[1]) > 1:
                label, name = match[1], measure
        names = ((missing[0], label), ("domain", domain)) if domain else ((missing[0], label),)
        _add_column(groups, names, name, column, first)
    return _keep_result_groups(groups)


def _add_column(
    groups: ColumnGroups, names: tuple[tuple[str, str], ...], name: str, column: str, row: Row
) -> None:
    if name in groups[names]:
        both = f"{row.headings[groups[names][name]]!r} and {row.headings[column]!r}"
        raise InputError(f"{_describe_columns(row)}, of which {both} hold the same. Keep one, or rename one.")
    groups[names][name] = column


def _keep_result_groups(groups: ColumnGroups) -> ColumnGroups:
    return {
        names: fields
        for names, fields in groups.items()
        if any(is_measure(name) or name == BARE_VALUE for name in fields)
    }


def _looks_like_result(cell: str) -> bool:
    return cell.lower() in OUTCOMES or bool(re.match(r"[-+=]?[.,]?[0-9]", cell))


def _describe_columns(row: Row) -> str:
    return f"{row.place} is under the columns {row.list_headings()}"
