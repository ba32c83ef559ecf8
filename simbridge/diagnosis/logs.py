"""Read a log of real trials: each trial's outcome, its measurements, and the conditions that it ran under."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from os import PathLike

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.diagnosis.faults import ParameterValues
from simbridge.randomization.parameters import parse_parameter_key
from simbridge.randomization.ranges import Ranges, parse_range_overrides
from simbridge.rollout.env_spec import EnvSpec
from simbridge.rollout.episode import EPISODE_METRICS
from simbridge.rollout.failures import PHYSICAL_FAILURES
from simbridge.tables.result_columns import DOMAINS, INITIAL_STATE_COLUMNS
from simbridge.tables.rows import (
    BLANK_WORDS,
    OUTCOMES,
    Row,
    Table,
    TableLayout,
    join_first,
    read_rows,
    to_column_name,
)
from simbridge.tasks.catalog import TASKS

logger = logging.getLogger(__name__)

_MOVED = (
    r"move[ds]?|movement|pos|pose|position|offset|shift(ed)?|angle|turned|rotation|tilt(ed)?|yaw|pitch|roll"
)

# Words that suggest the source of a column that is not a randomization parameter. The first match counts.
SOURCE_PATTERNS = {
    "environment": r"clutter(ed)?|distract(or|ion)s?|backgrounds?|base|fixtures?|bump(s|ed)?|mount(s|ed|ing)?"
    rf"|(table)?cloth|cam(era)?( \w+)? ({_MOVED}|[xyz]|height)|({_MOVED}) cam(era)?",
    "camera": r"(day|sun|back)?light(s|ing)?|lux|lamps?|exposure|bright(ness)?|glare|shadows?|sun(ny)?"
    r"|cam(eras?)?|images?|blur(ry|red)?|white ?balance|fps|colou?r temp(erature)?",
    "motors": r"motors?|delay(s|ed)?|latency|lag|control(ler)?|speed|torques?|volt(s|age)?|battery"
    r"|temp(erature)?|joints?|servos?|gains?",
    "contact": r"friction|mass|weight|surfaces?|materials?|slip(pery)?|grip(per)?|wet(ness)?|(pay)?load|size"
    r"|fill(ed)?",
}

_NOT = (
    r"(never|no|not|cannot|without|(did|does|could|can|was|wo)n?t|(failed|fails|unable) to)"
    r"( quite| even| get)?"
)
_GRASP = r"grasp(s|ed|ing)?|grip(s|ped)?|grab(s|bed)?|pick(s|ed)?"
# These name a failure by what did not happen, or by a stage alone.
NEGATED_FAILURE_PATTERNS = {
    "never_reached": rf"{_NOT} reach(e[ds]|ing)?|out of reach|unreach(ed|able)|^reach(ing)?( fail(ed|ure))?$",
    "missed_grasp": rf"({_NOT}|miss(e[ds])?( the)?|bad|empty|failed) ({_GRASP})|{_NOT} close[ds]?"
    rf"|({_GRASP}) (miss(ed)?|fail(ed|ure)?)|^(grasp(ing)?|miss(e[ds])?( it|( the)? (object|target))?)$",
}
# These name a failure unless they are negated.
FAILURE_PATTERNS = {
    "dropped": r"(drop|slip)(s|ped|ping|page)?|fell|falls?",
    "collided": r"collid(e[ds]?|ing)|collisions?|crash(e[ds])?|hit(s|ting)?",
    "timed_out": r"time[ds]? ?out|out of time|time limit|slow(ly)?|^time$",
}

LOG_LAYOUT = TableLayout(
    "success, in a row for each trial, and best also failure", "success", lambda columns: "success" in columns
)
MIN_REAL_TRIALS = 5
LOGGED_MEASURES = (*EPISODE_METRICS, "duration_s")
WHITE_LEVEL = 255
LEVEL_BOUNDS = {"brightness": (0, WHITE_LEVEL), "warmth": (-WHITE_LEVEL, WHITE_LEVEL)}
MAX_NAMES_LISTED = 20

# The columns of the real-trials sheet and of `episodes.csv`, which describe no condition.
NON_CONDITION_COLUMNS = {
    *("policy", "task", "task_version", "scene", "scene_grade", "target", "destination", "domain"),
    *("episode", "trial", "seed", "picture", "notes", "format_version"),
    *("success", "failure", "progress", "steps", "policy_error", "left_out", "reason", "still_progressing"),
    *INITIAL_STATE_COLUMNS,
    *LOGGED_MEASURES,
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
    parameters: list[ParameterValues]  # The randomization parameters that each trial logged.
    notes: list[str]  # Warnings about skipped rows and ambiguous values.


def read_real_log(
    table: Table,
    policy: str,
    task: str,
    ranges: Ranges,
    scene: str | None = None,
    env_spec: EnvSpec | None = None,
) -> RealLog:
    """Read a log's real trials of one policy, task and scene, with the objects that `env_spec` names."""
    notes: list[str] = []
    try:
        rows = _select_trials(table, {"scene": scene, "task": task, "policy": policy}, env_spec, notes)
        return _make_log(rows, ranges, notes)
    finally:  # The notes may explain an error.
        for note in notes:
            logger.warning("%s", note)


