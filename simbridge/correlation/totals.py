"""Find and drop the rows of a results table that only total or average other rows."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.tables.rows import OUTCOMES, Row, join_first, to_column_name

LABEL_COLUMNS = ("policy", "task", "scene", "target", "episode", "trial", "seed")
GROUP_COLUMNS = ("policy", "task", "scene", "domain")

_SCOPE = (
    r"(_(of|over|across|for|per))?(_all|_[0-9]+(?=_[a-z]))?"
    r"(_(tasks?|polic(y|ies)|scenes?|models?|methods?|sim|real))?"
)
_SPREAD = r"(_?(±|\+/?)_?(sd|std|sem?))?(_(success|rate|success_rate|sr))?(_%)?"
TOTAL_LABEL = re.compile(
    r"((grand|sub)_?)?(totals?|sum|overall|std|stdev|sd|σ|gesamt|gesamtergebnis|summe|totale|合計|合计|总计|итого)"  # noqa: RUF001
    + _SCOPE
    + _SPREAD
)
# A policy may have one of these names, so the row's numbers decide whether it is an average.
AVERAGE_LABEL = re.compile(
    r"((overall|total|weighted|task|policy)_)?(all|combined|pooled|mean|average|avg\.?|median|mittelwert|moyenne|平均)"
    + _SCOPE
    + _SPREAD
)
SUBTOTAL_LABEL = re.compile(r"(?:sub_?)?total_(.+)|(.+?)_(?:sub_?)?total")  # Pivot tables write "lift Total".
MAX_ROUNDING_ERROR = 0.011

# Returns a row's value and its number of trials, if it has one.
ReadValue = Callable[[Row], tuple[float, int | None]]


def is_total_label(label: str) -> bool:
    name = to_column_name(label)
    return bool(TOTAL_LABEL.fullmatch(name) or AVERAGE_LABEL.fullmatch(name))


def find_total_labels(rows: Sequence[Row]) -> dict[int, list[str]]:
    """Map the index of each row that is labeled as a total or an average to the columns with that label."""
    columns_by_row = defaultdict(list)
    for column in LABEL_COLUMNS:
        labels = {row[column] for row in rows}
        names = {label: to_column_name(label) for label in labels if not label.isdecimal()}
        known = set(names.values())
        if column in ("policy", "task"):
            labels = {row[other] for row in rows for other in ("policy", "task")}
            known.update(map(to_column_name, labels))
        labels = {
            label
            for label, name in names.items()
            if is_total_label(label)
            or ((match := SUBTOTAL_LABEL.fullmatch(name)) and (match[1] or match[2]) in known)
        }
        for index, row in enumerate(rows if labels else ()):
            if row[column] in labels and not _is_recorded_trial(row):
                columns_by_row[index].append(column)
    return columns_by_row


def drop_totals(rows: Sequence[Row], read_value: ReadValue, warnings: list[str]) -> list[Row]:
    """Return a table's rows without totals and averages. A total is kept if the rows it sums are absent."""
    labeled = find_total_labels(rows)
    others = [row for index, row in enumerate(rows) if index not in labeled]
    indexes: dict[tuple[str, ...], dict[tuple[str, ...], list[Row]]] = {}
    dropped, kept = {}, []
    for index, columns in labeled.items():
        row = rows[index]
        fixed = tuple(column for column in GROUP_COLUMNS if row[column] and column not in columns)
        if fixed not in indexes:
            indexes[fixed] = defaultdict(list)
            for other in others:
                indexes[fixed][tuple(other[column].casefold() for column in fixed)].append(other)
        peers = indexes[fixed].get(tuple(row[column].casefold() for column in fixed), [])
        may_be_name = len(columns) == 1 and AVERAGE_LABEL.fullmatch(to_column_name(row[columns[0]]))
        is_whole = all(row[column] for column in ("policy", "task") if column in row.cells)
        if not peers and is_whole and len(columns) == 1:
            continue
        own_sheet = [peer for peer in peers if peer.sheet == row.sheet] or peers
        may_be_policy = may_be_name and is_whole and columns[0] == "policy"
        if may_be_policy and not _is_average(row, own_sheet, read_value):
            kept.append(f"{row[columns[0]]!r} ({row.place})")
        else:
            dropped[index] = f"{row[columns[0]]!r} ({row.place})"
    if dropped:
        warnings.append(f"Left out as totals or averages of other rows: {join_first(dropped.values())}.")
    if kept:
        warnings.append(f"Read as a policy, since it is not the average of the others: {join_first(kept)}.")
    return [row for index, row in enumerate(rows) if index not in dropped]


def _is_recorded_trial(row: Row) -> bool:
    """Return whether `eval` wrote the row or it is a numbered trial, so that it cannot be a total."""
    is_numbered = any(row[column].isdecimal() for column in ("episode", "trial", "seed"))
    return bool(row["task_version"]) or (is_numbered and row["success"].lower() in OUTCOMES)


def _is_average(row: Row, peers: Sequence[Row], read_value: ReadValue) -> bool:
    """Return whether a row's value is the mean or median of `peers`, or cannot be read."""
    try:
        value, _ = read_value(row)
    except InputError:
        return True
    results = []
    for peer in peers:
        try:
            results.append(read_value(peer))
        except InputError:
            continue  # The row has no result, or is refused later.
    if not results:
        return False
    values, weights = [value for value, _ in results], [trials or 1 for _, trials in results]
    averages = np.array([np.mean(values), np.average(values, weights=weights), np.median(values)])
    is_coarse = abs(value * 10 - round(value * 10)) < 1e-9
    return bool(np.abs(averages - value).min() <= (0.05 if is_coarse else MAX_ROUNDING_ERROR))
