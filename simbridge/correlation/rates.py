"""Success rates from the rows of results tables, with every doubtful value named."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from reconstruct.errors import InputError
from simbridge.tables.rows import OUTCOMES, Layout, Row, some

DOMAINS = {"sim": "sim", "simulation": "sim", "simulated": "sim", "real": "real"}
RATE_COLUMNS = ("success_rate", "success_rate_%", "success_%")
RESULT_COLUMNS = ("successes", *RATE_COLUMNS, "success")
NO_RESULT = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "#n/a", "null", "none")
FRACTION = re.compile(r"([0-9]{1,12}) ?(?:/|of|out of) ?([0-9]{1,12})", re.IGNORECASE)

# A written rate this near to its counts is used as it stands, since published figures are computed from
# the rates as printed. A coarser one would make false ties, so the counts replace it.
THREE_DECIMALS = 0.0005


def _is_whole(columns: Collection[str]) -> bool:
    return any(column in columns for column in RESULT_COLUMNS)


LAYOUT = Layout(
    "policy, task, and either successes and trials, or success_rate, or success (a row per trial)",
    "policy and task",
    lambda columns: "policy" in columns and "task" in columns,
    _is_whole,
    ("policy", "task", "domain", "trials", *RESULT_COLUMNS).__contains__,
)


class Key(NamedTuple):
    domain: str
    task: str
    policy: str

    def __str__(self) -> str:
        return f"{self.domain} result for {self.policy!r} on {self.task!r}"


class Trial(NamedTuple):
    """The cells that say which start it had are empty where the table does not."""

    success: bool
    scene: str
    seed: str
    number: str


@dataclass(frozen=True)
class Rate:
    value: float
    trials: int | None
    place: str = ""
    each: Sequence[Trial] = field(default=(), repr=False)  # Where the table has a row for each.

    @property
    def successes(self) -> float:
        """Whole, unless the rate and the count do not fit each other."""
        assert self.trials is not None
        exact = self.value * self.trials
        return float(round(exact)) if abs(exact - round(exact)) <= THREE_DECIMALS * self.trials else exact


def read_rates(rows: Sequence[Row], side: str | None, warnings: list[str]) -> dict[Key, Rate]:
    """One table's rates. `side` is "sim" or "real" where the caller has said which the table holds."""
    groups: dict[Key, list[Row]] = defaultdict(list)
    blank, other_side = list[Row](), []
    errors: Counter[Key] = Counter()
    for row in map(_without_blanks, rows):
        key = _key(row, side)
        if side and key.domain != side:
            other_side.append(row)
        elif row["policy_error"]:
            errors[key] += 1
        else:
            errors[key] += int(row["policy_errors"]) if row["policy_errors"].isdecimal() else 0
            if not (errors[key] and row["trials"] == "0"):
                (groups[key] if any(row[column] for column in RESULT_COLUMNS) else blank).append(row)
    if other_side:
        places = some([row.place for row in other_side])
        warnings.append(f"Left out of a table given as {side}, because its domain says otherwise: {places}.")
    if blank:
        warnings.append(f"Left out for having no result: {some([row.place for row in blank])}.")
    if errors := +errors:
        names = some([f"{count} of {key.policy!r} on {key.task!r}" for key, count in errors.items()])
        warnings.append(f"Episodes in which the policy itself broke down are not counted: {names}.")
    warnings += _bare_ones([row for group in groups.values() for row in group])
    return {key: _combined(key, group) for key, group in groups.items()}


def joined(key: Key, first: Rate, second: Rate) -> Rate:
    """Trials from two tables, or under two spellings, add up. Anything else is a duplicate."""
    same_table = (
        first.place.rpartition(",")[0] == second.place.rpartition(",")[0] and first.place != second.place
    )
    starts = {trial[1:] for trial in first.each if any(trial[2:]) or not same_table}
    if not first.each or not second.each or any(trial[1:] in starts for trial in second.each):
        raise _duplicate(key, first.place, second.place)
    return _counted([*first.each, *second.each], first.place)


def _duplicate(key: Key, first: str, second: str) -> InputError:
    return InputError(f"{second} repeats the {key} ({first}). Remove one, add them up, or rename one.")


def _without_blanks(row: Row) -> Row:
    blanks = {column: "" for column in (*RESULT_COLUMNS, "trials") if row[column].lower() in NO_RESULT}
    return Row(row.place, row.cells | blanks, row.sheet)


def _key(row: Row, side: str | None) -> Key:
    for column in ("policy", "task"):
        if not row[column]:
            raise row.refusal(column, "Name it on every row.")
    unsaid = DOMAINS.get(row.sheet.strip().lower(), side)
    domain = DOMAINS.get(row["domain"].lower()) if row["domain"] else unsaid
    if domain is None:
        fix = "Write sim or real." if row["domain"] else "Write sim or real in it, or use --sim and --real."
        raise row.refusal("domain", fix)
    return Key(domain, row["task"], row["policy"])


