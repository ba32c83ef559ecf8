"""Success rates from the rows of results tables, with every doubtful value named."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from reconstruct.errors import InputError
from simbridge.correlation.summaries import (
    REMARKS,
    RESULT_COLUMNS,
    THREE_DECIMALS,
    doubts,
    is_summary,
    summary,
)
from simbridge.tables.rows import BLANKS, OUTCOMES, Layout, Row, some

DOMAINS = {"sim": "sim", "simulation": "sim", "simulated": "sim", "real": "real"}
OTHER_SIDE = {"sim": "real", "real": "sim"}

NAMING_COLUMNS = ("policy", "task", "domain", "scene", "seed", "target", "episode", "trial")
# Like remarks, these say how a trial went, and not which one it was.
OUTCOME_COLUMNS = ("success", "progress", "steps", "duration", "duration_s", "policy_error", "trials")


def _is_whole(columns: Collection[str]) -> bool:
    return any(column in columns for column in RESULT_COLUMNS)


LAYOUT = Layout(
    "policy, task, and either successes and trials, or success_rate, or success (a row per trial)",
    "policy and task",
    lambda columns: "policy" in columns and "task" in columns,
    _is_whole,
    ("policy", "task", "domain", "trials", *RESULT_COLUMNS).__contains__,
    lambda column: column not in RESULT_COLUMNS,  # A result that spans two rows is still one result.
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
    is_episode: bool = True  # Whether the number names a start. One under `trial` only counts the trials.

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.scene, self.seed, self.number


@dataclass(frozen=True)
class Rate:
    value: float
    trials: int | None
    place: str = ""
    each: Sequence[Trial] = field(default=(), repr=False)  # Where the table has a row for each.
    scene: str = ""  # Where it has one row for all.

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
        elif row.affirms("policy_error"):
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
    rates, summaries, renumbered = {}, [], list[str]()
    for key, group in groups.items():
        # Trials of 0 and 1 may have a percentage's format. Only a row on its own is a rate for that.
        first = group[0]
        shows_rate = len(group) == 1 and "success" in first.percentages and not any(_start(first))
        if shows_rate or any(map(is_summary, group)):
            if len(group) > 1:
                raise _duplicate(key, first.place, group[1].place)
            rates[key] = Rate(*summary(first), first.place, scene=first["scene"])
            summaries.append(first)
        else:
            rates[key] = counted([_trial(row) for row in group], first.place)
            renumbered += _repeats(group)
    if renumbered:
        warnings.append(f"Counted as different trials, though their numbers repeat: {some(renumbered, 3)}.")
    warnings += [*doubts(summaries), *_copies(groups)]
    return rates


def joined(key: Key, first: Rate, second: Rate) -> Rate:
    """Trials from two tables, or under two spellings, add up. Anything else is a duplicate."""
    same_table = (
        first.place.rpartition(",")[0] == second.place.rpartition(",")[0] and first.place != second.place
    )
    starts = {trial.identity for trial in first.each if trial.seed or trial.number or not same_table}
    if not first.each or not second.each or any(trial.identity in starts for trial in second.each):
        raise _duplicate(key, first.place, second.place)
    return counted([*first.each, *second.each], first.place)


def counted(trials: Sequence[Trial], place: str) -> Rate:
    return Rate(sum(trial.success for trial in trials) / len(trials), len(trials), place, trials)


def _duplicate(key: Key, first: str, second: str) -> InputError:
    return InputError(f"{second} repeats the {key} ({first}). Remove one, add them up, or rename one.")


def _without_blanks(row: Row) -> Row:
    blanks = {column: "" for column in (*RESULT_COLUMNS, "trials") if row[column].lower() in BLANKS}
    return replace(row, cells=row.cells | blanks)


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


def _start(row: Row) -> tuple[str, str]:
    """The seed and the number, without the decimals that a spreadsheet may add."""
    seed, number = (re.sub(r"[.,]0+$", "", cell) for cell in (row["seed"], row["episode"] or row["trial"]))
    return seed, number


def _trial(row: Row) -> Trial:
    if row["success"].lower() not in OUTCOMES or row["trials"] not in ("", "1"):
        raise row.refusal("success", "Write 0 or 1 for one trial; for a count, name the column successes.")
    return Trial(OUTCOMES[row["success"].lower()], row["scene"], *_start(row), bool(row["episode"]))


def _repeats(rows: Sequence[Row]) -> Iterator[str]:
    """Refuses a trial that comes twice, and names those that only a column such as `day` tells apart."""
    known = {"", *NAMING_COLUMNS, *OUTCOME_COLUMNS}
    seen: dict[tuple[str, ...], dict[frozenset[tuple[str, str]], Row]] = defaultdict(dict)
    for row in rows:
        seed, number = _start(row)
        if not number:  # Trials without a number are bound to look alike.
            continue
        same = seen[number, seed, row["scene"].casefold(), row["target"], row["episode"] and row["trial"]]
        rest = frozenset(
            (c, v) for c, v in row.cells.items() if v and c not in known and not REMARKS.search(c)
        )
        if rest in same:
            raise InputError(f"{row.place} is the same trial as {same[rest].place}. Remove or renumber one.")
        if same:
            other, first = next(iter(same.items()))
            columns = ", ".join(sorted({column for column, _ in rest ^ other}))
            yield f"{first.place} and {row.place}, which differ in {columns}"
        same[rest] = row


def _copies(groups: Mapping[Key, Sequence[Row]]) -> Iterator[str]:
    """Trials without numbers may also have gone the same way twice, so a copy is named and not refused."""
    sheets: dict[str, list[object]] = defaultdict(list)
    for key, rows in groups.items():
        for row in rows:
            sheets[row.sheet].append((key, {column: cell for column, cell in row.cells.items() if cell}))
    for name, held in sheets.items():
        if (original := next(other for other in sheets if sheets[other] == held)) != name:
            yield f"The sheet {name!r} is an exact copy of {original!r}, and both are counted."
