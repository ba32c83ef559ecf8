"""A log of real trials: how each ended, what was measured in it, and under which conditions it ran."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reconstruct.errors import InputError
from simbridge.diagnosis.suspects import Values
from simbridge.evaluation.failures import FAILURES
from simbridge.evaluation.gauges import GAUGES
from simbridge.gap.overrides import ends_in
from simbridge.gap.ranges import Ranges
from simbridge.gap.settings import parts_of
from simbridge.tables.rows import OUTCOMES, Layout, Row, Table, column_name, read_rows, some

logger = logging.getLogger(__name__)

LAYOUT = Layout(
    "success, in a row for each trial, and best also failure", "success", lambda columns: "success" in columns
)
FEWEST_TRIALS = 5
MEASURES = (*GAUGES, "duration_s")

# Those of the sheet for real trials and of `episodes.csv`.
NO_CONDITIONS = {
    "policy",
    "task",
    "episode",
    "trial",
    "success",
    "failure",
    "notes",
    "picture",
    "instruction",
}
NO_CONDITIONS |= {
    "seconds",
    "goal_xyz_m",
    "joints_rad",
    "scene",
    "seed",
    "domain",
    "target_xyz_m",
    "progress",
}
NO_CONDITIONS |= {"steps", "target", "task_version", "policy_error", "reason", *MEASURES}

# What a condition's name says of its source, where it is not one of our settings. The first match counts.
HINTS = {
    "environment": r"clutter|distract|background|base|fixture|bump|mount|camera_(pos|off|shift|angle)|cloth",
    "camera": r"light|lux|lamp|expos|bright|glare|shadow|sun|camera|image|blur|white|fps",
    "motors": r"motor|delay|latenc|lag|control|speed|torque|volt|batter|temp|joint|servo|gain",
    "contact": r"friction|mass|weight|surface|material|slip|grip|wet|load|size|fill",
}
FAILURE_WORDS = {
    "never_reached": r"reach",
    "missed_grasp": r"miss|grasp",
    "dropped": r"drop|slip|fell",
    "collided": r"colli|crash|hit",
    "timed_out": r"time|slow",
}


@dataclass(frozen=True)
class Condition:
    name: str
    source: str | None
    values: list[str]  # For each trial. Empty where it was not logged.


@dataclass(frozen=True)
class RealLog:
    successes: np.ndarray
    failures: list[str]  # Empty for a success, and where it is not known.
    measures: dict[str, np.ndarray]  # NaN where it was not logged.
    conditions: list[Condition]
    settings: list[Values]  # For each trial, its conditions that are settings of ours, by key.


def read_log(table: Table, policy: str, task: str, ranges: Ranges) -> RealLog:
    rows = _own(_own(read_rows(table, LAYOUT), "task", task), "policy", policy)
    if blank := [row.place for row in rows if not row["success"]]:
        logger.warning("Left out for having no result: %s.", some(blank))
    rows = [row for row in rows if row["success"] and not row["policy_error"]]
    if len(rows) < FEWEST_TRIALS:
        raise InputError(f"{table} has {len(rows)} trials with a result. Give at least {FEWEST_TRIALS}.")
    for row in rows:
        if row["success"].lower() not in OUTCOMES:
            raise row.refusal("success", "Write 0 or 1, in a row for each trial.")
    successes = np.array([OUTCOMES[row["success"].lower()] for row in rows])
    failures = ["" if won else _failure(row["failure"]) for row, won in zip(rows, successes, strict=True)]
    strange = {
        row["failure"] for row, won, kind in zip(rows, successes, failures, strict=True) if not (won or kind)
    }
    if strange := strange - {""}:
        logger.warning(
            "Not a kind of failure (%s): %s.", ", ".join(FAILURES), some(sorted(map(repr, strange)))
        )
    columns = list(dict.fromkeys(column for row in rows for column in row.cells if column and row[column]))
    measures = {
        name: np.array([row.number(name) if row[name] else np.nan for row in rows])
        for name in MEASURES
        if name in columns
    }
    named = [column for column in columns if column not in NO_CONDITIONS]
    keys = {column: key for column in named if (key := _key(column, ranges))}
    conditions = [
        Condition(
            name, keys[name].partition(".")[0] if name in keys else _hinted(name), [row[name] for row in rows]
        )
        for name in named
    ]
    settings = [
        ends_in({key: row.number(column) for column, key in keys.items() if row[column]}, ranges, row.place)
        for row in rows
    ]
    return RealLog(
        successes, failures, measures, conditions, [{k: v for k, (v, _) in own.items()} for own in settings]
    )


def _own(rows: Sequence[Row], column: str, name: str) -> list[Row]:
    """A log with several policies or tasks must have the one that is diagnosed."""
    names = list(dict.fromkeys(row[column] for row in rows if row[column]))
    if len(names) <= 1:
        return list(rows)
    if not (own := [row for row in rows if row[column].casefold() == name.casefold()]):
        fix = "Name yours with --policy NAME=P." if column == "policy" else "Give one of them as --task."
        raise InputError(
            f"{rows[0].place}: the log's {column} is never {name!r}. It has {some(names)}. {fix}"
        )
    return own


def _failure(words: str) -> str:
    if column_name(words) in FAILURES:
        return column_name(words)
    kinds = [kind for kind, pattern in FAILURE_WORDS.items() if re.search(pattern, words.lower())]
    return kinds[0] if len(kinds) == 1 else ""


def _key(column: str, ranges: Ranges) -> str | None:
    """A setting's whole key, its key without a subject, or its bare name."""
    for key in ranges.by_key:
        setting = parts_of(key)[0]
        if column == column_name(key):
            return key
        if column in (setting.name, setting.key("")):
            return setting.key("")
    return None


def _hinted(name: str) -> str | None:
    return next((source for source, pattern in HINTS.items() if re.search(pattern, name)), None)
