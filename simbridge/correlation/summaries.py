"""Read and validate summary rows, which give many trials' result as counts or as a rate."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from reconstruct.core.errors import InputError
from simbridge.tables.result_columns import (
    NAMING_COLUMNS,
    OUTCOME_COLUMNS,
    RATE_COLUMNS,
    REMARK_COLUMN,
    RESULT_COLUMNS,
)
from simbridge.tables.rows import Row, join_first

FRACTION = re.compile(r"([0-9]{1,12}) ?(?:/|of|out of) ?([0-9]{1,12})", re.IGNORECASE)

# A written rate within this distance of its counts is used as written, because published metrics are computed
# from printed rates. A more coarsely rounded rate would create false ties, so its counts replace it.
RATE_TOLERANCE = 0.0005


def is_summary(row: Row) -> bool:
    return any(row[column] for column in RESULT_COLUMNS[:-1]) or bool(re.search("[%/]| of ", row["success"]))


def read_success_rate(row: Row) -> tuple[float, int | None]:
    """Return a summary row's success rate, and its number of trials if it gives one."""
    successes, trials = _read_counts(row)
    column = next(iter(_list_rate_columns(row)), None)
    if successes is None or (column and trials is None):
        if column is None:
            raise row.make_error("success", "Write a count such as 7/10, or a percentage.")
        return float(_read_rate(row, column)), trials
    if trials is None:
        raise row.make_error("trials", "Give the number of trials beside the successes.")
    if column:
        written = _read_rate(row, column)
        error = abs(float(written) - successes / trials)
        if error <= RATE_TOLERANCE:
            return float(written), trials
        if error > float(_get_precision(written)):
            raise row.make_error(column, f"That is not {successes} of {trials}. Correct one of them.")
    return successes / trials, trials


def read_progress(row: Row) -> tuple[float, int | None]:
    """Return a row's progress from 0 to 1, and its number of trials. 3/5 means three stages of five."""
    column = "progress" if row["progress"] else "progress_%"
    trials = _read_count(row, "trials", at_least=1) if row["trials"] else None
    if match := FRACTION.fullmatch(row[column]):
        if not int(match[1]) <= int(match[2]) > 0:
            raise row.make_error(column, "Write the stages reached out of all stages, such as 3/5.")
        return int(match[1]) / int(match[2]), trials
    return float(_read_rate(row, column)), trials


def check_written_rates(rows: Sequence[Row]) -> Iterator[str]:
    """Refuse ambiguous or contradictory rates, and yield a warning for rates that no count could give."""
    rows = [row for row in rows if _list_rate_columns(row)]
    _refuse_bare_ones(rows)
    for row in rows:
        _refuse_disagreement(row)
    if places := [*filter(None, map(_describe_impossible_rate, rows))]:
        yield f"Read as written, though no number of successes gives the rate: {join_first(places)}."


def refuse_split_decimals(rows: Sequence[Row]) -> None:
    """Refuse a rate such as 0,7 whose unquoted comma has put its decimals in the next column.

    Digits in the next column count as decimals if that column holds remarks, or if every rate is 0 or 1.
    """
    rows = [row for row in rows if row.separator == "," and not row["successes"] and _list_rate_columns(row)]
    all_whole = all(row["success_rate"] in ("", "0", "1") for row in rows)
    for row in rows:
        column, columns = _list_rate_columns(row)[0], [*row.cells, ""]
        after = columns[columns.index(column) + 1]
        if not row[column].isdecimal() or (all_whole and row["success_rate"] == "1"):
            continue
        if after in (*NAMING_COLUMNS, *OUTCOME_COLUMNS, "failures"):
            continue
        is_suspect = REMARK_COLUMN.search(after) or (all_whole and row["success_rate"] == "0")
        if is_suspect and re.fullmatch("0*[1-9][0-9]* ?%?", row[after]):
            raise row.make_error(
                column,
                f"With the {row[after]} under {after}, that looks like {row[column]},{row[after]} split "
                f"at its comma. Write it with a decimal point, as {row[column]}.0 if it is whole.",
            )


def _list_rate_columns(row: Row) -> list[str]:
    """Return the row's columns that hold a rate, in order of preference."""
    is_rate = row["success"].endswith("%") or "success" in row.percentages
    columns = (*RATE_COLUMNS, "success") if is_rate else RATE_COLUMNS
    return [column for column in columns if row[column] and not FRACTION.fullmatch(row[column])]


