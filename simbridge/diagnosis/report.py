"""The report of `diagnose`."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from simbridge.core.proportions import clopper_pearson_interval
from simbridge.diagnosis.run import Diagnosis
from simbridge.diagnosis.sensitivity import Response, Sample
from simbridge.evaluation.comparisons import SIGNIFICANCE_LEVEL
from simbridge.pages.html import write_page
from simbridge.pages.images import EmbeddedImage
from simbridge.pages.plots import style_axes
from simbridge.randomization.parameters import GAP_SOURCES

SOURCE_COLORS = dict(zip(GAP_SOURCES, ("tab:blue", "tab:orange", "tab:green", "tab:purple"), strict=True))


def write_report(diagnosis: Diagnosis, folder: Path) -> None:
    found = diagnosis.sensitivity
    plots = {
        name: EmbeddedImage.from_figure(_plot_responses(found.baseline, responses), folder / f"{name}.png")
        for name, responses in (("sources", found.sources), ("faults", found.faults))
    }
    write_page(
        folder / "report.html", "diagnosis.html", diagnosis=diagnosis, plots=plots, level=SIGNIFICANCE_LEVEL
    )


def _plot_responses(baseline: Sample, responses: Sequence[Response]) -> Figure:
    """Success under each, with exact intervals: hollow for the mild form, and full for the severe one."""
    figure = Figure(figsize=(9, 1.3 + 0.36 * len(responses)), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.axvline(baseline.rate, color="0.4", linestyle="--", linewidth=1)
    for row, response in enumerate(responses):
        color = SOURCE_COLORS[response.source]
        for sample, height, face in zip(
            response.samples, (row - 0.17, row + 0.17), ("white", color), strict=True
        ):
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
