"""Decide from a whole column whether its plain numbers are outcomes, counts, shares or percentages."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from simbridge.correlation.layouts import BARE_VALUE
from simbridge.correlation.rates import read_setup
from simbridge.correlation.summaries import FRACTION, is_summary, refuse_split_decimals
from simbridge.correlation.totals import find_total_labels
from simbridge.tables.result_columns import RATE_COLUMNS, RESULT_COLUMNS
from simbridge.tables.rows import OUTCOMES, Row, join_first

# A column of numbers without a % sign is read as percentages only if its largest is above this. Smaller ones
# could be marks out of ten or, where the heading does not say that they are rates, counts.
MAX_AMBIGUOUS_VALUES = {"success_rate": 10, "success": 50, "progress": 50}
PLAIN_NUMBER = re.compile(r"([0-9]{1,12}([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?")
FRACTION_AND_RATE = re.compile(r"(?:.*\()?([0-9]+ ?/ ?[0-9]+)(?:\)| ?\(.*\))")
RATE_AND_ERROR = re.compile(r"([0-9.,]+ ?%?) ?(?:±|\+/?-) ?[0-9.,]+ ?(%?)")


def resolve_scales(rows: Sequence[Row], warnings: list[str]) -> list[Row]:
    """Sort plain numbers into the columns for outcomes, counts and rates, and add any missing % signs.

    Ambiguous values are left as they are, to be refused when the row is read.
    """
    rows = [_simplify_cells(row) for row in rows]
    by_part, totals = defaultdict(list), set(find_total_labels(rows))
    for index, row in enumerate(rows):
        by_part[row.sheet, row["domain"].lower()].append((row, index not in totals))
    as_percent: list[str] = []
    for members in by_part.values():
        part, evidence = [row for row, _ in members], [row for row, is_evidence in members if is_evidence]
        _resolve_successes(part, evidence or part)
        _resolve_empty_outcomes(evidence)
        refuse_split_decimals(part)
        for column, limit in MAX_AMBIGUOUS_VALUES.items():
            if _holds_percentages(_select_numeric(evidence or part, column), column, limit):
                unsigned = _select_numeric(part, column)
                as_percent.append(f"{unsigned[0].place} and on")
                for row in unsigned:
                    row.cells[column] += "%"
    if as_percent:
        warnings.append(f"Read as percentages, though they have no % sign: {join_first(as_percent)}.")
    return rows


def _simplify_cells(row: Row) -> Row:
    """Reduce "90% (9/10)" to 9/10 and "0.9 ± 0.1" to 0.9, and copy an unlabeled value to `success`."""
    for column in (*RESULT_COLUMNS, "progress", "progress_%", BARE_VALUE):
        cell = row[column]
        if len(cell) > 3 and (match := FRACTION_AND_RATE.fullmatch(cell)):
            row.cells[column] = match[1]
        elif len(cell) > 2 and (match := RATE_AND_ERROR.fullmatch(cell)):
            row.cells[column] = match[1] if match[1].endswith("%") else match[1] + match[2]
    if BARE_VALUE not in row.cells or "success" in row.cells:
        return row
    row.cells["success"] = row[BARE_VALUE]
    return replace(row, percentages=("success",)) if BARE_VALUE in row.percentages else row


def _resolve_successes(rows: Sequence[Row], evidence: Sequence[Row]) -> None:
    """Move counts and rates from the `success` column to their own columns, and derive missing counts."""
    only_success = [
        row for row in evidence if row["success"] and not any(row[c] for c in RESULT_COLUMNS[:-1])
    ]
    if _lists_trials(only_success):
        for row in rows:
            if row["success"].lower() in OUTCOMES or not any(row[column] for column in RESULT_COLUMNS):
                row.cells.pop("trials", None)
    elif column := _choose_column(_select_numeric(only_success, "success")):
        for row in _select_numeric(rows, "success"):
            if not any(row[other] for other in RESULT_COLUMNS[:-1]):
                row.cells[column] = row.cells.pop("success")
    for row in rows:
        row.cells.pop(BARE_VALUE, None)
        _complete_counts(row)


def _resolve_empty_outcomes(rows: Sequence[Row]) -> None:
    """Mark a trial with an empty `success` as failed if its progress is incomplete.

    Raises:
        InputError: The table marks only successes, so skipping its empty rows would give rates of 100%. A
            sheet that `eval` wrote is exempt, because an empty row there is a skipped trial.
    """
    tasks = {row["task"] for row in rows if row["success"].lower() in OUTCOMES}
    trials = [row for row in rows if row["task"] in tasks and "success" in row.cells and not is_summary(row)]
    is_repeated = len({(row["policy"], row["task"]) for row in trials}) < len(trials)
    unmarked = [row for row in trials if not row["success"] and not row.is_affirmative("left_out")]
    if not is_repeated or not unmarked:
        return
    best = max((_read_progress_number(row) for row in trials), default=0.0)
    for row in unmarked:
        if 0 <= _read_progress_number(row) < max(best, 1):
            row.cells["success"] = "0"
    if any(_is_failed_trial(row) for row in trials):
        return
    empty: dict[tuple[str, str], Row] = {}
    for row in trials:
        key = row["policy"], row["task"]
        is_from_eval = "task_version" in row.cells or read_setup(row).is_from_eval
        if not row["success"] and not row["failure"] and not is_from_eval:
            empty.setdefault(key, row)
        elif row["success"] and key in empty:
            raise empty[key].make_error(
                "success", "Only successes are marked. Write 0 if this trial failed, or delete its row."
            )


def _read_progress_number(row: Row) -> float:
    """Return the progress on the table's own scale, or -1 if the row has none."""
    cell = row["progress"] or row["progress_%"]
    if match := FRACTION.fullmatch(cell):
        return int(match[1]) / max(int(match[2]), 1)
    number = cell.removesuffix("%").strip()
    return float(number.replace(",", ".")) if PLAIN_NUMBER.fullmatch(number) else -1.0


