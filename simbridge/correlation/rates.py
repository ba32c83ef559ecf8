"""Read success rates, or mean progress, from long-format rows, along with the setup they were measured in."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from reconstruct.core.errors import InputError
from simbridge.correlation.summaries import (
    RATE_TOLERANCE,
    check_written_rates,
    is_summary,
    read_progress,
    read_success_rate,
)
from simbridge.tables.result_columns import (
    NAMING_COLUMNS,
    OUTCOME_COLUMNS,
    PROGRESS_COLUMNS,
    REMARK_COLUMN,
    RESULT_COLUMNS,
    START_COLUMNS,
    read_domain,
)
from simbridge.tables.rows import OUTCOMES, Row, join_first

SETUP_FIELDS = ("scene", "target", "destination", "task_version", "instruction")
# The built-in tasks' instructions. They alone name the target in a sheet that has no column for it.
TARGET_IN_INSTRUCTION = re.compile(
    r"pick up (.+)|push (.+) onto the green spot|(?:put|stack) (.+?) (?:into|on) .+"
    r"|move the gripper .* above (.+)"
)

Measure = Literal["success", "progress"]
MEASURE_COLUMNS = {"success": RESULT_COLUMNS, "progress": PROGRESS_COLUMNS}

# Episodes without a `left_out` column list these faults of the infrastructure as a `policy_error`.
INFRASTRUCTURE_ERRORS = ("disconnected", "skipped")
NOT_RUN_WORDS = ("not run", "not done", "not tried", "skip", "skipped", "pending", "todo", "to do", "tbd")
COPY_NAME = re.compile(r"\bcopy\b|\([0-9]+\)$", re.IGNORECASE)  # As spreadsheets name a copied sheet.
MAX_TRIALS_ALIKE_BY_CHANCE = 8


class TrialSetup(NamedTuple):
    """The scene, objects and task version behind a result, each as a set of names (empty if unstated)."""

    scene: frozenset[str] = frozenset()
    target: frozenset[str] = frozenset()
    destination: frozenset[str] = frozenset()
    task_version: frozenset[str] = frozenset()
    instruction: frozenset[str] = frozenset()
    is_from_eval: bool = False  # If `eval` wrote the row, `scene` names a scene folder.

    def list_names(self, field: str) -> frozenset[str]:
        """Return the case-folded names in one of `SETUP_FIELDS`."""
        return frozenset(name.casefold() for name in getattr(self, field))

    def find_conflicts(self, other: "TrialSetup", fields: Iterable[str]) -> list[str]:
        """Return the fields that both setups state, with no name in common."""
        both = ((field, self.list_names(field), other.list_names(field)) for field in fields)
        return [field for field, own, others in both if own and others and not own & others]


def read_setup(row: Row) -> TrialSetup:
    from_eval = bool(row["seed"] and row["joints_rad"])
    instruction, target = row["instruction"] if from_eval else "", row["target"]
    if instruction and "target" not in row.cells and (match := TARGET_IN_INSTRUCTION.fullmatch(instruction)):
        target = next(name for name in match.groups() if name)
    return _make_setup(row["scene"], target, row["destination"], row["task_version"], instruction, from_eval)


@lru_cache(maxsize=1024)
def _make_setup(
    scene: str, target: str, destination: str, version: str, instruction: str, from_eval: bool
) -> TrialSetup:
    def split(cell: str) -> frozenset[str]:
        return frozenset(filter(None, cell.split("; ")))

    version = re.sub(r"[.,]0+$", "", version)
    instructions = frozenset([instruction] if instruction else [])
    return TrialSetup(
        split(scene), split(target), split(destination), split(version), instructions, from_eval
    )


class RateKey(NamedTuple):
    domain: str
    task: str
    policy: str

    def __str__(self) -> str:
        return f"{self.domain} result for {self.policy!r} on {self.task!r}"


class TrialResult(NamedTuple):
    """One trial's outcome. The fields that identify its initial state are empty if the table omits them."""

    success: float  # 0 or 1, or the trial's progress where that is what is compared.
    scene: str
    seed: str
    number: str
    is_episode: bool = True  # Whether `number` identifies an initial state, or only counts trials.
    setup: TrialSetup = TrialSetup()
    start: tuple[str, ...] = ()  # The cells of `START_COLUMNS`, where `eval` wrote them.

    @property
    def identity(self) -> tuple[object, ...]:
        setup = self.setup
        return self.scene, self.seed, self.number, setup.target, setup.destination, setup.task_version