def _select_trials(
    table: Table, wanted: Mapping[str, str | None], env_spec: EnvSpec | None, notes: list[str]
) -> list[Row]:
    rows = [_clear_blanks(row, ("success", "failure")) for row in read_rows(table, LOG_LAYOUT)]
    simulated = [DOMAINS.get((row["domain"] or row.sheet).lower()) == "sim" for row in rows]
    rows = _drop_rows(rows, simulated, "being simulated", notes)
    for column, name in wanted.items():
        rows = _select_by_name(rows, column, name, notes)
    if env_spec is not None:
        rows = _select_objects(rows, env_spec, notes)
    rows = [_mark_failure(row) for row in rows]
    rows = _drop_rows(rows, [not row["success"] for row in rows], "having no result", notes)
    if len(rows) < MIN_REAL_TRIALS:
        label = table if isinstance(table, str | PathLike) else "The log"
        raise InputError(
            f"{label} has {len(rows)} real trials with a result. Give at least {MIN_REAL_TRIALS}."
        )
    return rows


def _select_objects(rows: list[Row], env_spec: EnvSpec, notes: list[str]) -> list[Row]:
    """Keep the trials with the diagnosed target and destination, and refuse a log of other objects."""
    manifest = env_spec.config.manifest
    objects = {entry.name.casefold() for entry in manifest.objects + manifest.fixtures}
    for column, name in (("target", env_spec.target), ("destination", env_spec.destination)):
        logged = {row[column].casefold(): row[column] for row in rows if row[column]}
        if (name or "").casefold() not in logged and logged.keys() & objects:
            raise InputError(
                f"{rows[0].place}: the log's {column} is {join_first(logged.values())}, and the "
                f"simulated one is {name or 'none'}. Give the log's as --{column}."
            )
        rows = _select_by_name(rows, column, name, notes)
    return rows


def _mark_failure(row: Row) -> Row:
    """Mark a trial as failed if it has a policy error, or names a failure but no outcome."""
    failed = row.is_affirmative("policy_error") or (row.is_affirmative("failure") and not row["success"])
    return replace(row, cells=row.cells | {"success": "0"}) if failed else row


def _make_log(rows: Sequence[Row], ranges: Ranges, notes: list[str]) -> RealLog:
    for row in rows:
        if row["success"].lower() not in OUTCOMES:
            raise row.make_error("success", "Write 0 or 1, in a row for each trial.")
    successes = np.array([OUTCOMES[row["success"].lower()] for row in rows])
    texts = ["" if won else row["failure"] for row, won in zip(rows, successes, strict=True)]
    failures = _classify_failures(texts, notes)
    columns = list(dict.fromkeys(column for row in rows for column in row.cells if column and row[column]))
    named = [column for column in columns if column not in NON_CONDITION_COLUMNS]
    keys = {column: key for column in named if (key := _find_parameter_key(column, ranges))}
    rows = [_clear_blanks(row, [*LOGGED_MEASURES, *keys]) for row in rows]
    sources = {name: keys[name].partition(".")[0] if name in keys else guess_source(name) for name in named}
    if guessed := [f"{name} ({sources[name] or 'no source'})" for name in named if name not in keys]:
        listed = join_first(guessed, MAX_NAMES_LISTED)
        notes.append(f"Columns read as conditions, with the source that each suggests: {listed}.")
    conditions = [Condition(name, sources[name], [row[name] for row in rows]) for name in named]
    parameters = []
    for row in rows:
        values = {key: row.read_number(column) for column, key in keys.items() if row[column]}
        overrides = parse_range_overrides(values, ranges, row.place)
        parameters.append({key: value for key, (value, _) in overrides.items()})
    return RealLog(successes, failures, _read_measures(rows, notes), conditions, parameters, notes)


def _clear_blanks(row: Row, columns: Iterable[str]) -> Row:
    return replace(row, cells=row.cells | {name: "" for name in columns if row[name].lower() in BLANK_WORDS})


def _drop_rows(rows: Sequence[Row], unwanted: Sequence[bool], reason: str, notes: list[str]) -> list[Row]:
    if places := [row.place for row in compress(rows, unwanted)]:
        notes.append(f"Left out for {reason}: {join_first(places, 3)}.")
    return [row for row, is_unwanted in zip(rows, unwanted, strict=True) if not is_unwanted]


