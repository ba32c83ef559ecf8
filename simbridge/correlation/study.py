"""Pair simulated results with real ones, and say how well they agree."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from reconstruct.errors import InputError
from simbridge.correlation.agreement import FIGURES, Agreement, mean_over, measure
from simbridge.correlation.rates import Key, Rate, duplicate, read_rates, some
from simbridge.correlation.tables import Table, read_rows

logger = logging.getLogger(__name__)

OTHER_SIDE = {"sim": "real", "real": "sim"}


@dataclass(frozen=True)
class Pair:
    """One policy's success rates on one task. Trial counts are None where a table gave only the rate."""

    task: str
    policy: str
    sim: float
    real: float
    sim_trials: int | None
    real_trials: int | None


@dataclass(frozen=True, repr=False)
class Correlation:
    """Prints as a table."""

    tasks: dict[str, Agreement]
    mean_over_tasks: Agreement
    pooled: Agreement
    pairs: list[Pair]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `simbridge correlate --json` prints."""
        return {
            "tasks": {name: agreement.to_dict() for name, agreement in self.tasks.items()},
            "mean_over_tasks": self.mean_over_tasks.to_dict(),
            "pooled": self.pooled.to_dict(),
            "pairs": [asdict(pair) for pair in self.pairs],
            "warnings": list(self.warnings),
        }

    def __repr__(self) -> str:
        rows = [*self.tasks.items(), ("mean over tasks", self.mean_over_tasks), ("pooled", self.pooled)]
        width = max(len(name) for name, _ in rows)
        lines = [f"{'task':<{width}}{'n':>6}" + "".join(f"{figure:>10}" for figure in FIGURES)]
        for name, agreement in rows:
            values = ("-" if value is None else f"{value:.3f}" for value in agreement.figures.values())
            note = "; ".join(dict.fromkeys(agreement.reasons.values()))
            line = f"{name:<{width}}{agreement.count:>6}" + "".join(f"{value:>10}" for value in values)
            lines.append(f"{line}  ({note})" if note else line)
        return "\n".join(lines)


def correlate(*tables: Table, sim: Table | None = None, real: Table | None = None) -> Correlation:
    """Pearson's r, Spearman's rho and MMRV between simulated and real success rates.

    A table is the path of a CSV file, the result of `evaluate`, or a list of dicts. Those in `tables` need
    a `domain` column; `sim` and `real` do not. `docs/correlation.md` gives the columns.
    """
    given: list[tuple[Table, str | None]] = [(table, None) for table in tables]
    given += [(table, side) for table, side in ((sim, "sim"), (real, "real")) if table is not None]
    return correlate_sides(given)


def correlate_sides(tables: Sequence[tuple[Table, str | None]]) -> Correlation:
    """As `correlate`, for any number of tables, each with its side or None."""
    if not tables:
        raise InputError("No table was given. Give one with a domain column, or one each as sim and real.")
    warnings: list[str] = []
    rates: dict[Key, Rate] = {}
    for number, (table, side) in enumerate(tables, start=1):
        rows = read_rows(table, f"the {side} table" if side else f"table {number}")
        for key, rate in read_rates(rows, side, warnings).items():
            if rates.setdefault(key, rate) is not rate:
                raise duplicate(key, rates[key].place, rate.place)
    pairs = _pairs(rates)
    warnings += _unmatched(rates)
    if not pairs:
        raise InputError(_nothing_matches(rates))
    for warning in warnings:
        logger.warning(warning)
    by_task = defaultdict(list)
    for pair in pairs:
        by_task[pair.task].append(pair)
    tasks = {task: _measure(members) for task, members in by_task.items()}
    return Correlation(tasks, mean_over(tasks), _measure(pairs), pairs, warnings)


def _measure(pairs: Sequence[Pair]) -> Agreement:
    return measure(np.array([pair.sim for pair in pairs]), np.array([pair.real for pair in pairs]))


def _pairs(rates: dict[Key, Rate]) -> list[Pair]:
    return [
        Pair(key.task, key.policy, sim.value, real.value, sim.trials, real.trials)
        for key, sim in sorted(rates.items())
        if key.domain == "sim" and (real := rates.get(key._replace(domain="real")))
    ]


def _unmatched(rates: dict[Key, Rate]) -> list[str]:
    """A warning for each side and task that has policies which the other side lacks."""
    alone = defaultdict(list)
    for key in sorted(rates):
        if key._replace(domain=OTHER_SIDE[key.domain]) not in rates:
            alone[key.domain, key.task].append(key.policy)
    warnings = []
    for (side, task), policies in alone.items():
        others = {policy.lower(): policy for policy in alone.get((OTHER_SIDE[side], task), [])}
        names = []
        for policy in policies:
            nearest = get_close_matches(policy.lower(), others, n=1, cutoff=0.75)
            names.append(f"{policy!r} (is it {others[nearest[0]]!r}?)" if nearest else repr(policy))
        warnings.append(f"Left out of {task!r}, for having no {OTHER_SIDE[side]} result: {', '.join(names)}.")
    return warnings


def _nothing_matches(rates: dict[Key, Rate]) -> str:
    sides = []
    for side in OTHER_SIDE:
        keys = [key for key in rates if key.domain == side]
        names = some([f"{key.policy!r} on {key.task!r}" for key in keys], most=3)
        sides.append(
            f"{side} has {names} (from {rates[keys[0]].place})" if keys else f"{side} has no results"
        )
    return (
        f"No policy has both a sim and a real result on the same task: {', and '.join(sides)}. "
        "Give both sides, with the same policy and task names."
    )