def _is_failed_trial(row: Row) -> bool:
    has_failed = OUTCOMES.get(row["success"].lower()) is False
    return has_failed or row.is_affirmative("failure") or row.is_affirmative("policy_error")


def _lists_trials(rows: Sequence[Row]) -> bool:
    """Return whether each row is one trial. If so, a `trials` cell is a trial's index or the total."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["policy"], row["task"], row["scene"], row["target"], row["destination"]].append(row)
    if any(row["success"] == "1" and _read_failures(row) for row in rows):
        return False
    if all(len(group) == 1 for group in groups.values()):
        return any(row["episode"] or row["trial"] for row in rows) and not any(row["trials"] for row in rows)
    counts = [[row["trials"] for row in group] for group in groups.values()]
    is_total = all(set(cells) <= {"", "1", str(len(cells))} for cells in counts)
    is_distinct = all(len(set(cells)) == len(cells) for cells in counts)
    is_index = is_distinct and any({"0", "1"} & set(cells) for cells in counts)
    return is_total or is_index or all(row["episode"] or row["trial"] for row in rows)


def _choose_column(rows: Sequence[Row]) -> str | None:
    """Return which column the numbers under `success` belong in: `successes`, `success_rate` or None."""
    values = [row.read_number("success") for row in rows]
    if not values:
        return None
    is_whole = all(value.is_integer() for value in values)
    if is_whole and any(row["trials"] or _read_failures(row) is not None for row in rows):
        exceeds = any(value > (_read_trials(row) or value) for row, value in zip(rows, values, strict=True))
        is_percent = exceeds and all(_fits_as_percentage(row, "success") for row in rows)
        return "success_rate" if is_percent else "successes"
    is_rate = not is_whole or any(BARE_VALUE in row.cells for row in rows)
    return "success_rate" if is_rate and max(values) <= 1 else None


def _holds_percentages(rows: Sequence[Row], column: str, max_ambiguous: float) -> bool:
    values = [row.read_number(column) for row in rows]
    if not values or not 1 < max(values) <= 100 or any(0 < value < 1 for value in values):
        return False
    if all(row["successes"] for row in rows) and column in RATE_COLUMNS:
        return True  # Each rate is then checked against its counts.
    is_count = all(
        value.is_integer() and value <= (_read_trials(row) or 0)
        for row, value in zip(rows, values, strict=True)
    )
    if is_count and not all(_fits_as_percentage(row, column) for row in rows) and column != "progress":
        return False
    return max(values) > max_ambiguous


def _fits_as_percentage(row: Row, column: str) -> bool:
    """Return whether some number of successes in the row's trials rounds to this percentage."""
    percent, trials = row.read_number(column), _read_trials(row)
    return percent <= 100 and (not trials or abs(100 * round(percent * trials / 100) / trials - percent) < 1)


def _complete_counts(row: Row) -> None:
    """Work out the trials from successes and failures, or the successes from trials and failures."""
    if row["successes"] and not row["trials"]:
        successes, failures = _parse_count(row["successes"]), _read_failures(row)
        if successes is not None and failures is not None:
            row.cells["trials"] = str(successes + failures)
    elif row["failures"] and row["trials"] and not any(column in row.cells for column in RESULT_COLUMNS):
        trials, failures = _read_trials(row), _read_failures(row)
        if trials is None or failures is None or failures > trials:
            raise row.make_error("failures", f"Write a whole number, up to the {row['trials']} trials.")
        row.cells["successes"] = str(trials - failures)


def _select_numeric(rows: Sequence[Row], column: str) -> list[Row]:
    return [row for row in rows if PLAIN_NUMBER.fullmatch(row[column]) and column not in row.percentages]


def _read_failures(row: Row) -> int | None:
    return _parse_count(row["failures"] or row["failure"])


def _read_trials(row: Row) -> int | None:
    return _parse_count(row["trials"])


def _parse_count(cell: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,12})([.,]00?)?", cell) if cell else None
    return int(match[1]) if match else None