def _select_by_name(rows: list[Row], column: str, name: str | None, notes: list[str]) -> list[Row]:
    """Keep the rows whose `column` is `name`. If all rows have one other name, it is taken as an alias."""
    names = {row[column].casefold(): row[column] for row in rows if row[column]}
    listed = join_first(map(repr, names.values()))
    if name is not None and name.casefold() in names and len(names) > 1:
        unnamed = [not row[column] for row in rows]
        rows = _drop_rows(rows, unnamed, f"naming no {column}, in a log of several", notes)
        others = [row[column].casefold() != name.casefold() for row in rows]
        return _drop_rows(rows, others, f"another {column} than {name!r}", notes)
    if name is not None and names and name.casefold() not in names:
        if column != "scene" and (len(names) > 1 or (column == "task" and names.keys() <= TASKS.keys())):
            fix = f"Give one of them as --{column}."
            if column == "policy":
                fix = "Name yours with --policy NAME=P."
            raise InputError(f"{rows[0].place}: the log's {column} is never {name!r}. It has {listed}. {fix}")
        notes.append(f"The log's {column} is {listed}, which is taken to mean {name!r}. Check that it does.")
    elif len(names) > 1:
        notes.append(f"The log has more than one {column}, and they are diagnosed together: {listed}.")
    if names and (blank := [row.place for row in rows if not row[column]]):
        notes.append(
            f"Rows that name no {column} are taken to have the same as the rest: {join_first(blank, 3)}."
        )
    return rows


def _classify_failures(texts: Sequence[str], notes: list[str]) -> list[str]:
    kinds = {text: parse_failure(text) for text in texts}
    if read := [f"{t!r} as {kind}" for t, kind in kinds.items() if kind and kind != to_column_name(t)]:
        notes.append(
            f"Failure types were inferred from the log's text: {join_first(read, MAX_NAMES_LISTED)}."
        )
    if unknown := [repr(text) for text, kind in kinds.items() if text and not kind]:
        notes.append(
            f"Counted as failures of no known kind: {join_first(unknown, MAX_NAMES_LISTED)}. "
            f"The kinds are {', '.join(PHYSICAL_FAILURES)}."
        )
    return [kinds[text] for text in texts]


def _read_measures(rows: Sequence[Row], notes: list[str]) -> dict[str, np.ndarray]:
    arrays = {}
    for name in (name for name in LOGGED_MEASURES if any(row[name] for row in rows)):
        arrays[name] = values = np.array([row.read_number(name) if row[name] else np.nan for row in rows])
        low, high = LEVEL_BOUNDS.get(name, (0, np.inf))
        if (outside := (values < low) | (values > high)).any():
            fix = f"Give levels from {low} to {high}." if name in LEVEL_BOUNDS else "It cannot be negative."
            raise rows[int(outside.argmax())].make_error(name, fix)
    if "brightness" in arrays and 0 < np.nanmax(arrays["brightness"]) <= 1:
        shares = [name for name in LEVEL_BOUNDS if name in arrays and np.nanmax(np.abs(arrays[name])) <= 1]
        arrays |= {name: WHITE_LEVEL * arrays[name] for name in shares}
        notes.append(
            f"Read as fractions of {WHITE_LEVEL} levels, since no value is above 1: {' and '.join(shares)}."
        )
    return arrays


def _find_parameter_key(column: str, ranges: Ranges) -> str | None:
    """Return the randomization parameter that a column names by its full key, short key or bare name."""
    for key in ranges.by_key:
        parameter = parse_parameter_key(key)[0]
        if column == to_column_name(key):
            return key
        if column in (parameter.name, parameter.key("")):
            return parameter.key("")
    return None


def guess_source(column: str) -> str | None:
    """Guess a column's gap source from whole words in its name, so that `attempt` does not match `temp`."""
    words = _normalize_words(column)
    return next((name for name, pattern in SOURCE_PATTERNS.items() if _contains_words(pattern, words)), None)


def parse_failure(text: str) -> str:
    """Return the kind of failure that free text describes, or "" if it matches none or several."""
    if to_column_name(text) in PHYSICAL_FAILURES:
        return to_column_name(text)
    words = _normalize_words(text)
    affirmed = re.sub(rf"\b{_NOT} \w+( out)?", "", words)
    kinds = [kind for kind, pattern in NEGATED_FAILURE_PATTERNS.items() if _contains_words(pattern, words)]
    kinds += [kind for kind, pattern in FAILURE_PATTERNS.items() if _contains_words(pattern, affirmed)]
    return kinds[0] if len(kinds) == 1 else ""


def _normalize_words(text: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", re.sub("['\u2019]", "", text.lower())))


def _contains_words(pattern: str, words: str) -> bool:
    return bool(re.search(rf"\b({pattern})\b", words))