def _refuse_bare_ones(rows: Sequence[Row]) -> None:
    """Refuse a rate of 1 among percentages, because it could mean 1% or 100%."""
    if any(row["success_rate"].endswith("%") for row in rows):
        for row in rows:
            is_bare = not row["successes"] and "success_rate" not in row.percentages
            if is_bare and re.fullmatch(r"1([.,]0*)?", row["success_rate"]):
                raise row.make_error(
                    "success_rate", "Among percentages it may be 1% or 100%. Add its % sign."
                )


def _describe_impossible_rate(row: Row) -> str | None:
    (successes, trials), column = _read_counts(row), _list_rate_columns(row)[0]
    if successes is not None or trials is None:
        return None
    written = _read_rate(row, column)
    if _is_same_rate(written, Decimal(round(written * trials)) / trials, _get_precision(written)):
        return None
    return f"{row.place} ({row[column]} of {trials} trials)"


def _refuse_disagreement(row: Row) -> None:
    first, *others = _list_rate_columns(row)
    if re.fullmatch("0?[.,][0-9]+", row["success"]) and "success" not in (first, *others):
        others.append("success")
    for other in others:
        try:
            rates = [_read_rate(row, column) for column in (first, other)]
        except InputError:
            rates = []
        if not rates or not _is_same_rate(rates[0], rates[1], max(map(_get_precision, rates))):
            raise row.make_error(first, f"But {other} is {row[other]:.60}. Correct one of them.")


def _is_same_rate(one: Decimal, other: Decimal, last_digit: Decimal) -> bool:
    """Return whether two rates are equal apart from rounding or truncation at `last_digit`."""
    return abs(one - other) < last_digit or abs(one - other) <= RATE_TOLERANCE


def _get_precision(rate: Decimal) -> Decimal:
    return Decimal(1).scaleb(min(int(rate.as_tuple().exponent), -1))


def _read_counts(row: Row) -> tuple[int | None, int | None]:
    """Return the successes and trials, from their own columns or from a cell such as 7/10."""
    trials = _read_count(row, "trials", at_least=1) if row["trials"] else None
    source, successes = "successes", None
    if row["successes"] and not FRACTION.fullmatch(row["successes"]):
        successes = _read_count(row, "successes", at_least=0)
    for column in RESULT_COLUMNS:
        if match := FRACTION.fullmatch(row[column]):
            if successes not in (None, int(match[1])) or trials not in (None, int(match[2])):
                raise row.make_error(column, "That contradicts the row's other counts. Correct one of them.")
            source, successes, trials = column, int(match[1]), int(match[2])
    if trials == 0:
        raise row.make_error(source, "There must be at least one trial.")
    if successes and trials and successes > trials:
        raise row.make_error(source, f"It cannot exceed the {trials} trials.")
    return successes, trials


def _read_count(row: Row, column: str, at_least: int) -> int:
    # Three zeros after a point or comma are refused, because they could be decimals or thousands.
    match = re.fullmatch(r"\+?([0-9]{1,12})(?:[.,]00?)?", row[column])
    if not match or int(match[1]) < at_least:
        fix = f"Write a whole number, {at_least} or more, with no separators."
        raise row.make_error(column, fix + _hint_at_date(row[column]))
    return int(match[1])


def _read_rate(row: Row, column: str) -> Decimal:
    number = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,2})?"
    match = re.fullmatch(f"(?P<number>{number}) ?(?P<percent>%?)", row[column].lower().replace(",", "."))
    if match and column in row.percentages and float(match["number"]) <= 1:
        return Decimal(match["number"])  # The cell holds a share, whatever its heading.
    if match and column.endswith("%") and not match["percent"] and 0 < float(match["number"]) < 1:
        raise row.make_error(column, "Under that heading it may be a share or a percentage. Add its % sign.")
    in_percent = match and (match["percent"] or column.endswith("%"))
    rate = Decimal(match["number"]).scaleb(-2 if in_percent else 0) if match else None
    if rate is None or rate > 1:
        fix = "Write a share from 0 to 1, or a percentage with its % sign."
        raise row.make_error(column, fix + _hint_at_date(row[column]))
    return rate


def _hint_at_date(cell: str) -> str:
    dated = re.match(r"[0-9]{4}-[0-9]{2}-|[0-9]{1,2}[-. ]+[A-Za-z]{3}|[A-Za-z]{3}[-. ][0-9]{1,2}$", cell)
    return " A spreadsheet turns 7/10 into a date, unless the column is formatted as text." if dated else ""