class SummaryResult(NamedTuple):
    """The rate in a row that summarizes many trials."""

    value: float
    trials: int | None
    setup: TrialSetup


@dataclass(frozen=True)
class Rate:
    """One policy's success rate or mean progress on one task in one domain. `place` names its first row."""

    value: float
    trials: int | None
    place: str = ""
    outcomes: Sequence[TrialResult] = field(default=(), repr=False)  # Set if each row is a trial.
    summaries: Sequence[SummaryResult] = field(default=(), repr=False)  # Set if each row is a setup.

    def list_setups(self) -> set[TrialSetup]:
        return {trial.setup for trial in self.outcomes} | {part.setup for part in self.summaries}

    @property
    def successes(self) -> float:
        """The number of successes. It is fractional only if no whole count gives the stated rate."""
        assert self.trials is not None
        exact = self.value * self.trials
        return float(round(exact)) if abs(exact - round(exact)) <= RATE_TOLERANCE * self.trials else exact


def read_rates(
    rows: Sequence[Row], side: str | None, measure: Measure, warnings: list[str]
) -> dict[RateKey, Rate]:
    """Read one table's rates. `side` is the table's domain, "sim" or "real", if the user has stated it."""
    groups = _group_results(rows, side, measure, warnings)
    rates, summary_rows, renumbered, unweighted = {}, [], list[str](), []
    errors: Counter[RateKey] = Counter()
    for key, group in groups.items():
        if _holds_summaries(group, measure):
            rates[key] = pool_results((), [_read_summary(group[0], measure)], group[0].place)
            for row in group[1:]:
                rate = pool_results((), [_read_summary(row, measure)], row.place)
                rates[key] = merge_rates(key, rates[key], rate)
            summary_rows += group if measure == "success" else []
            errors[key] = sum(map(_count_policy_errors, group))
            if len(group) > 1 and rates[key].trials is None and measure == "success":
                unweighted.append(str(key))
        else:
            rates[key] = pool_results([_read_trial(row, measure) for row in group], (), group[0].place)
            errors[key] = sum(row.is_affirmative("policy_error") for row in group)
            renumbered += _check_repeated_trials(group)
    if measure == "success" and (errors := +errors):
        names = join_first([f"{count} of {key.policy!r} on {key.task!r}" for key, count in errors.items()])
        warnings.append(f"Episodes in which the policy itself broke down count as failures: {names}.")
    if unweighted:
        warnings.append(f"Rows without trial counts get the same weight: {join_first(unweighted)}.")
    if renumbered:
        warnings.append(
            f"Counted as different trials, though their numbers repeat: {join_first(renumbered, 3)}."
        )
    warnings += [*check_written_rates(summary_rows), *_check_copied_sheets(groups)]
    return rates


def has_result(row: Row, measure: Measure) -> bool:
    """Return whether a row has a value for `measure`. A named failure or a policy error is a value too."""
    if any(row[column] for column in MEASURE_COLUMNS[measure]):
        return True
    if measure == "progress":
        return "progress" in row.cells and row.is_affirmative("policy_error")
    names_failure = row.is_affirmative("failure") and row["failure"].lower() not in NOT_RUN_WORDS
    is_failed_trial = "success" in row.cells and (names_failure or row.is_affirmative("policy_error"))
    return is_failed_trial or (row["trials"] == "0" and _count_policy_errors(row) > 0)


def read_value(row: Row, measure: Measure) -> tuple[float, int | None]:
    """Return the success rate or progress of a trial or summary row, and its number of trials."""
    if not has_result(row, measure):
        raise row.make_error(measure, "Give a result.")
    if _holds_summaries([row], measure):
        return _read_summary(row, measure)[:2]
    return _read_trial(row, measure).success, 1


