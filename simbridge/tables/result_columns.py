"""The standard columns of results tables, and the aliases that are accepted for them."""

import re
from collections.abc import Collection, Mapping, Sequence

from simbridge.tables.rows import NAME_COLUMNS, Row, TableLayout

DOMAINS = {
    **dict.fromkeys(("sim", "simulation", "simulated", "simulator"), "sim"),
    **dict.fromkeys(("real", "real world", "real-world", "real_world", "real robot", "hardware"), "real"),
}
OTHER_SIDE = {"sim": "real", "real": "sim"}

RATE_COLUMNS = ("success_rate", "success_rate_%", "success_%")
RESULT_COLUMNS = ("successes", *RATE_COLUMNS, "success")
PROGRESS_COLUMNS = ("progress", "progress_%")
REMARK_COLUMN = re.compile("note|comment|remark|observation|description|reason|failure")

# The time limit and the initial state of a trial, as `eval` writes them in its sheet and its episodes.
START_COLUMNS = ("seconds", "target_xyz_m", "target_yaw_rad", "goal_xyz_m", "joints_rad")
# `episodes.csv` and the sheet of real trials identify an initial state by these. Poses are in the base frame.
INITIAL_STATE_COLUMNS = ("instruction", *START_COLUMNS)
NAMING_COLUMNS = (*NAME_COLUMNS, "domain", "seed", "episode", "trial", "task_version")
# These columns describe a trial's outcome, and do not identify the trial.
OUTCOME_COLUMNS = (
    *("success", *PROGRESS_COLUMNS, "steps", "duration", "duration_s", "policy_error", "trials"),
    *("left_out", "scene_grade", "still_progressing"),
)


def _spell_counts(*nouns: str) -> list[str]:
    forms = ("n_{}", "num_{}", "no_of_{}", "no._of_{}", "number_of_{}", "total_{}", "{}_count", "{}_n")
    return [form.format(noun) for noun in nouns for form in forms]


def _spell_percentages(*nouns: str) -> list[str]:
    forms = ("{}_%", "%_{}", "{}_pct", "pct_{}", "pc_{}", "{}_percent", "percent_{}", "{}_percentage")
    return [form.format(noun) for noun in nouns for form in forms]


_POLICY_NOUNS = ("policy_name", "policy_id", "policies")
_TRIAL_NOUNS = ("trials", "episodes", "rollouts", "attempts", "tries", "runs")
_RATE_NOUNS = ("sr", "succ_rate", "success_ratio", "mean_success", "avg_success", "avg_success_rate", "rate")
_PROGRESS_NOUNS = (
    *("mean_progress", "avg_progress", "average_progress", "task_progress", "progress_score"),
    *("progress_rate", "task_progression", "partial_success", "partial_credit", "completion"),
    "task_completion",
)
# If a table has several aliases of one column, the first in this order is used.
ALIASES: Mapping[str, Sequence[str]] = {
    "policy": (*_POLICY_NOUNS, "model", "model_name", "method", "checkpoint", "agent"),
    "task": ("task_name", "task_id", "tasks", "skill"),
    "scene": ("scenes",),
    "successes": (
        *_spell_counts("successes", "success", "successful"),
        *(f"successful_{noun}" for noun in _TRIAL_NOUNS),
        *("wins", "passes"),
    ),
    "success_rate": (*_RATE_NOUNS, "mean_success_rate", "average_success_rate", "task_success_rate"),
    "success_rate_%": tuple(_spell_percentages("success", "success_rate", *_RATE_NOUNS)),
    "success": (
        *("is_success", "task_success", "succeeded", "successful", "success?", "succ", "passed"),
        *("outcome", "result"),
    ),
    "trials": (*_spell_counts(*_TRIAL_NOUNS), *_TRIAL_NOUNS[1:], "n", "n_total", "out_of", "total", "count"),
    "failures": (
        *_spell_counts("failures", "failure", "fail", "failed"),
        "fails",
        "failed",
        "fail",
        "losses",
    ),
    "failure": tuple(
        f"{noun}_{kind}" for noun in ("failure", "fail") for kind in ("mode", "reason", "type", "cause")
    ),
    "progress": _PROGRESS_NOUNS,
    "progress_%": tuple(_spell_percentages("progress", *_PROGRESS_NOUNS)),
}
_CANONICAL = {alias: name for name, aliases in ALIASES.items() for alias in aliases}
_CANONICAL |= {name: name for name in (*ALIASES, *RESULT_COLUMNS)}

