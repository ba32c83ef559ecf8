"""Run `diagnose`, and present its result as text, JSON and an HTML report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from simbridge.core.proportions import clopper_pearson_interval
from simbridge.diagnosis.attribution import NO_SOURCE, Verdict, attribute_gap, list_missing_samples
from simbridge.diagnosis.faults import ParameterValues
from simbridge.diagnosis.logs import RealLog
from simbridge.diagnosis.sensitivity import Response, Sample, Sensitivity, SensitivityAnalyzer
from simbridge.evaluation.comparisons import SIGNIFICANCE_LEVEL
from simbridge.evaluation.grading import Grade, describe_grades, find_worst_level, grade_scenes
from simbridge.evaluation.results import explain_scores
from simbridge.pages.html import write_page
from simbridge.pages.images import EmbeddedImage, style_axes
from simbridge.randomization.parameters import GAP_SOURCES
from simbridge.tables.rows import join_first

FORMAT_VERSION = 1
MIN_BASELINE_RATE = 0.3

SOURCE_COLORS = dict(zip(GAP_SOURCES, ("tab:blue", "tab:orange", "tab:green", "tab:purple"), strict=True))


@dataclass(frozen=True, repr=False)
class Diagnosis:
    title: str
    grades: Mapping[str, Grade]  # By the scene's name.
    sensitivity: Sensitivity
    verdict: Verdict | None  # None without a log, and where too few episodes ran to judge one.
    log: RealLog | None = None
    as_logged: Mapping[str, Sample] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        sensitivity = self.sensitivity
        return {
            "format_version": FORMAT_VERSION,
            "scene_grade": find_worst_level(self.grades),
            "baseline": sensitivity.baseline.to_dict(),
            "sources": [response.to_dict() for response in sensitivity.sources],
            "faults": [response.to_dict() for response in sensitivity.faults],
            "unranked": [
                {"name": entry.name, "source": entry.source, "samples": [entry.samples[1].to_dict()]}
                for entry in sensitivity.unranked
            ],
            "as_logged": {source: sample.to_dict() for source, sample in self.as_logged.items()},
            "finding": self.describe_verdict(),
            "verdict": self.verdict and asdict(self.verdict),
            "warnings": self.warnings(),
        }

    def describe_grades(self) -> str:
        return describe_grades(self.grades)

    def warnings(self) -> list[str]:
        sensitivity = self.sensitivity
        warnings = list(self.log.notes if self.log else ())
        if errors := [error for _, sample in self.with_errors() for error in sample.errors]:
            warnings.append(
                f"The policy had an error in {len(errors)} episodes, which count as failures. "
                f"The first ({errors[0].kind}): {errors[0]}"
            )
        if faults := [fault for _, sample in self._samples() for fault in sample.faults]:
            warnings.append(
                f"{len(faults)} episodes could not be run, and are left out of all rates. "
                f"The first ({faults[0].kind}): {faults[0]}"
            )
        if sensitivity.unranked:
            names = join_first([response.name for response in sensitivity.unranked])
            warnings.append(
                f"Neither ranked nor ruled out, since most of their episodes could not be run: {names}."
            )
        if sensitivity.baseline.rate < MIN_BASELINE_RATE:
            warnings.append(
                "The policy mostly fails in the scene as stored, so no fault can lower its score much."
            )
        return [*warnings, *explain_scores(sensitivity.baseline.episodes)]

    def with_errors(self) -> list[tuple[str, Sample]]:
        """Return the variations in which the policy itself failed with an error, by name."""
        return [(name, sample) for name, sample in self._samples() if sample.errors]

    def _samples(self) -> list[tuple[str, Sample]]:
        return [*self.sensitivity.list_samples(), *self.as_logged.items()]

    def describe_verdict(self) -> list[str]:
        """Return the verdict as sentences, without its evidence."""
        if (verdict := self.verdict) is None:
            lacking = " and ".join(list_missing_samples(self.sensitivity))
            words = f"No source is named: most episodes of {lacking} could not be run. Run it again."
            return [words] if self.log else []
        odds = ", ".join(f"{name} {min(chance, 0.99):.0%}" for name, chance in verdict.chances.items())
        if verdict.source == NO_SOURCE and not verdict.explains:
            return [
                "The real log differs from the simulation, and no fault that was tried explains it better."
            ]
        if verdict.source == NO_SOURCE or verdict.check is None:
            return [f"The real log agrees with the unmodified simulation ({odds})."]
        return [
            f"The likely source is: {verdict.source}, such as {verdict.fault} ({odds}).",
            f"To confirm it, in about {verdict.check.minutes} min: {verdict.check.what}",
        ]

    def __repr__(self) -> str:
        baseline = self.sensitivity.baseline
        lines = [f"{self.title}: {baseline.successes}/{len(baseline.episodes)} as stored"]
        lines.append(self.describe_grades())
        lines += _format_table("source", self.sensitivity.sources)
        lines += _format_table("fault", [fault for fault in self.sensitivity.faults if fault.loss > 0])
        if broken := self.with_errors():
            lines += ["", "policy errors"]
            lines += [f"{name:<24}  {sample.errors_in_words} ({sample.amount})" for name, sample in broken]
        if self.log:
            lines += ["", *self.describe_verdict()]
        if self.verdict:
            lines += [*(f"  {line}" for line in self.verdict.evidence), *self.verdict.doubts]
        return "\n".join(lines + self.warnings())


def diagnose(analyzer: SensitivityAnalyzer, title: str, log: RealLog | None) -> Diagnosis:
    grades = grade_scenes({analyzer.scene_task: analyzer.env_spec})
    sensitivity = analyzer.analyze()
    if log is None or list_missing_samples(sensitivity):
        return Diagnosis(title, grades, sensitivity, None, log)
    as_logged = _run_logged_conditions(analyzer, log)
    return Diagnosis(title, grades, sensitivity, attribute_gap(log, sensitivity, as_logged), log, as_logged)


def _run_logged_conditions(analyzer: SensitivityAnalyzer, log: RealLog) -> dict[str, Sample]:
    """Simulate each gap source whose logged parameters are not all nominal. Return the samples by source."""
    tried, ranges = {}, analyzer.ranges.by_key
    for source in GAP_SOURCES:
        prefix = f"{source}."
        rows = [
            {key: value for key, value in row.items() if key.startswith(prefix)} for row in log.parameters
        ]
        if any(value != ranges[key].nominal for row in rows for key, value in row.items()):
            tried[source] = rows

    def in_turn(rows: "cycle[ParameterValues]", _: np.random.Generator) -> ParameterValues:
        return next(rows)

    variations = [("as logged", partial(in_turn, cycle(rows))) for rows in tried.values()]
    return dict(zip(tried, analyzer.run_variations(variations), strict=True))


def _format_table(heading: str, responses: Sequence[Response]) -> list[str]:
    lines = ["", f"{heading:<24}{'points lost':>12}  successes"] if responses else []
    for response in responses:
        counts = ", ".join(f"{s.successes}/{len(s.episodes)} at {s.amount}" for s in response.samples if s)
        unsure = " (may be chance)" if response.loss > 0 and response.p_value >= SIGNIFICANCE_LEVEL else ""
        lines.append(f"{response.name:<24}{100 * response.loss:>z12.0f}  {counts}{unsure}")
    return lines


def write_report(diagnosis: Diagnosis, folder: Path) -> None:
    sensitivity, plots = diagnosis.sensitivity, {}
    for name, responses in (("sources", sensitivity.sources), ("faults", sensitivity.faults)):
        figure = _plot_responses(sensitivity.baseline, responses)
        plots[name] = EmbeddedImage.from_figure(figure, folder / f"{name}.png")
    write_page(
        folder / "report.html", "diagnosis.html", diagnosis=diagnosis, plots=plots, level=SIGNIFICANCE_LEVEL
    )


def _plot_responses(baseline: Sample, responses: Sequence[Response]) -> Figure:
    """Plot each variation's success rate and exact interval: hollow for mild, and filled for severe."""
    figure = Figure(figsize=(9, 1.3 + 0.36 * len(responses)), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.axvline(baseline.rate, color="0.4", linestyle="--", linewidth=1)
    for row, response in enumerate(responses):
        color = SOURCE_COLORS[response.source]
        styles = ((row - 0.17, "white"), (row + 0.17, color))
        for sample, (height, face) in zip(response.samples, styles, strict=True):
            if sample and sample.is_usable:
                ends = clopper_pearson_interval(sample.successes, len(sample.episodes))
                axes.plot(ends, (height, height), color=color, alpha=0.4)
                axes.plot(sample.rate, height, "o", color=color, markerfacecolor=face)
    labels = [f"{each.name} ({', '.join(s.amount for s in each.samples if s)})" for each in responses]
    axes.set_yticks(range(len(responses)), labels, fontsize=9)
    axes.set(xlim=(-0.03, 1.03), ylim=(max(len(responses), 1) - 0.4, -0.6), xlabel="Simulated success")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    style_axes(axes)
    keys = [Line2D([], [], color=color, marker="o", label=source) for source, color in SOURCE_COLORS.items()]
    keys.append(Line2D([], [], color="0.4", linestyle="--", label="as stored"))
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False, fontsize=9)
    return figure