def merge_rates(key: RateKey, first: Rate, second: Rate) -> Rate:
    """Pool two rates of one policy, task and domain. Raise `InputError` if they duplicate a result."""
    if first.outcomes and second.outcomes:
        tables = {rate.place.rpartition(",")[0] for rate in (first, second)}
        same_table = len(tables) == 1 and first.place != second.place
        starts = {trial.identity for trial in first.outcomes if trial.seed or trial.number or not same_table}
        is_duplicate = any(trial.identity in starts for trial in second.outcomes)
    else:
        fields = ("scene", "target", "destination", "task_version")
        others = second.list_setups()
        is_duplicate = any(
            not one.find_conflicts(other, fields) for one in first.list_setups() for other in others
        )
    if is_duplicate:
        raise InputError(
            f"{second.place} repeats the {key} ({first.place}). Remove one, add them up, or rename one."
        )
    outcomes = [*first.outcomes, *second.outcomes]
    return pool_results(outcomes, [*first.summaries, *second.summaries], first.place)


def pool_results(trials: Sequence[TrialResult], summaries: Sequence[SummaryResult], place: str) -> Rate:
    """Pool trials and summaries into one rate, weighted by trial counts, or equally if a count is missing."""
    parts = [(part.value, part.trials) for part in summaries]
    if trials:
        parts.append((sum(trial.success for trial in trials) / len(trials), len(trials)))
    if len(parts) == 1:
        return Rate(*parts[0], place, trials, summaries)
    if not all(count for _, count in parts):
        return Rate(sum(value for value, _ in parts) / len(parts), None, place, trials, summaries)
    total = sum(count or 0 for _, count in parts)
    return Rate(sum(value * (count or 0) for value, count in parts) / total, total, place, trials, summaries)


def _group_results(
    rows: Sequence[Row], side: str | None, measure: Measure, warnings: list[str]
) -> dict[RateKey, list[Row]]:
    groups: dict[RateKey, list[Row]] = defaultdict(list)
    left_out = defaultdict(list)
    for row in rows:
        key = _read_key(row, side)
        if side and key.domain != side:
            left_out[f"of a table given as {side}, because its domain says otherwise"].append(row.place)
        elif _is_infrastructure_fault(row):
            left_out["for a fault of the infrastructure, and not of the policy"].append(row.place)
        elif has_result(row, measure):
            groups[key].append(row)
        elif measure == "success" and has_result(row, "progress"):
            left_out["for giving only progress, where success is compared"].append(row.place)
        else:
            left_out["for having no result"].append(row.place)
    warnings += [f"Left out {reason}: {join_first(places)}." for reason, places in left_out.items()]
    return groups


def _is_infrastructure_fault(row: Row) -> bool:
    if "left_out" not in row.cells:
        return bool(row["task_version"]) and row["policy_error"] in INFRASTRUCTURE_ERRORS
    has_no_result = row["trials"] == "0" if "trials" in row.cells else not row["success"]
    return has_no_result and row.is_affirmative("left_out")


def _count_policy_errors(row: Row) -> int:
    return int(row["policy_errors"]) if row["policy_errors"].isdecimal() else 0


def _holds_summaries(rows: Sequence[Row], measure: Measure) -> bool:
    """Return whether the rows of one policy, task and domain are summaries rather than single trials."""
    is_numbered = any(any(_read_seed_and_number(row)) for row in rows)
    is_one_per_setup = not is_numbered and len({read_setup(row) for row in rows}) == len(rows)
    if measure == "progress":
        return is_one_per_setup and not any(row["policy_error"] for row in rows)
    # Outcomes of 0 and 1 may be formatted as percentages, so that format marks a rate only in a lone row.
    shows_rate = is_one_per_setup and all("success" in row.percentages for row in rows)
    return shows_rate or any(map(is_summary, rows))


