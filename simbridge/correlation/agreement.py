"""Figures for how well simulated success rates agree with real ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

FEWEST_POLICIES = 3  # Two points always lie on a line.
# Rates are compared at this many decimals, so that 0.1 + 0.2 ties with 0.3.
DECIMALS = 9


class UndefinedError(ArithmeticError):
    """A figure has no value for these rates. The message is the reason."""


def pearson(sim: np.ndarray, real: np.ndarray) -> float:
    for side, rates in (("simulated", sim), ("real", real)):
        if np.ptp(rates) == 0:
            raise UndefinedError(f"the {side} rates are constant")
    return float(np.corrcoef(sim, real)[0, 1])


def spearman(sim: np.ndarray, real: np.ndarray) -> float:
    """Pearson's r between the ranks. Tied rates share the mean of their ranks."""
    return pearson(rankdata(sim), rankdata(real))


def mmrv(sim: np.ndarray, real: np.ndarray) -> float:
    """Mean maximum rank violation: mean_i max_j |R_i - R_j| * [(S_i > S_j) != (R_i > R_j)]."""
    worst = [(np.abs(r - real) * ((s > sim) != (r > real))).max() for s, r in zip(sim, real, strict=True)]
    return float(np.mean(worst))


FIGURES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "pearson": pearson,
    "spearman": spearman,
    "mmrv": mmrv,
}


@dataclass(frozen=True)
class Agreement:
    count: int  # Of the pairs of rates; for a mean, of the tasks.
    figures: dict[str, float | None]
    reasons: dict[str, str]  # Why a figure is None, or what a mean leaves out.

    def to_dict(self) -> dict[str, object]:
        return {**self.figures, "n": self.count, "reasons": dict(self.reasons)}


def measure(sim: np.ndarray, real: np.ndarray) -> Agreement:
    if len(sim) < FEWEST_POLICIES:
        return Agreement(
            len(sim), dict.fromkeys(FIGURES), dict.fromkeys(FIGURES, "fewer than three policies")
        )
    figures: dict[str, float | None] = dict.fromkeys(FIGURES)
    reasons = {}
    for name, figure in FIGURES.items():
        try:
            figures[name] = figure(sim.round(DECIMALS), real.round(DECIMALS))
        except UndefinedError as reason:
            reasons[name] = str(reason)
    return Agreement(len(sim), figures, reasons)


def mean_over(tasks: Mapping[str, Agreement]) -> Agreement:
    """Each figure's plain mean over the tasks that define it."""
    figures: dict[str, float | None] = {}
    reasons = {}
    for name in FIGURES:
        values = [value for task in tasks.values() if (value := task.figures[name]) is not None]
        figures[name] = float(np.mean(values)) if values else None
        if lacking := [task for task in tasks if tasks[task].figures[name] is None]:
            reasons[name] = f"leaves out {', '.join(lacking)}" if values else "undefined for every task"
    return Agreement(len(tasks), figures, reasons)