def _bare_ones(rows: Sequence[Row]) -> list[str]:
    """Among percentages, a rate of 1 may have lost its sign."""
    unsure = [
        row.place for row in rows if re.fullmatch(r"1([.,]0*)?", row["success_rate"]) and not row["successes"]
    ]
    if unsure and any(row["success_rate"].endswith("%") for row in rows):
        return [f"Among rates with a % sign, a bare 1 was read as 100%: {some(unsure)}."]
    return []


def _combined(key: Key, rows: list[Row]) -> Rate:
    if any(map(_is_summary, rows)):
        if len(rows) > 1:
            raise _duplicate(key, rows[0].place, rows[1].place)
        return _summary(rows[0])
    seen: dict[tuple[str, ...], Row] = {}
    trials = []
    for row in rows:
        if row["success"].lower() not in OUTCOMES or row["trials"] not in ("", "1"):
            raise row.refusal(
                "success", "Write 0 or 1 for one trial; for a count, name the column successes."
            )
        number = row["episode"] or row["trial"]
        if number:  # Trials without a number are bound to look alike.
            first = seen.setdefault(tuple(v for c, v in row.cells.items() if c != "success"), row)
            if first is not row:
                raise InputError(f"{row.place} is the same trial as {first.place}. Remove or renumber one.")
        start = (re.sub(r"[.,]0+$", "", cell) for cell in (row["seed"], number))
        trials.append(Trial(OUTCOMES[row["success"].lower()], row["scene"], *start))
    return _counted(trials, rows[0].place)


def _counted(trials: Sequence[Trial], place: str) -> Rate:
    return Rate(sum(trial.success for trial in trials) / len(trials), len(trials), place, trials)


def _is_summary(row: Row) -> bool:
    return any(row[column] for column in RESULT_COLUMNS[:-1]) or bool(re.search("[%/]| of ", row["success"]))


def _summary(row: Row) -> Rate:
    successes, trials = _counts(row)
    column = next((c for c in (*RATE_COLUMNS, "success") if row[c] and not FRACTION.fullmatch(row[c])), None)
    if column == "success" and not row[column].endswith("%"):
        column = None
    if successes is None or (column and trials is None):
        if column is None:
            raise row.refusal("success", "Write a count such as 7/10, or a percentage.")
        return Rate(float(_written_rate(row, column)), trials, row.place)
    if trials is None:
        raise row.refusal("trials", "Give the number of trials beside the successes.")
    if column:
        written = _written_rate(row, column)
        last_digit = 10.0 ** min(int(written.as_tuple().exponent), -1)
        error = abs(float(written) - successes / trials)
        if error <= THREE_DECIMALS:
            return Rate(float(written), trials, row.place)
        if error > last_digit:
            raise row.refusal(column, f"That is not {successes} of {trials}. Correct one of them.")
    return Rate(successes / trials, trials, row.place)


def _counts(row: Row) -> tuple[int | None, int | None]:
    """Successes and trials, from their own columns or from a cell such as 7/10."""
    trials = _count(row, "trials", at_least=1) if row["trials"] else None
    source, successes = "successes", None
    if row["successes"] and not FRACTION.fullmatch(row["successes"]):
        successes = _count(row, "successes", at_least=0)
    for column in RESULT_COLUMNS:
        if match := FRACTION.fullmatch(row[column]):
            if successes not in (None, int(match[1])) or trials not in (None, int(match[2])):
                raise row.refusal(column, "That is not what the row's other counts say. Correct one of them.")
            source, successes, trials = column, int(match[1]), int(match[2])
    if trials == 0:
        raise row.refusal(source, "There must be at least one trial.")
    if successes and trials and successes > trials:
        raise row.refusal(source, f"It cannot exceed the {trials} trials.")
    return successes, trials


def _count(row: Row, column: str, at_least: int) -> int:
    # Three zeros after a mark could be decimals or thousands.
    match = re.fullmatch(r"\+?([0-9]{1,12})(?:[.,]00?)?", row[column])
    if not match or int(match[1]) < at_least:
        fix = f"Write a whole number, {at_least} or more, with no separators."
        raise row.refusal(column, fix + _date_hint(row[column]))
    return int(match[1])


def _written_rate(row: Row, column: str) -> Decimal:
    number = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,2})?"
    match = re.fullmatch(f"(?P<number>{number}) ?(?P<percent>%?)", row[column].lower().replace(",", "."))
    if match and column.endswith("%") and not match["percent"] and 0 < float(match["number"]) < 1:
        raise row.refusal(column, "Under that heading it may be a share or a percentage. Add its % sign.")
    in_percent = match and (match["percent"] or column.endswith("%"))
    rate = Decimal(match["number"]).scaleb(-2 if in_percent else 0) if match else None
    if rate is None or rate > 1:
        fix = "Write a share from 0 to 1, or a percentage with its % sign."
        raise row.refusal(column, fix + _date_hint(row[column]))
    return rate


def _date_hint(cell: str) -> str:
    dated = re.match(r"[0-9]{4}-[0-9]{2}-|[0-9]{1,2}[-. ]+[A-Za-z]{3}|[A-Za-z]{3}[-. ][0-9]{1,2}$", cell)
    return " A spreadsheet turns 7/10 into a date, unless the column is formatted as text." if dated else ""