def _read_summary(row: Row, measure: Measure) -> SummaryResult:
    """Read a summary row. If it has no `left_out` column, add its policy errors as failed trials."""
    uncounted = 0 if "left_out" in row.cells else _count_policy_errors(row)
    if uncounted and row["trials"] == "0":
        return SummaryResult(0.0, uncounted, read_setup(row))
    value, trials = read_success_rate(row) if measure == "success" else read_progress(row)
    if uncounted and trials:
        total = round(value * trials) if measure == "success" else value * trials
        trials += uncounted
        value = total / trials
    return SummaryResult(value, trials, read_setup(row))


def _read_trial(row: Row, measure: Measure) -> TrialResult:
    if measure == "progress":
        value = read_progress(row)[0] if row["progress"] or row["progress_%"] else 0.0
    elif row["success"] and (row["success"].lower() not in OUTCOMES or row["trials"] not in ("", "1")):
        fix = (
            "Write 0 or 1 for one trial, a count beside a column of trials, or a percentage with its % sign."
        )
        raise row.make_error("success", f"{fix} The columns are {row.list_headings()}.")
    else:
        value = float(OUTCOMES.get(row["success"].lower(), False) and not row.is_affirmative("policy_error"))
    setup = read_setup(row)
    start = tuple(row[column] for column in START_COLUMNS) if setup.is_from_eval else ()
    return TrialResult(value, row["scene"], *_read_seed_and_number(row), bool(row["episode"]), setup, start)


def _read_key(row: Row, side: str | None) -> RateKey:
    for column in ("policy", "task"):
        if not row[column]:
            raise row.make_error(column, "Name it on every row.")
    return RateKey(read_domain(row, side), row["task"], row["policy"])


def _read_seed_and_number(row: Row) -> tuple[str, str]:
    """Return a trial's seed and number, without the decimals that a spreadsheet may add."""
    seed, number = (re.sub(r"[.,]0+$", "", cell) for cell in (row["seed"], row["episode"] or row["trial"]))
    return seed, number


def _check_repeated_trials(rows: Sequence[Row]) -> Iterator[str]:
    """Refuse a duplicate trial. Describe rows of one trial number that differ in a column such as `day`."""
    known = {"", *NAMING_COLUMNS, *OUTCOME_COLUMNS}
    seen: dict[tuple[str, ...], dict[frozenset[tuple[str, str]], Row]] = defaultdict(dict)
    for row in rows:
        seed, number = _read_seed_and_number(row)
        if not number:  # Trials without a number are bound to look alike.
            continue
        setup = row["scene"].casefold(), row["target"], row["destination"], row["task_version"]
        same = seen[number, seed, *setup, row["episode"] and row["trial"]]
        rest = frozenset(
            (c, v) for c, v in row.cells.items() if v and c not in known and not REMARK_COLUMN.search(c)
        )
        if rest in same:
            raise InputError(f"{row.place} is the same trial as {same[rest].place}. Remove or renumber one.")
        if same:
            other, first = next(iter(same.items()))
            columns = ", ".join(sorted({column for column, _ in rest ^ other}))
            yield f"{first.place} and {row.place}, which differ in {columns}"
        same[rest] = row


def _check_copied_sheets(groups: Mapping[RateKey, Sequence[Row]]) -> Iterator[str]:
    """Refuse a worksheet that duplicates another. Yield a warning instead if they may match by chance."""
    if len({row.sheet for rows in groups.values() for row in rows}) < 2:
        return
    sheets: dict[str, list[object]] = defaultdict(list)
    for key, rows in groups.items():
        for row in rows:
            sheets[row.sheet].append((key, {column: cell for column, cell in row.cells.items() if cell}))
    for name, content in sheets.items():
        if (original := next(other for other in sheets if sheets[other] == content)) != name:
            sheet_rows = [row for rows in groups.values() for row in rows if row.sheet == name]
            is_varied = len({row["success"] for row in sheet_rows}) > 1
            if COPY_NAME.search(name) or (is_varied and len(sheet_rows) > MAX_TRIALS_ALIKE_BY_CHANCE):
                raise InputError(
                    f"{sheet_rows[0].place}: the sheet is an exact copy of {original!r}. Delete or hide it."
                )
            yield f"The sheet {name!r} is an exact copy of {original!r}, and both are counted."
