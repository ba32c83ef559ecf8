"""All that a study of simulated against real results finds, as JSON and as text."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from simbridge.core.proportions import Interval
from simbridge.correlation.agreement import Agreement
from simbridge.correlation.metrics import METRICS
from simbridge.correlation.paired import PpiEstimate
from simbridge.correlation.planning import TrialPlan
from simbridge.correlation.prediction import CrossValidation, Prediction
from simbridge.correlation.rates import Measure

FORMAT_VERSION = 1

METRIC_HEADINGS = {"pearson": "pearson", "spearman": "spearman", "kendall": "kendall", "mmrv": "mmrv"}
METRIC_HEADINGS |= {"pairwise_agreement": "in order", "bias": "bias", "regret": "regret"}


@dataclass(frozen=True)
class PairedRates:
    """One policy's success rates on one task. Counts and intervals are None where a table gave no count."""

    task: str
    policy: str
    sim: float
    real: float
    sim_trials: int | None
    real_trials: int | None
    sim_interval: Interval | None = None
    real_interval: Interval | None = None


@dataclass(frozen=True, repr=False)
class Correlation:
    """Prints as a table."""

    tasks: dict[str, Agreement]
    mean_over_tasks: Agreement
    pooled: Agreement
    pairs: list[PairedRates]
    warnings: list[str]
    predictions: list[Prediction]
    leave_one_out: dict[str, CrossValidation | None]
    prediction_powered: list[PpiEstimate]
    next_trials: dict[str, TrialPlan | None]
    limits: list[str]  # What these tables cannot tell.
    measure: Measure = "success"  # What the rates are of. With "progress", each is a mean progress score.

    def groups(self) -> list[tuple[str, Agreement]]:
        """With one task, the mean and the pooled figures are that task's."""
        overall = [("mean over tasks", self.mean_over_tasks), ("pooled", self.pooled)]
        return [*self.tasks.items(), *overall * (len(self.tasks) > 1)]

    def to_dict(self) -> dict[str, Any]:
        """What `simbridge correlate --json` prints."""
        figures = {
            "tasks": {name: agreement.to_dict() for name, agreement in self.tasks.items()},
            "mean_over_tasks": self.mean_over_tasks.to_dict(),
            "pooled": self.pooled.to_dict(),
        }
        whole = {"format_version": FORMAT_VERSION} | vars(self) | figures
        return dict(json.loads(json.dumps(whole, default=asdict, allow_nan=False)))

    def __repr__(self) -> str:
        width = max(len("  noise ceiling"), *(len(name) for name, _ in self.groups()))

        def line(label: str, count: object, cells: list[str]) -> str:
            return f"{label:<{width}}{count:>4}" + "".join(f"{cell:>13}" for cell in cells)

        lines = [line("task", "n", list(METRIC_HEADINGS.values()))]
        for name, group in self.groups():
            values = ["-" if value is None else f"{value:.3f}" for value in group.metrics.values()]
            note = "; ".join(group.notes())
            lines.append(line(name, group.count, values) + (f"  ({note})" if note else ""))
            if group.intervals:
                ends = [group.intervals.get(key) for key in METRICS]
                lines.append(
                    line("  95% interval", "", ["{:.2f}..{:.2f}".format(*e) if e else "-" for e in ends])
                )
            if group.ceiling:
                medians = [f"{c.median:z.2f}" if (c := group.ceiling.get(key)) else "-" for key in METRICS]
                lines.append(line("  noise ceiling", "", medians))
        notes = [*self._estimates(), *self.advice(), *self.limits]
        return "\n".join(lines + [""] * bool(notes) + notes)

    def advice(self) -> list[str]:
        """A sentence on the next trials for each task that has a plan."""
        sentences = []
        for task, plan in self.next_trials.items():
            if plan is not None:
                leader, chance = next(iter(plan.chance_best.items()))
                runs = ", ".join(f"{count} of {policy}" for policy, count in plan.trials.items())
                sequel = "No more trials are needed for that." if plan.settled else f"Run next: {runs}."
                odds = "over 99%" if chance > 0.99 else f"{chance:.0%}"
                sentences.append(f"On {task}, {leader} is the likeliest best on the robot ({odds}). {sequel}")
        return sentences

    def _estimates(self) -> list[str]:
        noun = "rate" if self.measure == "success" else "progress"
        found = [(p, "predicted") for p in self.predictions]
        paired = [(p, "from paired trials") for p in self.prediction_powered if p.interval != p.real_only]
        return [
            f"Real {noun} of {p.policy} on {p.task}, {how}: {p.real:.0%} "
            f"({p.interval[0]:.0%} to {p.interval[1]:.0%})."
            for listed in (found, paired)
            for p, how in listed
            if p.interval
        ]
