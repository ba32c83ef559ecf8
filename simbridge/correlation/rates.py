"""Success rates from the rows of results tables, with every doubtful value named."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from reconstruct.errors import InputError
from simbridge.correlation.tables import Row

DOMAINS = {"sim": "sim", "simulation": "sim", "simulated": "sim", "real": "real"}
OUTCOMES = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}
TRIAL_NUMBER_COLUMNS = ("episode", "trial")

# A written rate this near to its counts is used as it stands, since published figures are computed from
# the rates as printed. A coarser one would make false ties, so the counts replace it.
THREE_DECIMALS = 0.0005


class Key(NamedTuple):
    domain: str
    task: str
    policy: str

    def __str__(self) -> str:
        return f"{self.domain} result for {self.policy!r} on {self.task!r}"


@dataclass(frozen=True)
class Rate:
    value: float
    trials: int | None
    place: str


def read_rates(rows: Sequence[Row], side: str | None, warnings: list[str]) -> dict[Key, Rate]:
    """One table's rates. `side` is "sim" or "real" where the caller has said which the table holds."""
    groups = defaultdict(list)
    blank, other_side = [], []
    for row in rows:
        key = _key(row, side)
        if side and key.domain != side:
            other_side.append(row)
        elif row["successes"] or row["success_rate"] or row["success"]:
            groups[key].append(row)
        else:
            blank.append(row)
    if other_side:
        places = some([row.place for row in other_side])
        warnings.append(f"Left out of a table given as {side}, because its domain says otherwise: {places}.")
    if blank:
        warnings.append(f"Left out for having no result: {some([row.place for row in blank])}.")
    return {key: _combined(key, group) for key, group in groups.items()}


def some(names: Sequence[str], most: int = 5) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if len(names) > most else "")


def duplicate(key: Key, first: str, second: str) -> InputError:
    return InputError(f"{second} repeats the {key} ({first}). Remove one, add them up, or rename one.")


def _key(row: Row, side: str | None) -> Key:
    for column in ("policy", "task"):
        if not row[column]:
            raise row.refusal(column, "Name it on every row.")
    domain = DOMAINS.get(row["domain"].lower()) if row["domain"] else side
    if domain is None:
        fix = "Write sim or real." if row["domain"] else "Write sim or real in it, or use --sim and --real."
        raise row.refusal("domain", fix)
    return Key(domain, row["task"], row["policy"])


def _combined(key: Key, rows: list[Row]) -> Rate:
    if any(row["successes"] or row["success_rate"] for row in rows):
        if len(rows) > 1:
            raise duplicate(key, rows[0].place, rows[1].place)
        return _summary(rows[0])
    seen: dict[tuple[str, ...], Row] = {}
    for row in rows:
        if row["success"].lower() not in OUTCOMES or row["trials"] not in ("", "1"):
            raise row.refusal(
                "success", "Write 0 or 1 for one trial; for a count, name the column successes."
            )
        # Trials without a number are bound to look alike.
        if any(row[column] for column in TRIAL_NUMBER_COLUMNS):
            first = seen.setdefault(tuple(row.cells.values()), row)
            if first is not row:
                raise InputError(f"{row.place} is the same trial as {first.place}. Remove or renumber one.")
    return Rate(sum(OUTCOMES[row["success"].lower()] for row in rows) / len(rows), len(rows), rows[0].place)


def _summary(row: Row) -> Rate:
    trials = _count(row, "trials", at_least=1) if row["trials"] else None
    if row["success_rate"] and not (row["successes"] and trials):
        return Rate(float(_written_rate(row)), trials, row.place)
    if trials is None:
        raise row.refusal("trials", "Give the number of trials beside the successes.")
    successes = _count(row, "successes", at_least=0)
    if successes > trials:
        raise row.refusal("successes", f"It cannot exceed the {trials} trials.")
    if row["success_rate"]:
        written = _written_rate(row)
        last_digit = 10.0 ** min(int(written.as_tuple().exponent), -1)
        error = abs(float(written) - successes / trials)
        if error <= THREE_DECIMALS:
            return Rate(float(written), trials, row.place)
        if error > last_digit:
            raise row.refusal("success_rate", f"That is not {successes} of {trials}. Correct one of them.")
    return Rate(successes / trials, trials, row.place)


def _count(row: Row, column: str, at_least: int) -> int:
    # Three zeros after a mark could be decimals or thousands.
    match = re.fullmatch(r"([0-9]{1,12})(?:[.,]00?)?", row[column])
    if not match or int(match[1]) < at_least:
        raise row.refusal(column, f"Write a whole number, {at_least} or more, with no separators.")
    return int(match[1])


def _written_rate(row: Row) -> Decimal:
    number = r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,2})?"
    match = re.fullmatch(
        f"(?P<number>{number}) ?(?P<percent>%?)", row["success_rate"].lower().replace(",", ".")
    )
    rate = Decimal(match["number"]).scaleb(-2 if match["percent"] else 0) if match else None
    if rate is None or rate > 1:
        raise row.refusal("success_rate", "Write a share from 0 to 1, or a percentage with its % sign.")
    return rate