_DOMAIN_WORDS = "|".join(sorted(DOMAINS, key=len, reverse=True))
_SEPARATOR = r"[\s_()\[\]:/-]"


def resolve_alias(column: str) -> str:
    """Return a column's standard name. A heading such as "Policy / Task" resolves to its first word."""
    corner = re.fullmatch(r"([a-z]+)_?[/\\]_?([a-z]+)", column)
    if corner and {_CANONICAL.get(word) for word in corner.groups()} == {"policy", "task"}:
        return _CANONICAL[corner[1]]
    return _CANONICAL.get(column, column)


def split_domain(heading: str) -> tuple[str, str]:
    """Split a heading such as "Sim success" or "lift (real)" into its domain, if any, and the rest."""
    match = re.fullmatch(
        rf"(?P<domain>{_DOMAIN_WORDS})({_SEPARATOR}+(?P<rest>.*)|(?P<sign>%))?", heading, re.I
    )
    if match is not None:
        return DOMAINS[match["domain"].lower()], match["rest"] or match["sign"] or ""
    match = re.fullmatch(rf"(.*?){_SEPARATOR}+({_DOMAIN_WORDS})[)\]]?({_SEPARATOR}.*)?", heading, re.I)
    return (DOMAINS[match[2].lower()], match[1] + (match[3] or "")) if match else ("", heading)


def is_measure(column: str) -> bool:
    """Return whether a standard column holds success or progress."""
    return column in RESULT_COLUMNS or column in PROGRESS_COLUMNS


def read_domain(row: Row, side: str | None) -> str:
    """Return a row's domain, "sim" or "real", from its `domain` cell, its sheet's name, or else `side`."""
    default = DOMAINS.get(row.sheet.strip().lower(), side)
    domain = DOMAINS.get(row["domain"].lower()) if row["domain"] else default
    if domain is None:
        if row["domain"]:
            raise row.make_error("domain", "Write sim or real.")
        fix = f"Write sim or real in it, or use --sim and --real. The columns are {row.list_headings()}."
        raise row.make_error("domain", fix)
    return domain


def _has_column(columns: Collection[str], name: str) -> bool:
    return name in map(resolve_alias, columns)


def _has_name(columns: Collection[str]) -> bool:
    return _has_column(columns, "policy") or _has_column(columns, "task")


def _has_name_and_measure(columns: Collection[str]) -> bool:
    return _has_name(columns) and any(
        is_measure(resolve_alias(split_domain(column)[1] or "success")) for column in columns if column
    )


def _has_name_and_others(columns: Collection[str], others: int) -> bool:
    return _has_name(columns) and sum(map(bool, columns)) > others


def _is_subheading(column: str) -> bool:
    return column in DOMAINS or is_measure(resolve_alias(column)) or resolve_alias(column) == "trials"


RESULTS_LAYOUT = TableLayout(
    "policy, task, and one of: successes and trials, success_rate, success (a row per trial), progress",
    "policy and task",
    lambda columns: _has_column(columns, "policy") and _has_column(columns, "task"),
    is_read=lambda column: column in _CANONICAL or column == "domain",
    may_be_merged=lambda column: resolve_alias(column) in (*NAMING_COLUMNS, *INITIAL_STATE_COLUMNS, "trials"),
    is_name=lambda column: resolve_alias(column) in NAME_COLUMNS,
    # A line of two cells, such as "Task, lift", is more likely part of a title than a header.
    other_headers=(
        _has_name_and_measure,
        lambda columns: _has_name_and_others(columns, 2),
        lambda columns: _has_name_and_others(columns, 1),
    ),
    is_data_sheet=lambda name: name.strip().lower() in DOMAINS,
    is_subheading=_is_subheading,
)
